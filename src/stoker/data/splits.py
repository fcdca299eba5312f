"""Which split each file of a folder belongs to, by its name and by those of the others."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from stoker.data.readers import uncompressed_name

Split = Literal["train", "validation", "test"]

_SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?$")
_FILLER = ("of", "set", "data", "split", "part", "shard")


class _Hint(NamedTuple):
    """A split's name as the first or last word of a file's or a folder's name."""

    word: str
    rest: tuple[str, ...]  # the name's other words
    is_last: bool

    @property
    def split(self) -> Split:
        return _SPLIT_NAMES[self.word]


def split_named_in(relative: Path) -> Split | None:
    """From names such as `train/`, `test-00000-of-00002.parquet` or `zh_dev.jsonl`, each alone."""
    for part in _parts(relative):
        words = [word for word in _words(part) if word != "of"]
        for word in words[:1] + words[-1:]:
            if word in _SPLIT_NAMES:
                return _SPLIT_NAMES[word]
    return None


def splits_of(relatives: Sequence[Path], use: Split) -> list[Split | None]:
    """A word is surely a split where it stands alone, or where another name differs only in it.

    Otherwise it may be part of a subject, as in `software_testing` or `test_taking`.
    """
    names = [[_telling_words(part) for part in _parts(path)] for path in relatives]
    hints = [[hint for words in parts for hint in _hints(words)] for parts in names]
    variants: dict[tuple[str, ...], set[Split | None]] = defaultdict(set)
    for parts, own in zip(names, hints, strict=True):
        variants[parts[-1]].add(None)
        for hint in own:
            variants[hint.rest].add(hint.split)

    def sure(own: list[_Hint]) -> Split | None:
        alone = [hint for hint in own if not hint.rest]
        paired = [hint for hint in own if len(variants[hint.rest]) > 1]
        return next((hint.split for hint in alone + paired), None)

    certain = [sure(own) for own in hints]
    # Training leaves a doubtful file out. A score must not lose one of many subjects.
    may_be_subjects = use != "train" and not any(certain)
    unnamed = sum(not own for own in hints) if may_be_subjects else 0

    def likely(own: list[_Hint]) -> Split | None:
        own = [hint for hint in own if not (may_be_subjects and hint.word == "testing")]
        if unnamed:
            own = [hint for hint in own if unnamed == 1 and hint.is_last and hint.word == "test"]
        # `train_eval_set` is for training, and `test_taking_dev` is not a test.
        own.sort(key=lambda hint: (hint.word != "train", not hint.is_last))
        return own[0].split if own else None

    return [split or likely(own) for split, own in zip(certain, hints, strict=True)]


def _parts(relative: Path) -> tuple[str, ...]:
    return (*relative.parts[:-1], uncompressed_name(relative).stem)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def _telling_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(_SHARD.sub("", name)) if word not in _FILLER)


def _hints(words: tuple[str, ...]) -> list[_Hint]:
    ends = [_Hint(words[0], words[1:], False), _Hint(words[-1], words[:-1], True)] if words else []
    return [hint for hint in ends if hint.word in _SPLIT_NAMES]

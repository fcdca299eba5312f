"""Telling which split each file of a folder belongs to, by its name and the other files' names."""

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
_IGNORED_WORDS = ("of", "set", "data", "split", "part", "shard")


class _Hint(NamedTuple):
    """A split's name as the first or last word of a file's or a folder's name."""

    word: str
    rest: tuple[str, ...]  # the name's other words
    is_last: bool

    @property
    def split(self) -> Split:
        return _SPLIT_NAMES[self.word]


def split_named_in(relative_path: Path) -> Split | None:
    """Judges by one name alone, such as `train/`, `test-00000.parquet` or `zh_dev.jsonl`."""
    for part in _parts(relative_path):
        words = [word for word in _words(part) if word != "of"]
        for word in words[:1] + words[-1:]:
            if word in _SPLIT_NAMES:
                return _SPLIT_NAMES[word]
    return None


def splits_of(relative_paths: Sequence[Path], use: Split) -> list[Split | None]:
    """Returns each file's split, judging all the names together.

    A word surely names a split if it stands alone, or if another name differs only in that word.
    Otherwise it may be part of a subject, as in `software_testing` or `test_taking`.
    """
    names = [[_significant_words(part) for part in _parts(path)] for path in relative_paths]
    hints = [[hint for words in parts for hint in _hints(words)] for parts in names]
    variants: dict[tuple[str, ...], set[Split | None]] = defaultdict(set)
    for parts, file_hints in zip(names, hints, strict=True):
        variants[parts[-1]].add(None)
        for hint in file_hints:
            variants[hint.rest].add(hint.split)

    def certain_split(file_hints: list[_Hint]) -> Split | None:
        alone = [hint for hint in file_hints if not hint.rest]
        paired = [hint for hint in file_hints if len(variants[hint.rest]) > 1]
        return next((hint.split for hint in alone + paired), None)

    certain = [certain_split(file_hints) for file_hints in hints]
    # Training can leave a doubtful file out, but a benchmark must not lose one of its subjects.
    may_be_subjects = use != "train" and not any(certain)
    unnamed = sum(not file_hints for file_hints in hints) if may_be_subjects else 0

    def likely_split(file_hints: list[_Hint]) -> Split | None:
        if may_be_subjects:
            file_hints = [hint for hint in file_hints if hint.word != "testing"]
        if unnamed:  # Only a last word `test` still counts, and only beside one file with no hint.
            file_hints = [h for h in file_hints if unnamed == 1 and h.is_last and h.word == "test"]
        # `train_eval_set` is for training, and `test_taking_dev` is not a test.
        file_hints.sort(key=lambda hint: (hint.word != "train", not hint.is_last))
        return file_hints[0].split if file_hints else None

    return [certain[index] or likely_split(file_hints) for index, file_hints in enumerate(hints)]


def _parts(relative_path: Path) -> tuple[str, ...]:
    return (*relative_path.parts[:-1], uncompressed_name(relative_path).stem)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def _significant_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(_SHARD.sub("", name)) if word not in _IGNORED_WORDS)


def _hints(words: tuple[str, ...]) -> list[_Hint]:
    ends = [_Hint(words[0], words[1:], False), _Hint(words[-1], words[:-1], True)] if words else []
    return [hint for hint in ends if hint.word in _SPLIT_NAMES]

"""What comes with a model's vocabulary: end and pad tokens, sampling defaults, and its own files.

None of it changes the ids of a text. The tokenizer carries it from a base, through runs, to export.
"""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stoker import console, files
from stoker.console import tr
from stoker.data.tokenizer.base import CONFIG_FILE, Tokenizer, token_text
from stoker.data.tokenizer.huggingface import HuggingFaceTokenizer
from stoker.hub import file_of

# Other programs read these in place of tokenizer.json, as llama.cpp's converter does the first.
OWN_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
GENERATION_FILE = "generation_config.json"
_NOT_DEFAULTS = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version")
# Models from before generation_config.json have these in config.json.
_OLD_DEFAULTS = (
    *("do_sample", "temperature", "top_k", "top_p", "typical_p"),
    *("repetition_penalty", "no_repeat_ngram_size"),
)
_note_once = functools.cache(console.note)  # A run opens its base's tokenizer more than once.


def read_belongings(tokenizer: HuggingFaceTokenizer, source: str) -> None:
    """From a folder or a hub name."""
    own = _read_config(source, CONFIG_FILE)
    model, generation = (_read_config(source, name) for name in ("config.json", GENERATION_FILE))
    saved = own.get("stoker_generation", {})
    tokenizer.knows_template = saved.get("knows_template", False)
    tokenizer.own_files = {
        name: path.read_bytes() for name in OWN_FILES if (path := _find(source, name))
    }
    tokenizer.unknown_token = token_text(own.get("unk_token"))

    defaults = generation or {name: model.get(name) for name in _OLD_DEFAULTS}
    defaults = {
        name: value
        for name, value in defaults.items()
        if value is not None and name not in _NOT_DEFAULTS and not name.startswith("_")
    }
    # In an export, generation_config.json is the one that people edit.
    tokenizer.sampling_defaults = defaults if generation else saved.get("sampling", defaults)

    own_end = tokenizer.backend.token_to_id(token_text(own.get("eos_token")) or tokenizer.end_token)
    written = (config.get("eos_token_id") for config in (generation, model))
    ends = [end for each in written for end in _end_ids(tokenizer, each, own_end, source)]
    ends = ends or saved.get("end_ids", [])
    if own_end is not None and own_end != tokenizer.end_id:  # A setting has named another.
        ends.append(own_end)
    tokenizer.base_end_ids = list(dict.fromkeys(ends))

    if "stoker_version" in own:  # Its other files name the end token where there is no pad token.
        tokenizer.pad_token = saved.get("pad_token")
    else:
        pad_ids = _in_vocabulary(tokenizer, (c.get("pad_token_id") for c in (generation, model)))
        pads = [token_text(own.get("pad_token")), *map(tokenizer.backend.id_to_token, pad_ids)]
        tokenizer.pad_token = next(filter(None, pads), None)


def _read_config(source: str, name: str) -> dict[str, Any]:
    return files.read_json(path) if (path := _find(source, name)) else {}


def _find(source: str, name: str) -> Path | None:
    if Path(source).is_dir():
        return path if (path := Path(source, name)).is_file() else None
    return Path(found) if (found := file_of(source, name)) else None


def _end_ids(
    tokenizer: HuggingFaceTokenizer, written: Any, own_end: int | None, source: str
) -> list[int]:
    """An ordinary token counts only beside the end token. Alone, it is a class's default id."""
    listed = written if isinstance(written, list) else [] if written is None else [written]
    ids = _in_vocabulary(tokenizer, listed)
    if own_end not in ids:
        special = {tokenizer.end_id, *tokenizer.backend.get_added_tokens_decoder()}
        ids = [each for each in ids if each in special]
    if left_out := [each for each in listed if each not in ids]:
        _note_once(
            tr(
                f"{source} has eos_token_id {left_out[0]!r}, which is no special token of its "
                "tokenizer. Generation does not stop there.",
                f"{source} 的 eos_token_id {left_out[0]!r} 不是其分词器的特殊 token，"
                "生成不会在那里停止。",
            )
        )
    return ids


def _in_vocabulary(tokenizer: Tokenizer, ids: Iterable[Any]) -> list[int]:
    return [each for each in ids if isinstance(each, int) and 0 <= each < tokenizer.vocab_size]

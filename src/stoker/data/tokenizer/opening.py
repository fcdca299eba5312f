"""Opening a tokenizer from a name or a folder, with the settings that its model came with.

Those settings are the end and pad tokens and the sampling defaults. They change no ids. The
tokenizer carries them from the base model, through runs, to the export.
"""

import functools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker import console, files
from stoker.config.settings import TokenizerSettings
from stoker.data.tokenizer import huggingface, modelscope, pangu
from stoker.data.tokenizer.base import (
    CONFIG_FILE,
    TOKENIZER_VERSION,
    PromptFormat,
    Tokenizer,
    merge_templates,
    read_saved_templates,
    token_text,
)
from stoker.data.tokenizer.huggingface import HuggingFaceTokenizer
from stoker.data.tokenizer.modelscope import is_modelscope_folder
from stoker.data.tokenizer.round_trip import require_round_trip
from stoker.errors import StokerError, require_version
from stoker.hub import file_of
from stoker.i18n import Message, tr

_SAVED_FILES = {pangu.KIND: pangu.SAVED_FILE, modelscope.KIND: modelscope.SAVED_FILE}
ADDING_A_VOCABULARY = Message(
    "Copy PanGu's vocab.model, or GPT-2's vocab.json and merges.txt, into the model's folder; "
    "or run `stoker import` again with --tokenizer.path, and for GPT-2 --tokenizer.merges."
)

# Other programs read these in place of tokenizer.json, as llama.cpp's converter does the first.
VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
GENERATION_FILE = "generation_config.json"
_NOT_DEFAULTS = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version")
# Models from before generation_config.json have these in config.json.
_OLD_DEFAULTS = (
    *("do_sample", "temperature", "top_k", "top_p", "typical_p"),
    *("repetition_penalty", "no_repeat_ngram_size"),
)
_note_once = functools.cache(console.note)  # A run opens the same tokenizer more than once.


def open_tokenizer(name: str | Path, settings: TokenizerSettings | None = None) -> Tokenizer:
    """Opens a file, a PanGu prefix, a folder, a run or a hub name.

    `settings` may choose its start and end tokens, and names the merges for GPT-2's vocab.json.
    """
    settings = settings or TokenizerSettings()
    path = _locate(name)
    folder = path.parent if path.is_file() else path
    config = _config_in(folder)
    tokenizer = _open(name, path, config, settings)
    if settings.add_tokens and not isinstance(tokenizer, HuggingFaceTokenizer):
        raise StokerError("tokenizer.add_tokens needs a tokenizer in Hugging Face's format.")
    # A lone file may lie among those of another model.
    if isinstance(tokenizer, HuggingFaceTokenizer) and (config or not path.is_file()):
        _read_model_settings(tokenizer, str(folder if path.exists() else name))
    if "stoker_version" in config:
        tokenizer.named_templates = read_saved_templates(folder, config.get("chat_template"))
        tokenizer.chat_template = merge_templates(tokenizer.named_templates)
        tokenizer.use(PromptFormat(**config.get("stoker_prompting", {})))
    return tokenizer


def _open(
    name: str | Path, path: Path, config: dict[str, Any], settings: TokenizerSettings
) -> Tokenizer:
    if vocabulary := _modelscope_vocabulary(path):
        return modelscope.open_modelscope_tokenizer(vocabulary, settings)
    kind = config.get("stoker_kind", "")
    if path.is_dir() and "stoker_version" in config:
        path /= _SAVED_FILES.get(kind, "tokenizer.json")
        settings = replace(settings, merges=None)
    elif path.is_dir() and not config and (bare := _bare_vocabulary(path)):
        path, settings = bare[0], replace(settings, merges=bare[1])
    if path.suffix == ".model" and kind != pangu.KIND:
        config = {}  # The config describes another tokenizer in the same folder.

    start = settings.start_token or token_text(config.get("bos_token"))
    end = settings.end_token or token_text(config.get("eos_token"))
    saved_add_start = config.get("stoker_add_start", False)
    add_start = saved_add_start if settings.add_start is None else settings.add_start
    if path.suffix == ".model":
        return pangu.PanguTokenizer(path, end, start, add_start)
    if path.name == modelscope.SAVED_FILE:
        return modelscope.JiebaBpeTokenizer(path, end, start, add_start)
    templates: dict[str, str] = {}
    prompting = PromptFormat()
    if path.is_file() and settings.merges:
        backend = huggingface.read_gpt2_backend(path, Path(settings.merges).expanduser())
    elif path.is_file() or "stoker_version" in config:
        backend = huggingface.read_json_backend(path)
    else:
        pretrained = huggingface.read_pretrained(str(path if path.exists() else name))
        backend, templates = pretrained.backend, pretrained.chat_templates
        prompting = PromptFormat(**pretrained.prompting)
        start = settings.start_token or pretrained.start_token
        end = settings.end_token or pretrained.end_token
        add_start = pretrained.adds_start if settings.add_start is None else settings.add_start
    end = end or huggingface.guess_end_token(backend, name)
    if "stoker_version" not in config:  # A run's own tokenizer must always open.
        require_round_trip(backend, name)
    huggingface.add_tokens(backend, settings.add_tokens or ())
    tokenizer = HuggingFaceTokenizer(backend, end, start, add_start)
    tokenizer.named_templates, tokenizer.chat_template = templates, merge_templates(templates)
    tokenizer.use(prompting)
    return tokenizer


def holds_tokenizer(folder: Path) -> bool:
    names = ("tokenizer", "tokenizer.json", "tokenizer.model", CONFIG_FILE)
    return any((folder / name).exists() for name in names) or bool(_bare_vocabulary(folder))


def _locate(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if not path.is_file() and (pieces := Path(f"{path}.model")).is_file():
        return pieces
    local = path.suffix in (".json", ".model") or str(name).startswith(("/", ".", "~"))
    if local and not path.exists():
        raise StokerError("There is no tokenizer at {name}: the path does not exist.", name=name)
    return path / "tokenizer" if (path / "tokenizer").is_dir() else path


def _modelscope_vocabulary(path: Path) -> Path | None:
    """Only the folder, and not GPT-3's tokenizer.json, shows that jieba must split the words."""
    folder = path.parent if path.is_file() else path
    if not is_modelscope_folder(folder):
        return None
    vocabulary = modelscope.vocabulary_file(folder)
    return vocabulary if path in (folder, vocabulary) else None


def _config_in(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG_FILE
    config = files.read_json(path) if path.is_file() else {}
    if "stoker_version" in config:
        require_version(config["stoker_version"], TOKENIZER_VERSION, path)
    return config


def _bare_vocabulary(folder: Path) -> tuple[Path, str | None] | None:
    """Finds the vocabulary and merges files that Megatron takes, if there is one set."""
    if any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model")):
        return None
    pieces, vocab, merges = (
        list(folder.glob(pattern)) for pattern in ("*.model", "*vocab.json", "*merges.txt")
    )
    if len(pieces) == 1:
        return pieces[0], None
    return (vocab[0], str(merges[0])) if len(vocab) == len(merges) == 1 else None


def _read_model_settings(tokenizer: HuggingFaceTokenizer, source: str) -> None:
    """Gives the tokenizer its model's end tokens, pad token and sampling defaults."""
    tokenizer_config = _read_config(source, CONFIG_FILE)
    model, generation = (_read_config(source, name) for name in ("config.json", GENERATION_FILE))
    saved = tokenizer_config.get("stoker_generation", {})
    tokenizer.knows_template = saved.get("knows_template", False)
    tokenizer.vocabulary_files = {
        name: path.read_bytes() for name in VOCABULARY_FILES if (path := _find(source, name))
    }
    tokenizer.unknown_token = token_text(tokenizer_config.get("unk_token"))

    defaults = generation or {name: model.get(name) for name in _OLD_DEFAULTS}
    defaults = {
        name: value
        for name, value in defaults.items()
        if value is not None and name not in _NOT_DEFAULTS and not name.startswith("_")
    }
    # In an export, generation_config.json is the one that people edit.
    tokenizer.sampling_defaults = defaults if generation else saved.get("sampling", defaults)

    eos_token = token_text(tokenizer_config.get("eos_token")) or tokenizer.end_token
    eos_id = tokenizer.backend.token_to_id(eos_token)
    eos_entries = (config.get("eos_token_id") for config in (generation, model))
    ends = [end for entry in eos_entries for end in _end_ids(tokenizer, entry, eos_id, source)]
    ends = ends or saved.get("end_ids", [])
    if eos_id not in (None, tokenizer.end_id):  # `tokenizer.end_token` has replaced the model's.
        ends.append(eos_id)
    tokenizer.base_end_ids = list(dict.fromkeys(ends))

    if "stoker_version" in tokenizer_config:
        # Stoker's top-level `pad_token` falls back on the end token, so it cannot say "none".
        tokenizer.pad_token = saved.get("pad_token")
    else:
        pad_ids = (config.get("pad_token_id") for config in (generation, model))
        by_id = map(tokenizer.backend.id_to_token, _in_vocabulary(tokenizer, pad_ids))
        pads = token_text(tokenizer_config.get("pad_token")), *by_id
        tokenizer.pad_token = next(filter(None, pads), None)


def _read_config(source: str, name: str) -> dict[str, Any]:
    return files.read_json(path) if (path := _find(source, name)) else {}


def _find(source: str, name: str) -> Path | None:
    if Path(source).is_dir():
        return path if (path := Path(source, name)).is_file() else None
    return Path(cached) if (cached := file_of(source, name)) else None


def _end_ids(
    tokenizer: HuggingFaceTokenizer, entry: Any, eos_id: int | None, source: str
) -> list[int]:
    """Reads an `eos_token_id` entry.

    An ordinary token's id counts only if the entry also lists `eos_id`, the tokenizer's end token.
    Otherwise it is just a config class's default.
    """
    listed = entry if isinstance(entry, list) else [] if entry is None else [entry]
    ids = _in_vocabulary(tokenizer, listed)
    if eos_id not in ids:
        special = {tokenizer.end_id, *tokenizer.backend.get_added_tokens_decoder()}
        ids = [token_id for token_id in ids if token_id in special]
    if ignored := [token_id for token_id in listed if token_id not in ids]:
        _note_once(
            tr(
                "{source} has eos_token_id {token_id!r}, which is not a special token of its "
                "tokenizer. Generation does not stop there.",
                source=source,
                token_id=ignored[0],
            )
        )
    return ids


def _in_vocabulary(tokenizer: Tokenizer, ids: Iterable[Any]) -> list[int]:
    return [value for value in ids if isinstance(value, int) and 0 <= value < tokenizer.vocab_size]

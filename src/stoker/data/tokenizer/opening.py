"""Telling from a name or a folder's files which tokenizer is meant."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker import files
from stoker.config.settings import TokenizerSettings
from stoker.convert.modelscope_folder import is_modelscope_folder
from stoker.data.tokenizer import huggingface, modelscope, pangu
from stoker.data.tokenizer.base import (
    CONFIG_FILE,
    TOKENIZER_VERSION,
    Prompting,
    Tokenizer,
    token_text,
)
from stoker.data.tokenizer.belongings import read_belongings
from stoker.data.tokenizer.named_templates import as_one, read_saved
from stoker.data.tokenizer.round_trip import require_round_trip
from stoker.errors import StokerError, require_version

_SAVED_FILES = {pangu.KIND: pangu.SAVED_FILE, modelscope.KIND: modelscope.SAVED_FILE}
ADDING_A_VOCABULARY = (
    "Copy PanGu's vocab.model, or GPT-2's vocab.json and merges.txt, into the model's folder; "
    "or run `stoker import` again with --tokenizer.path, and for GPT-2 --tokenizer.merges."
)


def open_tokenizer(name: str | Path, settings: TokenizerSettings | None = None) -> Tokenizer:
    """From a file, a PanGu prefix, a folder, a run or a hub name.

    `settings` may rename its tokens, and names the merges when the file is GPT-2's vocab.json.
    """
    settings = settings or TokenizerSettings()
    path = _locate(name)
    folder = path.parent if path.is_file() else path
    config = _config_in(folder)
    tokenizer = _open(name, path, config, settings)
    if settings.add_tokens and not isinstance(tokenizer, huggingface.HuggingFaceTokenizer):
        raise StokerError("tokenizer.add_tokens needs a tokenizer in Hugging Face's format.")
    # A lone file may lie among those of another model.
    if isinstance(tokenizer, huggingface.HuggingFaceTokenizer) and (config or not path.is_file()):
        read_belongings(tokenizer, str(folder if path.exists() else name))
    if "stoker_version" in config:
        tokenizer.named_templates = read_saved(folder, config.get("chat_template"))
        tokenizer.chat_template = as_one(tokenizer.named_templates)
        tokenizer.use(Prompting(**config.get("stoker_prompting", {})))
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
        config = {}  # It describes another tokenizer in the same folder.

    start = settings.start_token or token_text(config.get("bos_token"))
    end = settings.end_token or token_text(config.get("eos_token"))
    add_start = (
        config.get("stoker_add_start", False) if settings.add_start is None else settings.add_start
    )
    if path.suffix == ".model":
        return pangu.PanguTokenizer(path, end, start, add_start)
    if path.name == modelscope.SAVED_FILE:
        return modelscope.JiebaBpeTokenizer(path, end, start, add_start)
    templates: dict[str, str] = {}
    prompting = Prompting()
    if path.is_file() and settings.merges:
        backend = huggingface.read_gpt2_backend(path, Path(settings.merges).expanduser())
    elif path.is_file() or "stoker_version" in config:
        backend = huggingface.read_json_backend(path)
    else:
        found = huggingface.read_pretrained(str(path if path.exists() else name))
        backend, templates, prompting = (
            found.backend,
            found.chat_templates,
            Prompting(**found.prompting),
        )
        start, end = (
            settings.start_token or found.start_token,
            settings.end_token or found.end_token,
        )
        add_start = found.adds_start if settings.add_start is None else settings.add_start
    end = end or huggingface.usual_end_token(backend, name)
    if "stoker_version" not in config:  # What a run has trained with must go on opening.
        require_round_trip(backend, name)
    huggingface.add_tokens(backend, settings.add_tokens or ())
    tokenizer = huggingface.HuggingFaceTokenizer(backend, end, start, add_start)
    tokenizer.named_templates, tokenizer.chat_template = templates, as_one(templates)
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
        raise StokerError(f"There is no tokenizer at {name}: the path does not exist.")
    return path / "tokenizer" if (path / "tokenizer").is_dir() else path


def _modelscope_vocabulary(path: Path) -> Path | None:
    """Nothing in its tokenizer.json says that jieba comes first; only the folder around it does."""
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
    """The vocabulary and merges files that Megatron would be given, if the folder has one set."""
    if any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model")):
        return None
    pieces, vocab, merges = (
        list(folder.glob(pattern)) for pattern in ("*.model", "*vocab.json", "*merges.txt")
    )
    if len(pieces) == 1:
        return pieces[0], None
    return (vocab[0], str(merges[0])) if len(vocab) == len(merges) == 1 else None

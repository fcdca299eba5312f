"""ModelScope's GPT-3: recognising its folders, and opening its tokenizers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders

from stoker import files
from stoker.config.settings import TokenizerSettings
from stoker.data.tokenizer.base import Tokenizer
from stoker.data.tokenizer.huggingface import HuggingFaceTokenizer, read_json_backend
from stoker.data.tokenizer.pangu import optional_library, split_words
from stoker.errors import StokerError

KIND = "jieba_bpe"
# Under the name tokenizer.json, other programs would load it and silently encode without jieba.
SAVED_FILE = "jieba_bpe.json"
END_TOKEN = "<sep>"  # The vocabulary has <|endoftext|> too, but fine-tuning does not use it.
_SPACE_BEFORE_CHINESE = r" (?=[\p{Han}\x{3000}-\x{303F}\x{FF00}-\x{FFEF}])"

MODEL_TYPE = "gpt3"
CONFIG, CONFIGURATION = "config.json", "configuration.json"  # the model's, and the framework's
SINGLE_FILE = "pytorch_model.bin"


class JiebaBpeTokenizer(Tokenizer):
    """jieba finds the words, and each is encoded alone, so no id depends on its context."""

    def __init__(
        self,
        path: Path,
        end_token: str | None = None,
        start_token: str | None = None,
        add_start: bool = False,
    ) -> None:
        optional_library("jieba")
        backend = _with_plain_white_space(read_json_backend(path))
        if backend.num_special_tokens_to_add(False):
            raise StokerError(
                "The post_processor of {path} adds tokens to every text, which Stoker cannot "
                "reproduce.",
                path=path,
            )
        self._description = backend.to_str()
        end_token = end_token or END_TOKEN
        self._pieces = HuggingFaceTokenizer(backend, end_token)
        super().__init__(self._pieces.vocab_size, end_token, start_token, add_start)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._pieces.backend.encode_batch_fast(
            [split_words(text) for text in texts], is_pretokenized=True, add_special_tokens=False
        )
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._pieces.decode(ids)

    def _id_of(self, token: str) -> int | None:
        return self._pieces.backend.token_to_id(token)

    def _special_tokens(self) -> list[str]:
        added = self._pieces.backend.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special]

    def _count_bytes(self) -> np.ndarray:
        return self._pieces.token_bytes

    def _rules(self) -> list[Any]:
        return [KIND, self._pieces.fingerprint]

    def _save_vocabulary(self, folder: Path) -> dict[str, Any]:
        files.write_text(folder / SAVED_FILE, self._description)
        return {"stoker_kind": KIND}


def vocabulary_file(folder: Path) -> Path:
    """Returns the file in which a ModelScope folder keeps its vocabulary."""
    return folder / ("tokenizer.json" if is_sharded(folder) else "vocab.txt")


def open_modelscope_tokenizer(path: Path, settings: TokenizerSettings) -> Tokenizer:
    """`path` is a `vocabulary_file`."""
    if not path.is_file():
        raise StokerError("There is no tokenizer at {path}: the path does not exist.", path=path)
    if path.suffix == ".json":
        start, add_start = settings.start_token, bool(settings.add_start)
        return JiebaBpeTokenizer(path, settings.end_token, start, add_start)
    start, end = settings.start_token or "[CLS]", settings.end_token or "[SEP]"
    return HuggingFaceTokenizer(_bert_backend(path), end, start, settings.add_start is not False)


def _with_plain_white_space(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A line break is text, and must keep its id where the file lists it as a special token."""
    description = json.loads(backend.to_str())
    for token in description["added_tokens"]:
        token["special"] &= not token["content"].isspace()
    return tokenizers.Tokenizer.from_str(json.dumps(description))


def _bert_backend(path: Path) -> tokenizers.Tokenizer:
    from transformers import BertTokenizer

    try:
        backend = BertTokenizer.from_pretrained(str(path.parent)).backend_tokenizer
    except Exception as error:  # File and conversion errors share no base class.
        raise StokerError(
            "{path} could not be read as BERT's vocabulary: {error}", path=path, error=error
        ) from None
    # WordPiece takes each Chinese character for a word, and would write spaces between them.
    joined = decoders.Replace(tokenizers.Regex(_SPACE_BEFORE_CHINESE), "")
    backend.decoder = decoders.Sequence([backend.decoder, joined])
    return backend


def is_modelscope_folder(path: Path) -> bool:
    """Returns False for the Hugging Face models on ModelScope's hub."""
    if MODEL_TYPE in model_types(path):
        return True
    return (path / CONFIGURATION).is_file() and shard_path(path, 0).is_file()


def model_types(folder: Path) -> list[Any]:
    """Returns the model's type as each of the two config files names it, if it does."""
    model = _read_or_empty(folder / CONFIGURATION).get("model")
    named = model.get("type") if isinstance(model, dict) else None
    return [name for name in (named, _read_or_empty(folder / CONFIG).get("model_type")) if name]


def is_sharded(folder: Path) -> bool:
    """Returns True for the sizes from 1.3B up, even if they have only one shard."""
    has_shard_folder = shard_path(folder, 0).parent.is_dir()
    return has_shard_folder or "megatron" in _read_or_empty(folder / CONFIGURATION)


def shard_path(folder: Path, rank: int) -> Path:
    return folder / "model" / f"mp_rank_{rank:02}_model_states.pt"


def _read_or_empty(path: Path) -> dict[str, Any]:
    try:
        return files.read_json(path)
    except (OSError, StokerError):  # Whoever needs the file reports what is wrong with it.
        return {}

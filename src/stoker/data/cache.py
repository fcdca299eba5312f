"""Tokenizers and stores that are made once, and shared by the runs beside them."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from stoker import console, files
from stoker.config.settings import TokenizerSettings
from stoker.console import tr
from stoker.data.examples.building import ExampleBuilder
from stoker.data.examples.store import EXAMPLES_VERSION, ExampleStore, write_examples
from stoker.data.pretrain.documents import Documents
from stoker.data.pretrain.framing import Framing
from stoker.data.pretrain.prepare import require_space_for, write_store
from stoker.data.pretrain.store import STORE_VERSION, Store, is_ours, store_file
from stoker.data.tokenizer import Tokenizer, open_tokenizer
from stoker.data.tokenizer.bpe import WORDS, train_bpe
from stoker.errors import StokerError

Opened = TypeVar("Opened")
_BACKUP_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# Stoker can make all of this again.\n"
# Every other setting of the data is in the key of examples, so that a new one cannot be forgotten.
_NOT_IN_EXAMPLES = (
    *("path", "eval_path", "cache", "weights", "split", "split_rounding"),  # which files, and where
    *("pack", "isolate_documents", "reset_positions", "mask_after_end"),  # how batches are made
    *("format", "separator"),  # The tokenizer's `prompting` has these.
)


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of_run(cls, run: Path, named: str | None) -> "Cache":
        return cls(Path(named).expanduser() if named else run.resolve().parent / "stoker-cache")

    def tokenizer(self, corpora: Sequence[Documents], settings: TokenizerSettings) -> Tokenizer:
        path = self.folder / f"tokenizer-{_key(corpora, [asdict(settings), WORDS])}"
        with self._entry(path):
            if not path.is_dir():
                label = tr("Sampling", "正在采样")
                texts = itertools.chain.from_iterable(corpus.read(label) for corpus in corpora)
                tokenizer = train_bpe(texts, settings)
                with files.building_folder(path) as folder:
                    tokenizer.save(folder)
        return open_tokenizer(path)

    def store(self, documents: Documents, tokenizer: Tokenizer) -> Store:
        framing = Framing(tokenizer, documents.settings.reader_version)
        recipe = [tokenizer.cache_key(), *framing.recipe()]
        prefix = self.folder / f"store-{_key([documents], recipe)}"
        with self._entry(prefix):
            # Without its JSON file a store would still open, but with another validation split.
            if is_ours(prefix) and (cached := _whole(Store, prefix)) is not None:
                return cached
            require_space_for(documents, prefix, "move the cache: --data.cache, or for eval TMPDIR")
            return write_store(documents, tokenizer, prefix)

    def examples(self, builder: ExampleBuilder) -> ExampleStore:
        data, tokenizer = builder.data, builder.encoder.tokenizer
        template = builder.encoder.template.full_source
        framing = [
            asdict(tokenizer.prompting),
            template,
            tokenizer.start_token,
            builder.encoder.template.stop_ids,
        ]
        framing += [{k: v for k, v in asdict(data).items() if k not in _NOT_IN_EXAMPLES}]
        recipe = [EXAMPLES_VERSION, tokenizer.cache_key(), *framing, *builder.recipe()]
        prefix = self.folder / f"examples-{_key([Documents(builder.files, data)], recipe)}"
        with self._entry(prefix):
            if (cached := _whole(ExampleStore, prefix)) is not None:
                return cached
            return write_examples(builder, prefix)

    def _create(self) -> None:
        if not self.folder.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / "CACHEDIR.TAG").write_text(_BACKUP_TAG)

    @contextlib.contextmanager
    def _entry(self, path: Path) -> Iterator[None]:
        self._create()
        with files.locked(
            path.with_name(f".{path.name}.lock"),
            when_held=lambda: console.note(
                tr(
                    f"Waiting for another process that prepares {path}.",
                    f"另一个进程正在准备 {path}，等待它完成。",
                )
            ),
        ):
            yield


def _whole(kind: Callable[[Path], Opened], prefix: Path) -> Opened | None:
    """None for a store that is absent or damaged."""
    if store_file(prefix, "idx").exists():
        try:
            return kind(prefix)
        except (StokerError, FileNotFoundError):
            console.note(
                tr(
                    f"The cached store {prefix} is damaged; making it again.",
                    f"缓存的数据 {prefix} 已损坏，正在重新生成。",
                )
            )
    return None


def _key(corpora: Sequence[Documents], recipe: object) -> str:
    """A cache key from file metadata. The ctime catches edits that preserve the mtime."""
    parts: list[object] = [STORE_VERSION, recipe]
    for corpus in corpora:
        data = corpus.settings
        parts += [data.text, data.encoding, data.file_format, data.skip_broken, data.reader_version]
        for file in corpus.files:
            stat = file.stat()
            parts += [str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]

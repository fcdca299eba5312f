"""From the paths that a user gives to the files that they mean."""

import contextlib
import glob
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stoker import console, hub
from stoker.config.settings import DataSettings
from stoker.console import Text, tr
from stoker.data.account import describe_files, show_line
from stoker.data.pretrain.store import is_ours
from stoker.data.readers import (
    DECOMPRESSORS,
    READERS,
    Columns,
    is_plain_text,
    read_records,
    require_reader,
    suffix_of,
    uncompressed_name,
)
from stoker.data.splits import Split, split_named_in, splits_of
from stoker.errors import StokerError
from stoker.output_marks import MANIFEST

PREDICTIONS = ".predictions.jsonl"
METRICS = "metrics.jsonl"
MOST_MANIFEST_BYTES = 1 << 20
# A folder that holds all of one of these is a cache, a tokenizer, a model or a run, and no corpus.
_NOT_A_CORPUS = [
    ("CACHEDIR.TAG",),
    ("tokenizer_config.json",),
    *((METRICS, name) for name in ("config.yaml", "events.jsonl", "checkpoints")),
]
# A data set's card and licence, and what `datasets` writes beside the rows.
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog|dataset_card)([._-][\w-]{2,5})?(\.md|\.txt)?"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow",
    re.IGNORECASE,
)
# For each use, the splits that serve it, best first.
_PREFERRED: dict[Split, list[Split]] = {
    "train": ["train"],
    "validation": ["validation", "test"],
    "test": ["test", "validation"],
}
CARD = Text("about the data set", "数据集的说明文件")
OTHER_FORMAT = Text("other format; see data.file_format", "其他格式，见 data.file_format")
HIDDEN = Text("hidden", "隐藏文件")
NOT_DATA = Text("a run, model, cache or log", "训练输出、模型、缓存或日志")
TWIN = Text("compressed twin of a file that is read", "已读取文件的压缩副本")
IN_EVAL_PATH = Text("in data.eval_path", "属于 data.eval_path")
NO_COLUMNS = Text("plain text among tables", "表格文件之外的纯文本")
OTHER_SPLIT: dict[Split | None, Text] = {
    "train": Text("train split", "训练集"),
    "validation": Text("validation split", "验证集"),
    "test": Text("test split", "测试集"),
    None: Text("of no split", "不属于任何划分"),
}


@dataclass
class Found:
    """Every file that the paths lead to is in one of these."""

    files: list[Path] = field(default_factory=list)
    validation: list[Path] = field(default_factory=list)  # a folder's own validation split
    left_out: dict[Text, list[Path]] = field(default_factory=dict)
    named_oddly: list[Path] = field(default_factory=list)  # read only because they were named

    def leave_out(self, files: Sequence[Path], reason: Text) -> list[Path]:
        """Returns the files that are still read."""
        if files:
            self.left_out.setdefault(reason, []).extend(files)
        gone = set(files)
        self.files = [file for file in self.files if file not in gone]
        return self.files

    def show(self, use: Split) -> "Found":
        label = tr("Eval", "验证") if use == "validation" else tr("Files", "文件")
        show_line(label, describe_files(self.files))
        if self.validation:
            show_line("", tr("to validate on: ", "用于验证：") + describe_files(self.validation))
        for reason, files in self.left_out.items():
            why = tr(f"left out, {reason}: ", f"未读取，{reason.zh}：")
            show_line("", why + describe_files(list(dict.fromkeys(files))))
        if self.named_oddly:
            names = describe_files(self.named_oddly)
            console.note(
                tr(
                    f"Training on {names}, as named. Name the folder to leave such files out.",
                    f"{names} 是直接指定的，因此会用于训练。若指定文件夹，这类文件会被排除。",
                )
            )
        return self


def store_prefix(path: str) -> Path | None:
    """The prefix of the prepared store that `path` names, with or without an extension."""
    prefix = Path(path.removesuffix(".bin").removesuffix(".idx")).expanduser()
    if not Path(f"{prefix}.idx").is_file():
        return None
    if path.endswith((".bin", ".idx")) or not prefix.exists():
        return prefix
    if prefix.is_file() or path.endswith("/"):
        return None
    console.note(
        tr(
            f"{path} names both a store and a folder. Reading the store; {path}/ is the folder.",
            f"{path} 既是预处理好的数据，也是文件夹。这里读取前者；要读文件夹，请写 {path}/。",
        )
    )
    return prefix


def require_paths(paths: Sequence[str] | None) -> Sequence[str]:
    if not paths:
        raise StokerError("No data is given. Name files, folders or globs with --data.path.")
    return paths


def find_files(patterns: Sequence[str], data: DataSettings, use: Split = "train") -> Found:
    """Each readable file once, in the order of the patterns and by name within each.

    A file that is named itself is always read. Folders and globs give only the split for `use`.
    """
    found, named = Found(), []
    for pattern in patterns:
        part = _files_of(pattern, data, use)
        found.files += part.files
        found.validation += part.validation
        for reason, files in part.left_out.items():
            found.left_out.setdefault(reason, []).extend(files)
        named += [file for file in part.files if file == Path(pattern).expanduser()]
    found.files = list({file.resolve(): file for file in found.files}.values())
    if data.reader_version == 1:
        return found
    both = list(dict.fromkeys([*found.files, *found.validation]))
    first_of = {uncompressed_name(file): file for file in sorted(both, reverse=True)}
    twins = [file for file in both if first_of[uncompressed_name(file)] != file]
    taken = {*found.leave_out(twins, TWIN), *twins}
    found.validation = [file for file in dict.fromkeys(found.validation) if file not in taken]
    if use == "train" and (data.eval_path or data.split):
        found.leave_out(found.validation, OTHER_SPLIT["validation"])
        found.validation = []
    if use == "train" and data.reader_version >= 3:
        held_out = _evaluation_files(data, patterns) - {file.resolve() for file in named}
        overlap = [file for file in found.files if file.resolve() in held_out]
        if len(overlap) < len(found.files):
            found.leave_out(overlap, IN_EVAL_PATH)
    for file in (*found.files, *found.validation):  # Not only after the others are tokenised.
        require_reader(file, data)
    if use == "train" and len(found.files) > 1:  # The shell may have expanded `folder/*`.
        is_test = {file: split_named_in(Path(file.name)) == "test" for file in named}
        found.named_oddly = [f for f in named if is_test[f] or _ABOUT_THE_DATA.fullmatch(f.name)]
    return found


def _evaluation_files(data: DataSettings, training: Sequence[str]) -> set[Path]:
    """Those of `data.eval_path`, which a folder or glob of training data may also hold."""
    patterns = [pattern for pattern in data.eval_path or () if pattern not in training]
    local = (pattern for pattern in patterns if exists(pattern) and not store_prefix(pattern))
    return {
        file.resolve() for pattern in local for file in _files_of(pattern, data, "validation").files
    }


def find_tables(patterns: Sequence[str], data: DataSettings, use: Split = "train") -> Found:
    """As `find_files`, but leaves out plain text files if there are others."""
    found = find_files(patterns, data, use)
    texts = [file for file in found.files if is_plain_text(file, data)]
    if len(texts) < len(found.files):
        found.leave_out(texts, NO_COLUMNS)
        found.validation = [file for file in found.validation if not is_plain_text(file, data)]
    return found


def exists(pattern: str) -> bool:
    path = Path(pattern).expanduser()
    return path.exists() or Path(f"{path}.idx").exists() or bool(_glob(str(path), _Walk()))


def _files_of(pattern: str, data: DataSettings, use: Split) -> Found:
    path = Path(pattern).expanduser()
    is_file_name = len(path.parts) == 2 and suffix_of(path) in READERS
    if not exists(pattern) and hub.may_be_data_set(pattern) and not is_file_name:
        path = Path(hub.download_data_set(pattern))
    walk = _Walk(data.reader_version)
    matches = [path] if path.exists() else _glob(str(path), walk)
    if not matches:
        raise StokerError(f"No file, folder or prepared store matches {pattern}.")
    found = Found([file for match in matches for file in walk.files_under(match)])
    found.left_out = walk.left_out
    chooses = data.reader_version > 1 and not path.is_file()
    cards = [file for file in found.files if chooses and _ABOUT_THE_DATA.fullmatch(file.name)]
    if len(cards) < len(found.files):
        found.leave_out(cards, CARD)
    if not found.leave_out(_of_other_formats(found.files, data), OTHER_FORMAT):
        other = "".join(
            f" It has {file.name}." for file in found.left_out.get(OTHER_FORMAT, [])[:1]
        )
        raise StokerError(
            f"{pattern} is not, and does not hold, a file that Stoker reads.{other} The formats "
            f"are {', '.join(READERS)}, each also as {', '.join(DECOMPRESSORS)}. If it is one of "
            "them under another name, give --data.file_format."
        )
    if chooses:
        _choose_split(found, path, use, data)
    return found


def _of_other_formats(files: Sequence[Path], data: DataSettings) -> list[Path]:
    if data.file_format:
        return []
    if data.reader_version == 1:
        known = READERS.keys() - {".arrow"}
        return [f for f in files if Path(f.name.lower().removesuffix(".gz")).suffix not in known]
    # Beside tables, a file with no suffix is a checksum or a Makefile, and no corpus.
    tables = (
        file for file in files if suffix_of(file) in READERS and not is_plain_text(file, data)
    )
    known = READERS.keys() | (set() if any(tables) else {""})
    return [file for file in files if suffix_of(file) not in known]


def _choose_split(found: Found, path: Path, use: Split, data: DataSettings) -> None:
    root = path if path.is_dir() else _fixed_part(str(path))
    relatives = [file.relative_to(root) for file in found.files]
    is_current = data.reader_version >= 3
    named = splits_of(relatives, use) if is_current else map(split_named_in, relatives)
    splits = dict(zip(found.files, named, strict=True))
    chosen = next((split for split in _PREFERRED[use] if split in splits.values()), None)
    # Among articles, a name such as `test-driven.md` is no split unless one is named `train`.
    unnamed = (file for file, split in splits.items() if split is None)
    if use == "train" and not chosen and any(not is_plain_text(file, data) for file in unnamed):
        chosen = "train"
    if chosen is None:
        # A name such as `dev/` or `test-*.parquet` asks for that split.
        is_asked_for = any(
            split_named_in(Path(part, "-")) for part in (root.name, *path.parts[len(root.parts) :])
        )
        if is_current and use == "train" and None not in splits.values() and not is_asked_for:
            raise StokerError(
                f"{path} holds only test and validation files, such as {found.files[0]}, and a "
                "model that is trained on them cannot be scored on them. Give the training split; "
                "or, to train on one of these, name the file itself."
            )
        return
    for split, reason in OTHER_SPLIT.items():
        files = [file for file, own in splits.items() if own == split]
        if use == "train" and split == "validation":
            found.validation = files
            found.files = [file for file in found.files if splits[file] != split]
        elif split != chosen and not (use == "train" and split is None):
            found.leave_out(files, reason)
    if is_current and use == "train" and "train" in splits.values():
        train = next(file for file, split in splits.items() if split == "train")
        unsplit = [file for file in found.files if splits[file] is None]
        found.leave_out(_manifests(unsplit, train, data), CARD)


def _manifests(files: list[Path], train: Path, data: DataSettings) -> list[Path]:
    """Manifests and reports: small JSON objects that name none of the training columns."""
    objects = list(filter(_is_small_json_object, files))
    if not objects or is_plain_text(train, data):
        return []
    any_columns = Columns([()], "", everything=True)
    with contextlib.closing(read_records(train, any_columns, data)) as records:
        names = [name for record in itertools.islice(records, 1) for name in record.values]
    spellings = {json.dumps(name, ensure_ascii=way) for name in names for way in (True, False)}

    def names_a_column(file: Path) -> bool:
        content = file.read_bytes()
        return any(spelling.encode() in content for spelling in spellings)

    return [file for file in objects if names and not names_a_column(file)]


def _is_small_json_object(file: Path) -> bool:
    is_small = file.suffix.lower() == ".json" and file.stat().st_size <= MOST_MANIFEST_BYTES
    return is_small and file.read_bytes().lstrip().startswith(b"{")


def _fixed_part(pattern: str) -> Path:
    return Path(*itertools.takewhile(lambda part: not glob.has_magic(part), Path(pattern).parts))


class _Walk:
    """Passes over what is no data, since runs, caches and stores may lie beside a corpus."""

    def __init__(self, reader_version: int = 3) -> None:
        self.is_current = reader_version >= 3
        self.left_out: dict[Text, list[Path]] = {}

    def files_under(self, path: Path) -> Iterator[Path]:
        if not path.is_dir():
            yield path
            return
        for parent, folders, names in os.walk(path, followlinks=True):
            folders[:] = [name for name in sorted(folders) if self.takes(Path(parent, name))]
            yield from filter(self.takes, (Path(parent, name) for name in sorted(names)))

    def takes(self, path: Path, is_match: bool = False) -> bool:
        """Otherwise it is listed. `is_match` says that a glob has matched it."""
        is_folder = path.is_dir()
        hidden = (".", "__MACOSX") if is_folder or is_match else (".", "~$")
        if path.name.startswith(hidden):
            reason = HIDDEN
        elif self._is_no_corpus(path) if is_folder else self._is_our_output(path):
            reason = NOT_DATA
        else:
            return True
        if path not in (listed := self.left_out.setdefault(reason, []))[-1:]:
            listed.append(path)
        return False

    def _is_no_corpus(self, folder: Path) -> bool:
        marks = [*_NOT_A_CORPUS, (MANIFEST if self.is_current else METRICS,)]
        return any(all((folder / name).exists() for name in names) for names in marks)

    def _is_our_output(self, file: Path) -> bool:
        describes_a_store = file.suffix == ".json" and is_ours(file.with_suffix(""))
        is_log = self.is_current and file.name == METRICS and _is_a_log(file)
        return describes_a_store or is_log or file.name.endswith(PREDICTIONS)


def _is_a_log(file: Path) -> bool:
    """A corpus may have a file about metrics. Its rows hold prose, and those of a log do not."""
    with file.open("rb") as lines:
        first = lines.readline(1 << 16)
    return not re.search(rb'"text"|:\s*"[^"]*(\s|\\u|[\x80-\xff])[^"]*"\s*[,}]', first)


def _glob(pattern: str, walk: _Walk) -> list[Path]:
    depth = len(_fixed_part(pattern).parts)

    def is_taken(match: Path) -> bool:
        steps = (path for path in (*reversed(match.parents), match) if len(path.parts) > depth)
        return all(walk.takes(path, is_match=True) for path in steps)

    matches = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
    return list(filter(is_taken, matches))

"""The doctor on what a run has left on disk: a log or a checkpoint."""

import math
from pathlib import Path

from stoker.doctor.findings import Diagnosis
from stoker.doctor.rules.logs import diagnose_log
from stoker.errors import StokerError
from stoker.runs.logs import holds_log, read_log, workbook
from stoker.runs.logs.folders import glob_ignoring_case


def examine_file(
    path: Path,
    vocab_size: int | None = None,
    unigram_entropy: float | None = None,
    encoding: str = "utf-8",
) -> Diagnosis:
    """Diagnoses a log or a checkpoint. `vocab_size` and `unigram_entropy` override the log's."""
    try:
        if checkpoints := _checkpoint_files(path):
            from stoker.doctor.rules.checkpoint import diagnose_checkpoint

            return diagnose_checkpoint(checkpoints)
    except OSError as error:
        raise StokerError(
            "{path} cannot be read: {reason}.", path=path, reason=error.strerror or error
        ) from None
    curves = read_log(path, encoding)
    if vocab_size:
        curves.baselines["uniform_loss"] = math.log(vocab_size)
    if unigram_entropy:
        curves.baselines["unigram_entropy"] = unigram_entropy
    diagnosis = diagnose_log(curves)
    diagnosis.context += curves.notes
    return diagnosis


def _checkpoint_files(path: Path) -> list[Path]:
    """Returns the files of the checkpoint at `path`, or none if it may be a log."""
    if (path / ".metadata").is_file():
        return [path / ".metadata"]
    if path.is_dir():
        shards = glob_ignoring_case(path, "*.safetensors")
        shards = shards or glob_ignoring_case(path, "pytorch_model*.bin")
        return shards if shards and not holds_log(path) else []
    if not path.is_file() or workbook.recognises(path):
        return []
    with path.open("rb") as file:
        head = file.read(10)
    is_safetensors = head[5:9] == b"\0\0\0{"  # an 8-byte length, then the JSON header
    is_pickle = head[:1] == b"\x80" and head[1:2] in b"\2\3\4\5" and head[2:4] != b"\0\0"
    return [path] if is_safetensors or is_pickle or head.startswith(b"PK\3\4") else []

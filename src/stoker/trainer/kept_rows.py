"""Rows that were given in memory. They exist nowhere else, so they are kept in the run's folder."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from stoker import files
from stoker.errors import writing_to
from stoker.trainer.run_folder import RunFolder


@contextlib.contextmanager
def keeping_rows(
    run: RunFolder, rows: Mapping[str, Iterable[str]]
) -> Iterator[dict[str, list[str]]]:
    """Yields a path for each setting's JSON lines. Those that the run does not adopt go again."""
    before = set(run.rows.glob("*"))
    try:
        yield {name: [str(_write(run.rows, lines))] for name, lines in rows.items()}
    finally:
        if rows and run.rows.is_dir():
            config = run.config.read_text("utf-8") if run.exists() else ""
            for file in set(run.rows.iterdir()) - before:
                if file.name not in config:
                    file.unlink()
            with contextlib.suppress(OSError):
                run.rows.rmdir()  # if it is empty


def _write(folder: Path, lines: Iterable[str]) -> Path:
    """The file is named by its content, so that the same rows resume the same run."""
    folder.mkdir(exist_ok=True)
    digest, partial = hashlib.sha256(), files.partial_path(folder / "rows")
    with writing_to(folder), partial.open("wb") as file:
        for line in map(str.encode, lines):
            file.write(line)
            digest.update(line)
    path = folder.resolve() / f"rows-{digest.hexdigest()[:20]}.jsonl"
    if path.is_file() and files.checksum(path) == files.checksum(partial):
        partial.unlink()  # The cache knows a file by its times, which a new copy would change.
    else:
        files.publish(partial, path)
    return path

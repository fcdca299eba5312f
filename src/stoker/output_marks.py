"""How an output shows that Stoker wrote it, as which kind, and that it is unedited.

A folder has a manifest with each file's checksum. A text file ends in its checksum, spelled in
spaces and tabs: JSON and HTML ignore those, they travel with the file, and nothing lies beside it.
"""

import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker import files
from stoker.errors import StokerError, require_version, writing_to
from stoker.outputs import Kind, is_stream

MANIFEST, MANIFEST_VERSION = "stoker_export.json", 2
_MARK_BITS = 32
_COPYING_SECONDS = 5


@dataclass(frozen=True)
class TextOutput:
    name: str  # It goes into the checksum, so it never changes.

    @property
    def kind(self) -> Kind:
        return Kind(self.objection)

    def write(self, out: Path, text: str) -> None:
        body = text.removesuffix("\n").encode("utf-8", "backslashreplace")
        if out == Path("/dev/stdout"):  # Opened anew, a redirected one would lose its position.
            sys.stdout.flush()
            sys.stdout.buffer.write(body + b"\n")
            sys.stdout.flush()
            return
        if is_stream(out):
            with writing_to(out), out.open("ab") as stream:
                stream.write(body + b"\n")
            return
        content, target = body + self._mark(body), out.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and not target.stat().st_size:
            _fill(target, content)
        else:
            files.write_bytes(target, content)

    def objection(self, out: Path) -> str | None:
        if out.is_file():
            with out.open("rb") as file:
                file.seek(max(out.stat().st_size - _MARK_BITS - 1, 0))
                mark = file.read()
            # The end comes first, so that a large file of someone else's is not read.
            if mark.isspace() and mark == self._mark(out.read_bytes()[: -len(mark)]):
                return None
        return f"{out} exists and is not {self.name}, or was edited since."

    def _mark(self, body: bytes) -> bytes:
        checksum = zlib.crc32(body, zlib.crc32(self.name.encode()))
        return f"{checksum:0{_MARK_BITS}b}\n".replace("0", " ").replace("1", "\t").encode()


def _fill(empty: Path, content: bytes) -> None:
    """In place, since the program that made a temporary file may still have it open."""
    try:
        with writing_to(empty):
            empty.write_bytes(content)
    except BaseException:
        empty.write_bytes(b"")
        raise


@dataclass(frozen=True)
class FolderOutput:
    name: str  # in the manifest

    @property
    def kind(self) -> Kind:
        return Kind(self.objection, is_folder=True, is_passed_over=True)

    def write_manifest(self, folder: Path, **details: Any) -> None:
        checksums = {name: files.checksum(folder / name) for name in _files_in(folder)}
        manifest = {"version": MANIFEST_VERSION, "kind": self.name, **details}
        manifest |= {"files": list(checksums), "checksums": checksums}
        files.write_json(folder / MANIFEST, manifest)

    def objection(self, out: Path) -> str | None:
        if not (manifest := _read_manifest(out)):
            return f"{out} exists, and is not part of an earlier output of Stoker's."
        written, present = manifest.get("files", []), _files_in(out)
        if foreign := [name for name in present if name not in written]:
            return f"{out / foreign[0]} is not part of an earlier output of Stoker's."
        # Version 1 names no kind.
        held = manifest.get("kind", "adapters" if "adapter_config.json" in written else "model")
        if held != self.name:
            return f"{out} holds another kind of output: {held}, not {self.name}."
        if edited := next((name for name in present if _is_edited(out, name, manifest)), None):
            return f"{out / edited} has been edited, and the edits would be lost."
        return None


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = files.read_json(folder / MANIFEST)
    except (StokerError, FileNotFoundError, NotADirectoryError):
        return {}
    require_version(manifest.get("version"), MANIFEST_VERSION, folder / MANIFEST)
    return manifest


def _files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(str(path.relative_to(folder)) for path in paths if path != folder / MANIFEST)


def _is_edited(folder: Path, name: str, manifest: dict[str, Any]) -> bool:
    path = folder / name
    if not path.is_file():
        return True
    checksums = manifest.get("checksums", {"README.md": manifest.get("card")})
    if name in checksums:
        return files.checksum(path) != checksums[name]
    # Version 1 has only the card's checksum, but its manifest was the last file to be written.
    return path.stat().st_mtime > (folder / MANIFEST).stat().st_mtime + _COPYING_SECONDS

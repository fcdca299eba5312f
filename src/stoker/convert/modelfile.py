"""Ollama's Modelfile. Its first line has a checksum, so an edited one is never overwritten."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stoker.outputs import Kind

# generation_config.json's names -> Ollama's
_PARAMETERS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
    "max_new_tokens": "num_predict",
}


def modelfile_of(model_file: Path) -> Path:
    return model_file.with_suffix(".Modelfile")


def modelfile_text(
    name: str, template: str | None, stops: Sequence[str], context: int, sampling: Mapping[str, Any]
) -> str:
    sampling = {"repetition_penalty": 1.0, **sampling}  # Ollama penalises unless told not to.
    lines = [f"FROM {_quoted(f'./{name}')}"]
    lines += [] if template is None else [f'TEMPLATE """{template}"""']
    # A token that cannot be spelled here still stops the model, by its id.
    lines += [f"PARAMETER stop {_quoted(stop)}" for stop in stops if stop.isprintable()]
    lines.append(f"PARAMETER num_ctx {context}")
    lines += [
        f"PARAMETER {theirs} {sampling[ours]}"
        for ours, theirs in _PARAMETERS.items()
        if isinstance(sampling.get(ours), int | float)
    ]
    body = "\n".join(lines) + "\n"
    return f"{_header(body.encode())}\n{body}"


def _objection(path: Path) -> str | None:
    first, _, body = (path.read_bytes() if path.is_file() else b"").partition(b"\n")
    if first == _header(body).encode():
        return None
    return f"{path} is not an earlier export, or was edited since."


MODELFILE = Kind(_objection, is_passed_over=True)


def _header(body: bytes) -> str:
    return f"# Written by Stoker ({zlib.crc32(body):08x})"


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text else f'"{text}"'

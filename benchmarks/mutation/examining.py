"""Runs the doctor's real command line on one script, and keeps what it found."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Finding = dict[str, Any]

SCRIPT = "train.py"  # The same for all, so that the name tells the doctor nothing.
TIMEOUT = 900


class NoReport(Exception):
    """The doctor itself failed."""


@dataclass(frozen=True)
class Examiner:
    data: Path
    results: Path

    def __call__(self, source: Path, prove: bool) -> list[Finding]:
        suffix = ".prove.json" if prove else ".json"
        kept = self.results / source.parent.name / (source.stem + suffix)
        if not kept.exists():
            report = self.run(source, prove)
            kept.parent.mkdir(parents=True, exist_ok=True)
            partial = kept.with_suffix(".partial")  # An interruption must not leave half a file.
            partial.write_bytes(report)
            partial.replace(kept)
        return json.loads(kept.read_bytes())["findings"]

    def run(self, source: Path, prove: bool) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, SCRIPT).write_bytes(source.read_bytes())
            report = Path(folder, "findings.json")
            flags = ["--json", str(report), *(["--prove"] if prove else [])]
            try:
                done = subprocess.run(
                    [sys.executable, "-m", "stoker", "doctor", *flags, SCRIPT],
                    cwd=folder,
                    env=self.environment(),
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    timeout=TIMEOUT,
                )
            except subprocess.TimeoutExpired:
                raise NoReport(f"{source}: no report in {TIMEOUT} s") from None
            if not report.exists():
                raise NoReport(f"{source}: {done.stderr.strip()[-300:]}")
            return report.read_bytes()

    def environment(self) -> dict[str, str]:
        own = {"CASE_DATA": str(self.data), "SEED": "0"}
        own |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        if paths := os.environ.get("PYTHONPATH"):  # The doctor runs in another folder.
            absolute = (str(Path(path).resolve()) for path in paths.split(os.pathsep))
            own["PYTHONPATH"] = os.pathsep.join(absolute)
        return os.environ | own

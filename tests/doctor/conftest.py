import subprocess
import sys

import pytest


@pytest.fixture
def without_landlock(monkeypatch):
    """The doctor as it runs on macOS, on an older kernel or in most containers."""
    with_all = subprocess.Popen

    def start(command, **options):
        if command[-1] == "stoker.doctor.sandbox.supervisor":
            code = "from stoker.doctor.sandbox.supervisor import *; landlock.version = int; main()"
            command = [sys.executable, "-c", code]
        return with_all(command, **options)

    monkeypatch.setattr(subprocess, "Popen", start)

"""What happens in each Python process of the script before its first line."""

import atexit
import contextlib
import json
import os
import sys
from typing import Any

from . import filesystem, libraries, network, programs
from .overlay import Overlay
from .patching import after_import
from .stops import Stops


def start(folder: str) -> None:
    places = json.loads(os.environ["STOKER_DOCTOR_OVERLAY"])
    overlay, stops = Overlay(**places), Stops(places["folder"])
    filesystem.install(overlay)
    libraries.divert_paths(overlay)
    network.install(places["folder"], stops)
    libraries.guard_uploaders(overlay, stops)
    programs.install(overlay, stops)
    _announce_the_end(folder)

    from . import loops

    loops.install()
    after_import("torch", lambda _: _observe(folder))


def _observe(folder: str) -> None:
    from .examination import Examination
    from .restart import FromTheSave, UpToTheSave
    from .twin import TwinRun

    settings = json.loads(os.environ.get("STOKER_DOCTOR_SETTINGS", "{}"))
    kinds: Any = {"twin": TwinRun, "up_to_the_save": UpToTheSave, "from_the_save": FromTheSave}
    atexit.register(kinds.get(settings.get("experiment"), Examination)(folder, settings).at_exit)


def _announce_the_end(folder: str) -> None:
    """Leaves a file when the process raises or exits, so the doctor waits for its exit status."""
    show_error = sys.excepthook

    def mark(event: str) -> None:
        with contextlib.suppress(OSError):
            os.close(os.open(f"{folder}/{event}-{os.getpid()}", os.O_CREAT | os.O_WRONLY, 0o600))

    def on_error(*error: Any) -> None:
        mark("raised")
        show_error(*error)

    sys.excepthook = on_error
    atexit.register(mark, "exiting")

"""Python imports this at start-up, so it reaches the script and every Python that it starts."""

# pathlib is better imported after the sandbox is in place.
# ruff: noqa: PTH100, PTH118, PTH120
import importlib.machinery
import importlib.util
import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
OLDEST_PYTHON = (3, 10)


def _run(spec: importlib.machinery.ModuleSpec) -> None:
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _boot(folder: str) -> None:
    init = os.path.join(os.path.dirname(HERE), "__init__.py")
    spec = importlib.util.spec_from_file_location("stoker_observe", init)
    assert spec
    _run(spec)
    importlib.import_module("stoker_observe.startup").start(folder)


if os.environ.get("STOKER_DOCTOR_DIR"):
    try:
        if sys.version_info < OLDEST_PYTHON:
            raise RuntimeError("This Python is too old for the doctor's sandbox.")
        _boot(os.environ["STOKER_DOCTOR_DIR"])
    except BaseException:
        # Python would print the error and then run the script with no sandbox.
        sys.excepthook(*sys.exc_info())
        os._exit(70)

sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
_shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _shadowed and _shadowed.loader:
    _run(_shadowed)

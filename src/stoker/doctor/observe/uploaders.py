"""The uploaders that `network` cannot handle alone: native ones, the hub's client and trackers."""

import contextlib
import functools
import gc
import inspect
from types import FunctionType, MethodType
from typing import Any

from .importing import after_import
from .overlay import Overlay
from .patching import Patches
from .stops import Stops, call_until_stopped

_PUSHERS = (
    "transformers.utils.hub",
    "datasets.arrow_dataset",
    "datasets.dataset_dict",
    "datasets.iterable_dataset",
    "huggingface_hub.hub_mixin",
)
_NATIVE = {
    "hf_xet": ("upload_files", "upload_bytes", "XetSession.new_upload_commit"),
    "hf_transfer": ("multipart_upload",),
}
_ARROW_OPENERS = ("open_output_stream", "open_append_stream")
_ARROW_CHANGERS = ("create_dir", "delete_dir", "delete_dir_contents", "delete_file")
_ARROW_MOVERS = ("move", "copy_file")


def install(overlay: Overlay, stops: Stops) -> None:
    after_import("huggingface_hub.hf_api", _skip_stopped_hub_calls)
    for name in _PUSHERS:
        after_import(name, _skip_stopped_pushes)
    for name in _NATIVE:
        after_import(name, functools.partial(_refuse_native_uploads, stops))
    for name in ("wandb", "swanlab"):
        after_import(name, functools.partial(_keep_disabled, stops))
    arrow = _Arrow(overlay, stops)
    after_import("pyarrow.fs", arrow.guard_file_systems)
    after_import("pyarrow.dataset", arrow.guard_datasets)


class _HubResult(str):
    """Stands for a repository or a commit. `.repo_id`, `.url` and the like are all its name."""

    def __getattr__(self, name: str) -> str:
        if name.startswith("_"):
            raise AttributeError(name)
        return str(self)


def _skippable(original: Any, /, *args: Any, **options: Any) -> Any:
    """The hub's client would trip over an empty answer, so the whole call is abandoned instead."""
    name = options.get("repo_id") or next((each for each in args if isinstance(each, str)), "")
    return call_until_stopped(lambda: original(*args, **options), _HubResult(name))


def _skip_stopped_hub_calls(module: Any) -> None:
    for name, method in list(vars(module.HfApi).items()):
        if isinstance(method, FunctionType) and not name.startswith("_"):
            Patches().wrap(module.HfApi, name, _skippable)
            if isinstance(bound := getattr(module, name, None), MethodType):
                setattr(module, name, getattr(bound.__self__, name))


def _skip_stopped_pushes(module: Any) -> None:
    """These would go on to read the repository that was never created."""
    for owner in list(vars(module).values()):
        is_defined_here = inspect.isclass(owner) and owner.__module__ == module.__name__
        if is_defined_here and "push_to_hub" in vars(owner):
            Patches().wrap(owner, "push_to_hub", _skippable)


def _keep_disabled(stops: Stops, tracker: Any) -> None:
    """A mode in the script wins over our variable, and the tracker would then fail to start."""

    def init(original: Any, /, *args: Any, **options: Any) -> Any:
        if options.get("mode") not in (None, "disabled"):
            stops.add("call", f"{tracker.__name__}.init(mode={options['mode']!r})")
            options["mode"] = "disabled"
        return original(*args, **options)

    if hasattr(tracker, "init"):  # A project's `wandb` folder of logs imports as an empty package.
        Patches().wrap(tracker, "init", init)


def _set_native(owner: Any, name: str, value: Any) -> None:
    """`setattr`, even on a native class that forbids it."""
    try:
        setattr(owner, name, value)
    except TypeError:
        import ctypes

        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _refuse_native_uploads(stops: Stops, module: Any) -> None:
    for path in _NATIVE[module.__name__]:

        def refuse(*args: Any, _path: str = path, **options: Any) -> None:
            raise stops.refusal("call", f"{module.__name__}.{_path}")

        *owners, name = path.split(".")
        with contextlib.suppress(AttributeError):  # Not in this version.
            if hasattr(owner := functools.reduce(getattr, owners, module), name):
                _set_native(owner, name, refuse)


class _Arrow:
    """PyArrow's file systems reach S3, GCS, Azure, HDFS and the disk from C++."""

    def __init__(self, overlay: Overlay, stops: Stops) -> None:
        self._overlay, self._stops = overlay, stops

    def guard_file_systems(self, fs: Any) -> None:
        for name in _ARROW_OPENERS + _ARROW_CHANGERS + _ARROW_MOVERS:
            _set_native(fs.FileSystem, name, self._guarded(name, getattr(fs.FileSystem, name)))
        for name in ("_copy_files", "_copy_files_selector"):
            Patches().wrap(fs, name, functools.partial(self._fill, "copy_files", 2, 3))

    def guard_datasets(self, dataset: Any) -> None:
        fill = functools.partial(self._fill, "write_dataset", 3, 1)
        Patches().wrap(dataset, "_filesystemdataset_write", fill)

    def _guarded(self, name: str, original: Any) -> Any:
        def method(system: Any, *args: Any, **options: Any) -> Any:
            paths = args[: 2 if name in _ARROW_MOVERS else 1] or tuple(
                options[key] for key in ("path", "src", "dest") if key in options
            )
            if paths and all(self._is_safe(system, path) for path in paths):
                return original(system, *args, **options)
            if args and system.type_name == "local" and name in _ARROW_OPENERS:
                path = self._overlay.resolve(args[0])
                real = self._overlay.writable(path, keep=name == "open_append_stream")
                return original(system, real, *args[1:], **options)
            self._stop(name, system, paths)
            if name in _ARROW_OPENERS:
                return __import__("pyarrow").MockOutputStream()
            return None

        return method

    def _fill(self, name: str, system_at: int, path_at: int, original: Any, *args: Any) -> None:
        if self._is_safe(args[system_at], args[path_at]):
            original(*args)
        else:
            self._stop(name, args[system_at], [args[path_at]])

    def _stop(self, name: str, system: Any, paths: Any) -> None:
        self._stops.add("call", f"pyarrow {name} ({system.type_name}) {' '.join(map(str, paths))}")

    def _is_safe(self, system: Any, path: Any) -> bool:
        if system.type_name == "subtree":
            return self._is_safe(system.base_fs, f"{system.base_path}{path}")
        if system.type_name == "local":
            return self._overlay.is_open_to_native_code(path)
        return bool(system.type_name.startswith(("py::", "mock")))  # Python's are guarded already.

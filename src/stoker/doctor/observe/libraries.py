"""Patches for libraries that the file and socket hooks cannot handle alone.

Those that open files in C++ or Rust are handed the overlay's paths. Native uploaders, the hub's
client and experiment trackers are stopped before they send anything.
"""

import contextlib
import functools
import gc
import inspect
import os
from collections.abc import Callable
from types import ClassMethodDescriptorType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

from .overlay import BORROWED, Overlay
from .patching import Patches, after_import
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
_STATIC = (staticmethod, ClassMethodDescriptorType)


class PathArgument(NamedTuple):
    """A function that takes a path at `position` (counting self) or as `keyword`."""

    name: str
    position: int
    keyword: str
    use: Literal["read", "write", "update", "fill", "by mode"]


PATH_ARGUMENTS = {
    "torch": [
        PathArgument("_C.PyTorchFileWriter.__init__", 1, "", "write"),
        PathArgument("_C.PyTorchFileReader.__init__", 1, "", "read"),
        PathArgument("_C.ScriptModule.save", 1, "filename", "write"),
        PathArgument("_C.import_ir_module", 1, "", "read"),
        PathArgument("_C._distributed_c10d.FileStore.__init__", 1, "file_name", "update"),
        PathArgument("UntypedStorage.from_file", 0, "filename", "by mode"),
        PathArgument("from_file", 0, "filename", "by mode"),
    ],
    "safetensors": [
        PathArgument("serialize_file", 1, "filename", "write"),
        PathArgument("safe_open", 0, "filename", "read"),
    ],
    "tokenizers": [
        PathArgument("Tokenizer.save", 1, "path", "write"),
        PathArgument("Tokenizer.from_file", 0, "path", "read"),
        PathArgument("Tokenizer.train", 1, "files", "read"),
        PathArgument("models.Model.save", 1, "folder", "fill"),
        *(
            PathArgument(f"models.{model}.{function}", position, keyword, "read")
            for model, keywords in (("BPE", ("vocab", "merges")), ("WordPiece", ("vocab",)))
            for function in ("from_file", "read_file")
            for position, keyword in enumerate(keywords)
        ),
    ],
    "sentencepiece": [PathArgument("SentencePieceProcessor.LoadFromFile", 1, "arg", "read")],
    "pyarrow": [
        PathArgument("memory_map", 0, "path", "by mode"),
        PathArgument("OSFile", 0, "path", "by mode"),
        PathArgument("input_stream", 0, "source", "read"),
        PathArgument("output_stream", 0, "source", "write"),
    ],
    "pyarrow.parquet": [
        PathArgument("ParquetWriter.__init__", 1, "where", "write"),
        PathArgument("ParquetFile.__init__", 1, "source", "read"),
        PathArgument("read_table", 0, "source", "read"),
    ],
    "h5py": [PathArgument("File.__init__", 1, "name", "by mode")],
    "sqlite3.dbapi2": [PathArgument("connect", 0, "database", "update")],
}


def divert_paths(overlay: Overlay) -> None:
    for library, functions in PATH_ARGUMENTS.items():
        after_import(library, functools.partial(_divert_all, overlay, functions))
    after_import("numpy", functools.partial(_map_large_files_privately, overlay))


def _divert_all(overlay: Overlay, functions: list[PathArgument], library: ModuleType) -> None:
    for spec in functions:
        *owners, name = spec.name.split(".")
        with contextlib.suppress(AttributeError, TypeError):  # Not in this version.
            owner = functools.reduce(getattr, owners, library)
            original = getattr(owner, name)
            diverted: Any = _diverted(overlay, spec, original)
            if isinstance(original, type):
                diverted = _stand_in(original, diverted)
            elif isinstance(inspect.getattr_static(owner, name), _STATIC):
                diverted = staticmethod(diverted)
            setattr(owner, name, diverted)


def _diverted(
    overlay: Overlay, spec: PathArgument, function: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def call(*positional: Any, **options: Any) -> Any:
        args, use = list(positional), spec.use
        if use == "by mode":  # The next argument is a mode, or torch's `shared`.
            named = options.get("mode", options.get("shared"))
            mode = next(iter(args[spec.position + 1 :]), named)
            use = "update" if mode and mode not in ("r", "rb") else "read"
        if len(args) > spec.position:
            args[spec.position] = _real(overlay, args[spec.position], use)
        elif spec.keyword in options:
            options[spec.keyword] = _real(overlay, options[spec.keyword], use)
        return function(*args, **options)

    return call


def _real(overlay: Overlay, argument: Any, use: str) -> Any:
    if isinstance(argument, list):
        return [_real(overlay, item, use) for item in argument]
    if not isinstance(argument, str | os.PathLike):
        return argument
    name = os.fsdecode(argument)
    if not name or "://" in name or name.startswith((":memory:", "file:")):
        return argument
    if use == "read" and name.startswith(BORROWED):  # One diverted function has called another.
        return argument
    path = overlay.resolve(name)
    if use == "fill":
        return overlay.writable_folder(path)
    real = overlay.real(path) if use == "read" else overlay.writable(path, keep=use == "update")
    return argument if real == path and os.path.isabs(name) else real  # noqa: PTH117


def _stand_in(original: type, create: Callable[..., Any]) -> type:
    """A native class may allow neither patching nor subclassing, yet has to stay a type."""

    class StandIn(type):
        def __call__(cls, *args: Any, **options: Any) -> Any:
            return create(*args, **options)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    return StandIn(original.__name__, (), {"__doc__": original.__doc__})


def _map_large_files_privately(overlay: Overlay, numpy: Any) -> None:
    """`memmap` opens for writing by default, which would have us copy a whole corpus."""
    create = numpy.memmap.__new__

    def new(
        cls: type, filename: Any, dtype: Any = "u1", mode: str = "r+", *a: Any, **k: Any
    ) -> Any:
        updates = mode in ("r+", "readwrite") and isinstance(filename, str | os.PathLike)
        if updates and overlay.is_large_and_users(overlay.resolve(filename)):
            mode = "c"
        return create(cls, filename, dtype, mode, *a, **k)

    numpy.memmap.__new__ = staticmethod(new)


def guard_uploaders(overlay: Overlay, stops: Stops) -> None:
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
    name = options.get("repo_id") or next((arg for arg in args if isinstance(arg, str)), "")
    return call_until_stopped(lambda: original(*args, **options), _HubResult(name))


def _skip_stopped_hub_calls(module: Any) -> None:
    for name, method in list(vars(module.HfApi).items()):
        if isinstance(method, FunctionType) and not name.startswith("_"):
            Patches().wrap(module.HfApi, name, _skippable)
            if isinstance(bound := getattr(module, name, None), MethodType):
                setattr(module, name, getattr(bound.__self__, name))


def _skip_stopped_pushes(module: Any) -> None:
    """Abandons a stopped `push_to_hub`, which would read a repository that is not there."""
    for owner in list(vars(module).values()):
        is_defined_here = inspect.isclass(owner) and owner.__module__ == module.__name__
        if is_defined_here and "push_to_hub" in vars(owner):
            Patches().wrap(owner, "push_to_hub", _skippable)


def _keep_disabled(stops: Stops, tracker: Any) -> None:
    """`init(mode=...)` overrides WANDB_MODE or SWANLAB_MODE, and would fail in the sandbox."""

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
        return bool(system.type_name.startswith(("py::", "mock")))  # "py::" uses patched Python.

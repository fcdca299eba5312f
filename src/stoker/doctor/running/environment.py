"""The script's environment variables, and the caches that it may really write to."""

import json
import os
from pathlib import Path
from typing import Any

BOOT = Path(__file__).resolve().parents[1] / "observe" / "boot"
SETTINGS = {
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "GIT_OPTIONAL_LOCKS": "0",  # Or `git status` rewrites the index.
    # These download from Rust, past the overlay.
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_ENABLE_HF_TRANSFER": "0",
    # A few steps should not appear among the user's experiments.
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
}


def _named(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()


def _compiler_caches() -> dict[str, Path]:
    cache = _named("XDG_CACHE_HOME", Path("~/.cache"))
    defaults = {
        "TRITON_CACHE_DIR": Path("~/.triton/cache"),
        "TORCH_EXTENSIONS_DIR": cache / "torch_extensions",
        "CUDA_CACHE_PATH": Path("~/.nv/ComputeCache"),
    }
    return {variable: _named(variable, default) for variable, default in defaults.items()}


def caches(script: Path) -> list[Path]:
    """Named one by one, since some projects keep their checkpoints in ~/.cache or in HF_HOME."""
    cache = _named("XDG_CACHE_HOME", Path("~/.cache"))
    hugging_face = _named("HF_HOME", cache / "huggingface")
    candidates = [
        _named("HF_HUB_CACHE", _named("HUGGINGFACE_HUB_CACHE", hugging_face / "hub")),
        _named("TRANSFORMERS_CACHE", hugging_face / "hub"),
        _named("HF_DATASETS_CACHE", hugging_face / "datasets"),
        _named("HF_MODULES_CACHE", hugging_face / "modules"),
        _named("MODELSCOPE_CACHE", cache / "modelscope"),
        _named("TORCH_HOME", cache / "torch") / "hub",
        *_compiler_caches().values(),
    ]
    work = (Path.cwd(), script.resolve())
    folders = {path.resolve() for path in candidates if os.access(path, os.W_OK) and path.is_dir()}
    return sorted(path for path in folders if not any(w.is_relative_to(path) for w in work))


def environment(folder: Path, writable: list[Path], settings: dict[str, Any]) -> dict[str, str]:
    """`folder` is this doctor's own, inside the scratch folder."""
    shared = folder.parent
    (temporary := shared / "tmp").mkdir(exist_ok=True)
    # Compilers write past the overlay. In the other caches only new files are written for real.
    passing = {path.resolve() for path in _compiler_caches().values()}.intersection(writable)
    overlay = {
        "folder": str(shared),
        "passing": list(map(str, passing)),
        "caches": [str(path) for path in writable if path not in passing],
    }
    ours = {
        "STOKER_DOCTOR_DIR": str(folder),
        "STOKER_DOCTOR_OVERLAY": json.dumps(overlay),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")])),
        "TMPDIR": str(temporary),
        "WANDB_DIR": str(temporary),
        "TORCHINDUCTOR_CACHE_DIR": str(temporary / "inductor"),
    }
    # Compilers are not Python, so they need a folder that is really there.
    for variable, path in _compiler_caches().items():
        if path.resolve() not in passing:
            ours[variable] = str(temporary / variable.lower())
    if "MLFLOW_TRACKING_URI" in os.environ:
        ours["MLFLOW_TRACKING_URI"] = f"sqlite:///{temporary}/mlflow.db"
    ours["STOKER_DOCTOR_SETTINGS"] = json.dumps(settings)
    if settings.get("experiment") == "twin":  # Twins must order their sets alike.
        ours["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED", "0")
    return {**os.environ, **SETTINGS, **ours}

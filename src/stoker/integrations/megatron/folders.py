"""Interpreting --save and --load. Existing weights are never ignored in favour of random ones."""

import shlex
from pathlib import Path

from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.integrations.megatron.flags import Flags
from stoker.integrations.megatron.model import is_sentencepiece, tokenizer_settings

MEGATRON_CHECKPOINT_FILES = (
    *("latest_checkpointed_iteration.txt", "iter_*/mp_rank_*", "release", "mp_rank_*"),
    *("iter_*/*.distcp", "common.pt"),
)


def folder(flags: Flags, flag: str) -> Path | None:
    return Path(flags[flag]).expanduser() if flag in flags else None


def starting_weights(flags: Flags, notes: list[str]) -> Path | None:
    """Returns the value for `model.init_from`. A run already in --save resumes in any case."""
    save, load = folder(flags, "--save"), folder(flags, "--load")
    for flag, path in (("--load", load), ("--save", save)):
        if path and any(_holds(path, pattern) for pattern in MEGATRON_CHECKPOINT_FILES):
            raise StokerError(_import_advice(flags, flag, path))

    is_other_folder = load is not None and (save is None or load.resolve() != save.resolve())
    if "--finetune" in flags:
        if not is_other_folder:
            raise StokerError(
                "--finetune needs the weights in --load, and another folder as --save."
            )
        return load
    if load and _is_model(load):
        if not is_other_folder:
            raise StokerError(
                "--load {load} is a model and not a run. Choose another --save.", load=load
            )
        notes.append(
            Message(
                "--load {load} holds only weights, so it is used as with --finetune.", load=load
            )
        )
        return load
    if _has_checkpoint(save):
        if is_other_folder or not load:
            notes.append(
                Message("--save {save} holds a run, which resumes whatever --load says.", save=save)
            )
    elif load and is_other_folder and _has_checkpoint(load):
        raise StokerError(
            "--load {load} is a run, and a run resumes only in its own folder. Give that folder, "
            "or a copy, as --save; or add --finetune to start a new run from its weights.",
            load=load,
        )
    elif load and is_other_folder and _holds_unknown_files(load):
        raise StokerError(
            "--load {load} is not empty, and holds no checkpoint that Stoker knows.", load=load
        )
    return None


def require_or_note_checkpoint(flags: Flags, notes: list[str]) -> None:
    """Megatron starts from random weights when --load holds nothing, as on a first launch."""
    load = folder(flags, "--load")
    if not load or _has_checkpoint(load) or _is_model(load):
        return
    if _has_checkpoint(folder(flags, "--save")):
        return
    for flag in ("--finetune", "--exit-on-missing-checkpoint"):
        if flag in flags:
            raise StokerError(
                "--load {load} holds no checkpoint, and {flag} asks for one.", load=load, flag=flag
            )
    notes.append(
        Message(
            "--load {load} holds no checkpoint, so the run starts from random weights.", load=load
        )
    )


def _holds(path: Path, pattern: str) -> bool:
    return any(path.glob(pattern))


def _has_checkpoint(run: Path | None) -> bool:
    return run is not None and _holds(run, "checkpoints/step-*")


def _is_model(path: Path) -> bool:
    """Whether it holds what `import` or `export` wrote, or one checkpoint of a run."""
    return any(_holds(path, pattern) for pattern in ("config.json", "*.safetensors", ".metadata"))


def _holds_unknown_files(path: Path) -> bool:
    return path.is_file() or (_holds(path, "*") and not _holds(path, "checkpoints"))


def _import_advice(flags: Flags, flag: str, path: Path) -> str:
    out = f"{path.resolve()}-stoker"
    words = ["stoker", "import", str(path), "--out", out]
    tokenizer = {"tokenizer.path": flags.get("--vocab-file")}
    if not is_sentencepiece(flags.get("--vocab-file")):
        tokenizer["tokenizer.merges"] = flags.get("--merge-file")
    for name, value in (tokenizer | tokenizer_settings(flags, [])).items():
        if value:
            words += [f"--{name}", value]
    return Message(
        "{flag} {path} holds Megatron's own checkpoints, and is left untouched. Read its weights "
        "with\n"
        "  {command}\n"
        "Then give --load {out} and a new folder as --save. The optimizer and the step count "
        "start afresh.",
        flag=flag,
        path=path,
        command=shlex.join(words),
        out=shlex.quote(out),
    )

"""The weights that a run starts from, pinned once: their source may still be training, or move."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from stoker import console, hub
from stoker.checkpoint.checkpoints import Checkpoints
from stoker.config.settings import Settings
from stoker.console import tr
from stoker.errors import StokerError
from stoker.trainer.pins import Pin, has_pinned_weights, pin
from stoker.trainer.run_folder import RunFolder
from stoker.trainer.trained import Trained, open_trained

SHAPE = ("arch", "layers", "width", "heads", "kv_heads", "ffn_width")


def choose_origin(source: str, with_lora: bool, shape_only: bool) -> Trained:
    """Of a run that stopped early or trained LoRA, the best checkpoint; of another, the latest."""
    trained = open_trained(source, shape_only=shape_only)
    latest, of_run = trained.checkpoint, trained.run_settings
    if latest is None or of_run is None:
        return trained
    if RunFolder(Path(source).expanduser()).exists():  # Otherwise the checkpoint was named.
        since_best = latest.state()["validation"].get("since_best", 0)
        wants_best = of_run.lora.rank or 0 < of_run.eval.patience <= since_best
        best = Checkpoints(latest.path.parent).best() if wants_best else None
        if best and best != latest:
            trained = open_trained(source, "best")
        step, which = (best or latest).step, tr("best", "最好") if best else tr("latest", "最新")
        console.say(
            tr(
                f"Starting from step {step:,} of {source}, its {which} checkpoint.",
                f"从 {source} 的第 {step:,} 步开始，这是它{which}的检查点。",
            )
        )
    merged = tr("Its LoRA adapters are merged. ", "其 LoRA 适配器已合并。")
    how = tr(
        "This run tunes all weights fully; --lora.rank turns LoRA on.",
        "本次为全量训练；--lora.rank 可开启 LoRA。",
    )
    if with_lora:
        how = tr("This run trains new LoRA adapters.", "本次训练新的 LoRA 适配器。")
    console.say(merged + how if of_run.lora.rank else how)
    return trained


def find_origin(run: RunFolder, settings: Settings) -> str:
    """Where the very weights that the run began from are now, for `open_trained`."""
    pinned, named = run.origin(), run.locate(settings.model.init_from or "")
    if revision := pinned.get("revision"):
        return str(hub.folder_at(pinned["source"], revision, pinned["files"]))
    source = pinned.get("source") or named
    # Release 0.1 pinned nothing, and 0.2 no hub name.
    if not pinned.get("fingerprint") and (Path(source).exists() or not Path(source).is_absolute()):
        return source
    for place in _places(pinned, named):
        with contextlib.suppress(StokerError):  # What is there now may be no model at all.
            if has_pinned_weights(open_trained(place, shape_only=True), pinned):
                return place
    fate = "has changed since" if Path(source).exists() else "is gone"
    raise StokerError(
        f"The run needs the weights that it began from, and {source} {fate}. Restore them, or if "
        "they have moved, give their new place as --model.init_from."
    )


def _places(pinned: Pin, named: str) -> Iterator[str]:
    """A project that has moved as a whole has its base under the same relative name."""
    for place in (pinned["source"], _at_pinned_step(named, pinned)) if pinned else ():
        if Path(place).exists():
            yield place


def _at_pinned_step(source: str, pinned: Pin) -> str:
    step = RunFolder(Path(source).expanduser()).checkpoints / Path(pinned.get("source", "?")).name
    return str(step) if step.is_dir() else source


def follow_move(run: RunFolder, settings: Settings) -> None:
    """Accepts another `model.init_from` on a resume, if it is the same model in a new place."""
    before, now = run.settings().model.init_from or "", settings.model.init_from or ""
    if now == before:
        return
    pinned = run.origin()
    found = open_trained(_at_pinned_step(now, pinned))
    if pinned.get("fingerprint"):
        is_same = has_pinned_weights(found, pinned)
    else:
        was_at = Path(run.locate(before)).expanduser()
        has_moved = not pinned and Path(now).exists() and not was_at.exists()
        same_shape = all(getattr(found.settings, n) == getattr(settings.model, n) for n in SHAPE)
        is_same = same_shape and (has_moved or was_at.name.lower() == Path(now).name.lower())
    if not is_same:
        raise StokerError(
            f"The run {run.path} began from {before}, and model.init_from names another model, "
            f"{now}. Leave it out to resume, or choose another --out for a new run."
        )
    console.note(tr(f"The base model is now at {now}.", f"基座模型现在位于 {now}。"))
    record = pin(found)
    run.amend(origin=record | {"config": pinned.get("config", record.get("config"))})

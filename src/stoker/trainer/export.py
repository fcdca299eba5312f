"""Exporting a run as a Hugging Face folder or a GGUF file, or its adapters for PEFT."""

import math
from dataclasses import replace
from pathlib import Path

from stoker import console, files, hub
from stoker.config.settings import Settings
from stoker.console import tr
from stoker.convert.folder import MODEL_FOLDER, write_model_folder
from stoker.convert.huggingface import DTYPES, Storage
from stoker.convert.huggingface_config import read_hf_config
from stoker.convert.model_card import History
from stoker.convert.native import is_native
from stoker.convert.peft import ADAPTER_FOLDER, BASE_FOLDER, Base, write_adapter_folder
from stoker.convert.peft_reading import ADAPTER_CONFIG
from stoker.doctor.logs import run_folder as logs
from stoker.errors import StokerError
from stoker.extras import import_needed
from stoker.output_marks import MANIFEST
from stoker.outputs import require_writable
from stoker.trainer.better_checkpoint import note_better_checkpoint
from stoker.trainer.inputs import model_inputs
from stoker.trainer.origin import find_origin
from stoker.trainer.pins import has_pinned_config
from stoker.trainer.run_folder import RunFolder
from stoker.trainer.trained import Trained, open_trained, with_adapters


def export(
    source: str,
    which: str,
    out: Path,
    adapters: bool,
    dtype: str | None = None,
    max_shard_size: str | None = None,
) -> None:
    is_gguf = out.suffix.lower() == ".gguf"
    _check_flags(is_gguf, adapters, dtype, max_shard_size)
    if is_gguf:
        import_needed("gguf", "A GGUF export")
        from stoker.convert.gguf_file import require_writable_gguf, write_gguf
    trained = open_trained(source, which)
    if is_gguf:
        require_writable_gguf(out, model_inputs(source))
    else:
        output = ADAPTER_FOLDER if adapters else MODEL_FOLDER
        require_writable(out, output.kind, model_inputs(source))
    tokenizer, checkpoint = trained.tokenizer, trained.checkpoint
    if checkpoint and which != "best":  # Opening the best has said all there is.
        note_better_checkpoint(checkpoint)
    if is_gguf:
        is_foreign = not (checkpoint or (Path(trained.location) / MANIFEST).exists())
        if is_foreign and tokenizer.chat_template and tokenizer.prompting.format == "text":
            tokenizer.use(replace(tokenizer.prompting, format="chat"))  # an instruct model
        write_gguf(out, trained.model, tokenizer, dtype)
        return
    storage = Storage(DTYPES[dtype or "fp32"], max_shard_size or Storage.max_shard_size)
    if adapters:
        _export_adapters(trained, source, out, storage)
        return
    step = history = None
    if checkpoint and trained.run_settings:
        step = checkpoint.step
        history = _history(RunFolder(Path(trained.location)), trained.run_settings, step)
    form = write_model_folder(out, trained.model, tokenizer, step, storage, history)
    what = source if step is None else f"step {step:,}"
    console.say(f"Exported {what} to {out} as {form}.")


def _check_flags(
    is_gguf: bool, adapters: bool, dtype: str | None, max_shard_size: str | None
) -> None:
    if is_gguf and adapters:
        raise StokerError(
            "A GGUF file holds the merged model. Leave out --adapters, or make --out a folder."
        )
    if dtype and dtype not in DTYPES and not is_gguf:
        raise StokerError(
            f"--dtype {dtype} is for GGUF. End --out with .gguf, or choose {', '.join(DTYPES)}."
        )
    if max_shard_size and (is_gguf or adapters):
        what = "a GGUF export is" if is_gguf else "adapters are"
        raise StokerError(f"Leave out --max_shard_size: {what} one file.")


def _export_adapters(trained: Trained, source: str, out: Path, storage: Storage) -> None:
    settings, checkpoint = trained.run_settings, trained.checkpoint
    if settings is None or checkpoint is None or not settings.lora.rank:
        raise StokerError(f"{source} is not a LoRA run, so it has no adapters.")
    run = RunFolder(Path(trained.location))
    history, base = _history(run, settings, checkpoint.step), _base_for_peft(run, settings)
    if base and settings.model.arch == "gemma3":  # No other family comes with a vision tower.
        base = _with_its_layout(base)
    model = with_adapters(settings, checkpoint)
    write_adapter_folder(out, model, trained.tokenizer, storage, history, base)
    console.say(f"Exported the adapters of step {checkpoint.step:,} to {out}, for PEFT.")
    if base is None:
        console.say(
            tr(
                "The weights that they were trained on are nowhere else in a form that PEFT "
                f"loads, so they are in {out / BASE_FOLDER}.",
                f"训练所用的基座权重没有 PEFT 能加载的现成副本，已一并写入 {out / BASE_FOLDER}。",
            )
        )
    elif settings.tokenizer.add_tokens:
        size = settings.model.vocab_size
        console.note(f"They hold new tokens. Give their base `resize_token_embeddings({size})`.")


def _base_for_peft(run: RunFolder, settings: Settings) -> Base | None:
    """A name under which Transformers loads exactly the run's frozen weights, if there is one."""
    pinned = run.origin()
    if settings.lora.quantize != "none" or ADAPTER_CONFIG in (pinned.get("fingerprint") or ()):
        return None
    if pinned.get("revision"):
        return Base(pinned["source"], pinned["revision"])
    try:
        place = Path(find_origin(run, settings))
        if not place.exists():  # a hub name, in a run that has no revision
            return Base(str(place)) if pinned or len(place.parts) <= 2 else None
        found = open_trained(str(place), shape_only=True)
    except StokerError:  # It has changed, or is gone.
        return None
    if (
        found.checkpoint
        or found.adapters
        or is_native(place)
        or not has_pinned_config(found, pinned)
    ):
        return None
    if on_hub := hub.name_and_revision(place):
        return Base(*on_hub)
    as_given = Path(settings.model.init_from or "").expanduser()
    return Base(str(as_given if as_given.resolve() == place.resolve() else place))


def _with_its_layout(base: Base) -> Base | None:
    """None if its config is out of reach, since the names of its modules are then unknown."""
    try:
        config = read_hf_config(base.name)
    except StokerError:
        return None
    return base._replace(has_vision=config.get_text_config() is not config)


def _history(run: RunFolder, settings: Settings, step: int) -> History:
    """Nothing that was measured after `step` belongs to its weights."""
    curves, latest = logs.read(run.path), {}
    for name, series in curves.series.items():
        if name == "tokens" or name.startswith(("val_", "test_")):
            for at, value in zip(series.steps, series.values, strict=True):
                if at <= step and math.isfinite(value):
                    latest[name] = int(at), float(value)
    counts = {"Tokens trained on": int(latest.pop("tokens")[1])} if "tokens" in latest else {}
    for part, tally in files.read_json(run.path / "data.json").get("rows", {}).items():
        counts[f"Rows in the {part} files"] = tally["rows"]
    baseline = next((event.details for event in curves.events if event.kind == "baseline"), {})
    before = {name: baseline[name] for name in latest if baseline.get(name) is not None}
    origin = run.origin()
    is_on_hub = origin.get("revision") or not origin.get("fingerprint")
    hub_base = origin.get("source") if is_on_hub else None
    return History(settings, step, hub_base, counts, latest, before)

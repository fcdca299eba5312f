"""Exporting a run as a Hugging Face folder or a GGUF file, or its adapters for PEFT."""

import math
from dataclasses import replace
from pathlib import Path

from stoker import console, files
from stoker.config.settings import Settings
from stoker.convert.folder import MODEL_FOLDER, write_model_folder
from stoker.convert.huggingface import DTYPES, Storage
from stoker.convert.model_card import History
from stoker.convert.peft import ADAPTER_FOLDER, Base, write_adapter_folder
from stoker.doctor.logs import run_folder as logs
from stoker.errors import StokerError
from stoker.extras import import_needed
from stoker.output_marks import MANIFEST
from stoker.outputs import require_writable
from stoker.trainer.ending import note_better_checkpoint
from stoker.trainer.inputs import model_inputs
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
    if checkpoint:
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
    history = _history(RunFolder(Path(trained.location)), settings, checkpoint.step)
    model = with_adapters(settings, checkpoint)
    write_adapter_folder(
        out, model, trained.tokenizer, storage, history, Base(settings.model.init_from or "")
    )
    console.say(f"Exported the adapters of step {checkpoint.step:,} to {out}, for PEFT.")
    if settings.tokenizer.add_tokens:
        size = settings.model.vocab_size
        console.note(f"They hold new tokens. Give their base `resize_token_embeddings({size})`.")
    if RunFolder(Path(settings.model.init_from or "")).exists():
        console.note(
            f"PEFT needs their base too: stoker export {settings.model.init_from} --out DIR"
        )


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
    hub_base = None if origin.get("fingerprint") else origin.get("source")
    return History(settings, step, hub_base, counts, latest, before)

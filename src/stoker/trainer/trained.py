"""Opening a trained model, from a run, one of its checkpoints, or a model folder."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from stoker.checkpoint.checkpoints import (
    STATE_FILE,
    Checkpoint,
    Checkpoints,
    each_tensor,
    model_tensors,
)
from stoker.config.settings import ModelSettings, Settings, TokenizerSettings
from stoker.convert.huggingface_checkpoint import HfCheckpoint
from stoker.convert.huggingface_config import read_hf_settings
from stoker.convert.huggingface_weights import open_hf_tensors
from stoker.convert.megatron_folder import TRACKER
from stoker.convert.modelscope_folder import is_modelscope_folder
from stoker.convert.native import is_native, read_native_settings, read_native_weights
from stoker.convert.peft_merging import merge_with_peft
from stoker.convert.peft_reading import ADAPTER_CONFIG, Adapters
from stoker.data.tokenizer import Tokenizer, open_tokenizer
from stoker.data.tokenizer.opening import ADDING_A_VOCABULARY, holds_tokenizer
from stoker.device import Compute
from stoker.errors import StokerError
from stoker.model.decoder import Decoder, allocate, blank_decoder
from stoker.model.loading import Weights, load_weights
from stoker.model.lora import add_adapters, merged_weights
from stoker.model.new_tokens import with_new_tokens
from stoker.model.overflow import widen_on_overflow
from stoker.model.precision import for_inference
from stoker.trainer.better_checkpoint import note_better_checkpoint
from stoker.trainer.run_folder import RunFolder


@dataclass
class Trained:
    """Neither the weights nor the tokenizer are read until they are asked for."""

    settings: ModelSettings
    location: str  # of the tokenizer
    weights: Callable[[], Weights]
    run_settings: Settings | None = None
    checkpoint: Checkpoint | None = None
    adapters: str | None = None  # where they are, if it is a base with PEFT's adapters
    hf_checkpoint: HfCheckpoint | None = None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self.tokenizer_with(TokenizerSettings())

    def tokenizer_with(self, named: TokenizerSettings) -> Tokenizer:
        """The model's tokenizer, with any tokens renamed. Another is used only if it has none."""
        if Path(self.location).is_dir() and not holds_tokenizer(Path(self.location)):
            if named.path:
                return open_tokenizer(named.path, named)
            raise StokerError(
                f"{self.location} holds weights but no vocabulary. {ADDING_A_VOCABULARY}"
            )
        own = open_tokenizer(self.location, replace(named, merges=None))
        if named.path and open_tokenizer(named.path, named).fingerprint != own.fingerprint:
            raise StokerError(
                f"tokenizer.path is not the tokenizer of {self.location}, whose weights would "
                "mean nothing under it. Leave it out."
            )
        return own

    def start(self, model: Decoder, named: TokenizerSettings) -> None:
        """Loads the weights that a run begins with, and gives any new tokens their rows."""
        load_weights(model, self.starting_weights(model.settings.vocab_size, named))

    def starting_weights(self, rows: int, named: TokenizerSettings) -> Weights:
        new_ids = range(self.settings.vocab_size, rows)
        if named.add_tokens:
            before, after = (
                self.tokenizer_with(each) for each in (replace(named, add_tokens=None), named)
            )
            new_ids = range(before.vocab_size, after.vocab_size)
        elif not new_ids:
            return self.weights()
        return with_new_tokens(self.weights(), rows, new_ids)

    def for_inference(self, compute: Compute) -> Decoder:
        """Each weight goes straight to the device, so the host never holds the whole model."""
        model = allocate(blank_decoder(self.settings).to(compute.dtype), compute.device)
        load_weights(model, self.weights())
        for_inference(model.eval(), compute.device, compute.dtype)
        if compute.precision == "fp16":
            widen_on_overflow(model)
        return model

    @functools.cached_property
    def model(self) -> Decoder:
        """Whole, on the CPU and in evaluation mode."""
        model = allocate(blank_decoder(self.settings), torch.device("cpu"))
        load_weights(model, self.weights())
        return model.eval()


def open_trained(source: str, which: str = "latest", shape_only: bool = False) -> Trained:
    """`which` is `latest` or `best`. With `shape_only`, no weights are downloaded or checked."""
    path = Path(source).expanduser()
    if (path / STATE_FILE).is_file():
        return _from_run(RunFolder(path.resolve().parents[1]), Checkpoint(path.resolve()))
    run = RunFolder(path)
    if run.exists():
        checkpoints = Checkpoints(run.checkpoints)
        checkpoint = checkpoints.best() if which == "best" else checkpoints.latest()
        if checkpoint is None:
            raise StokerError(f"The run {source} has no {which} checkpoint yet.")
        if which == "best":
            note_better_checkpoint(checkpoint)
        return _from_run(run, checkpoint, verified=True)
    if (path / TRACKER).is_file() or (path / "mp_rank_00").is_dir():
        raise StokerError(
            f"{source} is a Megatron checkpoint. Convert it first: stoker import {source} --out DIR"
        )
    if is_modelscope_folder(path):
        raise StokerError(
            f"{source} is a ModelScope model. Convert it first: stoker import {source} --out DIR"
        )
    could_be_on_hub = not path.parent.is_dir() or path.parent == Path()
    has_config = any((path / each).is_file() for each in ("config.json", ADAPTER_CONFIG))
    if not has_config and (path.exists() or not could_be_on_hub):
        raise StokerError(f"{source} is neither a Stoker run nor a Hugging Face model folder.")
    name = str(path) if path.exists() else source
    if is_native(path):
        settings = read_native_settings(path)
        return Trained(settings, name, functools.partial(read_native_weights, path, settings))
    if adapters := Adapters.find(name):
        return _from_adapters(adapters, shape_only)
    return _from_hf_folder(name, shape_only)


def _from_hf_folder(name: str, shape_only: bool) -> Trained:
    settings = read_hf_settings(name)
    if shape_only:
        return Trained(settings, name, lambda: _from_hf_folder(name, False).weights())
    checked = HfCheckpoint(name, settings, open_hf_tensors(name))
    return Trained(checked.settings, name, checked.weights, hf_checkpoint=checked)


def _from_adapters(adapters: Adapters, shape_only: bool) -> Trained:
    """Plain LoRA is merged into its base as that is read. PEFT merges any other kind at once."""
    try:
        open_base = _from_hf_folder if adapters.lie_with_base else open_trained
        base = open_base(adapters.base, shape_only=shape_only)
    except StokerError as error:
        raise StokerError(
            f"{adapters.source} holds adapters, and their base cannot be opened. If it has moved, "
            f"mend base_model_name_or_path in {ADAPTER_CONFIG}.\n{error}"
        ) from None
    settings = adapters.settings_over(base.settings)
    location = adapters.source if adapters.has_tokenizer else base.location

    def weights() -> Weights:
        if shape_only:
            return _from_adapters(adapters, shape_only=False).weights()
        return adapters.merged(base.weights(), settings)

    if shape_only or not (reason := adapters.why_not_plain(settings)):
        return Trained(settings, location, weights, adapters=adapters.source)
    if base.hf_checkpoint is None:
        raise StokerError(
            f"The adapters in {adapters.source} are not plain LoRA for their base ({reason}), so "
            f"PEFT must merge them, and that needs a Hugging Face model. Run `stoker export "
            f"{adapters.base} --out DIR`, and name DIR as the base in {ADAPTER_CONFIG}."
        )
    merged = merge_with_peft(adapters, base.hf_checkpoint, reason)
    return Trained(merged.settings, location, merged.weights, adapters=adapters.source)


def _from_run(run: RunFolder, checkpoint: Checkpoint, verified: bool = False) -> Trained:
    if not run.exists():
        raise StokerError(
            f"{checkpoint.path} is outside its run, which holds the model's settings."
        )
    if not verified and (damage := checkpoint.damage()):
        raise StokerError(f"{checkpoint.path} is damaged: {damage}.")
    settings = run.settings()

    def weights() -> Weights:
        if settings.lora.rank:
            return _merged_weights(settings, checkpoint)
        stored = each_tensor(checkpoint.path, "model.")
        return ((name.removeprefix("model."), tensor) for name, tensor in stored)

    run.require_own_vocabulary()
    return Trained(settings.model, str(run.path), weights, settings, checkpoint)


def with_adapters(settings: Settings, checkpoint: Checkpoint) -> Decoder:
    """The model of a LoRA run as it trains, whole and on the CPU."""
    model, load_part = _blank_with_adapters(settings, checkpoint)
    allocate(model, torch.device("cpu"))
    load_part("")
    return model


def _merged_weights(settings: Settings, checkpoint: Checkpoint) -> Weights:
    """Of a LoRA run, with one module in memory at a time."""
    model, load_part = _blank_with_adapters(settings, checkpoint)

    @contextlib.contextmanager
    def holding(name: str) -> Iterator[None]:
        module = model.get_submodule(name).to_empty(device="cpu")
        load_part(name)
        yield
        module.to_empty(device="meta")

    return merged_weights(model, holding)


def _blank_with_adapters(
    settings: Settings, checkpoint: Checkpoint
) -> tuple[Decoder, Callable[[str], None]]:
    """The model on the meta device, and a function that loads the submodule of that name."""
    model = add_adapters(blank_decoder(settings.model), settings.lora)
    checkpoints = Checkpoints(checkpoint.path.parent)
    checkpoints.has_frozen()
    load_frozen, load_trained = checkpoints.frozen.loader(), checkpoint.loader()

    def load_part(name: str) -> None:
        load_frozen(model_tensors(model, trained=False, within=name))
        load_trained(model_tensors(model, trained=True, within=name))

    return model, load_part

"""Opening a saved model: a run, one of its checkpoints, a model folder or a hub name."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from stoker import files
from stoker.config.settings import ModelSettings, Settings, TokenizerSettings
from stoker.data.tokenizer import Tokenizer, open_tokenizer
from stoker.data.tokenizer.modelscope import is_modelscope_folder
from stoker.data.tokenizer.opening import ADDING_A_VOCABULARY, holds_tokenizer
from stoker.device import Compute
from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.models.causal_lm import CausalLM
from stoker.models.lora import add_adapters, merged_weights
from stoker.models.native.decoder import Decoder, materialize, meta_decoder
from stoker.models.native.fast_path import for_inference, use_fp32_on_overflow
from stoker.models.native.folder import (
    is_stoker_model_folder,
    read_native_settings,
    read_native_weights,
)
from stoker.models.native.hf_config import read_hf_settings
from stoker.models.native.hf_weights import HfCheckpoint, open_hf_tensors
from stoker.models.native.weights import Weights, load_weights, with_new_tokens
from stoker.models.peft import ADAPTER_CONFIG, Adapters, merge_with_peft
from stoker.outputs import inputs_of
from stoker.runs.checkpoints import (
    STATE_FILE,
    Checkpoint,
    Checkpoints,
    model_tensors,
    note_better_checkpoint,
    read_tensors,
)
from stoker.runs.folder import RunFolder

MEGATRON_TRACKER_FILE = "latest_checkpointed_iteration.txt"  # It marks a Megatron checkpoint.


@dataclass
class SavedModel:
    """Neither the weights nor the tokenizer are read until they are asked for."""

    settings: ModelSettings
    location: str  # the folder or hub name that has the tokenizer
    weights: Callable[[], Weights]
    run_settings: Settings | None = None
    checkpoint: Checkpoint | None = None
    adapters: str | None = None  # the folder or hub name of PEFT's adapters, if it has any
    hf_checkpoint: HfCheckpoint | None = None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self.tokenizer_with(TokenizerSettings())

    def tokenizer_with(self, options: TokenizerSettings) -> Tokenizer:
        """The model's tokenizer with `options` applied, or `options.path` if the model has none."""
        if Path(self.location).is_dir() and not holds_tokenizer(Path(self.location)):
            if options.path:
                return open_tokenizer(options.path, options)
            raise StokerError(
                "{location} holds weights but no vocabulary. {advice}",
                location=self.location,
                advice=ADDING_A_VOCABULARY,
            )
        tokenizer = open_tokenizer(self.location, replace(options, merges=None))
        requested = open_tokenizer(options.path, options) if options.path else None
        if requested is not None and requested.fingerprint != tokenizer.fingerprint:
            raise StokerError(
                "tokenizer.path is not the tokenizer of {location}, whose weights would mean "
                "nothing under it. Leave it out.",
                location=self.location,
            )
        return tokenizer

    def load_into(self, model: CausalLM, options: TokenizerSettings) -> None:
        """Loads the weights that a run begins with, and extends the embedding for new tokens."""
        load_weights(model, self.starting_weights(model.vocab_size, options))

    def starting_weights(self, vocab_size: int, options: TokenizerSettings) -> Weights:
        new_ids = range(self.settings.vocab_size, vocab_size)
        if options.add_tokens:
            before = self.tokenizer_with(replace(options, add_tokens=None))
            new_ids = range(before.vocab_size, self.tokenizer_with(options).vocab_size)
        elif not new_ids:
            return self.weights()
        return with_new_tokens(self.weights(), vocab_size, new_ids)

    def for_inference(self, compute: Compute) -> Decoder:
        """Each weight goes straight to the device, so the host never holds the whole model."""
        model = materialize(meta_decoder(self.settings).to(compute.dtype), compute.device)
        load_weights(model, self.weights())
        for_inference(model.eval(), compute.device, compute.dtype)
        if compute.precision == "fp16":
            use_fp32_on_overflow(model)
        return model

    @functools.cached_property
    def model(self) -> Decoder:
        """The unsharded model, on the CPU and in evaluation mode."""
        model = materialize(meta_decoder(self.settings), torch.device("cpu"))
        load_weights(model, self.weights())
        return model.eval()


def open_model(source: str, which: str = "latest", shape_only: bool = False) -> SavedModel:
    """`which` is `latest` or `best`. With `shape_only`, no weights are downloaded or checked."""
    path = Path(source).expanduser()
    if (path / STATE_FILE).is_file():
        return _from_run(Checkpoint(path.resolve()).run, Checkpoint(path.resolve()))
    run = RunFolder(path)
    if run.exists():
        checkpoints = Checkpoints(run.checkpoints)
        checkpoint = checkpoints.best() if which == "best" else checkpoints.latest()
        if checkpoint is None:
            raise StokerError(
                "The run {source} has no {which} checkpoint yet.",
                source=source,
                which=Message("best") if which == "best" else Message("latest"),
            )
        if which == "best":
            note_better_checkpoint(checkpoint)
        return _from_run(run, checkpoint, verified=True)
    if (path / MEGATRON_TRACKER_FILE).is_file() or (path / "mp_rank_00").is_dir():
        raise StokerError(
            "{source} is a Megatron checkpoint. Convert it first: stoker import {source} --out DIR",
            source=source,
        )
    if is_modelscope_folder(path):
        raise StokerError(
            "{source} is a ModelScope model. Convert it first: stoker import {source} --out DIR",
            source=source,
        )
    could_be_on_hub = not path.parent.is_dir() or path.parent == Path()
    has_config = any((path / file).is_file() for file in ("config.json", ADAPTER_CONFIG))
    if not has_config and (path.exists() or not could_be_on_hub):
        raise StokerError(
            "{source} is neither a Stoker run nor a Hugging Face model folder.", source=source
        )
    name = str(path) if path.exists() else source
    if is_stoker_model_folder(path):
        settings = read_native_settings(path)
        return SavedModel(settings, name, functools.partial(read_native_weights, path, settings))
    if adapters := Adapters.find(name):
        return _from_adapters(adapters, shape_only)
    return _from_hf_folder(name, shape_only)


def _from_hf_folder(name: str, shape_only: bool) -> SavedModel:
    settings = read_hf_settings(name)
    if shape_only:
        return SavedModel(settings, name, lambda: _from_hf_folder(name, False).weights())
    checkpoint = HfCheckpoint(name, settings, open_hf_tensors(name))
    return SavedModel(checkpoint.settings, name, checkpoint.weights, hf_checkpoint=checkpoint)


def _from_adapters(adapters: Adapters, shape_only: bool) -> SavedModel:
    """Plain LoRA is merged into its base as that is read. PEFT merges any other kind at once."""
    try:
        open_base = _from_hf_folder if adapters.include_base else open_model
        base = open_base(adapters.base, shape_only=shape_only)
    except StokerError as error:
        raise StokerError(
            "{source} holds adapters, and their base cannot be opened. If it has moved, fix "
            "base_model_name_or_path in adapter_config.json.\n"
            "{error}",
            source=adapters.source,
            error=error,
        ) from None
    settings = adapters.settings_with_vocab(base.settings)
    location = adapters.source if adapters.has_tokenizer else base.location

    def weights() -> Weights:
        if shape_only:
            return _from_adapters(adapters, shape_only=False).weights()
        return adapters.merged(base.weights(), settings)

    if shape_only or not (reason := adapters.why_not_plain_lora(settings)):
        return SavedModel(settings, location, weights, adapters=adapters.source)
    if base.hf_checkpoint is None:
        raise StokerError(
            "The adapters in {source} are not plain LoRA for their base ({reason}), so PEFT must "
            "merge them, and that needs a Hugging Face model. Run `stoker export {base} --out "
            "DIR`, and name DIR as the base in adapter_config.json.",
            source=adapters.source,
            reason=reason,
            base=adapters.base,
        )
    merged = merge_with_peft(adapters, base.hf_checkpoint, reason)
    return SavedModel(merged.settings, location, merged.weights, adapters=adapters.source)


def _from_run(run: RunFolder, checkpoint: Checkpoint, verified: bool = False) -> SavedModel:
    if not run.exists():
        raise StokerError(
            "{path} is outside its run, which holds the model's settings.", path=checkpoint.path
        )
    if not verified and (damage := checkpoint.find_damage()):
        raise StokerError("{path} is damaged: {damage}.", path=checkpoint.path, damage=damage)
    settings = run.settings()

    def weights() -> Weights:
        if settings.lora.rank:
            return _merged_weights(settings, checkpoint)
        stored = read_tensors(checkpoint.path, "model.")
        return ((name.removeprefix("model."), tensor) for name, tensor in stored)

    run.require_own_vocabulary()
    return SavedModel(settings.model, str(run.path), weights, settings, checkpoint)


def load_with_adapters(settings: Settings, checkpoint: Checkpoint) -> Decoder:
    """Returns a LoRA run's model on the CPU, with its adapters not merged."""
    model, load_module = _blank_with_adapters(settings, checkpoint)
    materialize(model, torch.device("cpu"))
    load_module("")
    return model


def _merged_weights(settings: Settings, checkpoint: Checkpoint) -> Weights:
    """Yields a LoRA run's merged weights, with one module in memory at a time."""
    model, load_module = _blank_with_adapters(settings, checkpoint)

    @contextlib.contextmanager
    def loaded(name: str) -> Iterator[None]:
        module = model.get_submodule(name).to_empty(device="cpu")
        load_module(name)
        yield
        module.to_empty(device="meta")

    return merged_weights(model, loaded)


def _blank_with_adapters(
    settings: Settings, checkpoint: Checkpoint
) -> tuple[Decoder, Callable[[str], None]]:
    """Returns the model on the meta device, and a function that loads one submodule by name."""
    model = add_adapters(meta_decoder(settings.model), settings.lora)
    checkpoints = Checkpoints(checkpoint.path.parent)
    checkpoints.has_frozen()  # It raises if the frozen weights are damaged.
    load_frozen, load_adapters = checkpoints.frozen.loader(), checkpoint.loader()

    def load_module(name: str) -> None:
        load_frozen(model_tensors(model, trainable=False, submodule=name))
        load_adapters(model_tensors(model, trainable=True, submodule=name))

    return model, load_module


def model_inputs(source: str) -> dict[str, list[str]]:
    """Lists the paths that an output must not overwrite: the model and all that it depends on."""
    path = Path(source).expanduser()
    run = Checkpoint(path.resolve()).run if (path / STATE_FILE).is_file() else RunFolder(path)
    inputs: dict[str, list[str]] = {Message("the model"): [source]}
    bases = [path]
    if run.exists():  # It needs its base model and its data to resume.
        run_inputs = inputs_of(run.settings().flat())
        recorded_base = run.base_record().get("source", "")
        run_inputs["model.init_from"] = [*run_inputs.get("model.init_from", []), recorded_base]
        for setting, names in run_inputs.items():
            located = [run.locate(name) for name in names if name]
            inputs[Message("the run's {setting}", setting=setting)] = located
            if setting == "model.init_from":
                bases = [Path(base) for base in located]
    adapter_bases = [base for folder in bases for base in _adapted_bases(folder)]
    return inputs | {Message("the adapters' base"): adapter_bases}


def _adapted_bases(folder: Path) -> list[str]:
    """Every place that the base of PEFT's adapters may be read from."""
    if not (config := folder / ADAPTER_CONFIG).is_file():
        return []
    name = files.read_json(config).get("base_model_name_or_path")
    return [str(parent / name) for parent in (Path(), *folder.resolve().parents) if name]

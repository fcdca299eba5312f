"""Merging adapters of any kind with PEFT's own code. The whole model is in memory for this."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from stoker.config.settings import ModelSettings
from stoker.convert.huggingface_checkpoint import HfCheckpoint, listed
from stoker.convert.huggingface_config import from_hf_config, read_hf_config
from stoker.convert.huggingface_weights import in_memory
from stoker.convert.peft_reading import Adapters
from stoker.errors import StokerError
from stoker.extras import import_extra

PROBE_TOKENS = 16
TOLERANCE = 2e-3  # of the largest logit


@torch.no_grad()
def merge_with_peft(adapters: Adapters, base: HfCheckpoint, reason: str) -> HfCheckpoint:
    """`reason` is what makes them more than plain LoRA."""
    described = f"the adapters in {adapters.source} ({reason})"
    peft = import_extra("peft", "peft", f"Merging {described}")
    try:
        with _quiet(), torch.random.fork_rng(devices=[]):
            # Some kinds start from a randomised SVD, and every rank must get the same model.
            torch.default_generator.manual_seed(0)
            model = _merged(peft, adapters, _transformers_model(base, adapters))
    except Exception as error:  # PEFT's errors share no base class.
        cause = " ".join(str(error).split())[:400]
        raise StokerError(
            f"PEFT cannot merge {described} into {base.source}: {cause}\n"
            "Stoker needs one set of weights. Check that this is their base; "
            "adapters of a kind that cannot be merged run only under PEFT."
        ) from None
    tensors = model.state_dict()
    settings = from_hf_config(model.config, adapters.source)
    # Merging may untie the tables. Where they are still equal, `HfCheckpoint` keeps them tied.
    settings = _with_new_biases(replace(settings, tied=base.settings.tied), model, tensors)
    return HfCheckpoint(adapters.source, settings, in_memory(tensors))


def _transformers_model(base: HfCheckpoint, adapters: Adapters) -> Any:
    """From tensors, since Transformers would itself apply any adapters in the base's folder."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    config = read_hf_config(base.source)
    tensors = {name: tensor.read().float() for name, tensor in base.tensors.items()}
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model, loaded = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    if loaded["missing_keys"]:
        raise ValueError(f"Transformers finds no {listed(loaded['missing_keys'])} in the base.")
    if (rows := adapters.settings_over(base.settings).vocab_size) != base.settings.vocab_size:
        model.resize_token_embeddings(rows)
    return model


def _merged(peft: Any, adapters: Adapters, base: Any) -> Any:
    model = peft.PeftModel.from_pretrained(base, adapters.source, torch_device="cpu")
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("they are a learned prompt, and change no weight.")
    # Loaded once more, since only this call tells which tensors were left over.
    loaded = model.load_adapter(adapters.source, "default", torch_device="cpu")
    if loaded.unexpected_keys:
        raise ValueError(f"it has no place for {listed(loaded.unexpected_keys)}.")
    if loaded.missing_keys:
        raise ValueError(f"their file lacks {listed(loaded.missing_keys)}.")
    rows = base.config.get_text_config().vocab_size
    probe = torch.linspace(0, rows // 2, PROBE_TOKENS).long()[None]
    before = model.eval()(input_ids=probe).logits
    _prepare_to_merge(model)
    merged = model.merge_and_unload()
    gap = (merged(input_ids=probe).logits - before).abs().max()
    if not gap <= TOLERANCE * before.abs().max():
        raise ValueError(f"merging them changes the logits by {gap:.3g}.")
    return merged


def _prepare_to_merge(model: nn.Module) -> None:
    """Gives each adapter somewhere of its own to go."""
    seen = set()
    modules: Iterator[Any] = model.modules()
    for module in modules:
        # An adapter on a tied embedding must not reach the head by being merged, nor the reverse.
        if isinstance(module, nn.Linear | nn.Embedding):
            if module.weight.data_ptr() in seen:
                module.weight = copy.deepcopy(module.weight)
            seen.add(module.weight.data_ptr())
        if any(getattr(module, "lora_bias", {}).values()):
            layer = module.get_base_layer()
            if isinstance(layer, nn.Linear) and layer.bias is None:
                layer.bias = nn.Parameter(torch.zeros(layer.out_features))


def _with_new_biases(
    settings: ModelSettings, model: nn.Module, tensors: dict[str, Tensor]
) -> ModelSettings:
    """After `lora_bias`. A stock class has a bias on all of a part's matrices or on none."""
    linears = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    biased = [name for name, linear in linears.items() if linear.bias is not None]
    for part, switches in ("self_attn", ("qkv_bias", "output_bias")), ("mlp", ("mlp_bias",)):
        had = tuple(getattr(settings, switch) for switch in switches)
        # Qwen2 has biases on query, key and value already.
        marker = f".{part}.o_proj" if any(had) else f".{part}."
        if all(had) or not any(marker in name and "vision" not in name for name in biased):
            continue
        changes: dict[str, Any] = dict.fromkeys(switches, True)
        settings = replace(settings, **changes)
        for name, linear in linears.items():
            if f".{part}." in name:
                tensors.setdefault(f"{name}.bias", torch.zeros(linear.out_features))
    return settings


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """What the two libraries warn of is checked here, and their progress bars say nothing."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()

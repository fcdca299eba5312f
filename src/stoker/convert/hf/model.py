"""Writing a model and its tokenizer as a Hugging Face folder."""

import contextlib
import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker import console, files
from stoker.convert.hf.model_card import CARD_FILE, History, model_card
from stoker.data.examples.templates import stop_ids
from stoker.data.tokenizer import Tokenizer
from stoker.data.tokenizer.huggingface import HuggingFaceTokenizer
from stoker.errors import StokerError
from stoker.extras import installed_version
from stoker.i18n import Message, tr
from stoker.models.native.decoder import Decoder
from stoker.models.native.families.family import Family
from stoker.models.native.families.llama import LLAMA
from stoker.models.native.families.qwen import QWEN2
from stoker.models.native.folder import write_native_model
from stoker.models.native.hf_config import export_family, to_hf_config, why_not_exportable
from stoker.models.native.hf_weights import hf_tensors
from stoker.models.size import parameter_count
from stoker.models.weights import save_tensors
from stoker.outputs import FolderOutput

MODEL_FOLDER = FolderOutput("model")


@dataclass(frozen=True)
class Storage:
    """How weights are written."""

    dtype: torch.dtype = torch.float32
    max_shard_size: str = "5GB"

    def cast(self, name: str, tensor: Tensor) -> Tensor:
        stored = tensor.to(self.dtype)
        if self.dtype == torch.float16 and (stored.isinf() & tensor.isfinite()).any():
            raise StokerError(
                "{name} holds a value of size {value:.3g}, and fp16 ends at {limit:,.0f}. Use "
                "--dtype bf16.",
                name=name,
                value=tensor.abs().max(),
                limit=torch.finfo(self.dtype).max,
            )
        return stored


DEFAULT_STORAGE = Storage()


def write_hf_model(
    model: Decoder,
    family: Family,
    folder: Path,
    tokenizer: Tokenizer | None,
    storage: Storage = DEFAULT_STORAGE,
) -> None:
    tensors = {name: storage.cast(name, tensor) for name, tensor in hf_tensors(model, family)}
    _save_shards(tensors, folder, storage.max_shard_size)
    # Without a version, Transformers 4.57 warns that the tokenizer has Mistral's faulty pattern.
    shared = token_ids(tokenizer, model.settings.vocab_size)
    shared["transformers_version"] = installed_version()
    dtype = {"dtype": str(storage.dtype).removeprefix("torch.")}
    files.write_json(folder / "config.json", to_hf_config(model.settings, family) | dtype | shared)
    write_generation_config(folder, tokenizer, model.settings.vocab_size)


def write_generation_config(folder: Path, tokenizer: Tokenizer | None, vocab_size: int) -> None:
    generation = (tokenizer.sampling_defaults if tokenizer else {}) | token_ids(
        tokenizer, vocab_size
    )
    generation["transformers_version"] = installed_version()
    # This fallback stays out of config.json, where it would freeze the EOS token's embedding.
    if tokenizer and generation["pad_token_id"] is None:
        generation["pad_token_id"] = tokenizer.end_id
    files.write_json(folder / "generation_config.json", generation)


def token_ids(tokenizer: Tokenizer | None, vocab_size: int) -> dict[str, Any]:
    """Each id is written even if null, since some classes default to ids of their vocabulary."""
    if tokenizer is None:
        return dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    ends = list(dict.fromkeys([*tokenizer.base_end_ids, *stop_ids(tokenizer)]))
    return {
        "bos_token_id": tokenizer.start_id,
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": tokenizer.pad_id if (tokenizer.pad_id or 0) < vocab_size else None,
    }


def _save_shards(tensors: dict[str, Tensor], folder: Path, max_shard_size: str) -> None:
    from huggingface_hub import split_torch_state_dict_into_shards

    split = split_torch_state_dict_into_shards(tensors, max_shard_size=max_shard_size)
    for file, names in split.filename_to_tensors.items():
        save_tensors({name: tensors[name] for name in names}, folder / file)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        files.write_json(folder / "model.safetensors.index.json", index)


def write_model_folder(
    out: Path,
    model: Decoder,
    tokenizer: Tokenizer | None,
    step: int | None,
    storage: Storage = DEFAULT_STORAGE,
    history: History | None = None,
) -> str:
    """Replaces `out`, so call `require_writable` first. Returns the format's name, for the user.

    A model that no Transformers class can hold, such as PanGu, is written in Stoker's own format.
    """
    if not model.settings.query_layer and export_family(model.settings) is None:
        raise StokerError(why_not_exportable(model.settings))
    family = _family(model, tokenizer)
    if family is LLAMA and export_family(model.settings) is QWEN2:
        model = _with_output_bias(model)
    size = storage.dtype.itemsize * parameter_count(model.settings)
    library = "transformers" if family else "stoker"
    card = model_card(out.resolve().name, library, model.settings, tokenizer, history)
    with building_export(out, MODEL_FOLDER, size, tokenizer, step, card) as folder:
        if family:
            write_hf_model(model, family, folder, tokenizer, storage)
        else:
            if storage.max_shard_size != DEFAULT_STORAGE.max_shard_size:
                console.note(tr("--max_shard_size is not used: Stoker's own folder has one file."))
            write_native_model(_cast(model, storage), folder)
    return family.class_name if family else Message("a Stoker model folder")


@contextlib.contextmanager
def building_export(
    out: Path,
    output: FolderOutput,
    size: int,
    tokenizer: Tokenizer | None,
    step: int | None,
    card: str,
    processor: Mapping[str, dict[str, Any]] | None = None,
) -> Iterator[Path]:
    """Yields a folder for the weights. Then adds the tokenizer and card, and moves it to `out`.

    `processor` has the JSON files that say how to feed a vision tower.
    """
    files.require_space(out, size, Message("the model"), Message("choose another --out"))
    with files.building_folder(out.resolve()) as folder:
        yield folder
        if tokenizer:
            tokenizer.save(folder)
        for name, values in (processor or {}).items():
            path = folder / name
            files.write_json(path, values | (files.read_json(path) if path.exists() else {}))
        if processor and tokenizer and tokenizer.chat_template:  # A processor looks only here.
            files.write_text(folder / "chat_template.jinja", tokenizer.chat_template)
        files.write_text(folder / CARD_FILE, card)
        output.write_manifest(folder, step=step)


def _family(model: Decoder, tokenizer: Tokenizer | None) -> Family | None:
    """The family to write, with a note where Transformers would tokenise differently."""
    family = export_family(model.settings)
    if isinstance(tokenizer, HuggingFaceTokenizer):
        if family is QWEN2 and not _splits_text_as_qwen2(tokenizer):
            return _avoid_qwen2(model)
    elif family and tokenizer:
        console.note(tr("Transformers opens this model but not its vocabulary. Stoker opens both."))
    return family


def _splits_text_as_qwen2(tokenizer: HuggingFaceTokenizer) -> bool:
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    rules = json.loads(tokenizer.backend.to_str())
    same_pattern = json.dumps(PRETOKENIZE_REGEX) in json.dumps(rules["pre_tokenizer"])
    return same_pattern and rules["normalizer"] == {"type": "NFC"}


def _avoid_qwen2(model: Decoder) -> Family:
    """The family to export as. Given a zero output bias, Llama computes what Qwen2 does."""
    if model.settings.width % model.settings.heads or model.settings.sliding_window:
        console.note(
            tr(
                "AutoTokenizer replaces the tokenizer's rules with Qwen's own for any Qwen2 "
                "model. Load this one with PreTrainedTokenizerFast."
            )
        )
        return QWEN2
    console.note(
        tr(
            "AutoTokenizer replaces the tokenizer's rules with Qwen's own for any Qwen2 model, so "
            "this one is written as the equivalent Llama."
        )
    )
    return LLAMA


def _cast(model: Decoder, storage: Storage) -> Decoder:
    """Returns a copy of the model with its weights in the storage dtype."""
    weights = {
        id(weight): torch.nn.Parameter(storage.cast(name, weight.detach()))
        for name, weight in model.named_parameters()
    }
    return copy.deepcopy(model, weights)


def _with_output_bias(original: Decoder) -> Decoder:
    """Returns a copy with zero biases on attention's output. It shares all other weights."""
    model = copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})
    for name, module in model.named_modules():
        if name.endswith("attention.output"):
            module.bias = torch.nn.Parameter(torch.zeros(model.settings.width))
    model.settings = replace(model.settings, output_bias=True)
    return model

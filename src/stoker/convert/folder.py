"""Writing a model and its tokenizer as a folder. Only our own output is ever overwritten."""

import contextlib
import copy
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from stoker import console, files
from stoker.config.presets import parameter_count
from stoker.convert.huggingface import DEFAULT_STORAGE, Storage, write_hf_model
from stoker.convert.huggingface_config import export_family, why_not_exportable
from stoker.convert.model_card import CARD_FILE, History, model_card
from stoker.convert.native import write_native_model
from stoker.data.tokenizer import Tokenizer
from stoker.data.tokenizer.huggingface import HuggingFaceTokenizer
from stoker.errors import StokerError
from stoker.model.decoder import Decoder
from stoker.model.families.family import Family
from stoker.model.families.llama import LLAMA
from stoker.model.families.qwen2 import QWEN2
from stoker.output_marks import FolderOutput
from stoker.outputs import require_writable

MODEL_FOLDER = FolderOutput("model")


def write_model_folder(
    out: Path,
    model: Decoder,
    tokenizer: Tokenizer | None,
    step: int | None,
    storage: Storage = DEFAULT_STORAGE,
    history: History | None = None,
) -> str:
    """Returns the name of the form that the model took."""
    if not model.settings.query_layer and export_family(model.settings) is None:
        raise StokerError(why_not_exportable(model.settings))
    family = _family(model, tokenizer)
    if family is LLAMA and export_family(model.settings) is QWEN2:
        model = _with_output_bias(model)
    size = storage.dtype.itemsize * parameter_count(model.settings)
    library = "transformers" if family else "stoker"
    card = model_card(out.resolve().name, library, model.settings, tokenizer, history)
    with replacing(out, MODEL_FOLDER, size, tokenizer, step, card) as folder:
        if family:
            write_hf_model(model, family, folder, tokenizer, storage)
        else:
            if storage.max_shard_size != DEFAULT_STORAGE.max_shard_size:
                console.note("--max_shard_size is not used: Stoker's own folder has one file.")
            write_native_model(_cast(model, storage), folder)
    return family.class_name if family else "a Stoker model folder"


@contextlib.contextmanager
def replacing(
    out: Path,
    output: FolderOutput,
    size: int,
    tokenizer: Tokenizer | None,
    step: int | None,
    card: str,
) -> Iterator[Path]:
    """Yields a folder for the weights, and adds all else that an export has."""
    require_writable(out, output.kind)
    files.require_space(out, size, "the model", "choose another --out")
    with files.building_folder(out.resolve()) as folder:
        yield folder
        if tokenizer:
            tokenizer.save(folder)
        files.write_text(folder / CARD_FILE, card)
        output.write_manifest(folder, step=step)


def _family(model: Decoder, tokenizer: Tokenizer | None) -> Family | None:
    """The family to write, with a note where Transformers would tokenise differently."""
    family = export_family(model.settings)
    if isinstance(tokenizer, HuggingFaceTokenizer):
        if family is QWEN2 and not _splits_text_as_qwen2(tokenizer):
            return _leave_qwen2(model)
    elif family and tokenizer:
        console.note("Transformers opens this model but not its vocabulary. Stoker opens both.")
    return family


def _splits_text_as_qwen2(tokenizer: HuggingFaceTokenizer) -> bool:
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    rules = json.loads(tokenizer.backend.to_str())
    same_words = json.dumps(PRETOKENIZE_REGEX) in json.dumps(rules["pre_tokenizer"])
    return same_words and rules["normalizer"] == {"type": "NFC"}


def _leave_qwen2(model: Decoder) -> Family:
    """The family to export as. Given a zero output bias, Llama computes what Qwen2 does."""
    reason = "AutoTokenizer replaces the tokenizer's rules with Qwen's own for any Qwen2 model"
    if model.settings.width % model.settings.heads or model.settings.sliding_window:
        console.note(f"{reason}. Load this one with PreTrainedTokenizerFast.")
        return QWEN2
    console.note(f"{reason}, so this one is written as the equivalent Llama.")
    return LLAMA


def _cast(model: Decoder, storage: Storage) -> Decoder:
    """A copy, which leaves the original as it is."""
    weights = {
        id(weight): torch.nn.Parameter(storage.cast(name, weight.detach()))
        for name, weight in model.named_parameters()
    }
    return copy.deepcopy(model, weights)


def _with_output_bias(original: Decoder) -> Decoder:
    """A copy that shares the original's weights, and leaves it as it is."""
    model = copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})
    for name, module in model.named_modules():
        if name.endswith("attention.output"):
            module.bias = torch.nn.Parameter(torch.zeros(model.settings.width))
    model.settings = replace(model.settings, output_bias=True)
    return model

"""Writing a model as a Hugging Face folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from stoker import files
from stoker.convert.huggingface_config import to_hf_config
from stoker.convert.huggingface_weights import hf_tensors
from stoker.data.examples.templates import stop_ids
from stoker.data.tokenizer import Tokenizer
from stoker.errors import StokerError
from stoker.model.decoder import Decoder
from stoker.model.families.family import Family
from stoker.transformers_version import installed_version

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Storage:
    """How weights are written."""

    dtype: torch.dtype = torch.float32
    max_shard_size: str = "5GB"

    def cast(self, name: str, tensor: Tensor) -> Tensor:
        stored = tensor.to(self.dtype)
        if self.dtype == torch.float16 and (stored.isinf() & tensor.isfinite()).any():
            raise StokerError(
                f"{name} holds a value of size {tensor.abs().max():.3g}, and fp16 ends at "
                f"{torch.finfo(self.dtype).max:,.0f}. Use --dtype bf16."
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
    shared = _token_ids(tokenizer, model.settings.vocab_size)
    shared["transformers_version"] = installed_version()
    dtype = {"dtype": str(storage.dtype).removeprefix("torch.")}
    files.write_json(folder / "config.json", to_hf_config(model.settings, family) | dtype | shared)
    generation = (tokenizer.sampling_defaults if tokenizer else {}) | shared
    # Not in config.json, where the pad token's embedding would get no gradient.
    if tokenizer and generation["pad_token_id"] is None:
        generation["pad_token_id"] = tokenizer.end_id
    files.write_json(folder / "generation_config.json", generation)


def _token_ids(tokenizer: Tokenizer | None, rows: int) -> dict[str, Any]:
    """Each is written even if null, since some classes default to ids of their own vocabulary."""
    if tokenizer is None:
        return dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    ends = list(dict.fromkeys([*tokenizer.base_end_ids, *stop_ids(tokenizer)]))
    return {
        "bos_token_id": tokenizer.start_id,
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": tokenizer.pad_id if (tokenizer.pad_id or 0) < rows else None,
    }


def _save_shards(tensors: dict[str, Tensor], folder: Path, max_shard_size: str) -> None:
    from huggingface_hub import split_torch_state_dict_into_shards

    split = split_torch_state_dict_into_shards(tensors, max_shard_size=max_shard_size)
    for file, names in split.filename_to_tensors.items():
        save_tensors({name: tensors[name] for name in names}, folder / file)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        files.write_json(folder / "model.safetensors.index.json", index)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    # safetensors ignores the umask, and a server under another user could not read the weights.
    usual_mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise StokerError(f"{path} could not be written: {error}. Check the disk.") from None
    path.chmod(usual_mode)

"""The decoder's weights: initialising, loading and saving them, and the rows of new tokens."""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from stoker.config.settings import ModelSettings
from stoker.dtensor import assign, local
from stoker.errors import StokerError
from stoker.models.layers import Linear

OUTPUT_PROJECTIONS = ("attention.output.weight", "down.weight")

# Yields unsharded CPU tensors under the decoder's parameter names. They come one at a time, so that
# a model never needs to fit in host memory.
Weights = Iterator[tuple[str, Tensor]]

# Embedding rows closer than this count as duplicates. The unit is a typical row's distance from the
# mean. Unused tokens of GPT-2 and SmolLM2 are within 0.07 of another row, SmolLM2-Instruct's chat
# tokens are at 0.17, and ordinary tokens are beyond 0.4.
DUPLICATE_DISTANCE = 0.1
SKETCH_WIDTH = 24  # the dimensions of the random projection in `untrained_rows`
CHUNK_ROWS = 256


@torch.no_grad()
def init_weights(
    model: nn.Module, settings: ModelSettings, seed: int, unit_variance_embedding: bool
) -> None:
    """Initialises the weights so that the first loss is near ln(vocab_size).

    Each tensor is drawn on the CPU from the seed and its name, so all parallel layouts start alike.
    An N(0, 1) embedding learns faster, but only at a learning rate far above the other parameters'.
    """
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:  # Under LoRA, the base model's weights are loaded.
            continue
        fan_in = parameter.size(-1)
        if name.endswith(".lora_a.weight"):  # A has the variance of PEFT's Kaiming uniform.
            adapted_name = name.removesuffix(".lora_a.weight")
            _normal_(parameter, 1 / math.sqrt(3 * fan_in), seed, adapted_name)
        elif ".lora_" in name:  # B is zero, so that the adapters start as a no-op.
            local(parameter).zero_()
        elif parameter.ndim == 1:
            local(parameter).fill_(0.0 if name.endswith("bias") else 1.0)
        else:
            _normal_(parameter, _std(name, fan_in, settings, unit_variance_embedding), seed, name)


def _normal_(parameter: torch.Tensor, std: float, seed: int, name: str) -> None:
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    assign(parameter, torch.empty(parameter.shape).normal_(0, std, generator=generator))


def _std(name: str, fan_in: int, settings: ModelSettings, unit_variance_embedding: bool) -> float:
    depth_scale = math.sqrt(2 * settings.layers)
    is_output_projection = name.endswith(OUTPUT_PROJECTIONS)
    if settings.init_std is not None:
        return settings.init_std / depth_scale if is_output_projection else settings.init_std
    if "embedding" in name:
        # As a tied head, this gives logits of std 0.4 at most, adding 0.08 to the first loss.
        return 1.0 if unit_variance_embedding else min(0.02, 0.4 / math.sqrt(fan_in))
    if name == "head.weight":
        return 0.001
    if is_output_projection:
        # With zero-initialised residual branches, a tied head would predict its own input, and a
        # post-norm would divide by zero.
        must_be_nonzero = settings.tied or settings.post_norms
        return 1 / math.sqrt(fan_in) / depth_scale if must_be_nonzero else 0.0
    return 1 / math.sqrt(fan_in)


@torch.no_grad()
def load_weights(model: torch.nn.Module, weights: Weights) -> None:
    parameters = dict(model.named_parameters())  # A pipeline's stage has only some.
    for name, values in weights:
        if name not in parameters:
            continue
        module_name, _, kind = name.rpartition(".")
        module = model.get_submodule(module_name)
        if isinstance(module, Linear) and module.is_quantized and kind == "weight":
            module.store_quantized(values)
        else:
            assign(parameters[name], values)


def with_new_tokens(weights: Weights, rows: int, new_ids: range) -> Weights:
    """New rows start as the mean of the old, which keeps predictions as they were (Hewitt, 2021).

    `rows` is the new vocabulary size. A stored embedding's padding may overlap `new_ids`.
    """
    for name, values in weights:
        if name in ("embedding.weight", "head.weight"):
            mean = values[: new_ids.start].float().mean(0)
            values = torch.cat([values.float(), mean.expand(rows - len(values), -1)])
            values[new_ids.start : new_ids.stop] = mean
        yield name, values


@torch.no_grad()
def untrained_rows(embedding: Tensor, ids: list[int]) -> set[int]:
    """Returns those of `ids` whose embedding row was probably never trained.

    Tokens that never occur all get the same updates, so their rows end up alike or decay to zero. A
    row that was added later starts as zero, the mean or a copy. So an untrained row is one that is
    very close to another row, to zero or to the mean.
    """
    if not ids:
        return set()
    sample = embedding[:: max(len(embedding) // 4096, 1)].float()
    total = sum(part.float().sum(0) for part in embedding.split(CHUNK_ROWS))
    mean = total / torch.tensor(len(embedding))
    limit = DUPLICATE_DISTANCE * (sample - mean).norm(dim=1).median()
    # Neighbours are sought in a random projection, which is far cheaper and keeps close rows close.
    projection = torch.randn(len(mean), SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    sketch = torch.cat([(part.float() - mean) @ projection for part in embedding.split(CHUNK_ROWS)])
    squares, untrained = sketch.square().sum(1), set()
    for chunk_ids in torch.tensor(ids).split(CHUNK_ROWS):
        # These are squared distances, less a constant for each row.
        distances = torch.addmm(squares, sketch[chunk_ids], sketch.T, alpha=-2)
        distances[torch.arange(len(chunk_ids)), chunk_ids] = torch.inf
        rows, nearest = embedding[chunk_ids].float(), embedding[distances.argmin(1)].float()
        gaps = torch.stack([rows - nearest, rows - mean, rows]).norm(dim=2).amin(0)
        untrained.update(chunk_ids[gaps <= limit].tolist())
    return untrained


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    # safetensors ignores the umask, and a server under another user could not read the weights.
    default_mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise StokerError(
            "{path} could not be written: {error}. Check the disk.", path=path, error=error
        ) from None
    path.chmod(default_mode)

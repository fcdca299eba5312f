"""The decoder. Every family of models is a setting of it. It knows nothing of sharding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.allocator import keep_freed_memory
from stoker.config.settings import ModelSettings
from stoker.inference.kv_cache import KVCache
from stoker.kernels.attention import Documents, Mask
from stoker.model.activations import ACTIVATIONS
from stoker.model.attention import Attention
from stoker.model.experts import MixtureOfExperts
from stoker.model.linear import Head, Linear, project
from stoker.model.norms import make_norm
from stoker.model.rope import Rotation, rotation


class MLP(nn.Module):
    fuse_projections = False

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, inner, bias = settings.width, settings.ffn_width, settings.mlp_bias
        self.gate = Linear(width, inner, bias) if settings.is_gated else None
        self.up = Linear(width, inner, bias)
        self.down = Linear(inner, width, bias)
        self.activation = ACTIVATIONS[settings.activation]

    def forward(self, x: Tensor, token_weights: Tensor | None = None) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        gate, up = project(x, (self.gate, self.up), self.fuse_projections)
        return self.down(self.activation(gate) * up)


class Block(nn.Module):
    def __init__(self, settings: ModelSettings, layer: int) -> None:
        super().__init__()
        self.attention_norm = make_norm(settings)
        self.attention = Attention(settings, settings.window_of(layer))
        self.post_attention_norm = make_norm(settings) if settings.post_norms else None
        self.mlp_norm = make_norm(settings)
        self.mlp = MixtureOfExperts(settings) if settings.experts else MLP(settings)
        self.post_mlp_norm = make_norm(settings) if settings.post_norms else None
        self.dropout = settings.dropout

    def forward(
        self,
        x: Tensor,
        rotation: Rotation | None,
        mask: Mask,
        kv_cache: KVCache | None,
        query_input: Tensor | None = None,
    ) -> Tensor:
        normed = self.attention_norm(x)
        query_input = normed if query_input is None else query_input
        attended = self.attention(normed, query_input, rotation, mask, kv_cache)
        x = x + self._finish(attended, self.post_attention_norm)
        token_weights = mask.token_weights if isinstance(mask, Documents) else None
        return x + self._finish(self.mlp(self.mlp_norm(x), token_weights), self.post_mlp_norm)

    def _finish(self, branch: Tensor, norm: nn.Module | None) -> Tensor:
        branch = branch if norm is None else norm(branch)
        return F.dropout(branch, self.dropout) if self.training and self.dropout else branch


class Decoder(nn.Module):
    residual_dtype = torch.float32

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        self.embedding = _table(settings.vocab_size, settings.width)
        learned = settings.positions == "learned"
        self.position_embedding = _table(settings.context, settings.width) if learned else None
        self.dropout = nn.Dropout(settings.dropout)
        self.blocks = nn.ModuleList(Block(settings, layer) for layer in range(settings.layers))
        self.final_norm = make_norm(settings)
        # PanGu-α ends with one more block, whose queries come from the position alone.
        pangu = settings.query_layer
        self.query_embedding = _table(settings.context, settings.width) if pangu else None
        self.query_block = Block(settings, settings.layers) if pangu else None
        self.head = Head(settings.width, settings.vocab_size)
        self.tie()

    def all_blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def tie(self) -> None:
        """Ties the head to the embedding. Call it again after anything that replaces parameters."""
        if self.settings.tied:
            self.head.weight = self.embedding.weight  # type: ignore[assignment]

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        documents: Documents | None = None,
        read_out: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Logits, or what `read_out` makes of the last hidden states.

        An objective passes its loss as `read_out`, since FSDP gathers the head's weight only for
        the length of this call. With `documents`, `tokens` is one flat row.
        """
        return (read_out or self.head)(self.hidden_states(tokens, positions, documents))

    def next_logits(
        self,
        tokens: Tensor,
        kv_caches: Sequence[KVCache],
        positions: Tensor | None = None,
        mask: Mask = None,
    ) -> Tensor:
        """Logits of each row's next token, continuing from the blocks' KV caches."""
        return self.head(self.hidden_states(tokens, positions, mask, kv_caches)[:, -1])

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Mask = None,
        kv_caches: Sequence[KVCache] | None = None,
    ) -> Tensor:
        if positions is None:
            start = kv_caches[0].length if kv_caches else 0
            positions = torch.arange(start, start + tokens.size(1), device=tokens.device)[None]
        x, ropes = self.embed(tokens, positions), self._rotations(positions)
        for index, block in enumerate(self.blocks):
            x = block(x, ropes[index], mask, kv_caches[index] if kv_caches else None)
        x = self.final_norm(x)
        if self.query_block is not None and self.query_embedding is not None:
            queries = self.dropout(self.query_embedding(positions).expand_as(x))
            x = self.query_block(x, ropes[-1], mask, kv_caches[-1] if kv_caches else None, queries)
        return x

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.embedding(tokens)
        if self.settings.scale_embedding:
            x = x * math.sqrt(self.settings.width)
        if self.position_embedding is not None:
            x = x + self.position_embedding(positions)
        return self.dropout(x.to(self.residual_dtype))

    def _rotations(self, positions: Tensor) -> list[Rotation | None]:
        """For each block."""
        settings = self.settings
        layers = range(settings.layers + settings.query_layer)
        if settings.positions != "rope":
            return [None for _ in layers]
        whole = local = rotation(positions, settings, self.residual_dtype)
        if base := settings.window_rope_base:
            unstretched = replace(settings, rope_base=base, rope_scaling="none")
            local = rotation(positions, unstretched, self.residual_dtype)
        ropes = (local if settings.window_of(layer) else whole for layer in layers)
        return [rope if settings.has_rope(n) else None for n, rope in enumerate(ropes)]


def base_parameters(model: Decoder) -> dict[str, Tensor]:
    """The parameters without LoRA adapters, as a pretrained model has them."""
    return {name: p for name, p in model.named_parameters() if not is_adapter(name)}


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def _table(rows: int, width: int) -> nn.Embedding:
    """Uninitialised: PyTorch's N(0, 1) is slow to draw, and wrong for a tied head."""
    return nn.Embedding(rows, width, _weight=torch.empty(rows, width))


def blank_decoder(settings: ModelSettings) -> Decoder:
    """On the meta device, taking no memory until `allocate`."""
    with torch.device("meta"):
        return Decoder(settings)


def allocate(model: Decoder, device: torch.device) -> Decoder:
    if device.type == "cpu":
        keep_freed_memory()
    model.to_empty(device=device).tie()
    return model

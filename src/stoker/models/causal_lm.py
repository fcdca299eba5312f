"""`CausalLM`: all that the training loop, objectives, inference and evaluation know of a model.

Stoker's own decoder, in `native/`, is the one that `distributed/build_model.py` builds.
`tests/models/test_another_model.py` puts another in its place, and trains, resumes and samples it.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.data.batches import MicroBatch
from stoker.kernels.attention import Documents, Mask

# A parameter's role decides its optimizer, learning rate and weight decay: see `optim/groups.py`.
# A matrix is a weight inside the blocks, and a vector is a norm's weight or a bias.
ParameterRole = Literal["matrix", "embedding", "head", "vector"]


class LayerCache(Protocol):
    """One layer's KV cache, as a model uses it. `inference/generate.py` implements it."""

    length: int  # tokens so far

    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Appends, and returns all keys and values so far: [batch, time, kv_heads, head_size]."""

    def crop(self, tokens: int) -> None: ...


class AuxiliaryLoss:
    """A loss that a model adds by itself, as a MoE does. This base class adds nothing."""

    def start_step(self, micro_batches: list[MicroBatch], scale: float) -> list[MicroBatch]:
        """Returns the micro-batches, with anything added that the loss needs.

        `scale` is the fp16 loss scale, divided by the step's target tokens on all ranks.
        """
        return micro_batches

    def end_step(self) -> dict[str, Tensor]:
        """This rank's part of each metric to log."""
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        return {}


class CausalLM(nn.Module, ABC):
    """A next-token model. A subclass may override the default methods with faster ones."""

    has_learned_positions = False  # If so, it cannot read past `context`, as a RoPE model can.
    # At this length LongRoPE changes its angles, which makes the KV cache stale.
    rope_switch_length: int | None = None
    embedding_name = ""  # the input embedding's parameter, whose gradient the monitor can watch
    compiled_graphs = 0  # how many `torch.compile` has traced

    def __init__(self, vocab_size: int, context: int, attention_layers: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.context = context  # the longest sequence that it supports
        self.attention_layers = attention_layers  # Each gets a KV cache.

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    # Training

    @abstractmethod
    def forward(self, tokens: Tensor, positions: Tensor, documents: Documents) -> Tensor:
        """Logits, [1, time, vocab], of one packed sequence of `tokens`, [1, time].

        A token may attend only to earlier tokens of its own document.
        """

    @abstractmethod
    def init_weights(self, seed: int, unit_variance_embedding: bool = False) -> None:
        """Initialises the trainable weights. With the flag, the embedding is drawn from N(0, 1)."""

    @abstractmethod
    def parameter_role(self, name: str) -> ParameterRole: ...

    def next_token_loss(
        self, micro_batch: MicroBatch, per_token: bool = False, temperature: float = 1.0
    ) -> Tensor:
        """Cross-entropy in nats: the sum over the targets, or with `per_token`, [targets]."""
        logits = self._target_logits(micro_batch) / temperature
        reduction = "none" if per_token else "sum"
        return F.cross_entropy(logits, micro_batch.targets, reduction=reduction)

    def losses_and_predictions(self, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Each target's loss, and the likeliest token in its place. Both are [targets]."""
        logits = self._target_logits(micro_batch)
        return F.cross_entropy(logits, micro_batch.targets, reduction="none"), logits.argmax(-1)

    def _target_logits(self, micro_batch: MicroBatch) -> Tensor:
        logits = self(micro_batch.tokens, micro_batch.positions, micro_batch.documents)
        return micro_batch.at_targets(logits).float()  # [targets, vocab]

    def auxiliary_loss(self, coefficient: float, metric_scale: float) -> AuxiliaryLoss:
        """`coefficient` weighs the loss. `metric_scale` multiplies its logged value.

        Metrics are summed over the ranks, so one that several ranks report must be scaled down.
        """
        return AuxiliaryLoss()

    def refresh_16bit_weights(self) -> None:
        """Refreshes any 16-bit copies of the weights, before a step or an evaluation."""

    @contextlib.contextmanager
    def disable_adapters(self) -> Iterator[Self]:
        """The model as it was before LoRA tuned it."""
        yield self

    @contextlib.contextmanager
    def watching_for_overflow(self) -> Iterator[Callable[[], bool]]:
        """Yields a function that says whether a forward pass has overflowed fp16."""
        yield lambda: False

    # Generation

    @abstractmethod
    def next_logits(
        self,
        tokens: Tensor,
        kv_caches: Sequence[LayerCache],
        positions: Tensor | None = None,
        mask: Mask = None,
    ) -> Tensor:
        """Logits, [batch, vocab], of what follows the cached tokens and `tokens`, [batch, time].

        With left padding, `positions` is [batch, time], and `mask` is [batch, 1, time, all tokens].
        """

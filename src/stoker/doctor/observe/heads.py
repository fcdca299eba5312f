"""Where a pass meets its loss: at the logits, at class scores, or at the last hidden state."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .calls import is_vocabulary
from .gradient import NO_TARGET, Fit, Head, read_fused_loss, read_loss
from .hooks import Call, Hooks
from .places import Place
from .record import ModelCall, Pass, Reading
from .tensors import is_layer, is_sharded, leaves, whole

POOR_FIT = 0.5


@dataclass(eq=False)
class ForwardPass:
    """A forward pass under way, from token ids to a loss."""

    tokens: Tensor  # the decoder's, where there is an encoder too
    table: Tensor  # the embedding that the tokens reached
    call: Call | None  # None where the script calls the layers one by one
    entry: Pass
    calls: list[Call]  # the module calls under way at the embedding lookup, outermost first
    summary: ModelCall | None
    source: Tensor | None = None  # the encoder's tokens
    head: nn.Module | None = None
    class_head: nn.Module | None = None
    compute_dtype: str = ""
    # For each module and mode, the probability and the place.
    dropouts: dict[tuple[nn.Module, bool], tuple[float, Place | None]] = field(default_factory=dict)
    # Outputs, each held until its gradient arrives or a later one takes its place.
    logits: list[list[Tensor]] = field(default_factory=list)
    hidden: list[Tensor] = field(default_factory=list)
    class_scores: list[Tensor] = field(default_factory=list)

    @property
    def class_reading(self) -> Reading | None:
        """What was read at a classifier's scores. A model that has logits is no classifier."""
        return None if self.entry.logits else self.entry.classifier


class HeadWatcher:
    def __init__(
        self, hooks: Hooks, roots: Iterable[nn.Module], reached: Callable[[ForwardPass], None]
    ) -> None:
        self.hooks, self.roots, self.reached = hooks, roots, reached
        self.uses_plain_loss = False  # `--prove` sets it, to swap the loss for a sound one.
        self._fused_heads: dict[int, nn.Module] = {}  # by the embedding, once they are known
        self._strays: list[nn.Linear] | None = None

    def offer(self, current: ForwardPass, output: Any, module: Any) -> None:
        """Takes every module's output. The last of each kind is read when its gradient arrives."""
        token_count, from_layer = current.tokens.numel(), is_layer(module)
        is_lookup = isinstance(module, nn.Embedding)
        is_matrix = from_layer and not is_lookup and module.weight.ndim > 1
        for tensor in leaves(output, depth=2):
            if not tensor.requires_grad or tensor.ndim < 2:
                continue
            width = tensor.size(-1)
            is_per_token = tensor.numel() == token_count * width
            is_hidden = width == current.table.size(-1)
            is_vocab_wide = is_vocabulary(width, current.table) and (is_matrix or not from_layer)
            if from_layer:
                current.class_scores.clear()
                # A value head beside the logits is narrow, and does not count.
                goes_on = is_hidden or is_vocab_wide
                if goes_on and is_per_token != is_vocab_wide and module is not current.head:
                    # The model goes on, so earlier outputs had the vocabulary's width by chance.
                    current.head = None
                    self._forget_logits(current, keep=0)
            if is_hidden and not from_layer and getattr(current.head, "out_features", 0) > width:
                continue  # Hidden states that are returned beside the logits.
            covers_most_tokens = 2 * tensor[..., 0].numel() > token_count
            if is_vocab_wide and is_matrix and not is_hidden and covers_most_tokens:
                current.entry.heads += 1
            if is_vocab_wide and is_per_token:
                self._watch_logits(current, tensor, module)
            if is_per_token and is_hidden and from_layer:
                current.hidden.clear()
                current.hidden = self._hold(current, tensor, self._read_hidden)
            elif is_matrix and not is_vocab_wide:
                current.class_scores = self._hold(current, tensor, self._read_class_scores)
                current.class_head = module
            elif is_lookup or from_layer:
                tensor.register_hook(lambda _: self._on_any_gradient(current))

    def _on_any_gradient(self, current: ForwardPass) -> None:
        with self.hooks.patches.observing():
            self.reached(current)

    def _hold(
        self,
        current: ForwardPass,
        tensor: Tensor,
        read: Callable[[ForwardPass, Tensor, Tensor], Tensor | None],
    ) -> list[Tensor]:
        """Keeps the tensor until its gradient arrives. Emptying the returned list cancels that."""
        held = [tensor.detach()]

        def on_gradient(gradient: Tensor) -> Tensor | None:
            replacement = None
            with self.hooks.patches.observing():
                self.reached(current)
                if held and gradient is not None and current.entry.logits is None:
                    replacement = read(current, held[0], gradient)
            held.clear()
            return replacement

        tensor.register_hook(on_gradient)
        return held

    @staticmethod
    def _forget_logits(current: ForwardPass, keep: int) -> None:
        while len(current.logits) > keep:
            current.logits.pop(0).clear()

    def _watch_logits(self, current: ForwardPass, logits: Tensor, module: nn.Module | None) -> None:
        if is_layer(module):
            current.head = module
        if any(held and held[0].data_ptr() == logits.data_ptr() for held in current.logits):
            return  # An outer module is returning the same logits.
        current.logits.append(self._hold(current, logits, self._read_logits))
        self._forget_logits(current, keep=2)

    def _read_logits(self, current: ForwardPass, logits: Tensor, gradient: Tensor) -> Tensor | None:
        fit = read_loss(logits, gradient)
        # Where the vocabulary is about as large as the model is wide, these may be hidden states.
        is_doubtful = current.entry.classifier or logits.size(-1) == current.table.size(-1)
        is_poor = not fit.reading.count or fit.reading.misfit + fit.reading.imbalance > POOR_FIT
        if is_doubtful and is_poor:
            current.head = None
            return None
        current.entry.logits = _with_rows(fit, current)
        return _plain_gradient(logits, fit) if self.uses_plain_loss and fit.reading.count else None

    def _read_class_scores(self, current: ForwardPass, scores: Tensor, gradient: Tensor) -> None:
        if scores.size(-1) > 1:
            fit = read_loss(scores, gradient, signed=False)
        else:  # A reward, or a regression: there is only a direction.
            pushed = gradient.flatten().float().cpu()
            reading = Reading(classes=1, count=int((pushed != 0).sum()))
            reading.scores = scores.flatten().float().cpu()[pushed != 0].tolist()
            fit = Fit(reading, torch.where(pushed != 0, 0, NO_TARGET), -pushed)
        current.entry.classifier = _with_rows(fit, current)

    def _read_hidden(self, current: ForwardPass, hidden: Tensor, gradient: Tensor) -> None:
        if current.entry.classifier:
            return
        # Each candidate is gathered and copied to fp32, so only the first pass tries several.
        known = self._fused_heads.get(id(current.table))
        modules = [known] if known else (m for root in self.roots for m in root.modules())
        model_heads = _heads_among(modules, current)
        heads = model_heads if known else [*model_heads, Head(whole(current.table), None, None)]
        following = current.tokens.roll(-1, 1)
        match = read_fused_loss(hidden, gradient, heads, following)
        if match is None and not model_heads:
            # The script calls the body alone, and multiplies by the head's weight itself.
            if self._strays is None:
                self._strays = [obj for obj in gc.get_objects() if type(obj) is nn.Linear]
            strays = (linear for linear in self._strays if not is_sharded(linear.weight))
            match = read_fused_loss(hidden, gradient, _heads_among(strays, current), following)
        if match is not None:
            current.head, current.entry.logits = match[0].module, _with_rows(match[1], current)
            if current.head is not None:
                self._fused_heads[id(current.table)] = current.head


def _heads_among(modules: Iterable[nn.Module], current: ForwardPass) -> list[Head]:
    linears = [
        module
        for module in modules
        if isinstance(module, nn.Linear)
        and module.weight.shape[1:] == current.table.shape[1:]
        and is_vocabulary(len(module.weight), current.table)
    ]
    return [
        Head(whole(linear.weight), None if linear.bias is None else whole(linear.bias), linear)
        for linear in linears[:-4:-1]
    ]


def _with_rows(fit: Fit, current: ForwardPass) -> Reading:
    """Adds each position's target and each row's weight to the reading, as plain values."""
    reading, targets, weights = fit
    if not targets.numel() or not current.entry.tokens:
        return reading
    if targets.numel() != current.tokens.numel():
        reading.pooled = targets.tolist()
        reading.row_weights = reading.column_weights = weights.tolist()
        return reading
    reading.targets = targets.view(current.tokens.shape).tolist()
    weights = weights.masked_fill(targets == NO_TARGET, torch.nan).view(current.tokens.shape)
    reading.row_weights = weights.nanmedian(1).values.nan_to_num().tolist()
    reading.column_weights = weights.nanmedian(0).values.nan_to_num().tolist()
    return reading


def _plain_gradient(logits: Tensor, fit: Fit) -> Tensor:
    """The gradient of a cross-entropy that weighs the script's targets equally."""
    targets = fit.targets.to(logits.device).view(logits.shape[:-1])
    gradient, index = logits.float().softmax(-1), targets.clamp_min(0)[..., None]
    gradient.scatter_add_(-1, index, torch.full_like(index, -1, dtype=gradient.dtype))
    return gradient.mul_((targets != NO_TARGET)[..., None] * fit.reading.weight).to(logits.dtype)

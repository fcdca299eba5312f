"""Where a pass meets its loss: at the logits, at class scores, or at the last hidden state."""

import gc
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .calls import ForwardPass, is_layer
from .gradient import NO_TARGET, Head, read_fused_loss, read_loss
from .patching import Patches
from .tensors import is_sharded, leaves, whole

POOR_FIT = 0.5


def _is_vocabulary(width: int, table: Tensor) -> bool:
    return abs(width - len(table)) <= min(len(table) // 8, 512)


class HeadWatcher:
    def __init__(
        self, patches: Patches, roots: Iterable[nn.Module], reached: Callable[[ForwardPass], None]
    ) -> None:
        self.patches, self.roots, self.reached = patches, roots, reached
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
            is_vocab_wide = _is_vocabulary(width, current.table) and (is_matrix or not from_layer)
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
            if (
                is_vocab_wide
                and is_matrix
                and not is_hidden
                and 2 * tensor[..., 0].numel() > token_count
            ):
                current.entry["heads"] = current.entry.get("heads", 0) + 1
            if is_vocab_wide and is_per_token:
                self._watch_logits(current, tensor, module)
            if is_per_token and is_hidden and from_layer:
                current.hidden.clear()
                current.hidden = self._hold(current, tensor, self._read_hidden)
            elif is_matrix and not is_vocab_wide:
                current.class_scores = self._hold(current, tensor, self._read_class_scores)
            elif is_lookup or from_layer:
                tensor.register_hook(lambda _: self.reached(current))

    def _hold(
        self,
        current: ForwardPass,
        tensor: Tensor,
        read: Callable[[ForwardPass, Tensor, Tensor], None],
    ) -> list[Tensor]:
        """Keeps the tensor until its gradient arrives. Emptying the returned list cancels that."""
        held = [tensor.detach()]

        def on_gradient(gradient: Tensor) -> None:
            with self.patches.recording_errors():
                self.reached(current)
                if held and gradient is not None and "finite" not in current.entry:
                    read(current, held[0], gradient)
            held.clear()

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

    def _read_logits(self, current: ForwardPass, logits: Tensor, gradient: Tensor) -> None:
        reading = read_loss(logits, gradient) | {"vocab": gradient.size(-1)}
        # Where the vocabulary is about as large as the model is wide, these may be hidden states.
        is_doubtful = "classifier" in current.entry or logits.size(-1) == current.table.size(-1)
        if is_doubtful and reading.get("misfit", 1) + reading.get("imbalance", 1) > POOR_FIT:
            current.head = None
        else:
            _keep(current, current.entry, reading)

    def _read_class_scores(self, current: ForwardPass, scores: Tensor, gradient: Tensor) -> None:
        classes = scores.size(-1)
        if classes > 1:
            reading = read_loss(scores, gradient, signed=False)
        else:  # A reward, or a regression: there is only a direction.
            pushed = gradient.flatten().float().cpu()
            targets = torch.where(pushed != 0, 0, NO_TARGET)
            reading = {"targets": targets, "weights": -pushed, "count": int((pushed != 0).sum())}
        current.entry["classifier"] = kept = {"classes": classes}
        _keep(current, kept, reading)

    def _read_hidden(self, current: ForwardPass, hidden: Tensor, gradient: Tensor) -> None:
        if "classifier" in current.entry:
            return
        model_heads = self._heads_among((m for root in self.roots for m in root.modules()), current)
        heads = [*model_heads, Head(whole(current.table), None, None)]
        following = current.tokens.roll(-1, 1)
        match = read_fused_loss(hidden, gradient, heads, following)
        if match is None and not model_heads:
            # The script calls the body alone, and multiplies by the head's weight itself.
            if self._strays is None:
                self._strays = [obj for obj in gc.get_objects() if type(obj) is nn.Linear]
            strays = (linear for linear in self._strays if not is_sharded(linear.weight))
            match = read_fused_loss(hidden, gradient, self._heads_among(strays, current), following)
        if match is not None:
            head, reading = match
            current.head = head.module
            _keep(current, current.entry, reading | {"vocab": len(head.weight)})

    @staticmethod
    def _heads_among(modules: Iterable[nn.Module], current: ForwardPass) -> list[Head]:
        linears = [
            module
            for module in modules
            if isinstance(module, nn.Linear)
            and module.weight.shape[1:] == current.table.shape[1:]
            and _is_vocabulary(len(module.weight), current.table)
        ]
        return [
            Head(whole(linear.weight), None if linear.bias is None else whole(linear.bias), linear)
            for linear in linears[:-4:-1]
        ]


def _keep(current: ForwardPass, kept: dict[str, Any], reading: dict[str, Any]) -> None:
    """Copies a loss reading into `kept` as plain values.

    The time axis is not yet known, so "row_weights" is stored for both. `rows.orient` picks one.
    """
    targets, weights = reading.pop("targets", None), reading.pop("weights", None)
    kept.update(reading)
    if targets is None or "tokens" not in current.entry:
        return
    if targets.numel() != current.tokens.numel():
        kept |= {"pooled": targets.tolist(), "row_weights": [weights.tolist()] * 2}
        return
    kept["targets"] = targets.view(current.tokens.shape).tolist()
    weights = weights.masked_fill(targets == NO_TARGET, torch.nan).view(current.tokens.shape)
    kept["row_weights"] = [weights.nanmedian(dim).values.nan_to_num().tolist() for dim in (1, 0)]

"""Whether the model can carry a signal: replays with a block zeroed, or with all tokens alike."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .places import Place, definition_of
from .record import Structure
from .replay import Replay
from .tensors import change, rms, without_dropout
from .trace import Attention, Trace, visible

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
ALIKE = 1e-3  # Inputs that differ by less than this share are the same, but for rounding.
NORM_PROBE = 4.0


class StructureProbe:
    def __init__(self, replay: Replay, names: dict[Any, str], built: Any) -> None:
        self.replay, self.names, self.built = replay, names, built
        self.model, self.results = replay.call.module, Structure()
        self.others = replay.with_other_tokens(torch.ones_like(replay.tokens, dtype=torch.bool))

    def run(self) -> Structure:
        with without_dropout(self.model):
            trace = self.replay.trace()
            self._embedding(trace)
            self._layers(trace)
            if trace.attentions:
                self._scores(trace.attentions[0])
            # These vary the decoder's tokens, and might look at the encoder's attention.
            if trace.attentions and self.replay.source is None:
                self._residual_path(trace.attentions[0])
                self._positions()
        return self.results

    def _forward_of(self, module: nn.Module) -> Place | None:
        return definition_of(module.forward) or self.built.get(module)

    def _embedding(self, trace: Trace) -> None:
        width, used = self.replay.captured.table.size(-1), set(map(id, trace.embedded))

        def is_addend(tensor: Tensor) -> bool:
            return id(tensor) in used and tensor.ndim > 1 and tensor.size(-1) == width

        weights = [weight for weight in self.model.parameters() if is_addend(weight)]
        self.results.summed = [self.names[weight] for weight in weights if weight in self.names]
        tables = (b for b in self.model.buffers() if is_addend(b) and b.is_floating_point())
        self.results.has_fixed_addend = any(0.1 < rms(table) < 2 for table in tables)

    def _layers(self, trace: Trace) -> None:
        if trace.linear_pair is not None:
            first, second, place = trace.linear_pair
            self.results.linear_pair = [self.names.get(layer, "?") for layer in (first, second)]
            lists = (m for m in self.model.modules() if isinstance(m, nn.Sequential))
            is_listed = any(second in set(layers) for layers in lists)
            self.results.places["linear_pair"] = self.built.get(second) if is_listed else place
        # One of each class of norm that the user wrote. Its output should ignore its input's scale.
        norms = {
            type(m): m for m in trace.input_shapes if type(m).__name__.lower().endswith("norm")
        }
        for norm in (m for m in norms.values() if definition_of(m.forward)):
            weight = next(norm.parameters(), None)
            if weight is not None and all(p.ndim == 1 for p in norm.parameters()):
                probe = torch.randn(trace.input_shapes[norm], generator=torch.Generator()).to(
                    weight
                )
                with contextlib.suppress(Exception):  # It may need more arguments.
                    effect = change(norm(probe), norm(NORM_PROBE * probe))
                    if self.results.weak_norm is None or effect > self.results.weak_norm[1]:
                        self.results.weak_norm = self.names.get(norm, "?"), effect
                        self.results.places["weak_norm"] = definition_of(norm.forward)

    def _block_of(self, attention: Attention) -> tuple[nn.Module, Tensor | None]:
        """Returns the repeated unit around an attention, and its input."""
        listed = {
            c for m in self.model.modules() if isinstance(m, _CONTAINERS) for c in m.children()
        }
        table = self.replay.captured.table
        for module, given in attention.stack:
            if module in listed and all(weight is not table for weight in module.parameters()):
                return module, given
        return attention.stack[-1]

    def _residual_path(self, attention: Attention) -> None:
        block, given = self._block_of(attention)
        results, table = self.results, self.replay.captured.table
        results.block = self.names.get(block)
        matrices = [weight for weight in block.parameters() if weight.ndim > 1]
        if matrices and all(w.is_floating_point() and w is not table for w in matrices):
            with _zeroed(matrices):
                ours, others = (self.replay.trace(t).outputs for t in (None, self.others))
            # The path may also be cut outside the block, where no longer anything is per token.
            modules = [output.module for output in ours]
            after = modules.index(block) + 1 if block in modules else len(modules)
            if pairs := list(zip(ours, others, strict=False))[after:]:
                results.through_residual = change(pairs[-1][0].values, pairs[-1][1].values)
            is_cut_inside = after > 0 and not change(
                ours[after - 1].values, others[after - 1].values
            )
            outer = [module for module, _ in attention.stack]
            # A unit with one norm at most is a single branch, which its caller should add.
            norms = sum(n.endswith("weight") and p.ndim == 1 for n, p in block.named_parameters())
            has_both_branches = is_cut_inside and (block is not outer[-1] or norms > 1)
            culprit = block if has_both_branches else outer[max(outer.index(block) - 1, 0)]
            results.places["residual"] = self._forward_of(culprit)
        other = self._block_of(self.replay.trace(self.others).attentions[0])[1]
        if given is not None and other is not None and rms(given):
            results.token_share = rms(given - other) / rms(given) / 2**0.5
            results.places["embedding"] = self._forward_of(attention.stack[0][0])

    def _scores(self, attention: Attention) -> None:
        results = self.results
        results.head_width, results.score_factor = attention.head_width, attention.factor
        results.score_std = _spread(attention.scores)
        results.places["attention"] = attention.place

    def _positions(self) -> None:
        results, tokens = self.results, self.replay.tokens
        # With all tokens alike, only their positions can make the scores differ.
        alike = self.replay.trace(torch.full_like(tokens, int(tokens[0, tokens.size(1) // 2])))
        first = alike.attentions[0]
        effects = (_spread(a.scores) / max(_size(a.scores), 1e-30) for a in alike.attentions)
        if visible(first.scores).sum() > len(first.scores):  # One key has nothing to differ from.
            results.position_effect = max(effects)
        given = self._block_of(first)[1]
        if given is None or tokens.shape not in (given.shape[:2], given.shape[1::-1]):
            return
        time_axis = int(given.shape[:2] == tokens.shape)
        if len(tokens) != tokens.size(1):
            results.position_share = rms(given - given.mean(time_axis, True)) / max(
                rms(given), 1e-30
            )
        if rms(given - given[:1, :1]) < ALIKE * rms(given) and _spread(first.scores):
            scores, both = first.scores, visible(first.scores)
            shifted = (scores[1:, 1:] - scores[:-1, :-1])[both[1:, 1:] & both[:-1, :-1]]
            limit = max(0.02 * _spread(scores), 0.02 * _size(scores) * alike.saw_16_bits)
            if len(shifted) and _spread(scores) > ALIKE * _size(scores):
                results.absolute_share = (shifted.abs() > limit).float().mean().item()
                results.places["rotation"] = first.rotation or first.place


def _spread(scores: Tensor) -> float:
    """How far a query's visible scores lie from their mean."""
    is_visible = visible(scores)
    values = scores.where(is_visible, torch.nan)
    return rms((values - values.nanmean(-1, keepdim=True))[is_visible]) if is_visible.any() else 0.0


def _size(scores: Tensor) -> float:
    return rms(scores[visible(scores)])


@contextlib.contextmanager
def _zeroed(weights: list[nn.Parameter]) -> Iterator[None]:
    values = [weight.data for weight in weights]
    try:
        for weight in weights:
            weight.data = torch.zeros_like(weight.data)
        yield
    finally:
        for weight, data in zip(weights, values, strict=True):
            weight.data = data

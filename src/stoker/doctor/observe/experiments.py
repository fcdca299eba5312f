"""Replaying a captured call with other tokens, to see which positions can see which."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .replay import Replay, compare_with_fp32
from .tensors import leaves, peak, without_dropout

MAX_REPLAYS = 16


def _with_other_tokens(tokens: Tensor, changed: Tensor) -> Tensor:
    # Use ids from the batch, since a pretrained embedding may have untrained rows.
    known = tokens.unique()
    places = torch.searchsorted(known, tokens.contiguous())
    return known[(places + len(known) // 2) % len(known)].where(changed, tokens)


def _padding_runs(tokens: Tensor, pad: int | None) -> tuple[Tensor, Tensor]:
    """Returns masks of the leading and trailing pads. The innermost may be BOS or EOS."""
    is_pad = tokens == (-1 if pad is None else pad)
    return is_pad.long().cumprod(1).bool(), is_pad.flip(1).long().cumprod(1).flip(1).bool()


def _inner(leading: Tensor, trailing: Tensor) -> tuple[Tensor, Tensor]:
    """Drops the pad next to the text from each mask, which leaves only certain padding."""
    return leading & F.pad(leading[:, 1:], (0, 1)), trailing & F.pad(trailing[:, :-1], (1, 0))


class Experiments:
    """Each result is the relative change of some outputs, or None if it does not apply."""

    def __init__(self, replay: Replay, pad: int | None, source_pad: int | None) -> None:
        self.replay, self.tokens, self.source_pad = replay, replay.tokens, source_pad
        self.arguments = list(leaves([replay.call.args, replay.call.kwargs], depth=5))
        self.mask, unmasked = self._find_mask()
        leading, trailing = _padding_runs(self.tokens, pad)
        surely_leading, surely_trailing = _inner(leading, trailing)
        self.left_padding = surely_leading | (leading & ~unmasked)
        self.padding = self.left_padding | surely_trailing | ~unmasked
        self.real = unmasked & ~trailing & ~self.left_padding
        self.baseline = torch.empty(0)

    def _find_mask(self) -> tuple[Tensor | None, Tensor]:
        """Finds the padding mask: an argument of zeros and ones that hides at most one token id."""
        named = [v for key, v in self.replay.call.kwargs.items() if "attention_mask" in key]
        candidates = []
        for argument in self.arguments if self.replay.source is None else ():
            if argument.shape == self.tokens.shape and ((argument == 0) | (argument == 1)).all():
                sides = argument == 1, argument == 0
                for real in sorted(sides, key=lambda side: -side.sum().item()):
                    if len(self.tokens[~real].unique()) <= 1:
                        # All-zero token_type_ids fit too, so prefer a mask that hides something.
                        is_named = any(argument is v for v in named)
                        score = is_named, not real.all(), bool(argument.any())
                        candidates.append((score, argument, real))
                        break
        if candidates:
            return max(candidates, key=lambda candidate: candidate[0])[1:]
        return None, torch.ones_like(self.tokens, dtype=torch.bool)

    def _effect(self, changed: Tensor, watched: Tensor, in_source: bool = False) -> float | None:
        """Replaces the `changed` tokens, and returns how far the `watched` outputs move."""
        tokens = _with_other_tokens(self._input_ids(in_source), changed)
        return self._change(tokens, watched & changed.any(1, keepdim=True), in_source)

    def _input_ids(self, in_source: bool) -> Tensor:
        return self.replay.source if in_source and self.replay.source is not None else self.tokens

    def _change(self, tokens: Tensor, watched: Tensor, in_source: bool = False) -> float | None:
        if not watched.any():
            return None
        change = self.replay.states(tokens, in_source) - self.baseline
        return peak(change[watched]) / max(peak(self.baseline[watched]), 1e-30)

    def _reversal(self, span: Tensor, watched: Tensor, in_source: bool = False) -> float | None:
        """Reverses a span of each row. Without position encoding, no other output changes."""
        tokens = self._input_ids(in_source).clone()
        for row, row_span in zip(tokens, span, strict=True):
            row[row_span] = row[row_span].flip(0)
        is_new = (tokens != self._input_ids(in_source)).any(1, keepdim=True)
        baseline = self.baseline
        try:
            with without_dropout(self.replay.call.module):  # Dropout masks depend on position.
                self.baseline = self.replay.states()
                return self._change(tokens, watched & is_new, in_source)
        finally:
            self.baseline = baseline

    def run(self, has_target: Tensor | None, in_step_with_peers: bool) -> dict[str, Any]:
        try:
            return self._run(has_target)
        finally:
            # A sharded model gathers its weights in each call, so all ranks make equally many.
            while in_step_with_peers and self.replay.count < MAX_REPLAYS:
                self.replay.states()

    def _run(self, has_target: Tensor | None) -> dict[str, Any]:
        self.baseline, real = self.replay.states(), self.real
        is_classifier = bool(self.replay.captured.class_reading)
        scored = has_target if has_target is not None and is_classifier else real
        if scored.sum() > len(scored):  # A softmax over positions (span QA) covers padding too.
            scored = scored & real
        nth_real = real.cumsum(1)
        early = real & (nth_real <= nth_real[:, -1:] // 2)
        late = real & ~early
        # A prompt that is not trained on may look ahead within itself, as in a prefix model.
        predicting = early if has_target is None else early & has_target
        if has_target is not None and not predicting.any():
            predicting = has_target & (has_target.cumsum(1) == 1)
            late = real & (has_target.cumsum(1) > 1)
        results = {
            "noise": peak(self.replay.states() - self.baseline) / max(peak(self.baseline), 1e-30),
            # A classifier's first token is the same in every row, and tells it nothing.
            "input": self._effect(real & (nth_real > 1), scored),
            "past": self._effect(real & (nth_real % 2 == 1), real & (nth_real % 2 == 0)),
            "future": None if is_classifier else self._effect(late, predicting),
            "left_padding": self._effect(self.left_padding, real),
            "other_row": self._other_rows(scored),
            "has_mask": self.mask is not None,
        }
        # Padding on the right cannot reach a model that only looks back.
        may_read_padding = is_classifier or results["future"]
        results["padding"] = self._effect(self.padding, scored) if may_read_padding else None
        if (source := self.replay.source) is not None:
            padding = torch.logical_or(*_inner(*_padding_runs(source, self.source_pad)))
            results["source"] = self._effect(~padding, real, in_source=True)
            results["padding"] = self._effect(padding, real, in_source=True)
            text = ~torch.logical_or(*_padding_runs(source, self.source_pad))
            results["order"] = self._reversal(text, real, in_source=True)
        elif (documents := self._documents()) is not None:
            first = documents == documents.where(real, documents.max()).amin(1, keepdim=True)
            results["other_document"] = self._effect(real & first, real & ~first)
        if source is None and results["future"]:
            results["order"] = self._reversal(early, late)
        if self.mask is not None and not is_classifier:
            results |= self._mask_some_tokens(real & (nth_real > 1) & early, real & ~early)
        return results | compare_with_fp32(self.replay)

    def _other_rows(self, scored: Tensor) -> float | None:
        modules = self.replay.call.module.modules()
        if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in modules):
            return None  # It mixes rows by design.
        odd = torch.zeros_like(scored)
        odd[1::2] = True
        if not odd.any():
            return None
        return self._change(_with_other_tokens(self.tokens, odd), scored & ~odd)

    def _mask_some_tokens(self, hidden: Tensor, later: Tensor) -> dict[str, Any]:
        assert self.mask is not None
        before, baseline = self.mask.clone(), self.baseline
        self.mask.data[hidden] = (before[hidden] == 0).to(before.dtype)
        try:
            self.baseline = masked = self.replay.states()
            effect = self._effect(hidden, later)
        finally:
            self.mask.data.copy_(before)
            self.baseline = baseline
        return {"masked": effect, "mask_is_used": not masked.equal(baseline)}

    def _documents(self) -> Tensor | None:
        """Each position's document, if an argument marks several in a row."""
        for argument in self.arguments:
            starts = self._document_starts(argument)
            if starts is not None and (starts & self.real & self.real.roll(1, 1))[:, 1:].any():
                return starts.cumsum(1)
        return None

    def _document_starts(self, marks: Tensor) -> Tensor | None:
        rows, length = self.tokens.shape
        if marks.ndim >= 3 and marks.shape[-2:] == (length, length) and len(marks) == rows:
            # An attention mask under which some positions cannot see the one before.
            square = marks.reshape(rows, -1, length, length)[:, 0]
            itself, previous = square.diagonal(0, 1, 2)[:, 1:], square.diagonal(-1, 1, 2)
            is_bool = marks.dtype == torch.bool  # An additive mask hides with a large negative.
            is_hidden = itself != previous if is_bool else (itself - previous).abs() > 100
            starts = F.pad(is_hidden, (1, 0))
            is_packed = starts.float().mean() < 0.5 and starts.sum(1).max() > 1
            return starts if is_packed and self.mask is None else None
        if marks.is_floating_point() or marks.dtype == torch.bool:
            return None
        if marks.ndim == 1 and len(marks) > 2 and marks[0] == 0 and marks[-1] == rows * length:
            flat = torch.arange(rows * length, device=marks.device)  # `marks` is cu_seqlens.
            return torch.isin(flat, marks).view(rows, length).to(self.tokens.device)
        if marks.shape != self.tokens.shape or marks.equal(self.tokens) or marks.min() < 0:
            return None
        if (marks[:, :-1] == self.tokens[:, 1:]).float().mean() > 0.9:  # the targets
            return None
        steps = F.pad(marks.diff(dim=1), (1, 0))
        if (steps == 1).float().mean() > 0.5 and ((steps == 1) | (marks <= 1))[:, 1:].all():
            return (marks == 0) & (steps < 0)  # position ids, such as 0 1 2 0 1
        is_numbered = ((steps == 0) | (steps == 1) | (marks == 0)).all() and marks.max() > 1
        return steps == 1 if is_numbered else None  # document ids, such as 1 1 1 2 2

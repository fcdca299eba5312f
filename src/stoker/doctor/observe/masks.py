"""Replaying a captured call with other tokens, to see which positions can see which."""

import contextlib
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .places import Place
from .record import Replays
from .replay import Replay
from .tensors import change, is_sharded, leaves, mapped, peak, without_dropout

MAX_REPLAYS, ROUNDING = 24, 1e-5
# An attention score 50 below its neighbour is masked. No real score can offset a mask of -6e4.
HIDING_SCORE, SAFE_SCORE = -50.0, -6e4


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
        # A replay that only one rank makes would leave it waiting for the others' shards.
        self.is_sharded = any(map(is_sharded, replay.call.module.parameters()))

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
        tokens = self.replay.with_other_tokens(changed, in_source)
        return self._change(tokens, watched & changed.any(1, keepdim=True), in_source)

    def _change(self, tokens: Tensor, watched: Tensor, in_source: bool = False) -> float | None:
        if not watched.any():
            return None
        return change(self.baseline[watched], self.replay.states(tokens, in_source)[watched])

    def _origin(self, changed: Tensor, watched: Tensor, noise: float) -> Place | None:
        """Finds where the `changed` tokens first reach the `watched` outputs."""
        if self.is_sharded:
            return None
        other = self.replay.trace(self.replay.with_other_tokens(changed))
        output = self.replay.trace().first_difference(other, self.replay.oriented(watched), noise)
        return output.place if output else None

    def _reversal(self, span: Tensor, watched: Tensor, in_source: bool = False) -> float | None:
        """Reverses a span of each row. Without position encoding, no other output changes."""
        tokens = self.replay.input_ids(in_source).clone()
        for row, row_span in zip(tokens, span, strict=True):
            row[row_span] = row[row_span].flip(0)
        is_new = (tokens != self.replay.input_ids(in_source)).any(1, keepdim=True)
        baseline = self.baseline
        try:
            with without_dropout(self.replay.call.module):  # Dropout masks depend on position.
                self.baseline = self.replay.states()
                return self._change(tokens, watched & is_new, in_source)
        finally:
            self.baseline = baseline

    def run(self, has_target: Tensor | None, in_step_with_peers: bool) -> Replays:
        try:
            return self._run(has_target)
        finally:
            # A sharded model gathers its weights in each call, so all ranks make equally many.
            while in_step_with_peers and self.replay.count < MAX_REPLAYS:
                self.replay.states()

    def _run(self, has_target: Tensor | None) -> Replays:
        with_cached_weights = self.replay.states()
        torch.clear_autocast_cache()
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
        odd_rows = torch.zeros_like(real)
        odd_rows[1::2] = True
        # BatchNorm mixes rows by design.
        modules = self.replay.call.module.modules()
        mixes_rows = any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in modules)
        other_rows = self.replay.with_other_tokens(odd_rows)
        results = Replays(
            noise=change(self.baseline, self.replay.states()),
            # A classifier's first token is the same in every row, and tells it nothing.
            input=self._effect(real & (nth_real > 1), scored),
            past=self._effect(real & (nth_real % 2 == 1), real & (nth_real % 2 == 0)),
            future=None if is_classifier else self._effect(late, predicting),
            left_padding=self._effect(self.left_padding, real),
            other_row=None
            if mixes_rows or len(real) < 2
            else self._change(other_rows, scored & ~odd_rows),
            stale_cache=change(self.baseline, with_cached_weights),
            has_mask=self.mask is not None,
            length=self.tokens.size(1),
        )
        # Padding on the right cannot reach a model that only looks back.
        if is_classifier or results.future:
            results.padding = self._effect(self.padding, scored)
            if results.padding and self._is_alike_without_padding(scored):
                results.padding = 0.0
        if (source := self.replay.source) is not None:
            padding = torch.logical_or(*_inner(*_padding_runs(source, self.source_pad)))
            results.source = self._effect(~padding, real, in_source=True)
            results.padding = self._effect(padding, real, in_source=True)
            text = ~torch.logical_or(*_padding_runs(source, self.source_pad))
            results.order = self._reversal(text, real, in_source=True)
        elif (documents := self._documents()) is not None:
            first = documents == documents.where(real, documents.max()).amin(1, keepdim=True)
            results.other_document = self._effect(real & first, real & ~first)
        if source is None and results.future:
            results.order = self._reversal(early, late)
        if self.mask is not None and not is_classifier:
            self._mask_some_tokens(real & (nth_real > 1) & early, real & ~early, results)
        self._look_inside(results)
        self._vary_the_seed(results)
        for name, changed, watched in (
            ("future", late, predicting),
            ("other_row", odd_rows, real & ~odd_rows),
            ("padding", self.padding, real),
        ):
            if getattr(results, name) and watched.any():
                origin = self._origin(changed, watched, results.noise)
                results.places.setdefault(name, origin)
        return results

    def _is_alike_without_padding(self, scored: Tensor) -> bool:
        """A convolution may read padding and come to no harm, if its embedding is zero."""
        replay, lengths = self.replay, self.real.sum(1)
        row, length = int(lengths.argmin()), int(lengths.min())
        if replay.time_major or replay.source is not None or self.is_sharded:
            return False

        def cut(tensor: Tensor) -> Tensor:
            return tensor[:, :length] if tensor.shape == self.tokens.shape else tensor

        call = replace(replay.call, args=mapped(cut, replay.call.args))
        call.kwargs = mapped(cut, call.kwargs)
        shorter = Replay(replace(replay.captured, call=call, tokens=cut(self.tokens)), False)
        with (
            without_dropout(call.module),
            contextlib.suppress(Exception),
        ):  # It may need its length.
            watched = scored[row, :length]
            padded, unpadded = replay.states()[row, :length], shorter.states()[row]
            return bool(watched.any()) and change(padded[watched], unpadded[watched]) < ROUNDING
        return False

    def _mask_some_tokens(self, hidden: Tensor, later: Tensor, results: Replays) -> None:
        assert self.mask is not None
        before, baseline = self.mask.clone(), self.baseline
        self.mask.data[hidden] = (before[hidden] == 0).to(before.dtype)
        try:
            self.baseline = self.replay.states()
            results.masked = self._effect(hidden, later)
            results.mask_is_used = not self.baseline.equal(baseline)
        finally:
            self.mask.data.copy_(before)
            self.baseline = baseline

    def _look_inside(self, results: Replays) -> None:
        """Reads the attention's mask and the position angles, and repeats the angles in fp32."""
        trace = self.replay.trace()
        for attention in trace.attentions if results.length >= 4 else ():
            results.places.setdefault("attention", attention.place)
            # Each position's score for the next position, and for itself.
            ahead, itself = attention.scores.diagonal(1), attention.scores.diagonal()[:-1]
            if trace.mask_place and ahead.median() > HIDING_SCORE:
                results.places.setdefault("future", trace.mask_place)  # It hides nothing.
            if ahead.median() > SAFE_SCORE and (ahead - itself).median() < HIDING_SCORE:
                results.hiding_score = ahead.median().item()
        if not trace.angles:
            return
        results.places["angles"] = trace.angle_place
        results.longest_angle_axis = max(n for table in trace.angles for n in (1, *table.shape))
        results.largest_angle = max(map(peak, trace.angles))
        if trace.saw_16_bits and not self.is_sharded:
            tables = zip(trace.angles, self.replay.trace(in_fp32=True).angles, strict=False)
            for narrow, exact in tables:
                if narrow.shape == exact.shape and exact.abs().max() >= 8:
                    results.angle_error = max(results.angle_error, peak(narrow - exact))

    def _vary_the_seed(self, results: Replays) -> None:
        replay = self.replay
        results.random_in_training = change(self.baseline, replay.states(seed=1))
        with without_dropout(replay.call.module):
            results.random_in_eval_mode = change(replay.states(), replay.states(seed=1))
            if results.random_in_eval_mode and not self.is_sharded:
                everywhere = replay.oriented(self.real)
                output = replay.trace().first_difference(replay.trace(seed=1), everywhere, 0)
                results.places["random"] = (output.dropout or output.place) if output else None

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
        is_numbered &= (steps == 1).float().mean() < 0.25  # Positions may pause at padding.
        return steps == 1 if is_numbered else None  # document ids, such as 1 1 1 2 2

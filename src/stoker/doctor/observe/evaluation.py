"""The script's evaluation: the trained model's calls on rows that are not backpropagated."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .calls import looks_like_positions
from .hooks import Call, Hooks, Listener, Loss
from .places import Place
from .record import Evaluation
from .replay import SMALL_BUFFER, replaying
from .rows import continues
from .tensors import change, current_autocast, leaves, sample

MAX_BATCHES, ROWS_OF_A_BATCH, MAX_TRAINED_TOKENS = 2048, 8, 4_000_000
# A row counts as trained on if every run of this many of its tokens was.
SHINGLE, MIN_SHINGLES = 8, 8
PROMPTS, MIN_PAIRS = 8, 512


@dataclass(eq=False)
class _Batch:
    call: Call | None  # until it returns
    model: nn.Module
    tokens: Tensor
    step: int
    place: Place | None
    in_eval_mode: bool
    has_gradient: bool
    randomness: float | None = None
    changed_buffers: tuple[str, ...] = ()
    targets: Tensor | None = None
    ignored: int = -100
    is_for_training: bool = False  # It is a reference's or a teacher's look at a training batch.


class EvaluationWatcher(Listener):
    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.record = hooks, hooks.record
        self._batches: list[_Batch] = []
        self._pending: list[_Batch] = []  # with a gradient, so perhaps about to be trained on
        self._latest: _Batch | None = None
        self._prompts: list[_Batch] = []
        self._last_row: list[int] = []
        self._trained: list[Tensor] = []
        self._trained_models: set[nn.Module] = set()
        self._probed: set[tuple[nn.Module, bool, Place | None]] = set()
        self._room = MAX_TRAINED_TOKENS

    def before_lookup(self, ids: Tensor, table: Tensor) -> None:
        calls = self.hooks.model_calls()
        if ids.ndim != 2 or not calls or (self._latest and self._latest.call is calls[0]):
            return
        call, has_gradient = calls[0], torch.is_grad_enabled()
        if ids.size(1) > 1 and looks_like_positions(ids):
            return
        if not (has_gradient and call.module.training) and self._is_generating(ids):
            return
        call.autocast = current_autocast(ids.device)
        step, tokens, model = self.record.steps_taken, ids.to("cpu", copy=True), call.module
        batch = _Batch(call, model, tokens, step, call.place, not model.training, has_gradient)
        self._latest = batch
        if has_gradient:
            self._pending = [*self._pending[-MAX_BATCHES:], batch]
        elif len(self._batches) < MAX_BATCHES:
            self._batches.append(batch)

    def _is_generating(self, ids: Tensor) -> bool:
        earlier, self._last_row = self._last_row, ids[0].tolist()
        if not continues(earlier, self._last_row):
            return False
        if self._latest is not None and not self._latest.has_gradient:  # It was the prompt.
            self._prompts = [*self._prompts[:PROMPTS], self._latest]
            self._batches = [other for other in self._batches if other is not self._latest]
        self._latest = None
        return True

    def after_call(self, call: Call, output: Any) -> None:
        batch = self._latest
        if batch is None or batch.call is not call:
            return
        batch.call, kind = None, (batch.model, batch.in_eval_mode, call.place)
        # A cache would be changed by a replay, and other ranks would not join it.
        has_peers = dist.is_available() and dist.is_initialized()
        is_repeatable = not (has_peers or call.is_replica or _has_cache(call))
        if not batch.has_gradient and is_repeatable and kind not in self._probed:
            self._probed.add(kind)
            with self.hooks.unwatched():
                _call_twice(call, batch)

    def before_loss(self, loss: Loss) -> None:
        batch = self._latest
        # Without a reduction, the script may go on to mask the losses itself.
        is_whole = loss.options.get("reduction") != "none" and loss.ids is not None
        if batch and not batch.has_gradient and batch.targets is None and is_whole:
            assert loss.target is not None
            batch.targets = loss.target.flatten().cpu()
            batch.ignored = loss.options.get("ignore_index", -100)

    def after_backward(self, losses: Any) -> None:
        # An evaluation without no_grad is told from training by its mode.
        is_in_eval_mode = bool(self._pending) and self._pending[-1].in_eval_mode
        for batch in self._pending:
            if batch.in_eval_mode == is_in_eval_mode:
                self._note_training(batch)
            elif batch.in_eval_mode and len(self._batches) < MAX_BATCHES:
                self._batches.append(batch)
        self._pending = []

    def _note_training(self, batch: _Batch) -> None:
        self._trained_models.add(batch.model)
        if self._room > 0:
            self._room -= batch.tokens.numel()
            self._trained.append(batch.tokens)
        for other in self._batches[-4:]:
            other.is_for_training |= other.step == batch.step and other.tokens.equal(batch.tokens)

    def _note_right_padding(self) -> None:
        record = self.record
        pad = record.padding_id if record.tokenizer.pad is None else record.tokenizer.pad
        for prompt in self._prompts if pad is not None and not record.time_major else ():
            is_padded = prompt.tokens[:, -2:].eq(pad or 0).all(1)
            if is_padded.any() and not is_padded.all() and not any(p.source for p in record.passes):
                record.right_padded_prompts = prompt.place

    def describe(self) -> Evaluation | None:
        record, trained = self.record, self._trained[:]
        self._note_right_padding()
        # A moving average of the model is of its class, or holds one that is.
        classes = tuple(map(type, self._trained_models))
        models = {batch.model for batch in self._batches[:]}
        models = {m for m in models if any(isinstance(part, classes) for part in m.modules())}
        batches = [b for b in self._batches[:] if b.model in models and not b.is_for_training]
        if not batches:
            return None
        worst = max(batches, key=lambda batch: (len(batch.changed_buffers), batch.randomness or 0))
        first = worst if worst.randomness or worst.changed_buffers else batches[0]
        facts = Evaluation(batches[0].step, first.place, first.in_eval_mode, len(batches))
        facts.randomness, facts.changed_buffers = worst.randomness, list(worst.changed_buffers)
        oriented = [batch.tokens.T if record.time_major else batch.tokens for batch in batches]
        facts.has_loss = any(batch.targets is not None for batch in batches)
        facts.rows = sum(map(len, oriented))
        if (scored := next((b for b in batches if b.targets is not None), None)) is not None:
            _read_targets(scored, bool(record.time_major), record.padding_id, facts)
        rows = [tokens.T if record.time_major else tokens for tokens in trained]
        _compare_rows(oriented, rows, record.padding_id, facts)
        facts.familiarity = _familiarity(oriented, rows, record.padding_id)
        return facts


def _has_cache(call: Call) -> bool:
    named = (value for key, value in call.kwargs.items() if "past" in key or "cache" in key)
    return any(value is not None and not isinstance(value, bool) for value in named)


def _call_twice(call: Call, batch: _Batch) -> None:
    buffers = {n: b for n, b in call.module.named_buffers() if b.numel() < SMALL_BUFFER}
    outputs = []
    for seed in (0, 1):
        with replaying(call, seed):
            before = {name: buffer.clone() for name, buffer in buffers.items()}
            floats = [tensor for tensor in leaves(call.repeat(), 2) if tensor.is_floating_point()]
            outputs.append(sample(floats[0]) if floats else torch.zeros(1))
            batch.changed_buffers = tuple(n for n, b in buffers.items() if not b.equal(before[n]))
    batch.randomness = change(*outputs)


def _read_targets(batch: _Batch, time_major: bool, pad: int | None, facts: Evaluation) -> None:
    assert batch.targets is not None
    counted = batch.targets[batch.targets != batch.ignored]
    if pad is not None and len(counted) > len(batch.tokens):
        facts.padding_share = (counted == pad).float().mean().item()
    tokens = batch.tokens.T if time_major else batch.tokens
    if time_major or len(batch.targets) != tokens.numel():
        return  # Fewer targets than tokens do not say which positions were left out.
    targets = batch.targets.view(tokens.shape)
    for shift in (1, 0, 2):
        ours, theirs = targets[:, : tokens.size(1) - shift], tokens[:, shift:]
        is_counted = ours != batch.ignored
        if is_counted.any() and (ours == theirs)[is_counted].float().mean() > 0.9:
            facts.shift = shift
            return


def _shingles(rows: Tensor, pad: int | None, size: int = SHINGLE) -> tuple[Tensor, Tensor]:
    """Returns a hash of each run of tokens, and which runs hold no padding."""
    runs = rows.long().unfold(1, size, 1)
    hashes = torch.zeros(runs.shape[:2], dtype=torch.long)
    for column in runs.unbind(2):
        hashes = hashes * 1_000_003 + column
    return hashes, (runs != (-1 if pad is None else pad)).all(2)


def _familiarity(
    evaluated: list[Tensor], trained: list[Tensor], pad: int | None
) -> tuple[float, float] | None:
    def pairs(batches: list[Tensor]) -> Tensor:
        shingles = (_shingles(rows, pad, 2) for rows in batches if rows.size(1) > 1)
        return torch.cat([torch.zeros(0).long(), *(runs[is_real] for runs, is_real in shingles)])

    # Only the first batches are sure to hold no row twice.
    early = trained[:64]
    known, ours, theirs = pairs(early[4:]), pairs(early[:4]), pairs(evaluated[:64])
    if min(len(known), len(ours), len(theirs)) < MIN_PAIRS:
        return None
    return torch.isin(theirs, known).float().mean().item(), torch.isin(
        ours, known
    ).float().mean().item()


def _compare_rows(
    evaluated: list[Tensor], trained: list[Tensor], pad: int | None, facts: Evaluation
) -> None:
    hashes = [_shingles(rows, pad)[0].flatten() for rows in trained if rows.size(1) >= SHINGLE]
    if not hashes:
        return
    known, shares = torch.cat(hashes).unique(), []
    for rows in (rows[:ROWS_OF_A_BATCH] for rows in evaluated if rows.size(1) >= SHINGLE):
        runs, is_real = _shingles(rows, pad)
        is_known = known[torch.searchsorted(known, runs).clamp_max(len(known) - 1)] == runs
        is_trained = (is_known | ~is_real).all(1)[is_real.sum(1) >= MIN_SHINGLES]
        if len(is_trained):
            shares.append(is_trained.float().mean().item())
    if shares:
        facts.trained_rows = sum(shares) / len(shares)
        facts.trained_batches = sum(map(bool, shares)) / len(shares)

"""The watchers of the first steps together, and the experiments that follow them."""

import contextlib
import copy
import hashlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from . import loops, optimizers, rows, surroundings
from .building import BuildWatcher
from .calls import CallWatcher
from .describing import ModelDescriber
from .evaluation import EvaluationWatcher
from .heads import ForwardPass
from .hooks import Hooks, Listener
from .loaders import LoaderWatcher
from .losses import LossWatcher
from .masks import Experiments
from .origins import OriginWatcher
from .passes import PassWatcher
from .places import users_place
from .record import Peer
from .replay import Replay, first_non_finite
from .routers import RouterWatcher
from .saves import SaveWatcher
from .steps import StepWatcher
from .structure import StructureProbe
from .tensors import parameters_of, samples


class Observer(Listener):
    """`on_enough` is called once it has seen enough."""

    def __init__(
        self, hooks: Hooks, on_progress: Callable[[], None], on_enough: Callable[[], None]
    ) -> None:
        self.hooks, self.record, self.on_progress = hooks, hooks.record, on_progress
        self.building, self.loaders = BuildWatcher(hooks), LoaderWatcher(hooks)
        calls, self.origins = CallWatcher(hooks), OriginWatcher(hooks)
        self.passes = PassWatcher(hooks, on_enough, calls)
        self.passes.loader = lambda: self.loaders.latest.number if self.loaders.latest else None
        self.steps = StepWatcher(hooks, self.passes, self._stepped, on_enough)
        self.routers = RouterWatcher(hooks, self.passes)
        self.evaluation = EvaluationWatcher(hooks)
        self.saves = SaveWatcher(hooks, self.passes.weights, self.steps.initial)
        # These are dismissed after the first steps. Evaluations and saves may come much later.
        self._early = [
            self,
            calls,
            self.origins,
            self.passes,
            LossWatcher(hooks),
            self.steps,
        ]
        hooks.listeners += [*self._early, self.building, self.evaluation, self.saves]
        loops.watch_progress_bars(hooks.patches)
        self._loops: list[list[list[int]]] = []
        self._fetched: list[int] = []
        self._decode: surroundings.Decode | None = None

    def on_dropout(self, probability: float, is_on: bool) -> None:
        if torch.is_grad_enabled() and self.hooks.stack and (current := self.passes.current):
            module = self.hooks.stack[-1].module
            is_layer = isinstance(module, nn.Dropout)
            place = (is_layer and self.building.built.get(module)) or users_place()
            current.dropouts[module, is_on] = probability, place

    def _stepped(self) -> None:
        record = self.record
        if not self._loops:
            with self.hooks.patches.observing():
                record.plan = record.plan or surroundings.trainer_plan()
                record.declared = surroundings.declared_settings(self.passes.roots)
        if len(self._loops) < len(record.steps):
            self._loops.append(copy.deepcopy(loops.active))
            self._fetched.append(self.loaders.latest.fetched if self.loaders.latest else 0)
        self.on_progress()

    def dismiss(self) -> None:
        self.origins.stop()
        self.hooks.listeners[:] = [
            other for other in self.hooks.listeners if other not in self._early
        ]

    def finish(self, with_peers: bool, may_restart_data: bool) -> None:
        """Stops watching steps, runs the experiments, and describes what was seen."""
        self.dismiss()
        latest, with_peers = self.passes.captured(), with_peers and self.record.ranks > 1
        model = ModelDescriber(self.hooks, self.building, self.passes, self.steps)
        descriptions: list[Callable[[], None]] = [
            model.describe_parameters,
            self._describe_tokenizer,
            self._describe_rows,
            lambda: self._describe_loop(may_restart_data),
            lambda: self._describe_moe_layers(with_peers),
            self._trace_non_finite,
        ]
        if latest is not None:
            descriptions += [
                lambda: model.describe_model(latest),
                lambda: model.describe_embedding(latest),
                lambda: self._experiment(latest, with_peers),
            ]
        if with_peers:
            descriptions.append(self._compare_with_peers)
        descriptions.append(lambda: self._describe_optimizers(with_peers))
        for describe in descriptions:
            self._run(describe)

    def finish_the_rest(self, is_over: bool) -> None:
        """Describes the evaluations and the save. `is_over` says that the script has ended."""
        self._run(lambda: setattr(self.record, "evaluation", self.evaluation.describe()))
        if is_over:
            self.saves.complete()

    def _run(self, describe: Callable[[], None]) -> None:
        with self.hooks.patches.observing(), self.hooks.unwatched(), torch.no_grad():
            describe()

    def _describe_moe_layers(self, with_peers: bool) -> None:
        # Experts that span ranks answer only if every rank calls them.
        may_call = not self.record.is_sharded and (with_peers or self.record.ranks == 1)
        self.record.moe_layers = self.routers.describe(may_call)

    def _describe_rows(self) -> None:
        record = self.record
        passes = [forward for forward in record.passes if forward.tokens]
        record.time_major = rows.is_time_major(passes)
        for forward in passes if record.time_major else ():
            rows.put_batch_first(forward)
        pad = record.tokenizer.pad
        record.padding_id = rows.padding_id([row for p in passes for row in p.tokens], pad)
        record.source_padding_id = rows.padding_id([row for p in passes for row in p.source], pad)
        record.is_described = True
        if self._decode is not None:
            passes = [p for p in passes if p.logits and p.logits.count] or passes
            record.decoded = surroundings.decoded_rows(passes, self._decode, record.tokenizer.size)

    def _describe_tokenizer(self) -> None:
        if result := surroundings.find_tokenizer():
            self.record.tokenizer, self._decode = result

    def _describe_loop(self, may_restart_data: bool) -> None:
        record, schedules, stepping = self.record, self.steps.schedules, self.hooks.optimizers
        record.schedule = schedules.describe(stepping[0]) if stepping else None
        record.stray_scheduler = schedules.stray(stepping)
        record.lr_follows_loss = schedules.follows_a_metric()
        record.places.scheduler = schedules.place() or record.places.scheduler
        passes_by_loader = Counter(forward.loader for forward in record.passes)
        number = max(passes_by_loader, key=passes_by_loader.__getitem__, default=None)
        if number is not None:
            record.loader = self.loaders.describe(number, may_restart_data)
        if record.plan is None and len(self._loops) > 1:
            length = record.loader and record.loader.length
            batches_per_step = self._fetched[1] - self._fetched[0]
            steps_per_epoch = length / batches_per_step if length and batches_per_step > 0 else None
            steps = len(self._loops) - 1
            record.plan = surroundings.loop_plan(
                self._loops[0], self._loops[-1], steps, steps_per_epoch
            )

    def _describe_optimizers(self, with_peers: bool) -> None:
        record, stepping, built = self.record, self.hooks.optimizers, self.building.built
        stepped = {p for optimizer in stepping for p in parameters_of(optimizer)}
        idle = [
            o for o in built if isinstance(o, Optimizer) and stepped.isdisjoint(parameters_of(o))
        ]
        for optimizer in (*stepping, *idle):
            facts = optimizers.describe(optimizer, self.building, optimizer in stepping)
            record.optimizers.append(facts)
            record.places.optimizer = record.places.optimizer or facts.place
        if not record.is_sharded and not record.non_finite and (with_peers or record.ranks == 1):
            answers = (optimizers.carries_rounding(optimizer) for optimizer in stepping)
            record.carries_rounding = next((a for a in answers if a is not None), None)

    def _trace_non_finite(self) -> None:
        origin, recent = self.record.non_finite, self.passes.recent
        if self.record.is_sharded and self.record.ranks > 1:
            return  # The other ranks may have no NaN, and would not join the replay.
        if origin and origin.part == "output" and recent and recent[-1].call is not None:
            module, origin.place = first_non_finite(recent[-1].call)
            origin.name = self.passes.names().get(module)

    def _experiment(self, captured: ForwardPass, with_peers: bool) -> None:
        record = self.record
        if captured.call is None or record.non_finite or record.bad_id:
            return
        if record.is_sharded and record.ranks > 1 and not with_peers:
            return
        replay, reading = Replay(captured, bool(record.time_major)), captured.entry.reading
        has_target = None
        if reading and reading.count and reading.targets:
            has_target = torch.tensor(reading.targets, device=replay.tokens.device) >= 0
        experiments = Experiments(replay, record.padding_id, record.source_padding_id)
        with self.routers.pinned(lambda: replay.count):
            record.replays = experiments.run(has_target, with_peers and record.is_sharded)
            if not record.is_sharded:
                probe = StructureProbe(replay, self.passes.names(), self.building.built)
                record.structure = probe.run()

    def _compare_with_peers(self) -> None:
        weights = self.passes.weights()
        values = samples(weights)
        checksums = {name: _digest(values[weight].tolist()) for weight, name in weights.items()}
        digests = [_digest(row) for forward in self.record.passes for row in forward.tokens]
        peers: list[Any] = [None] * self.record.ranks
        # NCCL uses the current device, which a script need not have set.
        gpu = next((weight.device for weight in weights if weight.is_cuda), None)
        with contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu):
            dist.all_gather_object(peers, (checksums, digests))
        self.record.peers = [Peer(*peer) for peer in peers]


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]

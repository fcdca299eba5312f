"""All the watchers together, filling one JSON record for `rules/live/` to judge."""

import copy
import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import loops, rows, surroundings
from .calls import ForwardPass
from .experiments import Experiments
from .loaders import LoaderWatcher
from .passes import LossWatcher, PassWatcher
from .patching import Patches
from .replay import Replay, first_non_finite_module
from .routers import RouterWatcher
from .steps import StepWatcher, parameters_of
from .tensors import SIXTEEN_BITS, dtype_name, is_sharded, plain, samples

_SHARDING_WRAPPERS = ("FullyShardedDataParallel", "DeepSpeedEngine")


class SetupWatcher:
    def __init__(self, patches: Patches) -> None:
        self.patches = patches
        self.casts: MutableMapping[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()
        self.loads: list[dict[str, Any]] = []
        self.loaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        patches.wrap(nn.Module, "_apply", self._apply)
        patches.after(nn.Module, "load_state_dict", self._loaded)

    def _apply(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        before = dict(module._buffers)
        result = original(module, *args, **kwargs)
        with self.patches.recording_errors():
            for name, old in before.items():
                new = module._buffers.get(name)
                if old is None or new is None or old.is_meta:
                    continue
                if harm := _harm(old, new):
                    dtypes = {"from": dtype_name(old), "to": dtype_name(new)}
                    self.casts.setdefault(module, {})[name] = harm | dtypes
        return result

    def _loaded(
        self, result: Any, module: nn.Module, state: Any, *args: Any, **kwargs: Any
    ) -> None:
        missing, unexpected = result.missing_keys, result.unexpected_keys
        if missing and len(unexpected) > len(state) / 2:
            examples = {"missing": missing[0], "unexpected": unexpected[0]}
            self.loads.append({"unused": len(unexpected), "of": len(state), **examples})
        else:
            self.loaded.add(module)


def _harm(old: Tensor, new: Tensor) -> dict[str, Any] | None:
    """Describes what a cast did to a position table, which is recognised by its values."""
    if old.is_complex() and not new.is_complex():
        on_circle = (old.abs() - 1).abs().max() < 1e-3 and old.imag.abs().max() > 0
        return {"kind": "complex"} if on_circle else None
    if new.dtype not in SIXTEEN_BITS or old.dtype in SIXTEEN_BITS or old.numel() < 2:
        return None
    values = old.detach().double().cpu().squeeze()
    cast = new.detach().double().cpu().squeeze()
    error = (cast - values).abs().max().item()
    if values.ndim == 1 and values.min() > 0 and values[0] <= 1 and values[-1] < values[0] / 10:
        falls_steadily = (values.diff() < 0).all()
        return {"kind": "frequencies", "error": error} if falls_steadily else None
    positions = values if values.ndim == 1 else values.flatten(1)[:, 0]
    if len(positions) > 2 and positions[1] > positions[0] and positions.diff().std() < 1e-3:
        merged = len(positions) - len((cast if cast.ndim == 1 else cast.flatten(1)[:, 0]).unique())
        return {"kind": "positions", "error": error, "merged": merged, "of": len(positions)}
    return None


class Observer:
    """`on_enough` is called once it has seen enough, and should not return."""

    def __init__(self, on_progress: Callable[[], None], on_enough: Callable[[], None]) -> None:
        self.patches = Patches()
        self.record: dict[str, Any] = {"finished": False, "rank": 0, "ranks": 1}
        self.record |= {"passes": [], "steps": [], "problems": self.patches.problems}
        self.on_progress, self.on_enough = on_progress, on_enough
        self.setup, self.loaders = SetupWatcher(self.patches), LoaderWatcher(self.patches)
        self.passes = PassWatcher(self.patches, self.record, on_enough)
        self.steps = StepWatcher(
            self.patches, self.record, self.passes, self._stepped, self._trace_non_finite, on_enough
        )
        LossWatcher(self.patches, self.record, self.passes)
        self.routers = RouterWatcher(self.patches, self.passes)
        self.passes.context = self._pass_context
        loops.watch_progress_bars(self.patches)
        self._loops: list[list[list[int]]] = []
        self._fetched: list[int] = []
        self._decode: surroundings.Decode | None = None

    def _pass_context(self) -> dict[str, Any]:
        if dist.is_available() and dist.is_initialized():
            self.record.update(rank=dist.get_rank(), ranks=dist.get_world_size())
        loader = self.loaders.latest
        return {"step": len(self.record["steps"]), "loader": loader and loader["number"]}

    def _stepped(self) -> None:
        if "plan" not in self.record:
            self.record["plan"] = None  # so that a failure is not retried at every step
            self.record["plan"] = surroundings.trainer_plan()
        if len(self._loops) < len(self.record["steps"]):
            self._loops.append(copy.deepcopy(loops.active))
            self._fetched.append(self.loaders.latest["fetched"] if self.loaders.latest else 0)
        self.on_progress()

    def _trace_non_finite(self) -> None:
        origin = self.record["non_finite"]
        if origin["where"] == "output" and self.passes.recent:
            self.passes.paused = True
            module = first_non_finite_module(self.passes.recent[-1])
            origin["name"] = self.passes.names().get(module)
        self.on_enough()

    def finish(self, with_peers: bool, may_restart_data: bool) -> None:
        """Stops watching, runs the experiments, and completes the record."""
        self.patches.close()
        record, latest = self.record, self.captured()
        with_peers = with_peers and record["ranks"] > 1
        descriptions: list[Callable[[], None]] = [
            self._describe_parameters,
            self._describe_tokenizer,
            self._describe_rows,
            lambda: self._describe_loop(may_restart_data),
            lambda: self._describe_moe_layers(with_peers),
        ]
        if latest is not None:
            descriptions += [
                lambda: self._describe_model(latest),
                lambda: self._describe_embedding(latest),
                lambda: self._experiment(latest, with_peers),
            ]
        if with_peers:
            descriptions.append(self._compare_with_peers)
        for describe in descriptions:
            with self.patches.recording_errors(), torch.no_grad():
                describe()

    def captured(self) -> ForwardPass | None:
        """Returns the forward pass to experiment on, preferring the latest whose loss was read."""

        def priority(forward: ForwardPass) -> tuple[bool, ...]:
            is_read = forward.entry.get("count") or forward.entry.get("classifier", {}).get("count")
            return forward.call is not None, "tokens" in forward.entry, bool(is_read)

        return max(self.passes.recent[::-1], key=priority, default=None)

    def _describe_parameters(self) -> None:
        names = self.passes.names()
        used = {*self.passes.called, *self.passes.roots}
        took_part = {p for m in used if m in names for p in m.parameters(recurse=False)}
        optimised = [p for optimizer in self.steps.optimizers for p in parameters_of(optimizer)]
        # The optimizer may hold fp32 master weights in place of the model's 16-bit ones.
        master_shapes = {
            p.shape for p in optimised if p not in names and "lost" in self.steps.facts.get(p, ())
        }
        owners: dict[Tensor, list[int]] = {}
        for root in self.passes.roots:
            for weight in root.parameters():
                owners.setdefault(weight, []).append(id(root))
        latest_values = samples(self.steps.facts)
        self.record["parameters"] = described = []
        for weight, name in names.items():
            if isinstance(weight, Tensor):
                facts = dict(self.steps.facts.get(weight, {}))
                first = facts.pop("first", None)
                size = getattr(weight, "ds_numel", weight.numel())  # DeepSpeed's unsharded size
                facts |= {"name": name, "size": size, "dtype": dtype_name(weight)}
                facts |= {"trainable": weight.requires_grad, "took_part": weight in took_part}
                facts["owners"] = owners.get(weight, [])
                facts["is_adapter"] = weight in getattr(self.steps.adapters, "weights", ())
                facts["changed"] = first is not None and not first.equal(latest_values[weight])
                described.append(facts | {"has_master_copy": weight.shape in master_shapes})
        self.record["model"] = ", ".join(type(root).__name__ for root in self.passes.roots)
        self.record["sharded"] = any(
            is_sharded(p) or type(p).__name__ in _SHARDING_WRAPPERS for p in names
        )

    def _describe_model(self, latest: ForwardPass) -> None:
        names, record = self.passes.names(), self.record
        head = getattr(latest.head, "weight", None)
        record["embedding"], record["head"] = names.get(latest.table), names.get(head)
        record["tied"] = None
        if head is not None:
            record["tied"] = plain(head).data_ptr() == plain(latest.table).data_ptr()
        modules = [part for part in names if isinstance(part, nn.Module)]
        record["declared_tying"] = surroundings.declared_tying(modules)
        record["failed_loads"] = self.setup.loads
        was_loaded = any(module in self.setup.loaded for module in modules)
        record["loaded"] = was_loaded or surroundings.has_pretrained_name(modules)
        record["width"] = latest.table.size(-1)
        record["has_tables"] = any(b.ndim and b.numel() > 1 for m in modules for b in m.buffers())
        record["casts"] = [
            {"name": f"{names[module]}.{name}", **harm}
            for module, buffers in self.setup.casts.items()
            if module in names
            for name, harm in buffers.items()
        ]
        # A frozen part may be left in evaluation mode on purpose.
        record["dropouts_off"] = [
            names.get(module)
            for module in latest.dropouts_off
            if not any(root.training for root in self.passes.roots)
            or any(p.requires_grad for p in self.passes.called.get(module, module).parameters())
        ]

    def _describe_moe_layers(self, with_peers: bool) -> None:
        # Experts that span ranks answer only if every rank calls them.
        may_call = not self.record["sharded"] and (with_peers or self.record["ranks"] == 1)
        self.record["moe_layers"] = self.routers.describe(may_call)

    def _describe_rows(self) -> None:
        record = self.record
        entries = [entry for entry in record["passes"] if "tokens" in entry]
        record["time_major"] = rows.is_time_major(entries)
        for entry in entries:
            rows.orient(entry, bool(record["time_major"]))
        pad = record.get("tokenizer", {}).get("pad")
        for name, key in (("padding_id", "tokens"), ("source_padding_id", "source")):
            record[name] = rows.padding_id([row for e in entries for row in e.get(key, ())], pad)
        if self._decode is not None:
            entries = [entry for entry in entries if entry.get("count")] or entries
            size = record["tokenizer"]["size"]
            record["decoded"] = surroundings.decoded_rows(entries, self._decode, size)

    def _describe_tokenizer(self) -> None:
        if result := surroundings.find_tokenizer():
            self.record["tokenizer"], self._decode = result

    def _describe_embedding(self, latest: ForwardPass) -> None:
        """Records how far each used token's frozen embedding is from the mean, or from zero."""
        table = latest.table
        if table.requires_grad or is_sharded(table):
            return
        passes = self.record["passes"]
        used = sorted({token for e in passes for row in e.get("tokens", ()) for token in row})
        sampled_rows = table[:: max(len(table) // 2048, 1)].float()
        centre = sampled_rows.mean(0)
        typical = (sampled_rows - centre).norm(dim=1).median()
        chunks = torch.tensor(used).split(1024)
        distances = torch.cat([(table[ids].float() - centre).norm(dim=1) for ids in chunks])
        sizes = torch.cat([table[ids].float().norm(dim=1) for ids in chunks])
        scores = (distances.minimum(sizes) / typical).tolist()
        self.record["frozen_rows"] = list(zip(used, scores, strict=True))

    def _describe_loop(self, may_restart_data: bool) -> None:
        record = self.record
        optimizer = next(iter(self.steps.optimizers), None)
        record["schedule"] = optimizer and self.steps.schedules.describe(optimizer)
        record["stray_schedulers"] = self.steps.schedules.strays(self.steps.optimizers)
        record["rate_follows_loss"] = self.steps.schedules.follows_a_metric()
        passes_by_loader = Counter(entry["loader"] for entry in record["passes"])
        number = max(passes_by_loader, key=passes_by_loader.__getitem__, default=None)
        record["loader"] = None
        if number is not None:
            record["loader"] = self.loaders.describe(number, may_restart_data)
            record["examples"] = self.loaders.examples(number)
        if record.get("plan") is None and len(self._loops) > 1:
            length = (record["loader"] or {}).get("length")
            batches_per_step = self._fetched[1] - self._fetched[0]
            steps_per_epoch = length / batches_per_step if length and batches_per_step > 0 else None
            steps = len(self._loops) - 1
            record["plan"] = surroundings.loop_plan(
                self._loops[0], self._loops[-1], steps, steps_per_epoch
            )

    def _experiment(self, captured: ForwardPass, with_peers: bool) -> None:
        record = self.record
        if captured.call is None or "non_finite" in record or "out_of_range" in record:
            return
        if record["sharded"] and record["ranks"] > 1 and not with_peers:
            return
        replay = Replay(captured, bool(record["time_major"]))
        entry = captured.entry
        targets = entry.get("targets") or entry.get("classifier", {}).get("targets")
        has_target = torch.tensor(targets, device=replay.tokens.device) >= 0 if targets else None
        if has_target is not None and not has_target.any():
            has_target = None
        experiments = Experiments(replay, record["padding_id"], record["source_padding_id"])
        with self.routers.pinned(lambda: replay.count):
            record["experiments"] = experiments.run(has_target, with_peers and record["sharded"])

    def _compare_with_peers(self) -> None:
        weights = {name: p for p, name in self.passes.names().items() if isinstance(p, Tensor)}
        values = samples(weights.values())
        local = {
            "checksums": {name: _digest(values[p].tolist()) for name, p in weights.items()},
            "rows": [_digest(row) for e in self.record["passes"] for row in e.get("tokens", ())],
        }
        self.record["peers"] = peers = [None] * self.record["ranks"]
        dist.all_gather_object(peers, local)


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]

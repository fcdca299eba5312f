"""How `stoker.Monitor` guards a plain loop, and how it continues one."""

import json
import math
from pathlib import Path

import pytest
import torch
from monitor.loops import Tiny, adamw, batches, bits, events, recorded, take_step

import stoker
from stoker.errors import StokerError


class Loop:
    def __init__(self, out, scaled=False, fused=False, **options):
        self.model = Tiny()
        rest = [*self.model.embedding.parameters(), *self.model.head.parameters()]
        self.optimizers = [
            adamw(self.model.blocks, fused=fused),
            torch.optim.SGD(rest, lr=0.1, momentum=0.9, weight_decay=0.1),
        ]
        self.scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        self.monitor = stoker.Monitor(self.model, self.optimizers, out, **options)

    def steps(self, *factors):
        return [
            take_step(
                self.model,
                self.optimizers,
                self.monitor,
                batches(self.monitor.steps),
                self.scaler,
                factor,
            )
            for factor in factors
        ]

    def bits(self):
        return bits(self.model, *self.optimizers)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("factor", [math.nan, math.inf, 1000])
def test_a_bad_step_changes_nothing(tmp_path, factor, scaled, fused):
    loop = Loop(tmp_path, scaled, fused)
    assert all(loop.steps(*[1] * 17))
    before = loop.bits()
    assert loop.steps(factor) == [False]
    assert loop.bits() == before
    reason = "spike" if factor == 1000 else "overflow" if scaled else "non_finite"
    assert events(tmp_path, "step", "event", "reason") == [(18, "skip", reason)]
    if scaled:
        assert loop.scaler.get_scale() == (2**15 if reason == "overflow" else 2**16)
    assert loop.steps(1) == [True]
    assert loop.bits() != before


@pytest.mark.parametrize("style", ["continue", "clip_value", "closure", "named_closure"])
def test_a_skip_suits_any_style_of_loop(tmp_path, style):
    def weights_after(factors, out):
        model = Tiny()
        optimizer = adamw(model)
        monitor = stoker.Monitor(model, optimizer, out)
        for factor in factors:

            def passes(factor=factor):
                loss = model(*batches(1)) * factor
                loss.backward()
                return monitor.step(loss)

            if style == "closure":
                optimizer.step(passes)
            elif style == "named_closure":
                optimizer.step(closure=passes)
            elif passes() or style == "clip_value":
                torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
                optimizer.step()
            else:
                continue
            optimizer.zero_grad()
        return bits(model, optimizer)

    assert weights_after([1, math.nan, 1], tmp_path / "a") == weights_after([1, 1], tmp_path / "b")


def test_a_weight_unfrozen_later_is_guarded_and_named(tmp_path):
    model = Tiny()
    late = model.blocks[1].out.weight.requires_grad_(False)
    optimizer = adamw(model)
    monitor = stoker.Monitor(model, optimizer, tmp_path)
    late.requires_grad_().register_hook(lambda gradient: gradient * math.nan)
    assert not take_step(model, [optimizer], monitor, batches(1))
    assert events(tmp_path, "module", "where") == [("blocks.1.out", "gradient")]
    assert recorded(tmp_path)[1]["grad_norm"] is None


def test_without_the_guard_the_damage_shows(tmp_path):
    loop = Loop(tmp_path, guard=False)
    assert loop.steps(math.nan) == [True]
    assert loop.model.head.weight.isnan().all()


def test_lasting_spikes_are_reported_and_then_accepted(tmp_path):
    loop = Loop(tmp_path, max_skips=2)
    assert loop.steps(*[1] * 17, 1000, 1000, 1000)[17:] == [False, False, True]
    assert events(tmp_path, "step", "event") == [(18, "skip"), (19, "skip"), (19, "trouble")]


def test_check_for_nan_stops_before_the_update(tmp_path):
    loop = Loop(tmp_path, check_for_nan_in_loss_and_grad=True)
    before = loop.bits()
    with pytest.raises(ValueError, match="Step 1 is not finite"):
        loop.steps(math.inf)
    assert loop.bits() == before


def test_skipping_at_a_fixed_norm(tmp_path):
    options = {"global_norm_spike_threshold": 20, "global_norm_spike_count_threshold": 3}
    loop = Loop(tmp_path, guard=False, use_skip_data_by_global_norm=True, **options)
    assert loop.steps(100, 100, 1) == [False, False, True]
    before = loop.bits()
    assert loop.steps(100, 100) == [False, False]
    with pytest.raises(ValueError, match="3 steps in a row"):
        loop.steps(100)
    assert loop.bits() == before


def test_state_restores_the_count_and_the_guard(tmp_path):
    first = Loop(tmp_path)
    first.steps(*[1] * 17)
    state = json.loads(json.dumps(first.monitor.state_dict()))
    first.steps(1, 1, 1)
    first.monitor.close()
    second = Loop(tmp_path)
    second.monitor.load_state_dict(state)
    assert second.steps(1000, 1) == [False, True]
    assert list(recorded(tmp_path)) == list(range(1, 20))
    with pytest.raises(StokerError, match="Upgrade Stoker"):
        second.monitor.load_state_dict(state | {"version": 99})


def test_the_count_continues_in_the_same_folder(tmp_path):
    for _ in range(2):
        loop = Loop(tmp_path)
        loop.steps(1, 1)
        loop.monitor.log(val_loss=torch.tensor(2.5))
        loop.monitor.close()
    losses = {step: row.get("val_loss") for step, row in recorded(tmp_path).items()}
    assert losses == {1: None, 2: 2.5, 3: None, 4: 2.5}


def test_close_leaves_no_hook(tmp_path):
    loop = Loop(tmp_path, local_norm_format="log", max_attention_logit_format="log")
    loop.monitor.close()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in loop.model.modules())
    assert not any(w._post_accumulate_grad_hooks for w in loop.model.parameters())
    assert not any(optimizer._optimizer_step_pre_hooks for optimizer in loop.optimizers)


def test_misuse_is_explained(tmp_path):
    loop = Loop(tmp_path)
    with pytest.raises(StokerError, match="needs the loss"):
        loop.monitor.step()
    with pytest.raises(StokerError, match="no gradients"):
        loop.monitor.step(1.0)
    with pytest.raises(StokerError, match="nothing to monitor"):
        stoker.Monitor(loop.model.requires_grad_(False), loop.optimizers, tmp_path)


def test_no_call_needs_cuda():
    root = Path(stoker.__file__).parent
    for path in [*root.glob("monitor/*.py"), *root.glob("integrations/*.py")]:
        assert ".cuda" not in path.read_text(), path


def test_fsdp1_is_refused_from_inside_its_wrapper(tmp_path):
    # FSDP1 itself needs an accelerator. This is how it marks the weights that it takes.
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened

    model = torch.nn.Linear(2, 2)
    _set_fsdp_flattened(model.weight)
    with pytest.raises(StokerError, match="FSDP1"):
        stoker.Monitor(model, torch.optim.SGD(model.parameters()), tmp_path)

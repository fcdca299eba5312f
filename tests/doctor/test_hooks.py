"""The hooks change nothing that a script may rely on, and `diagnose` leaves none behind."""

import contextlib
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import stoker
from stoker.doctor.observe.building import BuildWatcher
from stoker.doctor.observe.hooks import Hooks, Listener


@pytest.fixture
def hooks():
    hooks = Hooks()
    with hooks.patches:
        yield hooks


def dropped_log_probs(x):
    return torch.log_softmax(F.dropout(x, 0.5, False), -1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_compiles_the_functions_that_are_watched(hooks):
    x = torch.arange(4.0)
    assert torch.jit.script(dropped_log_probs)(x).equal(x.log_softmax(-1))


def test_attention_takes_a_mask_that_is_a_tensor_subclass(hooks):
    q = torch.randn(1, 1, 4, 8, generator=torch.Generator())
    biased = F.scaled_dot_product_attention(q, q, q, causal_lower_right(4, 4))
    torch.testing.assert_close(biased, F.scaled_dot_product_attention(q, q, q, is_causal=True))


def test_a_lazy_layer_can_be_moved(hooks):
    BuildWatcher(hooks)
    assert nn.LazyLinear(3).to("cpu")(torch.ones(2)).shape == (3,)
    assert hooks.record.problems == []


def test_an_initialised_weight_can_be_swapped(hooks):
    BuildWatcher(hooks)
    layer = nn.Linear(2, 2)
    torch.utils.swap_tensors(layer.weight, nn.Parameter(torch.ones(2, 2)))
    assert layer.weight.sum() == 4


def test_a_pause_in_one_thread_hides_nothing_in_another(hooks):
    class Calls(Listener):
        def before_call(self, call):
            seen.append(call.module)

    seen, ours, theirs = [], nn.ReLU(), nn.Tanh()
    hooks.listeners.append(Calls())
    with hooks.unwatched():
        ours(torch.ones(1))
        (thread := threading.Thread(target=theirs, args=[torch.ones(1)])).start()
        thread.join()
    assert seen == [theirs]


def test_steps_are_still_counted_after_one_has_raised(hooks):
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters(), 0.1)
    with contextlib.suppress(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    for _ in range(3):
        optimizer.step()
    assert hooks.record.steps_taken == 3


def test_diagnose_leaves_the_scaler_and_the_interpreter_as_they_were():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 64))
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")

    def train(steps=20):
        for rows in torch.randint(64, (steps, 4, 17)):
            scaler.scale(F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    finders, before = sys.meta_path[:], model[1].weight.clone()
    stoker.diagnose(train, model, optimizer)
    assert sys.meta_path == finders and sys._getframe().f_trace is sys.gettrace()
    train(1)
    assert not model[1].weight.equal(before)

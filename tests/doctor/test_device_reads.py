"""Each read from a GPU waits for it, so their number must not grow with the model or the batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from stoker.doctor.observe import gradient
from stoker.doctor.observe.gradient import Head, read_fused_loss
from stoker.doctor.observe.hooks import Hooks
from stoker.doctor.observe.passes import PassWatcher
from stoker.doctor.observe.steps import StepWatcher

READING = {"cpu", "item", "tolist", "numpy", "nonzero", "equal", "__bool__", "__float__", "__int__"}


class Reads(TorchFunctionMode):
    """Takes each tensor to be on a device, but for those that come from `.cpu()`."""

    def __init__(self):
        super().__init__()
        self.count, self.on_host = 0, set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        was_on_host = any(
            each in self.on_host for each in tree_leaves(args) if torch.is_tensor(each)
        )
        self.count += function.__name__ in READING and not was_on_host
        if was_on_host or function.__name__ == "cpu":
            self.on_host.update(filter(torch.is_tensor, tree_leaves(result)))
        return result


@pytest.mark.parametrize("tokens", [512, 4096, 65_536])
def test_a_large_vocabulary_is_read_in_large_pieces_of_bounded_size(tokens):
    rows = gradient.rows_at_once(tokens, 152_000)
    assert rows >= min(tokens / 32, 100)
    assert 40 * rows * 152_000 < min(0.7e9, 2 * tokens * 152_000)  # less than bf16 logits take


@pytest.mark.parametrize("fused", [False, True])
def test_reading_a_loss_waits_no_more_often_for_more_pieces(monkeypatch, fused):
    torch.manual_seed(0)
    hidden, weight = torch.randn(64, 32, requires_grad=True), 0.1 * torch.randn(100, 32)
    logits, targets, counts = hidden @ weight.T, torch.randint(100, (64,)), []
    of_logits, of_hidden = torch.autograd.grad(F.cross_entropy(logits, targets), (logits, hidden))
    for elements in 6400, 200:
        monkeypatch.setattr(gradient, "MAX_ELEMENTS", elements)
        with Reads() as reads:
            if fused:
                _, found = read_fused_loss(hidden, of_hidden, [Head(weight, None, None)], targets)
            else:
                found = gradient.read_loss(logits, of_logits)
        assert found.targets.equal(targets)
        counts.append(reads.count)
    assert counts[0] == counts[1] <= 16


def reads_of_a_step(layers):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    hooks = Hooks()
    with hooks.patches:
        passes = PassWatcher(hooks, pytest.fail)
        passes.roots[model] = None
        watcher = StepWatcher(hooks, passes, dict, pytest.fail)
        hooks.listeners += [passes, watcher]
        with Reads() as reads:
            torch.autograd.backward(model(torch.ones(4)).sum())
            optimizer.step()
    assert hooks.record.problems == []
    assert sum(facts.lost is not None for facts in watcher.parameters.values()) == 2 * layers
    return reads.count


def test_watching_a_step_waits_no_more_often_for_more_parameters():
    assert reads_of_a_step(2) == reads_of_a_step(10) <= 10

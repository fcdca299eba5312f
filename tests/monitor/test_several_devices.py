"""A model whose layers lie on different devices, as under `device_map="auto"`."""

import math

import pytest
import torch
from monitor.loops import EVERYTHING, Tiny, batches, events, recorded
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import stoker

OTHER = torch.device("meta")


class Elsewhere(torch.Tensor):
    """Holds real values, claims another device, and like a GPU's tensor mixes with no others."""

    @staticmethod
    def __new__(cls, values):
        shape = {"strides": values.stride(), "dtype": values.dtype, "device": OTHER}
        tensor = cls._make_wrapper_subclass(cls, values.shape, **shape)
        tensor.values_on_cpu = values
        return tensor

    def tolist(self):
        return self.values_on_cpu.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("TwoDevices takes every call.")


class TwoDevices(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name.startswith("_foreach_norm"):  # PyTorch, too, takes such a list one by one.
            with self:
                return [torch.linalg.vector_norm(tensor, **kwargs) for tensor in args[0]]
        tensors = [
            tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, torch.Tensor)
        ]
        away = {isinstance(tensor, Elsewhere) for tensor in tensors}
        if len(away) > 1 and not name.startswith("_foreach_zero"):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        if kwargs.get("device") is not None:
            away, kwargs["device"] = {kwargs["device"] == OTHER}, torch.device("cpu")
        bare = tree_map_only(Elsewhere, lambda each: each.values_on_cpu, (args, kwargs))
        result = function(*bare[0], **bare[1])
        if function._schema.is_mutable and result is not None:
            return args[0]
        return tree_map_only(torch.Tensor, Elsewhere, result) if True in away else result


def watch(out, second_device):
    model = Tiny()
    model.head.weight, model.head.bias = (
        torch.nn.Parameter(weight.detach().to(second_device)) for weight in model.head.parameters()
    )
    model.head.register_forward_pre_hook(lambda _, inputs: inputs[0].to(second_device))
    model.head.register_forward_hook(lambda _, inputs, logits: logits.cpu())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    monitor = stoker.Monitor(model, optimizer, out, **EVERYTHING | {"power_iteration_num": 3})
    for step, factor in enumerate([1, math.nan, 1]):
        loss = model(*batches(step))
        (factor * loss).backward()
        monitor.step(loss)
        optimizer.step()
        optimizer.zero_grad()
    monitor.close()
    return recorded(out)


def test_the_readings_equal_those_on_one_device(tmp_path):
    expected = watch(tmp_path / "one", "cpu")
    with TwoDevices():
        actual = watch(tmp_path / "two", OTHER)
    assert actual == {step: pytest.approx(row) for step, row in expected.items()}
    assert events(tmp_path / "two", "step", "reason") == [(2, "non_finite")]

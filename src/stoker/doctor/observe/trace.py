"""A look inside one replayed call: the modules' outputs, the attention and the position angles."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from .patching import Patches
from .places import Place, definition_of, users_place
from .tensors import SIXTEEN_BITS, change, leaves, widened

FEATURES, POSITIONS, KEPT_TABLES, KEPT_ATTENTIONS = 64, 256, 4, 8
_PRODUCTS = ("matmul", "__matmul__", "bmm", "baddbmm", "einsum")
_LAYERS = ("linear", "addmm", "multi_head_attention_forward", *_PRODUCTS)


@dataclass
class Attention:
    scores: Tensor  # [query, key] before the softmax, for one row and one head
    head_width: int
    factor: float | None  # the scores over the product of queries and keys
    stack: list[tuple[nn.Module, Tensor | None]]  # the modules around it, each with its input
    place: Place | None
    rotation: Place | None  # the last product of heads before it, as in a rotary encoding


@dataclass
class Output:
    module: nn.Module
    values: Tensor  # the first features at each position
    place: Place | None
    dropout: Place | None  # of one that came since the last output


class Trace(TorchFunctionMode):
    def __init__(self, shape: torch.Size, length: int, in_fp32: bool = False) -> None:
        super().__init__()
        self.shape, self.length, self.in_fp32 = shape, length, in_fp32
        self.outputs: list[Output] = []
        self.attentions: list[Attention] = []
        self.angles: list[Tensor] = []
        self.angle_place: Place | None = None
        self.mask_place: Place | None = None  # where a mask that an attention uses is made
        self._mask_made_at: Place | None = None
        self.saw_16_bits = False
        self.embedded: list[Tensor] = []  # every tensor that is used before the first layer
        self.linear_pair: tuple[nn.Module, nn.Module, Place | None] | None = None
        self.input_shapes: dict[nn.Module, torch.Size] = {}
        self._stack: list[tuple[nn.Module, Tensor | None]] = []
        self._has_met_a_layer = False
        self._product: tuple[Tensor, int] | None = None
        self._rotation: Place | None = None
        self._attended_at: Place | None = None
        self._dropped_at: Place | None = None
        self._widened: tuple[nn.Module, Tensor, Tensor] | None = None

    def call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `nn.Module._call_impl`."""
        given = _states_among([args, kwargs])
        self._stack.append((module, given))
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._stack.pop()
        if given is not None:
            self.input_shapes[module] = given.shape
        if (states := _states_among(output)) is not None and self._is_per_token(states):
            place = self._attended_at or definition_of(module.forward) or users_place()
            values = states if states.shape[:2] == self.shape else states.transpose(0, 1)
            self.outputs.append(
                Output(module, values[..., :FEATURES].float().clone(), place, self._dropped_at)
            )
            self._attended_at = self._dropped_at = None
        if isinstance(module, nn.Linear) and given is not None:
            self._note_linear(module, given, output)
        return output

    def _is_per_token(self, states: Tensor) -> bool:
        return states.shape[:2] in (self.shape, self.shape[::-1])

    def _note_linear(self, layer: nn.Linear, given: Tensor, output: Tensor) -> None:
        # Only a widening layer counts: a narrowing pair is a low-rank matrix, and linear by design.
        if self._widened and self.linear_pair is None and layer.in_features > layer.out_features:
            first, its_output, values = self._widened
            if given is its_output and given[..., :FEATURES].equal(values):
                self.linear_pair = first, layer, users_place()
        # An LM head widens far more than an MLP does, and its output is too large to keep.
        widens = layer.in_features < layer.out_features <= 16 * layer.in_features
        self._widened = (layer, output, output[..., :FEATURES].clone()) if widens else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.in_fp32 and name != "__get__":
            # One argument at a time, so the model is never held in fp32 as a whole.
            args, kwargs = tree_map(widened, (args, kwargs))
            func = Tensor.float if name in ("half", "bfloat16") else func
            with torch.autocast("cuda" if torch.cuda.is_initialized() else "cpu", enabled=False):
                result = func(*args, **kwargs)
        elif name == "multi_head_attention_forward":
            with Patches() as patches:  # A mode does not see inside a function that it has seen.
                patches.after(F, "scaled_dot_product_attention", self._note_kernel)
                for product in (torch.bmm, torch.baddbmm):
                    patches.after(torch, product.__name__, self._note_product)
                patches.after(F, "softmax", self._note_softmax)
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        self.saw_16_bits |= getattr(result, "dtype", None) in SIXTEEN_BITS
        self._has_met_a_layer |= name in _LAYERS
        if not self._has_met_a_layer and name != "__get__":
            self.embedded += leaves(args, depth=1)
        if name in ("cos", "polar") and len(self.angles) < KEPT_TABLES:
            self.angles.append(args[1 if name == "polar" else 0].double().cpu())
            self.angle_place = self.angle_place or users_place()
        elif name in ("mul", "__mul__") and getattr(result, "ndim", 0) > 3 and not self._product:
            self._rotation = users_place()
        elif name == "dropout" and kwargs.get("training") and kwargs.get("p"):
            self._dropped_at = users_place()
        elif self._mask_made_at is None and _may_be_a_mask(result, self.length):
            self._mask_made_at = users_place()
        elif name in ("masked_fill", "masked_fill_", "where") and self._product:
            self.mask_place = self._mask_made_at
        elif name in _PRODUCTS:
            self._note_product(result, *args)
        elif name == "softmax" and args:
            self._note_softmax(result, args[0])
        elif name == "scaled_dot_product_attention":
            self._note_kernel(result, *args, **kwargs)
        return result

    def _is_square(self, tensor: Tensor) -> bool:
        return tensor.ndim > 2 and tensor.shape[-2:] == (self.length, self.length)

    def _note_product(self, result: Tensor, *args: Any, **kwargs: Any) -> None:
        factors = list(leaves(args))[-2:]
        if self._is_square(result) and len(factors) == 2:
            self._product = _first_head(result), factors[0].size(-1)

    def _note_softmax(self, result: Tensor, scores: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._product is not None and self._is_square(scores):
            product, head_width = self._product
            scores = _first_head(scores)
            ratios = (scores / product)[visible(scores) & (product != 0)]
            is_constant = len(ratios) > 1 and ratios.std() < 0.05 * ratios.mean().abs()
            self._attended(scores, head_width, ratios.mean().item() if is_constant else None)

    def _note_kernel(self, result: Tensor, *args: Any, **kwargs: Any) -> None:
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
        given = dict(zip(names, args, strict=False)) | kwargs
        query, key, mask = given["query"], given["key"], given.get("attn_mask")
        if not query.size(-2) == key.size(-2) == self.length:
            return
        factor = given.get("scale") or query.size(-1) ** -0.5
        query, key = (_first_row(t)[:POSITIONS].float().cpu() for t in (query, key))
        with torch.autocast("cpu", enabled=False):
            scores = factor * query @ key.T
        if given.get("is_causal"):
            scores += torch.full_like(scores, -math.inf).triu(1)
        if type(mask) is Tensor:
            part, self.mask_place = _first_head(mask), self._mask_made_at
            scores += part.log() if mask.dtype == torch.bool else part
        self._attended(scores, query.size(-1), factor)

    def _attended(self, scores: Tensor, head_width: int, factor: float | None) -> None:
        self._attended_at = place = users_place()
        if len(self.attentions) < KEPT_ATTENTIONS:
            attention = Attention(scores, head_width, factor, self._stack[:], place, self._rotation)
            self.attentions.append(attention)
        self._product = self._rotation = None

    def first_difference(self, other: "Trace", watched: Tensor, noise: float) -> Output | None:
        """Finds the first module whose output differs at the `watched` positions."""
        for ours, theirs in zip(self.outputs, other.outputs, strict=False):
            where = watched.to(ours.values.device)
            if change(ours.values[where], theirs.values[where]) > max(10 * noise, 1e-5):
                return ours
        return None


def visible(scores: Tensor) -> Tensor:
    """Which attention scores are not masked."""
    return (scores > -1e3) & (scores > scores.amax(-1, keepdim=True) - 500)


def _may_be_a_mask(value: Any, length: int) -> bool:
    is_square = isinstance(value, Tensor) and value.shape[-2:] == (length, length)
    return is_square and value.dtype == torch.bool


def _states_among(value: Any) -> Tensor | None:
    return next((t for t in leaves(value, 2) if t.ndim == 3 and t.is_floating_point()), None)


def _first_row(tensor: Tensor) -> Tensor:
    return tensor[(0,) * (tensor.ndim - 2)]


def _first_head(scores: Tensor) -> Tensor:
    return _first_row(scores)[:POSITIONS, :POSITIONS].to("cpu", torch.float32, copy=True)

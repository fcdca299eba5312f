"""Models whose activations outgrow fp16, as those trained in bf16 may: Gemma 3 is one.

No loss scale helps there, since the forward pass itself overflows. They compute in fp32 instead.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from stoker import console
from stoker.console import tr
from stoker.inference.kv_cache import KVCache
from stoker.kernels.attention import Mask
from stoker.model.decoder import Decoder
from stoker.model.precision import set_compute_dtype

FP16_MAX = torch.finfo(torch.float16).max


class Fp16Overflow(Exception):
    """Raised on every rank. The run starts again from its last checkpoint, in fp32."""


def note_overflow() -> None:
    console.note(
        tr(
            "This model overflows in fp16, so it computes in fp32, which is slower.",
            "这个模型在 fp16 下会溢出，因此改用 fp32 计算，速度会慢一些。",
        )
    )


def _fits_fp16(hidden: Tensor) -> Tensor:
    """An overflow in any block reaches the last hidden states, as an infinity or a NaN."""
    return hidden.abs().amax() <= FP16_MAX


@contextlib.contextmanager
def watching_for_overflow(model: Decoder) -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether any forward pass so far has overflowed."""
    fits = torch.ones((), dtype=torch.bool, device=model.head.weight.device)

    def watch(module: object, inputs: object, hidden: Tensor) -> None:
        fits.logical_and_(_fits_fp16(hidden))

    with model.final_norm.register_forward_hook(watch):
        yield lambda: not fits


def widen_on_overflow(model: Decoder) -> None:
    """For inference: the first forward pass that overflows is done again in fp32, as all later are.

    The weights stay in 16 bits and are cast one at a time, so the model still fits the device.
    """
    unchecked = model.hidden_states

    def hidden_states(
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Mask = None,
        kv_caches: Sequence[KVCache] | None = None,
    ) -> Tensor:
        if _fits_fp16(hidden := unchecked(tokens, positions, mask, kv_caches)):
            return hidden
        note_overflow()
        del model.hidden_states
        set_compute_dtype(model, torch.float32)
        for kv_cache in kv_caches or ():
            kv_cache.drop_last(tokens.size(1))
        return unchecked(tokens, positions, mask, kv_caches)

    model.hidden_states = hidden_states  # type: ignore[method-assign]

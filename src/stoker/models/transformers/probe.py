"""Trying each speed-up on a few tokens, and keeping those that give the model's own numbers.

The reference is Transformers' plain forward pass on one unpadded sequence. A speed-up that raises
or disagrees is left out, so a model that appears tomorrow is at worst slower.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from stoker.device import restoring_random_state
from stoker.errors import StokerError
from stoker.extras import installed_version, quietly
from stoker.i18n import Message
from stoker.kernels.attention import Documents
from stoker.kernels.switch import reference_kernels
from stoker.models.kv_cache import left_padded
from stoker.models.transformers.config import briefly

if TYPE_CHECKING:
    from stoker.models.transformers.model import TransformersLM

LONG, SHORT, SHARED = 24, 15, 5  # tokens in the two test sequences, and in their common start
WORDS = 7  # different tokens in them
# The relative error of the logits that rounding explains. A GPU's kernels may use TF32. In 16 bits
# it is the mean over the tokens, since rounding sends some to other experts.
CPU_TOLERANCE, GPU_TOLERANCE, TOLERANCE_16_BITS = 5e-4, 5e-3, 0.1
MOE_ATTEMPTS = 3  # Even in fp32 a near tie between experts may flip, so other tokens are tried.


class HeadTransform(NamedTuple):
    """What the model does to its LM head's output: Granite scales it, and Gemma 2 caps it."""

    scale: float
    softcap: float | None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() * self.scale
        return self.softcap * (logits / self.softcap).tanh() if self.softcap else logits


@dataclass(frozen=True)
class SpeedUps:
    """The defaults are the plainest way to run any model."""

    packing: bool = False  # One row holds all documents, and answers share their prompt.
    head: HeadTransform | None = None  # If it is known, the loss can be taken in chunks.
    cache: Literal["static", "own", "none"] = "none"  # ours, the model's, or recomputing all
    left_padding: bool = False  # Decoding may batch prompts of unequal length.

    def record(self) -> dict[str, Any]:
        head = self.head and list(self.head)
        return vars(self) | {"head": head, "transformers": installed_version()}

    @classmethod
    def from_record(cls, record: dict[str, Any] | None) -> "SpeedUps | None":
        """Returns None if the record is from another version of Transformers."""
        values = dict(record or {})
        if values.pop("transformers", None) != installed_version():
            return None
        values["head"] = values["head"] and HeadTransform(*values["head"])
        return cls(**values)

    def describe(self, class_name: str, compiled: bool) -> Message:
        is_taken = {
            Message("packing"): self.packing,
            Message("shared prompts"): self.packing,
            Message("the chunked loss"): self.head is not None,
            Message("a static cache"): self.cache == "static",
        }
        if compiled:
            is_taken[Message("compiling")] = self.packing
        if self.cache != "static":
            is_taken[Message("its own cache")] = self.cache == "own"
        taken, left = ([name for name in is_taken if is_taken[name] is b] for b in (True, False))
        line = Message("Transformers' {name}", name=class_name)
        if taken:
            line += Message(", with {speed_ups}", speed_ups=Message(", ").join(taken))
        if left:
            line += Message("; without {speed_ups}", speed_ups=Message(", ").join(left))
        return line


@torch.no_grad()
def find_speed_ups(model: "TransformersLM", try_all: bool) -> SpeedUps:
    """Computes in fp32, which shows far smaller faults, unless a kernel or the memory forbids."""
    dtype, was_training = model.dtype, model.training
    try:
        with quietly(), restoring_random_state(model.device):
            if dtype != torch.float32:
                model.dtype = torch.float32
                with contextlib.suppress(_CannotRun, torch.OutOfMemoryError):
                    return _search(model, try_all)
                model.dtype = dtype
            return _search(model, try_all)
    except _CannotRun as error:
        raise StokerError(
            "Transformers' {name} fails on a few tokens of plain text ({cause}).",
            name=model.class_name,
            cause=str(error),
        ) from None
    finally:
        model.train(was_training).dtype = dtype


class _CannotRun(Exception):
    """The plain forward pass raises."""


def _search(model: "TransformersLM", try_all: bool) -> SpeedUps:
    attempt = functools.cache(functools.partial(_Probe, model))
    seeds = range(MOE_ATTEMPTS if model.settings.experts else 1)

    def first_that_works(
        found: SpeedUps, test: Callable[["_Probe"], bool], *changes: dict[str, Any]
    ) -> SpeedUps:
        for change in changes:
            model.speed_ups = replace(found, **change)
            try:
                if any(test(attempt(seed)) for seed in seeds):
                    return model.speed_ups
            except Exception as error:  # Using a model in a new way may fail in any way.
                if isinstance(error, torch.OutOfMemoryError):
                    raise
        return found

    found = model.speed_ups = SpeedUps()
    if not torch.cat(attempt(0).expected).isfinite().all():  # The run's guards will say why.
        return found
    if not any(attempt(seed).is_causal() for seed in seeds):
        raise StokerError(
            "In Transformers' {name}, a token's output depends on the tokens after it, so it "
            "would learn to copy them and not to predict them. If the model is an encoder, "
            "such as BERT, set is_decoder in its config.json.",
            name=model.class_name,
        )
    if not try_all:
        return found
    if model.may_pack:
        found = first_that_works(found, _Probe.packs, {"packing": True})
    found = first_that_works(found, _Probe.chunks, {"head": attempt(0).fit_head()})
    caches = ["static", "own", "none"] if found.packing else ["own", "none"]
    ways = [{"cache": cache, "left_padding": pads} for cache in caches for pads in (True, False)]
    return first_that_works(found, _Probe.decodes, *ways[:-1])


class _Probe:
    """Two sequences, their logits in the plain forward pass, and the tests against those."""

    def __init__(self, model: "TransformersLM", seed: int) -> None:
        self.model, generator = model, torch.Generator().manual_seed(seed)
        # The ids avoid both ends of the vocabulary, where special tokens are, and some recur.
        words = torch.linspace(model.vocab_size // 8, model.vocab_size // 2, WORDS).long()
        ids = words[torch.randint(WORDS, [LONG + SHORT], generator=generator)].to(model.device)
        self.long, self.short = ids[:LONG], torch.cat([ids[:SHARED], ids[LONG + SHARED :]])
        try:
            if any(parameter.requires_grad for parameter in model.parameters()):
                model.train()
                self._plain(self.short)
            model.eval()
            self.expected = [self._plain(ids) for ids in (self.long, self.short)]
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise _CannotRun(briefly(error)) from None

    def _plain(self, ids: Tensor) -> Tensor:
        with self.model.computing(), reference_kernels("norm"):
            return self.model.call_network(ids[None]).logits[0].float()

    def _agree(self, logits: Tensor, expected: Tensor, slack: float = 1) -> bool:
        """Both are [tokens, vocab]. A token that the model forbids has a huge negative logit."""
        is_usable = expected > -1e4
        logits, expected = logits.float().where(is_usable, 0), expected.where(is_usable, 0)
        spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
        errors = (logits - expected).norm(dim=-1) / spread.clamp(min=1e-6)
        if self.model.dtype != torch.float32:
            return bool(errors.mean() <= slack * TOLERANCE_16_BITS)
        return bool(errors.max() <= slack * (CPU_TOLERANCE if errors.is_cpu else GPU_TOLERANCE))

    def is_causal(self) -> bool:
        """Neither more tokens nor padding on the right may change an earlier token's logits."""
        logits = torch.cat([self._plain(self.long[:-SHARED]), self._both_in_one_row(0)])
        expected = torch.cat([self.expected[0][:-SHARED], *self.expected])
        return self._agree(
            logits, expected, slack=4
        )  # A refusal is final, so it takes a wide miss.

    def _both_in_one_row(self, shared: int, head_fn: Any = None) -> Tensor:
        """The outputs of the long and then the short sequence, which share `shared` tokens."""
        device = self.model.device
        stored = torch.tensor([*range(LONG), *range(LONG + shared, LONG + SHORT)], device=device)
        expand = torch.tensor(
            [*range(LONG), *range(shared), *range(LONG, len(stored))], device=device
        )
        documents = Documents.of_lengths([LONG, SHORT])
        documents = documents._replace(shared_prefixes=(expand, stored) if shared else None)
        tokens = torch.cat([self.long, self.short])[stored]
        positions = torch.tensor([*range(LONG), *range(SHORT)], device=device)[stored]
        outputs = self.model.forward(tokens[None], positions[None], documents.to(device), head_fn)
        return outputs[0, expand]

    def packs(self) -> bool:
        """A leak may be smaller than rounding before training, so it is sought with a NaN too."""
        if not self._agree(self._both_in_one_row(SHARED), torch.cat(self.expected)):
            return False

        def poison_first_sequence(module: object, inputs: object, embedded: Tensor) -> None:
            embedded[:, :LONG] = torch.nan

        with (
            self.model.embedding_layer.register_forward_hook(poison_first_sequence),
            reference_kernels("attention"),  # A fast one may multiply hidden keys by zero.
        ):
            return self._agree(self._both_in_one_row(0)[LONG:], self.expected[1])

    def fit_head(self) -> HeadTransform | None:
        """Replaces the head's output by known values, and reads what the model makes of them."""
        tiny, huge = 2.0**-10, 2.0**20
        ramp = torch.linspace(-60, 60, len(self.model.head_layer.weight), device=self.model.device)
        ramp[0], ramp[1] = tiny, huge
        with self.model.head_layer.register_forward_hook(
            lambda module, inputs, logits: ramp.expand_as(logits).clone()
        ):
            try:
                result = self._plain(self.short)[0]
            except RuntimeError:
                return None
        scale, largest = (float(f"{value:.6g}") for value in (result[0] / tiny, result[1]))
        head = HeadTransform(scale, largest if largest < scale * huge / 2 else None)
        is_same = result.shape == ramp.shape and head(ramp).allclose(result, 1e-5, 1e-4)
        return head if is_same else None

    def chunks(self) -> bool:
        """The chunked loss computes the logits from the head's input and weights."""
        transform, head = self.model.speed_ups.head, self.model.head_layer
        if transform is None:
            return False

        def logits_of(hidden: Tensor) -> Tensor:
            bias = getattr(head, "bias", None)
            logits = hidden.to(self.model.dtype) @ head.weight.to(self.model.dtype).T
            return transform(logits if bias is None else logits + bias)

        return self._agree(self._both_in_one_row(0, logits_of), torch.cat(self.expected))

    def decodes(self) -> bool:
        """Reads two prompts, then swaps and copies the rows, and decodes two more tokens."""
        model, steps = self.model, 2
        pads = model.speed_ups.left_padding
        lengths = [LONG - steps if pads else SHORT - steps, SHORT - steps]
        padding = torch.tensor([0, lengths[0] - lengths[1]], device=model.device)
        sequences = [self.long, torch.cat([self.short.new_zeros(int(padding[1])), self.short])]
        caches, rows, start = model.new_caches(), [0, 1], 0
        for step in range(steps + 1):
            end = lengths[0] + step
            tokens = torch.stack([sequences[row][start:end] for row in rows])
            layout = left_padded(padding[rows], start, end - start) if pads else ()
            logits = type(model).next_logits(model, tokens, caches, *layout)
            expected = [self.expected[row][lengths[row] + step - 1] for row in rows]
            if not self._agree(logits, torch.stack(expected)):
                return False
            if step == 0:
                rows = [1, 0, 1]
                for cache in caches:
                    cache.keep_rows(torch.tensor(rows, device=model.device))
            start = end
        return True

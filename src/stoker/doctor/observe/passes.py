"""Finding the model among a script's modules, and recording its forward passes and losses."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .calls import Call, ForwardPass, InferenceWatcher, looks_like_positions, looks_like_tokens
from .gradient import score_kind
from .heads import HeadWatcher
from .patching import Patches
from .tensors import current_autocast, leaves, rms

MAX_RECORDED_TOKENS = 2_000_000
WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class PassWatcher:
    def __init__(self, patches: Patches, record: dict[str, Any], stop: Callable[[], None]) -> None:
        self.patches, self.record, self.stop = patches, record, stop
        self.paused = False  # during backward passes and our own experiments
        self.current: ForwardPass | None = None
        self.recent: list[ForwardPass] = []  # forward passes of training, to experiment on
        self.roots: dict[nn.Module, None] = {}
        self.called: MutableMapping[nn.Module, nn.Module] = weakref.WeakKeyDictionary()  # to caller
        self.context: Callable[[], dict[str, Any]] = dict
        self.backwards = 0
        self.heads = HeadWatcher(patches, self.roots, self._mark_training)
        self.inference = InferenceWatcher(record)
        self._stack: list[Call] = []
        self._earlier: ForwardPass | None = None  # restored if `current` is a frozen model's
        self._pass_counter = itertools.count()
        self.tokens_left = MAX_RECORDED_TOKENS
        # The global hooks would do, but before PyTorch 2.6 they hide keyword arguments.
        patches.wrap(nn.Module, "_call_impl", self._call)
        patches.wrap(F, "embedding", self._lookup)
        patches.after(F, "dropout", self._dropout)

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.paused:
            return original(module, *args, **kwargs)
        if self._stack:
            self.called[module] = self._stack[-1].module
        self._stack.append(call := Call(module, args, kwargs, torch.no_grad))
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._stack.pop()
        with self.patches.recording_errors():
            self.inference.returned(call, output)
            if torch.is_grad_enabled():
                self._returned(call, output)
        return output

    def _returned(self, call: Call, output: Any) -> None:
        module, current = call.module, self.current
        if not any(tensor.requires_grad for tensor in leaves(output, depth=2)):
            if current is not None and current.call is call and self._earlier is not None:
                self.current = self._earlier
            return
        if not self._stack and any(True for _ in module.parameters()):
            self.roots[module.module if isinstance(module, WRAPPERS) else module] = None
        if current is not None:
            self.heads.offer(current, output, module)

    def _lookup(
        self, original: Any, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self.paused or not input.numel():
            return original(input, weight, *args, **kwargs)
        with self.patches.recording_errors():
            is_position = looks_like_positions(input)
            if not is_position or input.min() < 0:
                self.check_range(input, len(weight), "input")
            if input.ndim == 2:
                calls = self._model_calls()
                if calls and (not is_position or input.size(1) == 1):
                    self.inference.looked_up(calls[0], input, weight)
                if not is_position and torch.is_grad_enabled():
                    self._begin(input, weight, calls)
        return original(input, weight, *args, **kwargs)

    def check_range(self, ids: Tensor, vocab_size: int, role: str) -> None:
        """Checks the ids first: on a GPU, a bad lookup gives only a device-side assert."""
        low, high = ids.min().item(), ids.max().item()
        if low < 0 or high >= vocab_size:
            bad_id = low if low < 0 else high
            self.record["out_of_range"] = {"id": bad_id, "rows": vocab_size, "role": role}
            self.stop()

    def _model_calls(self) -> list[Call]:
        """Returns the calls under way, from the model inwards. A bare embedding has none."""
        calls = self._stack
        if calls and isinstance(calls[0].module, WRAPPERS):
            # Lightning sends training_step through the wrapper, disguised as the module's forward.
            calls = calls[2 if hasattr(calls[0].module.module, "training_step") else 1 :]
        return [call for call in calls if not isinstance(call.module, nn.Embedding)]

    def _begin(self, tokens: Tensor, table: Tensor, calls: list[Call]) -> None:
        current, depth = self.current, 0
        if current is not None and current.goes_on_in(calls):
            depth = current.repeated_at(calls)
            if not depth:
                if looks_like_tokens(tokens, table, current):
                    current.go_on_to_decoder(tokens, table)
                return
            # One model has run twice inside another, as for the two answers of a pair.
            current.call = current.calls[depth]
        for outer in calls:
            outer.autocast = current_autocast(tokens.device)
        entry = {"shape": list(tokens.shape), "rows": len(table), **self.context()}
        entry["number"] = next(self._pass_counter)
        call = calls[depth] if calls else None
        entry["is_transformers"] = call is not None and "attention_mask" in call.kwargs
        self.current = ForwardPass(tokens.detach().clone(), table, call, entry, calls)
        self.current.summary, self._earlier = self.inference.summary, current

    def _mark_training(self, current: ForwardPass) -> None:
        """Only a forward pass that is backpropagated is training; the rest is evaluation."""
        if current.is_training:
            return
        current.is_training = current.summary["trained"] = True
        current.entry |= {"backward": self.backwards, "table": id(current.table)}
        self.tokens_left -= current.tokens.numel()
        if self.tokens_left > 0 or not self.record["passes"]:
            current.entry["tokens"] = current.tokens.tolist()
            if current.source is not None:
                current.entry["source"] = current.source.tolist()
        if not self.record["passes"]:
            head = getattr(current.head, "weight", current.table)
            self.record["first_head"] = {"rms": rms(head), "width": head.size(-1)}
        self.record["passes"].append(current.entry)
        self.recent = [*self.recent[-2:], current]

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        self.paused = True
        try:
            yield
        finally:
            self.paused = False

    def end_backward(self) -> None:
        self.current = self._earlier = None
        self.backwards += 1

    def _dropout(
        self,
        result: Tensor,
        input: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
    ) -> None:
        if self.paused or not p > 0 or not self._stack:
            return
        self.inference.summary["dropout"] = training or self.inference.summary.get("dropout", False)
        if torch.is_grad_enabled():
            self.record["has_dropout"] = True
            if not training and self.current is not None:
                self.current.dropouts_off.append(self._stack[-1].module)

    def names(self) -> dict[Any, str]:
        """Maps modules and parameters to their names. Unregistered modules are marked as such."""
        names: dict[Any, str] = {}
        for root in self.roots:
            prefix = "" if len(self.roots) == 1 else type(root).__name__
            for name, part in (*root.named_modules(prefix=prefix), *root.named_parameters(prefix)):
                names.setdefault(part, name or type(root).__name__)
        for module, caller in list(self.called.items()):
            if module not in names and caller in names:
                prefix = f"{names[caller]}.<unregistered {type(module).__name__}>"
                parts = *module.named_modules(prefix=prefix), *module.named_parameters(prefix)
                for name, part in parts:
                    names.setdefault(part, name)
        return names


def ignored_id(args: Any, kwargs: Any) -> int:
    """From the arguments of cross_entropy that follow the input and the target."""
    return kwargs.get("ignore_index", args[2] if len(args) > 2 else -100)


class LossWatcher:
    def __init__(self, patches: Patches, record: dict[str, Any], passes: PassWatcher) -> None:
        self.patches, self.record, self.passes = patches, record, passes
        for name, observe in {
            "cross_entropy": self._cross_entropy,
            "nll_loss": self._wants_log_probabilities,
            "kl_div": self._wants_log_probabilities,
            "binary_cross_entropy_with_logits": self._wants_logits,
            "mse_loss": self._wants_equal_shapes,
            "l1_loss": self._wants_equal_shapes,
            "smooth_l1_loss": self._wants_equal_shapes,
        }.items():
            self._watch(name, observe)

    def _watch(self, name: str, observe: Any) -> None:
        def around(original: Any, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not self.passes.paused and input.requires_grad and input.numel():
                with self.patches.recording_errors():
                    misuse = observe(input, target, ignored_id(args, kwargs))
                    self.record.setdefault("loss_calls", {}).setdefault(name, misuse)
            return original(input, target, *args, **kwargs)

        self.patches.wrap(F, name, around)

    # Each returns what the function was wrongly given, or None.

    def _cross_entropy(self, input: Tensor, target: Tensor, ignored: int) -> str | None:
        if (current := self.passes.current) is not None:
            ids = target[target != ignored]
            if not target.is_floating_point() and ids.numel() and input.ndim == 2:
                self.passes.check_range(ids, input.size(1), "target")
            # A chunk may be empty while the batch is not.
            current.entry["all_ignored"] = current.entry.get("all_ignored", True) and not len(ids)
            # A head such as `hidden @ weight.T` is no module, so its logits are seen only here.
            self.passes.heads.offer(current, input, None)
        is_squashed = input.ndim > 1 and score_kind(input.movedim(1, -1)) == "probabilities"
        return "probabilities" if is_squashed else self._wants_logits(input, target, ignored)

    @staticmethod
    def _wants_logits(input: Tensor, target: Tensor, ignored: int) -> str | None:
        node: Any = input.grad_fn
        while type(node).__name__.startswith(("View", "Squeeze", "Reshape", "ToCopy", "Select")):
            node = node.next_functions[0][0]
        return "probabilities" if type(node).__name__.startswith(("Sigmoid", "Softmax")) else None

    @staticmethod
    def _wants_log_probabilities(input: Tensor, target: Tensor, ignored: int) -> str | None:
        # Log-probabilities are never positive, whatever axis or part of them is passed.
        if input.max() <= 1e-3:
            return None
        return "probabilities" if input.min() >= 0 and input.max() <= 1 else "logits"

    @staticmethod
    def _wants_equal_shapes(input: Tensor, target: Tensor, ignored: int) -> str | None:
        is_crossed = input.shape != target.shape and input.numel() == target.numel() > 1
        return "shapes" if is_crossed and input.shape[-1:] != target.shape[-1:] else None

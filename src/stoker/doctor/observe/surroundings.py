"""What the script's other objects say: its settings, its planned length and its tokenizer."""

import argparse
import contextlib
import dataclasses
import functools
import gc
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import nn

from .places import frames, is_users
from .record import DecodedRow, Pass, Plan, Tokenizer
from .rows import agreement

END_TOKENS = ("<|endoftext|>", "</s>", "<eos>", "[EOS]", "<|end_of_text|>")
DECODED_ROWS = 64
# What scripts and libraries call each setting.
SETTINGS = {
    "lr": ("lr", "learning_rate", "max_lr", "peak_lr", "base_lr"),
    "weight_decay": ("weight_decay", "wd"),
    "beta1": ("beta1", "adam_beta1"),
    "beta2": ("beta2", "adam_beta2"),
    "clip": ("max_grad_norm", "grad_clip", "clip_grad", "gradient_clip_val", "grad_norm_clip"),
    "accumulation": ("gradient_accumulation_steps", "grad_accum_steps", "accumulation_steps"),
    "warmup": ("warmup_steps", "warmup_iters", "num_warmup_steps", "warmup_ratio", "warmup"),
    "balancing": ("router_aux_loss_coef", "aux_loss_coef", "aux_loss_alpha", "moe_aux_loss_coeff"),
    "dropout": ("dropout", "dropout_rate", "dropout_p"),
}
Decode = Callable[[list[int]], str]


def imported_class(module: str, name: str) -> Any:
    """Returns the class if the script has imported it, and otherwise a dummy class."""
    return getattr(sys.modules.get(module), name, None) or type("Absent", (), {})


def variables_on_stack() -> Iterator[Any]:
    for frame in frames():
        yield from list(frame.f_locals.values())


def declared_settings(models: Iterable[nn.Module]) -> dict[str, list[float]]:
    """Returns every value that the script's variables and configs give to each of `SETTINGS`."""
    users = [frame for frame in frames() if is_users(frame.f_code.co_filename)]
    # The constants of a module that the script imports may be meant for other scripts.
    scopes = [dict(frame.f_locals) for frame in users]
    scopes += [frame.f_globals for frame in users if frame.f_globals.get("__name__") == "__main__"]
    trainer = imported_class("transformers.trainer", "Trainer")
    configs = [value for scope in scopes for value in scope.values()]
    configs += [value.args for value in variables_on_stack() if issubclass(type(value), trainer)]
    scopes += map(_chosen_in, configs)
    for config in (vars(model).get("config") for model in models):
        scopes.append({name: getattr(config, name, None) for name in SETTINGS["balancing"]})
    declared: dict[str, list[float]] = {}
    for setting, names in SETTINGS.items():
        given = (v for scope in scopes for key, v in scope.items() if str(key).lower() in names)
        if values := sorted({value for value in given if type(value) in (int, float)}):
            declared[setting] = values
    return declared


def _chosen_in(config: Any) -> dict[str, Any]:
    """A config's settings. Those that a library's class fills in are not the user's choice."""
    kind = type(config)
    if issubclass(kind, argparse.Namespace | SimpleNamespace):
        return vars(config)
    if kind is dict:  # A parameter group holds live values.
        return config if len(config) < 256 and "params" not in config else {}
    if not dataclasses.is_dataclass(kind):
        return {}
    is_own = is_users(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    values = {field: getattr(config, field.name, None) for field in dataclasses.fields(kind)}
    numbers = {field: value for field, value in values.items() if type(value) in (int, float)}
    return {f.name: value for f, value in numbers.items() if is_own or value != f.default}


def declared_tying(modules: Iterable[nn.Module]) -> tuple[str, bool] | None:
    """The name and value of a config's setting that ties the head to the embedding."""
    for module in modules:
        for holder in (module, *(vars(module).get(name) for name in ("config", "cfg", "args"))):
            settings = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
            for name in ("tie_word_embeddings", "tie_embeddings", "tie_weights", "weight_tying"):
                if isinstance(settings.get(name), bool):
                    return name, settings[name]
    return None


def has_pretrained_name(modules: Iterable[nn.Module]) -> bool:
    """Whether a config names the model that it came from, as after `from_pretrained`."""
    return any(getattr(vars(module).get("config"), "_name_or_path", None) for module in modules)


def trainer_plan() -> Plan | None:
    """Steps and epochs, where Lightning or the Transformers Trainer runs the loop."""
    packages = "lightning.pytorch", "pytorch_lightning"
    lightning = tuple(imported_class(f"{name}.trainer.trainer", "Trainer") for name in packages)
    for variable in variables_on_stack():
        if issubclass(type(variable), imported_class("transformers.trainer", "Trainer")):
            return Plan(variable.state.max_steps, variable.state.num_train_epochs)
        if issubclass(type(variable), lightning):
            steps = variable.estimated_stepping_batches
            if not 0 < steps < math.inf:
                return Plan()
            steps_per_epoch = variable.num_training_batches / variable.accumulate_grad_batches
            return Plan(steps, max(math.ceil(steps / steps_per_epoch), 1))
    return None


def loop_plan(
    first: list[list[int]], last: list[list[int]], steps: int, steps_per_epoch: float | None
) -> Plan:
    """Estimates the run's length from the `range` loops at two moments, `steps` apart."""
    if not first or not last or first[0][0] != last[0][0] or not steps:
        return Plan()
    for depth, ((length, before), (_, after)) in enumerate(zip(first, last, strict=False)):
        epochs = math.prod(outer for outer, _ in first[:depth])
        if after > before and (depth or after - before >= steps):
            return Plan(round(epochs * length * steps / (after - before)), epochs)
    epochs = first[0][0]  # No range advanced with the steps, so the outermost counts epochs.
    return Plan(round(epochs * steps_per_epoch), epochs) if steps_per_epoch else Plan()


def find_tokenizer() -> tuple[Tokenizer, Decode] | None:
    base = imported_class("transformers.tokenization_utils_base", "PreTrainedTokenizerBase")
    tokenizers = [obj for obj in gc.get_objects() if issubclass(type(obj), base)]
    if len({len(tokenizer) for tokenizer in tokenizers}) == 1:
        with_template = (t for t in tokenizers if getattr(t, "chat_template", None))
        tokenizer = next(with_template, tokenizers[0])
        facts = Tokenizer(
            size=len(tokenizer),
            special=sorted({*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}),
            eos=tokenizer.eos_token_id,
            pad=tokenizer.pad_token_id,
            unk=tokenizer.unk_token_id,
            bos=tokenizer.bos_token_id,
            headers=_headers(tokenizer),
        )
        return facts, tokenizer.decode
    for variable in variables_on_stack() if not tokenizers else ():
        kind = type(variable)
        if issubclass(kind, imported_class("tokenizers", "Tokenizer")):
            ends = [i for i in map(variable.token_to_id, END_TOKENS) if i is not None]
            special = sorted(variable.get_added_tokens_decoder())
            facts = Tokenizer(
                variable.get_vocab_size(), special, ends[0] if len(ends) == 1 else None
            )
            return facts, functools.partial(variable.decode, skip_special_tokens=False)
        if issubclass(kind, imported_class("tiktoken", "Encoding")):
            return Tokenizer(variable.n_vocab), variable.decode
        if issubclass(kind, imported_class("sentencepiece", "SentencePieceProcessor")):
            return Tokenizer(variable.vocab_size()), variable.decode
    return None


def _headers(tokenizer: Any) -> dict[str, str]:
    """What the chat template writes before a turn of each role."""
    marks = [f"turn{number}text" for number in range(4)]
    roles = ["user", "assistant"] * 2
    chat = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
    with contextlib.suppress(Exception):  # It may have no template, or refuse this chat.
        text = tokenizer.apply_chat_template(chat, tokenize=False)
        gaps = [text[text.index(a) + len(a) : text.index(b)] for a, b in itertools.pairwise(marks)]
        return {"assistant": gaps[0], "user": gaps[1]}
    return {}


def decoded_rows(passes: list[Pass], decode: Decode, size: int) -> list[DecodedRow]:
    results = []
    for forward in passes:
        tokens, reading = forward.tokens, forward.reading
        targets = (reading and reading.targets) or [[-1] * len(row) for row in tokens]
        # A next-token model is trained on the token after the position.
        shift = int(reading is forward.logits and agreement(tokens, targets, 1) > 0.5)
        weights = (reading and reading.row_weights) or [0.0] * len(tokens)
        for row, row_targets, weight in zip(tokens, targets, weights, strict=False):
            last = [row_targets[-1]] if shift and row_targets[-1] >= 0 else []
            flags = zip([*row, *last], [-1] * shift + row_targets, strict=False)
            parts = [
                (is_trained, decode([token for token, _ in part if token < size]))
                for is_trained, part in itertools.groupby(flags, key=lambda pair: pair[1] >= 0)
            ]
            results.append(DecodedRow(parts, weight))
            if len(results) >= DECODED_ROWS:
                return results
    return results

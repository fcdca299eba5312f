"""What the script's other objects say: its config, its planned length and its tokenizer."""

import contextlib
import functools
import gc
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from .rows import agreement

END_TOKENS = ("<|endoftext|>", "</s>", "<eos>", "[EOS]", "<|end_of_text|>")
DECODED_ROWS = 64
Decode = Callable[[list[int]], str]


def imported_class(module: str, name: str) -> Any:
    """Returns the class if the script has imported it, and otherwise a dummy class."""
    return getattr(sys.modules.get(module), name, None) or type("Absent", (), {})


def variables_on_stack() -> Iterator[Any]:
    frame: Any = sys._getframe()
    while frame is not None:
        yield from list(frame.f_locals.values())
        frame = frame.f_back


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


def trainer_plan() -> dict[str, Any] | None:
    """Steps and epochs, where Lightning or the Transformers Trainer runs the loop."""
    packages = "lightning.pytorch", "pytorch_lightning"
    lightning = tuple(imported_class(f"{name}.trainer.trainer", "Trainer") for name in packages)
    for variable in variables_on_stack():
        if issubclass(type(variable), imported_class("transformers.trainer", "Trainer")):
            return {"steps": variable.state.max_steps, "epochs": variable.state.num_train_epochs}
        if issubclass(type(variable), lightning):
            steps = variable.estimated_stepping_batches
            if not 0 < steps < math.inf:
                return {}
            steps_per_epoch = variable.num_training_batches / variable.accumulate_grad_batches
            return {"steps": steps, "epochs": max(math.ceil(steps / steps_per_epoch), 1)}
    return None


def loop_plan(
    first: list[list[int]], last: list[list[int]], steps: int, steps_per_epoch: float | None
) -> dict[str, Any]:
    """Estimates the run's length from the `range` loops at two moments, `steps` apart."""
    if not first or not last or first[0][0] != last[0][0] or not steps:
        return {}
    for depth, ((length, before), (_, after)) in enumerate(zip(first, last, strict=False)):
        epochs = math.prod(outer for outer, _ in first[:depth])
        if after > before and (depth or after - before >= steps):
            return {"steps": round(epochs * length * steps / (after - before)), "epochs": epochs}
    epochs = first[0][0]  # No range advanced with the steps, so the outermost counts epochs.
    return {"steps": round(epochs * steps_per_epoch), "epochs": epochs} if steps_per_epoch else {}


def find_tokenizer() -> tuple[dict[str, Any], Decode] | None:
    base = imported_class("transformers.tokenization_utils_base", "PreTrainedTokenizerBase")
    tokenizers = [obj for obj in gc.get_objects() if issubclass(type(obj), base)]
    if len({len(tokenizer) for tokenizer in tokenizers}) == 1:
        with_template = (t for t in tokenizers if getattr(t, "chat_template", None))
        tokenizer = next(with_template, tokenizers[0])
        facts = {
            "size": len(tokenizer),
            "special": sorted({*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}),
            "eos": tokenizer.eos_token_id,
            "pad": tokenizer.pad_token_id,
            "unk": tokenizer.unk_token_id,
            "bos": tokenizer.bos_token_id,
            **_headers(tokenizer),
        }
        return facts, tokenizer.decode
    for variable in variables_on_stack() if not tokenizers else ():
        kind = type(variable)
        if issubclass(kind, imported_class("tokenizers", "Tokenizer")):
            ends = [i for i in map(variable.token_to_id, END_TOKENS) if i is not None]
            facts = {"size": variable.get_vocab_size(), "eos": ends[0] if len(ends) == 1 else None}
            facts["special"] = sorted(variable.get_added_tokens_decoder())
            return facts, functools.partial(variable.decode, skip_special_tokens=False)
        if issubclass(kind, imported_class("tiktoken", "Encoding")):
            return {"size": variable.n_vocab}, variable.decode
        if issubclass(kind, imported_class("sentencepiece", "SentencePieceProcessor")):
            return {"size": variable.vocab_size()}, variable.decode
    return None


def _headers(tokenizer: Any) -> dict[str, str]:
    """What the chat template writes before a turn of each role."""
    marks = [f"turn{number}text" for number in range(4)]
    roles = ["user", "assistant"] * 2
    chat = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
    with contextlib.suppress(Exception):  # It may have no template, or refuse this chat.
        text = tokenizer.apply_chat_template(chat, tokenize=False)
        gaps = [text[text.index(a) + len(a) : text.index(b)] for a, b in itertools.pairwise(marks)]
        return {"assistant_header": gaps[0], "user_header": gaps[1]}
    return {}


def decoded_rows(entries: list[dict[str, Any]], decode: Decode, size: int) -> list[dict[str, Any]]:
    """Decodes each row into "parts", [is trained, text], with the row's "weight" in the loss."""
    results = []
    for entry in entries:
        read = entry if "targets" in entry else entry.get("classifier", {})
        tokens = entry["tokens"]
        targets = read.get("targets") or [[-1] * len(row) for row in tokens]
        # A next-token model is trained on the token after the position.
        shift = int(read is entry and agreement(tokens, targets, 1) > 0.5)
        weights = read.get("row_weights") or [0.0] * len(tokens)
        for row, row_targets, weight in zip(tokens, targets, weights, strict=False):
            last = [row_targets[-1]] if shift and row_targets[-1] >= 0 else []
            flags = zip([*row, *last], [-1] * shift + row_targets, strict=False)
            parts = [
                [is_trained, decode([token for token, _ in part if token < size])]
                for is_trained, part in itertools.groupby(flags, key=lambda pair: pair[1] >= 0)
            ]
            results.append({"parts": parts, "weight": weight})
            if len(results) >= DECODED_ROWS:
                return results
    return results

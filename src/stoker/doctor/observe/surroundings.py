"""What the script's other objects say: its tokenizer, its config and its planned length."""

import gc
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

END_TOKENS = ("<|endoftext|>", "</s>", "<eos>", "[EOS]", "<|end_of_text|>")


def _class(module: str, name: str) -> Any:
    """Only where the script has imported it already."""
    return getattr(sys.modules.get(module), name, None) or type("Absent", (), {})


def _variables_on_stack() -> Iterator[Any]:
    frame: Any = sys._getframe()
    while frame is not None:
        yield from list(frame.f_locals.values())
        frame = frame.f_back


def find_tokenizer() -> dict[str, Any] | None:
    base = _class("transformers.tokenization_utils_base", "PreTrainedTokenizerBase")
    found = [each for each in gc.get_objects() if issubclass(type(each), base)]
    if len({len(each) for each in found}) == 1:
        one = found[0]
        special = sorted({*one.all_special_ids, *one.added_tokens_decoder})
        return {"size": len(one), "special": special, "eos": one.eos_token_id}
    for each in _variables_on_stack():
        if issubclass(type(each), _class("tokenizers", "Tokenizer")) and not found:
            ends = [i for i in map(each.token_to_id, END_TOKENS) if i is not None]
            special = sorted(each.get_added_tokens_decoder())
            eos = ends[0] if len(ends) == 1 else None
            return {"size": each.get_vocab_size(), "special": special, "eos": eos}
    return None


def declared_tying(modules: Iterable[nn.Module]) -> tuple[str, bool] | None:
    """The name and value of a config's setting that ties the head to the embedding."""
    for module in modules:
        for holder in (module, *(vars(module).get(name) for name in ("config", "cfg", "args"))):
            settings = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
            for name in ("tie_word_embeddings", "tie_embeddings", "tie_weights", "weight_tying"):
                if isinstance(settings.get(name), bool):
                    return name, settings[name]
    return None


def trainer_plan() -> dict[str, Any] | None:
    """Steps and epochs, where Lightning or the Transformers Trainer runs the loop."""
    packages = "lightning.pytorch", "pytorch_lightning"
    lightning = tuple(_class(f"{package}.trainer.trainer", "Trainer") for package in packages)
    for each in _variables_on_stack():
        if issubclass(type(each), _class("transformers.trainer", "Trainer")):
            return {"steps": each.state.max_steps, "epochs": each.state.num_train_epochs}
        if issubclass(type(each), lightning):
            steps = each.estimated_stepping_batches
            if not 0 < steps < math.inf:
                return {}
            an_epoch = each.num_training_batches / each.accumulate_grad_batches
            return {"steps": steps, "epochs": max(math.ceil(steps / an_epoch), 1)}
    return None


def loop_plan(
    first: list[list[int]], last: list[list[int]], steps: int, an_epoch: float | None
) -> dict[str, Any]:
    """From the `range` loops as they stood at two moments, `steps` apart."""
    if not first or not last or first[0][0] != last[0][0] or not steps:
        return {}
    for depth, ((length, before), (_, after)) in enumerate(zip(first, last, strict=False)):
        epochs = math.prod(outer for outer, _ in first[:depth])
        if after > before and (depth or after - before >= steps):
            return {"steps": round(epochs * length * steps / (after - before)), "epochs": epochs}
    return {"steps": round(first[0][0] * an_epoch), "epochs": first[0][0]} if an_epoch else {}

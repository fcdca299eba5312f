"""The model that the flags describe: its family, its shape, its experts and its tokenizer."""

from pathlib import Path
from typing import Any

from stoker.config.parsing import parse_settings
from stoker.convert.megatron.shape import model_settings_of
from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.integrations.megatron.flags import Choice, Flags
from stoker.models.native.families import FAMILIES

ARCHS = {
    "gpt2": "GPT-2",
    "pangu": "PanGu-α",
    "llama": "Llama",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "mixtral": "Mixtral",
    "qwen3_moe": "Qwen3-MoE",
}


def choose_arch(requested: str | None, vocab_file: str | None, nearest: str) -> Choice:
    if requested:
        return Choice(requested, Message("as given"))
    if nearest != "gpt2":
        return Choice(nearest, Message("the family nearest to the shape that the flags give"))
    if is_sentencepiece(vocab_file):
        return Choice("pangu", Message("since --vocab-file is a SentencePiece prefix"))
    return Choice("gpt2", Message("since --vocab-file is not a SentencePiece prefix"))


def is_sentencepiece(vocab_file: str | None) -> bool:
    """Goes by the name if the file is absent, as when a script is from another machine."""
    if not vocab_file:
        return False
    path = Path(vocab_file).expanduser()
    if path.suffix in (".model", ".vocab") or Path(f"{path}.model").is_file():
        return True
    return path.suffix != ".json" and not path.exists()


def shape(flags: Flags) -> dict[str, Any]:
    """Returns the model's settings, named without the `model.` prefix."""
    args = {flag[2:].replace("-", "_"): value for flag, value in flags.items()}
    args["add_bias_linear"] = "--disable-bias-linear" not in flags
    args["add_position_embedding"] = "--no-position-embedding" not in flags
    return model_settings_of(args)


def model_settings(flags: Flags, arch: str, notes: list[str]) -> dict[str, Any]:
    values = shape(flags)
    if arch in ("gpt2", "pangu"):  # These families imply most of the settings.
        family = FAMILIES[arch].settings
        values = {name: value for name, value in values.items() if family.get(name) != value}
    if "--num-query-groups" in flags and "--group-query-attention" not in flags:
        notes.append(
            Message("As in Megatron, --num-query-groups needs --group-query-attention to count.")
        )
    named = {f"model.{name}": value for name, value in values.items()}
    settings = parse_settings(named, Message("These flags give "))
    return settings | _balancing(flags, notes) | {"model.arch": arch}


def _balancing(flags: Flags, notes: list[str]) -> dict[str, Any]:
    if not (experts := flags.get("--num-experts")):
        return {}
    if (active := flags.get("--moe-router-topk", 2)) > experts:
        raise StokerError(
            "--moe-router-topk ({active}) is more than --num-experts ({experts}).",
            active=active,
            experts=experts,
        )
    if active == 1 and "--moe-router-pre-softmax" not in flags:
        raise StokerError(
            "--moe-router-topk 1 needs --moe-router-pre-softmax, or the router gets no gradient."
        )
    kind = flags.get("--moe-router-load-balancing-type", "aux_loss")
    # Megatron adds up the layers' losses, and we take their mean.
    per_layer = 0.0 if kind == "none" else flags.get("--moe-aux-loss-coeff", 0.0)
    weight = per_layer * flags["--num-layers"]
    if weight:
        notes.append(
            Message(
                "--moe-aux-loss-coeff, which is for each layer, is train.balance_weight "
                "{weight:g}. The experts' load is that of the whole previous step, whatever the "
                "micro-batches.",
                weight=weight,
            )
        )
    return {"train.balance_weight": weight}


def tokenizer_settings(flags: Flags, notes: list[str]) -> dict[str, Any]:
    kind = flags.get("--tokenizer-type", "GPT2BPETokenizer")
    name = flags.get("--tokenizer-model")
    if kind == "GPT2BPETokenizer":
        if name:
            raise StokerError("--tokenizer-model needs its --tokenizer-type.")
        return {}
    if not name:
        raise StokerError("--tokenizer-type {kind} needs --tokenizer-model.", kind=kind)
    if kind != "HuggingFaceTokenizer":
        # Opened alone, a SentencePiece file would be read as PanGu-α's, through jieba.
        model_file = Path(name).expanduser()
        name = str(model_file.with_name("tokenizer.json")) if model_file.name else name
        if model_file.exists() and not Path(name).is_file():
            raise StokerError(
                "Stoker reads a {kind} in Hugging Face's form. Put its tokenizer.json beside "
                "{model_file}, or give --tokenizer-type HuggingFaceTokenizer with the model's "
                "name.",
                kind=kind,
                model_file=model_file,
            )
        notes.append(
            Message("The {kind} is read in Hugging Face's form, from {name}.", kind=kind, name=name)
        )
    return {"tokenizer.path": name, "tokenizer.merges": None}

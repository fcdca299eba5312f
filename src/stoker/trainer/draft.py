"""The draft of a run's settings: what the user gave, and what the files that it names imply.

That is enough to open the data. `trainer.resolve` then derives the rest.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from stoker import console
from stoker.config import recipe
from stoker.config.settings import RUN_LENGTHS, Settings
from stoker.console import tr
from stoker.data.cache import Cache
from stoker.data.formats import (
    choose_chat_template,
    prefer_chat_template,
    prefer_own_separator,
    set_prompt_format,
)
from stoker.data.tokenizer.base import Tokenizer
from stoker.data.tokenizer.opening import open_tokenizer
from stoker.errors import StokerError
from stoker.model.decoder import blank_decoder
from stoker.model.lora import add_adapters
from stoker.monitor.selection import select
from stoker.objectives import OBJECTIVES, with_objective
from stoker.objectives.objective import Objective, RunData
from stoker.trainer.origin import choose_origin
from stoker.trainer.run_folder import RunFolder
from stoker.trainer.trained import Trained
from stoker.trainer.unlearned_tokens import require_own_vocabulary

# What a run may set differently from the model that it starts from.
OVERRIDABLE_MODEL_SETTINGS = ("init_from", "dropout", "attention_dropout", "init_std")


def parameter_names(settings: Settings) -> list[str]:
    """The names of the trainable parameters."""
    model = add_adapters(blank_decoder(settings.model), settings.lora)
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def _require_matching_targets(settings: Settings) -> None:
    monitor = settings.monitor
    if monitor.target or monitor.invert or monitor.stable_rank_target:
        names = parameter_names(settings)
        select(names, monitor.target, monitor.invert)
        select(names, monitor.stable_rank_target)


def require_one_length(given: Mapping[str, Any]) -> None:
    lengths = [name for name in RUN_LENGTHS if name in given]
    if len(lengths) > 1:
        raise StokerError(f"{' and '.join(lengths)} each set the run's length. Give one of them.")


class Draft(NamedTuple):
    settings: Settings
    tokenizer: Tokenizer | None  # None leaves it to the data, which may train one.
    origin: Trained | None = None  # of a new run

    def open_data(self, run: RunFolder) -> RunData:
        cache = Cache.of_run(run.path, self.settings.data.cache)
        return OBJECTIVES[self.settings.train.objective].open_data(
            self.settings, self.tokenizer, cache
        )


def resumed_draft(settings: Settings, run: RunFolder) -> Draft:
    _require_matching_targets(settings)
    tokenizer = run.tokenizer()
    set_prompt_format(tokenizer, settings.data)
    return Draft(settings, tokenizer)


def new_draft(given: Mapping[str, Any], needs_data: bool = True) -> Draft:
    require_one_length(given)
    settings = Settings.from_flat(given)
    source = settings.model.init_from
    origin = choose_origin(source, bool(settings.lora.rank), not needs_data) if source else None
    if origin is not None:
        settings = _adopt_shape(settings, origin, given)
    if origin is not None and origin.run_settings is not None:
        settings = recipe.carry_on_with_muon(settings, origin.run_settings)
    _check_lora(settings, given)
    settings = recipe.complete_lengths(settings)
    # A mistake in the shape should not wait for the tokenising.
    shaped = recipe.complete_shape(settings, None)
    _require_matching_targets(shaped)
    settings = settings.filled({"train.cpu_bf16": shaped.train.cpu_bf16})

    data, has_data = settings.data, needs_data or bool(settings.data.path)
    if has_data and (origin or data.source or data.target or data.format):
        kind = OBJECTIVES.get(settings.train.objective, Objective)
        settings = replace(settings, data=kind.with_format(data))
    settings = with_objective(settings.filled({"data.format": "text"}))
    usual = dict(OBJECTIVES[settings.train.objective].own_defaults)
    if settings.lora.quantize != "none":  # Otherwise activations would take what 4 bits save.
        usual["train.activation_checkpointing"] = True
    settings = settings.changed({name: usual[name] for name in usual.keys() - given.keys()})
    if not has_data:
        return Draft(settings, None)
    _note_surprises(settings, origin, given)
    if tokenizer := _starting_tokenizer(settings, origin):
        if origin:
            require_own_vocabulary(origin, tokenizer)
        if origin and settings.tokenizer.add_tokens:
            settings = _with_new_tokens(settings, tokenizer)
        recipe.complete_shape(settings, tokenizer.vocab_size)  # Refuses too large a vocabulary.
        if origin and not origin.run_settings:  # A model from elsewhere has learned its template.
            tokenizer.knows_template |= bool(tokenizer.chat_template)
        choose_chat_template(tokenizer, settings.data)
        if "data.format" not in given:
            settings = replace(settings, data=prefer_chat_template(settings.data, tokenizer))
        if tokenizer.prompting.format == "text" and settings.data.format == "pairs":
            if separator := OBJECTIVES[settings.train.objective].first_separator:
                settings = replace(settings, data=prefer_own_separator(settings.data))
            settings = settings.filled({"data.separator": separator})
        settings = settings.filled({"data.separator": tokenizer.prompting.separator})
        set_prompt_format(tokenizer, settings.data)
        if origin and "train.seq_len" not in given and settings.data.reader_version > 1:
            settings = _with_room_for_rows(settings, tokenizer)
    _check_token_ids(settings)
    return Draft(settings, tokenizer, origin)


def _with_new_tokens(settings: Settings, tokenizer: Tokenizer) -> Settings:
    """A padded embedding may have rows to spare; otherwise it grows."""
    model = settings.model
    size = tokenizer.vocab_size + -tokenizer.vocab_size % model.vocab_multiple
    if tokenizer.vocab_size > model.vocab_size:
        settings = replace(settings, model=replace(model, vocab_size=size))
    if not settings.lora.rank:
        return settings
    return settings.filled(
        {"lora.token_ids": tokenizer.ids_of(settings.tokenizer.add_tokens or [])}
    )


def _check_token_ids(settings: Settings) -> None:
    if not (ids := settings.lora.token_ids):
        return
    if max(ids) >= settings.model.vocab_size or len(set(ids)) < len(ids):
        raise StokerError(
            f"lora.token_ids must all differ, and be below {settings.model.vocab_size:,}."
        )


def _with_room_for_rows(settings: Settings, tokenizer: Tokenizer) -> Settings:
    """Rotary positions let a model with a short context learn a longer one."""
    context = settings.model.context
    if context >= recipe.LONGEST_DEFAULT_SEQUENCE or not recipe.can_grow_context(settings.model):
        return settings
    seq_len = OBJECTIVES[settings.train.objective].wanted_seq_len(settings, tokenizer)
    if seq_len <= context:
        return settings
    console.note(
        tr(
            f"Many rows are longer than the model's context of {context:,} tokens, so "
            f"train.seq_len is {seq_len:,}. The model has yet to learn those positions.",
            f"许多行超过了模型的上下文长度（{context:,} 个 token），因此 train.seq_len 取 "
            f"{seq_len:,}。模型还要学习这些新的位置。",
        )
    )
    return settings.changed({"train.seq_len": seq_len, "model.context": seq_len})


def _adopt_shape(settings: Settings, origin: Trained, given: Mapping[str, Any]) -> Settings:
    own = {name: getattr(settings.model, name) for name in OVERRIDABLE_MODEL_SETTINGS}
    for name, value in vars(origin.settings).items():
        grows = name == "context" and given.get("model.context", value) > value
        if grows and recipe.can_grow_context(origin.settings):
            own[name] = given["model.context"]
        if name == "vocab_size" and settings.tokenizer.add_tokens:
            continue  # It follows from the tokenizer.
        if name not in own and given.get(f"model.{name}", value) != value:
            raise StokerError(
                f"model.{name} is {given[f'model.{name}']}, and {settings.model.init_from} has "
                f"{value}. The shape comes from model.init_from: leave the setting out."
            )
    return replace(settings, model=replace(origin.settings, **own))


def _check_lora(settings: Settings, given: Mapping[str, Any]) -> None:
    if settings.lora.rank and not settings.model.init_from:
        raise StokerError("LoRA adapts a pretrained model. Name one with --model.init_from.")
    idle = [name for name in ("lora.alpha", "lora.targets", "lora.token_ids") if name in given]
    idle += ["lora.quantize"] * (settings.lora.quantize != "none")
    if idle and not settings.lora.rank:
        raise StokerError(f"{idle[0]} does nothing without LoRA. Turn it on: --lora.rank 16.")


def _starting_tokenizer(settings: Settings, origin: Trained | None) -> Tokenizer | None:
    named = settings.tokenizer
    if origin:
        return origin.tokenizer_with(named)
    # A corpus of text chooses its own, since a prepared store may bring one.
    if named.path and settings.data.format != "text":
        return open_tokenizer(named.path, named)
    return None


def _note_surprises(settings: Settings, origin: Trained | None, given: Mapping[str, Any]) -> None:
    if idle := [name for name in given if name.split(".")[0] in settings.idle_sections]:
        names, objective = ", ".join(idle), settings.train.objective
        console.note(
            tr(f"{names}: not used by {objective}.", f"{names}：{objective} 不使用此设置。")
        )
    if settings.data.format == "chat" and settings.data.separator not in (None, "\n"):
        console.note(
            tr(
                "data.separator is for pairs; these rows go through the chat template.",
                "data.separator 只用于成对数据；这些行会套用对话模板。",
            )
        )
    if origin and (seq_len := settings.train.seq_len) > (context := origin.settings.context):
        console.note(
            tr(
                f"The model was trained on at most {context:,} tokens at once, and "
                f"has yet to learn positions up to {seq_len:,}.",
                f"模型训练时一次最多见过 {context:,} 个 token，还要学习直到 {seq_len:,} 的位置。",
            )
        )

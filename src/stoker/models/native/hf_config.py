"""Our model settings as a Hugging Face config.json, and back."""

from typing import Any

from stoker.config.settings import ModelSettings
from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.models.native.families import FAMILIES
from stoker.models.native.families.family import OPTIONAL_SETTINGS, Family, Unsupported
from stoker.models.native.presets import complete_model

# Maps `model_type` to `model.arch`. PanGu-α has no `model_type` of its own.
ARCHES = {family.model_type: arch for arch, family in FAMILIES.items() if arch != "pangu"}
IMPORTABLE = {model_type: FAMILIES[arch] for model_type, arch in ARCHES.items()}
# A family also reads these values of `model_type`. Of Gemma 3, only the language model is read.
_MODEL_TYPE_ALIASES = {"gemma3": "gemma3_text", "ministral": "mistral"}
# Fields that change no logit: they concern tokens, training, or what a call returns.
_HARMLESS_FIELDS = (
    *("model_type", "architectures", "transformers_version", "_name_or_path", "dtype"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "problem_type"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states"),
    *("initializer_range", "pretraining_tp", "chunk_size_feed_forward"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    "_sliding_window_pattern",
)
# Transformers ignores a field that the config's class does not define, except for these.
_UNDECLARED_DEFAULTS = {"is_causal": True, "per_layer_config": {}}
# Options within `rope_parameters`, each with the one value that we reproduce.
_ROPE_DEFAULTS = {"partial_rotary_factor": 1.0, "attention_factor": None, "truncate": True}
_ROPE_CONTEXT = {"rope_context": "original_max_position_embeddings"}
_ROPE_KEYS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {},
    "dynamic": {},
    "llama3": {
        "rope_slow_turns": "low_freq_factor",
        "rope_fast_turns": "high_freq_factor",
        **_ROPE_CONTEXT,
    },
    "yarn": {"rope_slow_turns": "beta_slow", "rope_fast_turns": "beta_fast", **_ROPE_CONTEXT},
    "longrope": {
        "rope_short_factors": "short_factor",
        "rope_long_factors": "long_factor",
        **_ROPE_CONTEXT,
    },
}


def unsupported_settings(model: ModelSettings, family: Family) -> list[str]:
    """The settings that the family's Hugging Face class cannot represent."""
    keys = family.config_keys
    implied = family.settings | {"kv_heads": model.heads, "head_size": model.width / model.heads}
    names = [name for name in implied if name not in keys and getattr(model, name) != implied[name]]
    absent = (name for name in OPTIONAL_SETTINGS if name not in keys and name not in implied)
    names += [name for name in absent if getattr(model, name)]
    if "experts" in keys and not model.experts:
        names.append("experts")
    if model.rope_scaling not in family.rope_scalings:
        names.append("rope_scaling")
    value_of_key: dict[str, Any] = {}
    for name, key in keys.items():  # Settings that go into one key must agree.
        if value_of_key.setdefault(key, getattr(model, name)) != getattr(model, name):
            names.append(name)
    if model.activation not in family.activations.values():
        names.append("activation")
    if family.heads_divide_width and model.width % model.heads:
        names.append("heads")
    return [f"model.{name} {str(getattr(model, name)).lower()}" for name in names]


def export_family(model: ModelSettings) -> Family | None:
    """Returns the model's own family, or else another whose Transformers class can hold it."""
    candidates = (IMPORTABLE[FAMILIES[model.arch].model_type], *IMPORTABLE.values())
    return next((family for family in candidates if not unsupported_settings(model, family)), None)


def why_not_exportable(model: ModelSettings) -> Message:
    family = IMPORTABLE[FAMILIES[model.arch].model_type]
    settings = unsupported_settings(model, family)
    return Message(
        "No stock Hugging Face class can hold this model: {class_name} cannot have {settings}.",
        class_name=family.class_name,
        settings=Message(" or ").join(settings),
    )


def to_hf_config(model: ModelSettings, family: Family) -> dict[str, Any]:
    config: dict[str, Any] = {"architectures": [family.class_name], "model_type": family.model_type}
    config |= {key: getattr(model, ours) for ours, key in family.config_keys.items()}
    config |= {key: getattr(model, ours) for key, ours in family.repeated_keys.items()}
    config[family.config_keys["activation"]] = next(
        theirs for theirs, ours in family.activations.items() if ours == model.activation
    )
    # These are the old keys, rope_scaling and rope_theta. Transformers 5 still reads them, and
    # Transformers 4 and most runtimes read no others.
    if model.positions == "rope" and (kind := model.rope_scaling) != "none":
        options = {key: getattr(model, ours) for ours, key in _ROPE_KEYS[kind].items()}
        config["rope_scaling"] = {"rope_type": kind, "factor": model.rope_factor, **options}
        if kind == "dynamic":
            config["max_position_embeddings"] = model.rope_context
    if "sliding_window" in config:
        config["sliding_window"] = model.sliding_window or None
    return family.write_config(config) | {"dtype": "float32"}


class NotNative(StokerError):
    """Our decoder cannot hold the model exactly. Transformers' own class can."""


def from_hf_config(hf_config: Any, source: str) -> ModelSettings:
    """Takes Transformers' config object, which has already resolved defaults and old key names."""
    if hf_config.model_type not in (*IMPORTABLE, *_MODEL_TYPE_ALIASES):
        raise NotNative(
            Message(
                "{source} is a {model_type} model, and Stoker's own decoder holds {families}. "
                "Leave out --model.backend.",
                source=source,
                model_type=hf_config.model_type,
                families=", ".join(ARCHES.values()),
            )
        )
    text_config = hf_config.get_text_config()
    config = text_config.to_dict() | {"tie_word_embeddings": bool(hf_config.tie_word_embeddings)}
    model_type = _MODEL_TYPE_ALIASES.get(text_config.model_type, text_config.model_type)
    family = IMPORTABLE[model_type]
    unsupported = _fields_not_understood(config, type(text_config)().to_dict(), family)
    try:
        config = family.read_config(config)
    except Unsupported as error:
        unsupported.append(error.args[0])
    rope = (config.get("rope_parameters") or {}) if "rope_base" in family.config_keys else {}
    config |= rope
    values: dict[str, Any] = {ours: config.get(key) for ours, key in family.config_keys.items()}
    if values["activation"] not in family.activations:
        unsupported.append(family.config_keys["activation"])
    unsupported += _rope_options_not_understood(rope)
    if unsupported:
        options = ", ".join(f"{key}={str(config[key])[:80]}" for key in unsupported)
        raise NotNative(
            Message(
                "{source} has {options}, which Stoker's own decoder cannot reproduce. Leave out "
                "--model.backend.",
                source=source,
                options=options,
            )
        )

    values["activation"] = family.activations[values["activation"]]
    if rope:
        values["rope_base"] = float(values["rope_base"])
        # Transformers obeys `head_dim` even in the classes whose config does not define it.
        values["head_size"] = config.get("head_dim")
    if (scaling := rope.get("rope_type", "default")) != "default":
        values |= {ours: rope[key] for ours, key in _ROPE_KEYS[scaling].items() if rope.get(key)}
        factor = rope.get("factor") or max(values["context"] / values["rope_context"], 1)
        values |= {"rope_scaling": scaling, "rope_factor": float(factor)}
    return complete_model(ModelSettings(arch=ARCHES[model_type], **values))


def _fields_not_understood(
    config: dict[str, Any], class_defaults: dict[str, Any], family: Family
) -> list[str]:
    """A field that we do not read must be harmless, or have its default value.

    An option that a later Transformers adds is thus refused in a model that uses it, not ignored.
    """
    known = {*family.config_keys.values(), *family.repeated_keys, *family.other_fields}
    known |= {*_HARMLESS_FIELDS, "rope_parameters"}
    return [
        field
        for field, default in (_UNDECLARED_DEFAULTS | class_defaults).items()
        if field not in known and config.get(field) not in (None, default)
    ]


def _rope_options_not_understood(rope: dict[str, Any]) -> list[str]:
    keys = [key for key, default in _ROPE_DEFAULTS.items() if rope.get(key) not in (None, default)]
    if rope.get("mscale") and rope.get("mscale_all_dim"):  # Either is ignored without the other.
        keys += ["mscale", "mscale_all_dim"]
    if rope.get("rope_type", "default") not in _ROPE_KEYS:
        keys.append("rope_type")
    return keys

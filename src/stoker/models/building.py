"""From model settings to an empty model of either kind, and from a config.json to settings."""

from typing import Any

from stoker.config.settings import ModelSettings
from stoker.errors import StokerError
from stoker.models.hf_files import config_class
from stoker.models.native.decoder import Decoder, meta_decoder
from stoker.models.native.hf_config import (
    NotNative,
    export_family,
    from_hf_config,
    to_hf_config,
    why_not_exportable,
)
from stoker.models.transformers.config import from_transformers_config
from stoker.models.transformers.model import TransformersLM


def meta_model(settings: ModelSettings) -> Decoder | TransformersLM:
    """Builds the model on the meta device, where it takes no memory until `materialize`."""
    return meta_decoder(settings) if settings.is_native else TransformersLM(settings)


def settings_of(config: Any, source: str, backend: str | None) -> ModelSettings:
    """With no `backend`, our decoder takes every model that it can hold exactly."""
    if backend != "transformers":
        try:
            return from_hf_config(config, source)
        except NotNative:
            if backend:
                raise
    return from_transformers_config(config, source)


def as_transformers(settings: ModelSettings, source: str) -> ModelSettings:
    """The settings of the Transformers class that computes what this decoder does."""
    if (family := export_family(settings)) is None:
        raise StokerError(why_not_exportable(settings))
    values = to_hf_config(settings, family)
    no_special_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = config_class(family.model_type, source).from_dict(values | no_special_ids)
    return from_transformers_config(config, source)

"""Chat templates that LLaMA-Factory and Axolotl know by name."""

from stoker.config.foreign.keys import Keys
from stoker.i18n import Message

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_HUMAN_AND_ASSISTANT = (
    "{% set speakers = {'system': 'System: ', 'user': 'Human: ', 'assistant': 'Assistant:'} %}"
    "{% for message in messages %}"
    "{{ speakers[message['role']] + message['content'] + eos_token + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
)
# These names belong to no family of models, so a model's own template cannot stand for them.
_GENERAL = {"chatml": _CHATML, "default": _HUMAN_AND_ASSISTANT}
_GENERAL_AND_LACKING = ("alpaca", "vicuna", "empty", "fewshot", "chatml_de", "llama2_zh")


def set_template(keys: Keys, name: str | None, key: str) -> None:
    """Any other name is a family's, and stands for the model's own template."""
    keys.set("data.format", "chat", key)
    if "data.chat_template" in keys.translation.overridden:
        keys.has_no_effect(key)
    elif name in _GENERAL:
        keys.set("data.chat_template", _GENERAL[name], key)
    elif name in _GENERAL_AND_LACKING:
        keys.refuse(key, Message("Stoker lacks this template; give it with --data.chat_template"))
    else:
        keys.set("data.chat_template", "own", key)
        if name not in (None, "tokenizer_default"):
            keys.differs(key, Message("the model's own chat template is used"))

"""The Jinja text that Stoker supplies where a tokenizer's own chat template falls short."""

from collections.abc import Mapping
from typing import Any

from stoker.data.tokenizer import Tokenizer

# Roles are plain words, since a base model knows no special token but its end token.
DEFAULT_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)

# Each adapter below goes in front of a template, and rewrites `messages` into a form that the
# template can render. Their text is in cache keys and saved models, so it must not change.
# The tags are those of Hermes and Qwen, which servers such as vLLM parse.
DEFINITIONS = r"""{%- if tools is defined and tools -%}
  {%- set has_system = messages[0]['role'] == 'system' -%}
  {%- set listing -%}
    {{- messages[0]['content'] + '\n\n' if has_system else '' -}}
    {{- 'You may call these tools:\n<tools>\n' -}}
    {%- for tool in tools -%}{{- tool | tojson -}}{{- '\n' -}}{%- endfor -%}
    {{- '</tools>' -}}
  {%- endset -%}
  {%- set rest = messages[1:] if has_system else messages -%}
  {%- set messages = [{'role': 'system', 'content': listing}] + rest -%}
{%- endif -%}
"""
CALLS_AND_REASONING = r"""{%- set plain = namespace(turns=[], has_called=false) -%}
{%- for turn in messages -%}
  {%- if turn['tool_calls'] or turn['reasoning_content'] -%}
    {%- set text -%}
      {%- if turn['reasoning_content'] -%}
        {{- '<think>\n' + turn['reasoning_content'] | trim + '\n</think>\n\n' -}}
      {%- endif -%}
      {{- turn['content'] or '' -}}
      {%- for call in turn['tool_calls'] or [] -%}
        {%- set plain.has_called = true -%}
        {%- set function = call['function'] or call -%}
        {%- set arguments = function['arguments'] -%}
        {{- '\n' if turn['content'] or not loop.first else '' -}}
        {{- '<tool_call>\n{"name": ' + function['name'] | tojson + ', "arguments": ' -}}
        {{- arguments if arguments is string else arguments | tojson -}}
        {{- '}\n</tool_call>' -}}
      {%- endfor -%}
    {%- endset -%}
    {%- set plain.turns = plain.turns + [{'role': turn['role'], 'content': text}] -%}
  {%- elif turn['role'] == 'tool' and plain.has_called -%}
    {%- set text = '<tool_response>\n' + turn['content'] + '\n</tool_response>' -%}
    {%- if loop.previtem['role'] == 'tool' -%}
      {%- set text = plain.turns[-1]['content'] + '\n' + text -%}
      {%- set plain.turns = plain.turns[:-1] -%}
    {%- endif -%}
    {%- set plain.turns = plain.turns + [{'role': 'user', 'content': text}] -%}
  {%- else -%}
    {%- set plain.turns = plain.turns + [turn] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = plain.turns -%}
"""
# This variant rewrites only the turns with tool calls, and leaves the rest to the model's template.
CALLS = CALLS_AND_REASONING.replace(" or turn['reasoning_content'] -%}", " -%}")
ARGUMENTS_AS_TEXT = """{%- set written = namespace(turns=[], calls=[]) -%}
{%- for turn in messages -%}
  {%- set written.calls = [] -%}
  {%- for call in turn['tool_calls'] or [] -%}
    {%- set given = call['function']['arguments'] -%}
    {%- set text = given if given is string else given | tojson -%}
    {%- set function = {'name': call['function']['name'], 'arguments': text} -%}
    {%- set written.calls = written.calls
        + [{'id': call['id'] or '', 'type': 'function', 'function': function}] -%}
  {%- endfor -%}
  {%- set calling = {'role': turn['role'], 'content': turn['content'] or none,
      'tool_calls': written.calls} -%}
  {%- set written.turns = written.turns + [calling if written.calls else turn] -%}
{%- endfor -%}
{%- set messages = written.turns -%}
"""
SYSTEM_IN_QUESTION = r"""{%- if messages[0]['role'] == 'system' and messages | length > 1 -%}
  {%- set opening = messages[0]['content'] + '\n\n' if messages[0]['content'] else '' -%}
  {%- set first = {'role': messages[1]['role'], 'content': opening + messages[1]['content']} -%}
  {%- set messages = [first] + messages[2:] -%}
{%- endif -%}
"""
CONTENT_AS_PARTS = """{%- set parted = namespace(turns=[]) -%}
{%- for turn in messages -%}
  {%- set as_parts = {'role': turn['role'],
      'content': [{'type': 'text', 'text': turn['content']}]} -%}
  {%- set parted.turns = parted.turns + [as_parts if turn['content'] is string else turn] -%}
{%- endfor -%}
{%- set messages = parted.turns -%}
"""
_TOOLS_IN_SYSTEM_FIELD = """{%- if tools is defined and tools -%}
  {%- set has_system = messages[0]['role'] == 'system' -%}
  {%- set opening = {'role': 'system', 'content': messages[0]['content'] if has_system else '',
      'FIELD': tools | tojson} -%}
  {%- set messages = [opening] + (messages[1:] if has_system else messages) -%}
{%- endif -%}
"""


def default_chat_template(tokenizer: Tokenizer) -> str:
    return ("{{ bos_token }}" if tokenizer.add_start else "") + DEFAULT_CHAT_TEMPLATE


def tools_in_system_field(name: str) -> str:
    """Adapts a template that reads tools from the system turn, as Phi-4-mini's does."""
    return _TOOLS_IN_SYSTEM_FIELD.replace("FIELD", name)


def with_defaults(template: str, kwargs: Mapping[str, Any]) -> str:
    """Returns the template with defaults for these variables, which a caller can override."""
    lines = [
        f"{{%- if {name} is not defined -%}}{{%- set {name} = {value!r} -%}}{{%- endif -%}}\n"
        for name, value in kwargs.items()
    ]
    front = "".join(lines)
    return template if template.startswith(front) else prepend(front, template)


def prepend(front: str, template: str) -> str:
    # The empty output keeps `-%}` from stripping the template's own leading white space.
    return front + "{{ '' }}" + template if front else template

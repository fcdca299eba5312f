"""Finding out how a chat template behaves by rendering tiny conversations, called probes.

The template's source is never parsed, so this works for unknown templates too.
"""

import contextlib
import datetime
import functools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from stoker.data.column_template import BadRow
from stoker.data.examples import default_templates as adapters
from stoker.data.examples.default_templates import default_chat_template, prepend
from stoker.data.examples.pieces import without_start
from stoker.data.examples.turns import Turn, read_turns
from stoker.data.tokenizer.base import Tokenizer, any_of
from stoker.i18n import Message

Result = TypeVar("Result")
ChatMessage = dict[str, Any]
Kwargs = Mapping[str, Any]  # a template's variables, such as `enable_thinking`
NO_KWARGS: Kwargs = {}

# Some templates print today's date, and a run must resume on the same tokens tomorrow.
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)
MAX_CACHED = 100  # Every row may have its own template variables and tools.
THINKING_SWITCHES = ("enable_thinking", "thinking")
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"  # such as `<think>` or `[/INST]`
_MAX_TAG_CHARS = 100

# Words that no template writes by itself, so that they can be found in what it prints.
WORD = "zQwordQz"
_USER_TEXT, _ANSWER_TEXT, _THOUGHT, _SYSTEM_TEXT = (f"zQ{n}Qz" for n in range(4))
_NAME, _VALUE, _RESULT, _DESCRIPTION = (f"zQ{n}Qz" for n in range(4, 8))  # the texts of a tool call
_SYSTEM = {"role": "system", "content": _SYSTEM_TEXT}
_QUESTION = {"role": "user", "content": _USER_TEXT}
_ANSWER = {"role": "assistant", "content": _ANSWER_TEXT}
_FOLLOW_UP = {"role": "user", "content": WORD}
_REASONING = {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}
_ARGUMENT = {"key": {"type": "string", "description": "A key"}}
_PARAMETERS = {"type": "object", "properties": _ARGUMENT, "required": ["key"]}
_FUNCTION = {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


def _call_and_result(call_id: str = "abcdefghi") -> list[ChatMessage]:
    function = {"name": _NAME, "arguments": {"key": _VALUE}}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return [
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": _RESULT, "name": _NAME, "tool_call_id": call_id},
    ]


def long_chat(has_system: bool, has_tools: bool, kwargs: Kwargs) -> list[Turn]:
    """Returns a probe that is long enough to show whether a template rewrites earlier turns."""
    exchange = [Turn("user", _USER_TEXT), Turn("assistant", WORD)]
    turns = [Turn("system", _SYSTEM_TEXT)] if has_system else []
    turns += exchange * 3
    if has_tools:
        calling = read_turns([_QUESTION, *_call_and_result(), _ANSWER], [])
        turns = [Turn("tools", "", _TOOLS), *turns, *calling, *exchange]
    return [turn._replace(template_kwargs=kwargs) for turn in turns]


def _cached_by_json(function: Callable[..., Result]) -> Callable[..., Result]:
    """Works like `lru_cache`, for positional arguments that are JSON values and so unhashable."""
    cached = functools.lru_cache(MAX_CACHED)(lambda key: function(*json.loads(key)))
    return lambda *arguments: cached(json.dumps(arguments))


class ReasoningMarkers(NamedTuple):
    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"

    @property
    def any_run(self) -> str:
        """Returns a regex for any run of these markers and white space, even an empty one."""
        return rf"(?:\s|{'|'.join(re.escape(marker.strip()) for marker in self)})*"

    def are_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())

    def are_closed(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing.strip())

    def without_empty_block(self, text: str) -> str:
        opening, closing = (re.escape(marker.strip()) for marker in self)
        return re.sub(rf"^\s*({opening})?\s*{closing}\s*", "", text)


class AnswerForm(NamedTuple):
    r"""What a template writes around an answer of plain text. Qwen3's, for example:

    QUESTION<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nANSWER<|im_end|>\n
            |------- generation_prompt -------||------- prefix ------|      |- suffix -|
    """

    generation_prompt: str
    prefix: str
    suffix: str
    terminator: str  # the suffix through its end token, `<|im_end|>`; empty if it has no such token
    trims: bool | None  # whether the answer's outer white space is stripped; None if only partly


class TemplateBehaviour:
    """What the probes show about one template, with one tokenizer's special tokens.

    The "sources" are Jinja text. `plain_source` is the template, adapted if need be to take a
    message's content as a string. `full_source` is adapted further, for system prompts and tools.
    """

    def __init__(
        self, source: str, start: str, end: str, special: Sequence[str], known_ends: Sequence[str]
    ) -> None:
        self.start, self.end, self._known_ends = start, end, {end, *known_ends}
        self.special = any_of(token for token in special if token.strip())
        self._tag_or_char = re.compile(f"{self.special.pattern[1:-1]}|{_TAG}|.", re.DOTALL)
        self.original_source = self.plain_source = source
        # `form(kwargs)` and `call_terminator(kwargs, tools)` probe once for each set of arguments.
        self.form = _cached_by_json(self._learn_form)
        self.call_terminator = _cached_by_json(self._learn_call_terminator)
        chat, words = [_QUESTION, _ANSWER, _FOLLOW_UP], [_USER_TEXT, _ANSWER_TEXT, WORD]
        if not self._shows(source, chat, words):
            self.plain_source = prepend(adapters.CONTENT_AS_PARTS, source)
            if not self._shows(self.plain_source, chat, words):
                self.render(source, chat, True)  # If the template raises, its error says more.
                raise BadRow(Message("it leaves out a question or an answer"))

    def render(
        self,
        source: str,
        messages: Sequence[ChatMessage],
        add_generation_prompt: bool,
        tools: Sequence[Any] | None = None,
        kwargs: Kwargs = NO_KWARGS,
    ) -> str:
        """Works like `apply_chat_template`, but on a fixed date and without copying messages."""
        from transformers.utils.chat_template_utils import _compile_jinja_template

        variables = {"bos_token": self.start, "eos_token": self.end, "documents": None, **kwargs}
        variables |= {"messages": messages, "tools": tools}
        variables["add_generation_prompt"] = add_generation_prompt
        variables["strftime_now"] = lambda pattern: TEMPLATE_DATE.strftime(pattern)
        try:
            return _compile_jinja_template(source).render(variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(Message("the chat template refuses it ({error})", error=error)) from None

    def _try_render(
        self, messages: Sequence[ChatMessage], as_prompt: bool, source: str = "", **options: Any
    ) -> str:
        """`as_prompt` adds the generation prompt. Returns "" if the template raises an error."""
        with contextlib.suppress(BadRow):
            return self.render(source or self.plain_source, messages, as_prompt, **options)
        return ""

    def _shows(
        self, source: str, messages: Sequence[ChatMessage], words: Sequence[str], **options: Any
    ) -> bool:
        """Tells whether all the words appear in the rendered prompt."""
        text = self._try_render(messages, True, source, **options)
        return all(word in text for word in words)

    @cached_property
    def shows_system(self) -> bool:
        return self._shows(self.plain_source, [_SYSTEM, _QUESTION], [_SYSTEM_TEXT])

    @cached_property
    def full_source(self) -> str:
        def adapted(
            source: str, fronts: list[str], chat: list[ChatMessage], words: list[str]
        ) -> str:
            """Prepends the first adapter that makes the chat show the words, or else the last."""
            *candidates, fallback = (prepend(front, source) for front in fronts)
            working = (text for text in candidates if self._shows(text, chat, words, tools=_TOOLS))
            return next(working, fallback)

        for_system = "" if self.shows_system else adapters.SYSTEM_IN_QUESTION
        source = prepend(for_system, self.plain_source)
        for_calls = ["", adapters.ARGUMENTS_AS_TEXT, adapters.CALLS]
        source = adapted(source, for_calls, [_QUESTION, *_call_and_result()], [_VALUE, _RESULT])
        in_system = map(adapters.tools_in_system_field, ("tools", "functions"))
        return adapted(source, ["", *in_system, adapters.DEFINITIONS], [_QUESTION], [_DESCRIPTION])

    @cached_property
    def takes_any_call_id(self) -> bool:
        """Mistral's templates refuse a tool call whose id is not nine characters long."""
        chat = [_QUESTION, *_call_and_result("call_1")]
        return self._shows(self.full_source, chat, [_VALUE], tools=_TOOLS)

    @cached_property
    def markers(self) -> ReasoningMarkers:
        """Returns the template's own reasoning markers, or `<think>` if it writes none."""
        pattern = rf"((?:{_TAG})[^<>\[\]]*){_THOUGHT}(\s*(?:{_TAG})\s*)"
        thinking = dict.fromkeys(THINKING_SWITCHES, True)
        for answer in _ANSWER, _call_and_result()[0]:
            text = self._try_render([_QUESTION, answer | _REASONING], False, kwargs=thinking)
            if match := re.search(pattern, text.partition(_USER_TEXT)[2]):
                return ReasoningMarkers(*match.groups())
        return ReasoningMarkers()

    @cached_property
    def thinking_switch(self) -> str | None:
        """Returns the variable that turns reasoning on, if it is off by default."""
        if not self.markers.are_closed(self.form().generation_prompt):
            return None
        for name in THINKING_SWITCHES:
            prompt = self._try_render([_QUESTION], True, kwargs={name: True})
            if not self.markers.are_closed(prompt):
                return name
        return None

    def _learn_form(self, kwargs: Kwargs = NO_KWARGS) -> AnswerForm:
        def after_question(*later_turns: ChatMessage) -> str:
            chat = [_QUESTION, *later_turns]
            text = self.render(self.plain_source, chat, chat[-1]["role"] == "user", kwargs=kwargs)
            return text.partition(_USER_TEXT)[2]

        generation_prompt = after_question()
        before, _, suffix = after_question(_ANSWER).partition(_ANSWER_TEXT)
        suffix_in_history = after_question(_ANSWER, _FOLLOW_UP).partition(_ANSWER_TEXT)[2]
        padded = f"\n \n{_ANSWER_TEXT}\n \n"
        trims = None
        for candidate, text in (True, _ANSWER_TEXT), (False, padded):
            if all(
                after_question(_ANSWER | {"content": padded}, *later_turns)
                == after_question(_ANSWER, *later_turns).replace(_ANSWER_TEXT, text)
                for later_turns in ([], [_FOLLOW_UP])
            ):
                trims = candidate
        prefix = self.continuation(generation_prompt, before)
        terminator = self._terminator(suffix, suffix_in_history)
        return AnswerForm(generation_prompt, prefix, suffix, terminator, trims)

    def continuation(self, generation_prompt: str, answered: str) -> str:
        """Returns the part of a rendered answer that the model generates after the prompt.

        `answered` need not start with the generation prompt: DeepSeek-R1's prompt ends in
        `<think>`, which its rendered answers lack.
        """
        if answered.startswith(generation_prompt):
            return answered[len(generation_prompt) :]
        # Compare whole tags, so that `<think>` and `<tool_call>` do not share `<t`.
        head = answered[: len(generation_prompt) + _MAX_TAG_CHARS]
        units = [self._tag_or_char.findall(text) for text in (generation_prompt, head)]
        rest = answered[len("".join(os.path.commonprefix(units))) :]  # noqa: RUF071
        if self.markers.are_open(generation_prompt):
            if rest.lstrip().startswith(opening := self.markers.opening.strip()):
                rest = rest.lstrip().removeprefix(opening).lstrip("\n")
            if self.markers.closing.strip() not in rest:
                return self.markers.closing + rest
        return rest

    def _terminator(self, suffix: str, suffix_in_history: str) -> str:
        """Cuts the suffix after the answer's end token. Returns "" if there is no such token.

        `suffix_in_history` follows an answer that is not the last turn. An answer may end in two
        tokens, as Cohere's do, or have one more token after its end token, as Phi's do.
        """
        tokens = list(self.special.finditer(suffix))
        shared = [token for token in tokens if suffix_in_history.startswith(suffix[: token.end()])]
        if known := next((token for token in shared if token[0] in self._known_ends), None):
            return suffix[: known.end()]
        if not tokens or suffix[: tokens[0].start()].strip():
            return ""
        only_tokens = not self.special.sub("", suffix).strip()
        return suffix[: tokens[-1 if only_tokens and shared == tokens else 0].end()]

    def _learn_call_terminator(self, kwargs: Kwargs, tools: Sequence[Any] | None) -> str:
        """Returns a tool call's own end token, such as `<|eom_id|>`, or "" if it has none."""
        terminator, call = self.form(kwargs).terminator, _call_and_result()[0]

        def after_first_call(calls: int) -> str:
            chat = [_QUESTION, call | {"tool_calls": call["tool_calls"] * calls}]
            text = self._try_render(chat, False, self.full_source, tools=tools, kwargs=kwargs)
            return text.partition(_VALUE)[2]

        suffix = after_first_call(1)
        if not terminator or terminator.strip() in suffix:
            return ""
        token = "".join(self.special.findall(suffix)[-1:])
        between_calls = after_first_call(2).rpartition(_VALUE)[0]
        return "" if token in between_calls else token  # A token between calls ends no turn.

    @cached_property
    def end_tokens(self) -> list[str]:
        """Lists the tokens that end an answer or a tool call."""
        form = self.form()
        ends = self.special.findall(form.terminator)[-1:] or [self.end]
        builtin = {"builtin_tools": ["code_interpreter"]}  # Llama 3.1 then writes `<|eom_id|>`.
        for kwargs, tools in (NO_KWARGS, _TOOLS), (NO_KWARGS, None), (builtin, _TOOLS):
            ends.append(self.call_terminator(kwargs, tools))
        # GLM writes nothing after an answer, and stops at the next turn's `<|user|>`.
        if not form.suffix.strip():
            ends += self._next_role_tokens()
        return list(dict.fromkeys(filter(None, ends)))

    def _next_role_tokens(self) -> list[str]:
        """Lists the tokens that start the turn after an answer, and the turn after a tool call."""
        tokens = []
        for answer, following in (_ANSWER, _FOLLOW_UP), _call_and_result():
            answered = self._try_render([_QUESTION, answer], False).rstrip()
            word = _ANSWER_TEXT if answer is _ANSWER else _VALUE
            suffix = answered.partition(word)[2]
            later = self._try_render([_QUESTION, answer, following], True).partition(word)[2]
            if match := self.special.match(later.removeprefix(suffix).lstrip()):
                tokens.append(match[0])
        return tokens

    @cached_property
    def _bare_generation_prompt(self) -> str:
        """Returns the generation prompt without any reasoning markers at its end."""
        return re.sub(rf"{self.markers.any_run}\Z", "", self.form().generation_prompt).strip()

    @cached_property
    def _prompt_pattern(self) -> re.Pattern[str] | None:
        """Matches a whole prompt, as `<|im_start|>` ... `<|im_start|>assistant` does in ChatML."""
        before_question = self._try_render([_QUESTION], True).partition(_USER_TEXT)[0]
        first_token = self.special.search(before_question.removeprefix(self.start))
        if not (first_token and self.special.search(self._bare_generation_prompt)):
            return None
        # Either may begin the prompt, and a system prompt may stand between the two.
        begins = "|".join(map(re.escape, filter(None, [self.start, first_token[0]])))
        ends = re.escape(self._bare_generation_prompt) + self.markers.any_run
        return re.compile(f"(?:{begins}).*{ends}", re.DOTALL)

    def wrote_prompt(self, text: str) -> bool:
        """Tells whether a text is a prompt that this template has rendered."""
        return bool(self._prompt_pattern and self._prompt_pattern.fullmatch(text))

    @cached_property
    def _chat_starts(self) -> tuple[str, ...]:
        """Lists the tags or words that a chat can start with, after a start token or not."""
        starts = []
        for chat, tools in ([_QUESTION], None), ([_SYSTEM, _QUESTION], None), ([_QUESTION], _TOOLS):
            if not (text := self._try_render(chat, True, tools=tools)):
                continue
            header = without_start(re.split(f"{_SYSTEM_TEXT}|{_USER_TEXT}", text)[0], self.start)
            if first := re.match(rf"\s*({self.special.pattern}|{_TAG}|\S+)", header):
                starts += [first[1], self.start + first[0]]
            elif self.writes_start:  # A system prompt follows the start token directly.
                starts.append(self.start)
        return tuple(starts)

    def wrote_chat(self, text: str) -> bool:
        """Tells whether a text starts, asks for an answer and ends as this template's chats do."""
        has_start = bool(self.start) and text.lstrip().startswith(self.start)
        rest = without_start(text.lstrip(), self.start)
        with_start = self.start + rest if has_start else rest
        if not (with_start.startswith(self._chat_starts) or rest.startswith(self._chat_starts)):
            return False
        if not (self._bare_generation_prompt and self._bare_generation_prompt in text):
            return False
        if not self.form().terminator and self.special.search(self._bare_generation_prompt):
            return True  # The template writes no end token, so a chat may end in any text.
        ends = self.end, *self.end_tokens, *self.special.findall(self.form().suffix)
        return text.rstrip().endswith(ends) or self.wrote_prompt(text)

    def with_one_start(self, text: str) -> str:
        """Text that the template wrote may have lost its start token, or gained a second."""
        if self.start and (self.writes_start or text.startswith(self.start)):
            return self.start + without_start(text, self.start)
        return text

    @property
    def prints_start_variable(self) -> bool:
        return WORD in self._try_render([_QUESTION], True, kwargs={"bos_token": WORD})

    @cached_property
    def writes_start(self) -> bool:
        return bool(self.start) and self._try_render([_QUESTION], True).startswith(self.start)

    @cached_property
    def writes_start_once(self) -> bool:
        """Returns False if the start token also opens every turn, as SmolLM2's does."""
        return self.writes_start and self._try_render([_QUESTION], True).count(self.start) == 1


def behaviour_of(tokenizer: Tokenizer) -> TemplateBehaviour:
    special = tokenizer.special_ids
    return _cached_behaviour(
        tokenizer.chat_template or default_chat_template(tokenizer),
        tokenizer.start_token or "",
        tokenizer.end_token,
        tuple(special),
        tuple(token for token in special if special[token] in tokenizer.base_end_ids),
    )


_cached_behaviour = functools.lru_cache(maxsize=8)(TemplateBehaviour)

"""What a chat template does, learned by rendering tiny conversations. Its source is never read."""

import contextlib
import datetime
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from stoker.data.column_template import BadRow
from stoker.data.examples import default_templates as adapters
from stoker.data.examples.pieces import without_start
from stoker.data.examples.turns import Turn, read_turns
from stoker.data.tokenizer.base import Tokenizer, any_of

Message = dict[str, Any]
Kwargs = Mapping[str, Any]
NO_KWARGS: Kwargs = {}

# Some templates print today's date, and a run must resume on the same tokens tomorrow.
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)
THINKING_SWITCHES = ("enable_thinking", "thinking")
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"

# Words that no template writes by itself, so that they can be found in what it prints.
WORD = "zQwordQz"
_ASKED, _SAID, _THOUGHT, _RULE, _NAME, _VALUE, _RESULT, _ABOUT = (f"zQ{n}Qz" for n in range(8))
_SYSTEM = {"role": "system", "content": _RULE}
_QUESTION = {"role": "user", "content": _ASKED}
_ANSWER = {"role": "assistant", "content": _SAID}
_FOLLOW_UP = {"role": "user", "content": WORD}
_REASONING = {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}
_ARGUMENT = {"key": {"type": "string", "description": "A key"}}
_PARAMETERS = {"type": "object", "properties": _ARGUMENT, "required": ["key"]}
_FUNCTION = {"name": _NAME, "description": _ABOUT, "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


def _call_and_result(call_id: str = "abcdefghi") -> list[Message]:
    function = {"name": _NAME, "arguments": {"key": _VALUE}}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return [
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": _RESULT, "name": _NAME, "tool_call_id": call_id},
    ]


def long_chat(has_system: bool, has_tools: bool, kwargs: Kwargs) -> list[Turn]:
    """Long enough to show whether a template rewrites earlier turns."""
    exchange = [Turn("user", _ASKED), Turn("assistant", WORD)]
    turns = [*[Turn("system", _RULE)] * has_system, *exchange * 3]
    if has_tools:
        calling = read_turns([_QUESTION, *_call_and_result(), _ANSWER], [])
        turns = [Turn("tools", "", _TOOLS), *turns, *calling, *exchange]
    return [turn._replace(template_kwargs=kwargs) for turn in turns]


class Markers(NamedTuple):
    """What stands before and after reasoning."""

    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"

    def are_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())

    def are_closed(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing.strip())

    def without_empty_block(self, text: str) -> str:
        opening, closing = (re.escape(marker.strip()) for marker in self)
        return re.sub(rf"^\s*({opening})?\s*{closing}\s*", "", text)


class AnswerForm(NamedTuple):
    """How an answer of plain text follows a question."""

    cue: str  # from the question's text to where generation starts
    lead: str  # from there to the answer's text, such as an empty block of reasoning
    closing: str  # from that text through its end token; empty if the template writes no such token
    tail: str  # all that follows the text
    trims: bool | None  # whether it loses white space at its ends; None if only some of it


class Habits:
    """Of one template, with one tokenizer's special tokens."""

    def __init__(
        self, source: str, start: str, end: str, special: Sequence[str], known_ends: Sequence[str]
    ) -> None:
        self.start, self.end, self._known_ends = start, end, {end, *known_ends}
        self.special = any_of(token for token in special if token.strip())
        self._unit = re.compile(f"{self.special.pattern[1:-1]}|{_TAG}|.", re.DOTALL)
        self.own_source, self.plain_source = source, source
        self._forms: dict[str, AnswerForm] = {}
        chat = [_QUESTION, _ANSWER, _FOLLOW_UP]
        if not self._shows(source, chat, [_ASKED, _SAID, WORD]):
            self.plain_source = adapters.in_front(adapters.CONTENT_AS_PARTS, source)
            if not self._shows(self.plain_source, chat, [_ASKED, _SAID, WORD]):
                self.render(source, chat, asking=True)  # Its own error says more.
                raise BadRow("it leaves out a question or an answer")

    def render(
        self,
        source: str,
        messages: Sequence[Message],
        asking: bool,
        tools: Sequence[Any] | None = None,
        kwargs: Kwargs = NO_KWARGS,
    ) -> str:
        """As `apply_chat_template` does, but on a fixed date, and without copying the messages."""
        from transformers.utils.chat_template_utils import _compile_jinja_template

        variables = {"bos_token": self.start, "eos_token": self.end, "documents": None, **kwargs}
        variables |= {"messages": messages, "tools": tools, "add_generation_prompt": asking}
        variables["strftime_now"] = lambda pattern: TEMPLATE_DATE.strftime(pattern)
        try:
            return _compile_jinja_template(source).render(variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the chat template refuses it ({error})") from None

    def _tried(
        self, messages: Sequence[Message], asking: bool, source: str = "", **more: Any
    ) -> str:
        """Empty if the template refuses."""
        with contextlib.suppress(BadRow):
            return self.render(source or self.plain_source, messages, asking, **more)
        return ""

    def _shows(
        self, source: str, messages: Sequence[Message], words: Sequence[str], **more: Any
    ) -> bool:
        text = self._tried(messages, True, source, **more)
        return all(word in text for word in words)

    @cached_property
    def shows_system(self) -> bool:
        return self._shows(self.plain_source, [_SYSTEM, _QUESTION], [_RULE])

    @cached_property
    def full_source(self) -> str:
        """The template, given a form for system prompts, calls and definitions if it has none."""
        source = self.plain_source
        if not self.shows_system:
            source = adapters.in_front(adapters.SYSTEM_IN_QUESTION, source)
        chat = [_QUESTION, *_call_and_result()]
        ways = (adapters.in_front(front, source) for front in ("", adapters.ARGUMENTS_AS_TEXT))
        working = (way for way in ways if self._shows(way, chat, [_VALUE, _RESULT], tools=_TOOLS))
        source = next(working, adapters.in_front(adapters.CALLS, source))
        fronts = "", *map(adapters.tools_in_system_field, ("tools", "functions"))
        ways = (adapters.in_front(front, source) for front in fronts)
        working = (way for way in ways if self._shows(way, [_QUESTION], [_ABOUT], tools=_TOOLS))
        return next(working, adapters.in_front(adapters.DEFINITIONS, source))

    @cached_property
    def takes_any_call_id(self) -> bool:
        """Mistral's templates insist on nine characters."""
        chat = [_QUESTION, *_call_and_result("call_1")]
        return self._shows(self.full_source, chat, [_VALUE], tools=_TOOLS)

    @cached_property
    def markers(self) -> Markers:
        """The template's own, if it ever writes reasoning."""
        pattern = rf"((?:{_TAG})[^<>\[\]]*){_THOUGHT}(\s*(?:{_TAG})\s*)"
        thinking = dict.fromkeys(THINKING_SWITCHES, True)
        for answer in _ANSWER, _call_and_result()[0]:
            text = self._tried([_QUESTION, answer | _REASONING], False, kwargs=thinking)
            if found := re.search(pattern, text.partition(_ASKED)[2]):
                return Markers(*found.groups())
        return Markers()

    @cached_property
    def thinking_switch(self) -> str | None:
        if not self.markers.are_closed(self.form().cue):
            return None
        for name in THINKING_SWITCHES:
            if not self.markers.are_closed(self._tried([_QUESTION], True, kwargs={name: True})):
                return name
        return None

    def form(self, kwargs: Kwargs = NO_KWARGS) -> AnswerForm:
        key = json.dumps(kwargs) if kwargs else ""
        if key not in self._forms:
            if len(self._forms) > 100:  # A column may give every row other variables.
                self._forms.clear()
            self._forms[key] = self._learn_form(kwargs)
        return self._forms[key]

    def _learn_form(self, kwargs: Kwargs) -> AnswerForm:
        def after_question(*more: Message) -> str:
            asking = not more or more[-1]["role"] == "user"
            text = self.render(self.plain_source, [_QUESTION, *more], asking, kwargs=kwargs)
            return text.partition(_ASKED)[2]

        cue = after_question()
        before, _, tail = after_question(_ANSWER).partition(_SAID)
        tail_in_history = after_question(_ANSWER, _FOLLOW_UP).partition(_SAID)[2]
        padded = f"\n \n{_SAID}\n \n"
        trims = None
        for candidate, text in (True, _SAID), (False, padded):
            if all(
                after_question(_ANSWER | {"content": padded}, *more)
                == after_question(_ANSWER, *more).replace(_SAID, text)
                for more in ([], [_FOLLOW_UP])
            ):
                trims = candidate
        closing = self._closing(tail, tail_in_history)
        return AnswerForm(cue, self.continuation(cue, before), closing, tail, trims)

    def continuation(self, cue: str, answered: str) -> str:
        """What the model writes after the cue, where the template writes `answered` in its place.

        The two may differ: DeepSeek-R1's cue opens a block of reasoning, and its answers have none.
        """
        if answered.startswith(cue):
            return answered[len(cue) :]
        # In whole tags: `<think>` and `<tool_call>` do not share `<t`.
        units = [self._unit.findall(text) for text in (cue, answered[: len(cue) + 100])]
        rest = answered[len("".join(os.path.commonprefix(units))) :]  # noqa: RUF071
        if self.markers.are_open(cue):
            if rest.lstrip().startswith(opening := self.markers.opening.strip()):
                rest = rest.lstrip().removeprefix(opening).lstrip("\n")
            if self.markers.closing.strip() not in rest:
                return self.markers.closing + rest
        return rest

    def _closing(self, tail: str, tail_in_history: str) -> str:
        """An answer may end in two tokens, as Cohere's do, or be followed by one more, as Phi's."""
        tokens = list(self.special.finditer(tail))
        shared = [token for token in tokens if tail_in_history.startswith(tail[: token.end()])]
        if known := next((token for token in shared if token[0] in self._known_ends), None):
            return tail[: known.end()]
        if not tokens or tail[: tokens[0].start()].strip():
            return ""
        only_tokens = not self.special.sub("", tail).strip()
        return tail[: tokens[-1 if only_tokens and shared == tokens else 0].end()]

    def call_closing(self, kwargs: Kwargs = NO_KWARGS, tools: Sequence[Any] | None = _TOOLS) -> str:
        """The token after a call, if it is not an answer's: Llama's `<|eom_id|>`, for one."""
        closing = self.form(kwargs).closing
        call = _call_and_result()[0]

        def after_first_call(calls: int) -> str:
            chat = [_QUESTION, call | {"tool_calls": call["tool_calls"] * calls}]
            text = self._tried(chat, False, self.full_source, tools=tools, kwargs=kwargs)
            return text.partition(_VALUE)[2]

        tail = after_first_call(1)
        if not closing or closing.strip() in tail:
            return ""
        token = "".join(self.special.findall(tail)[-1:])
        between_calls = after_first_call(2).rpartition(_VALUE)[0]
        return "" if token in between_calls else token  # It may close one call, and not the turn.

    @cached_property
    def end_tokens(self) -> list[str]:
        """Those that end an answer or a call."""
        ends = self.special.findall(self.form().closing)[-1:] or [self.end]
        ends += [self.call_closing(), self.call_closing(tools=None)]
        ends.append(self.call_closing({"builtin_tools": ["code_interpreter"]}))
        if not self.form().closing:  # As under GLM's, the model stops by opening the next turn.
            ends += self._openers_after_answers()
        return list(dict.fromkeys(filter(None, ends)))

    def _openers_after_answers(self) -> list[str]:
        openers = []
        for answer, following in (_ANSWER, _FOLLOW_UP), _call_and_result():
            answered = self._tried([_QUESTION, answer], False).rstrip()
            word = _SAID if answer is _ANSWER else _VALUE
            tail = answered.partition(word)[2]
            later = self._tried([_QUESTION, answer, following], True).partition(word)[2]
            found = self.special.match(later.removeprefix(tail).lstrip())
            if found and not self.form().tail.strip():
                openers.append(found[0])
        return openers

    @cached_property
    def _bare_cue(self) -> str:
        """What stands between any question and its answer, whether or not that has reasoning."""
        markers = "|".join(re.escape(marker.strip()) for marker in self.markers)
        return re.sub(rf"(?:\s|{markers})*\Z", "", self.form().cue).strip()

    @cached_property
    def _prompt_pattern(self) -> re.Pattern[str] | None:
        opening = self._tried([_QUESTION], True).partition(_ASKED)[0]
        first = self.special.search(opening.removeprefix(self.start))
        markers = "|".join(re.escape(marker.strip()) for marker in self.markers)
        cue = self._bare_cue
        if not (first and self.special.search(cue)):
            return None
        # A system prompt may stand between the start token and the first of the template's.
        begins = "|".join(map(re.escape, filter(None, [self.start, first[0]])))
        return re.compile(rf"(?:{begins}).*{re.escape(cue)}(?:\s|{markers})*", re.DOTALL)

    def wrote(self, text: str) -> bool:
        """Whether a text is one of this template's prompts."""
        return bool(self._prompt_pattern and self._prompt_pattern.fullmatch(text))

    @cached_property
    def _chat_openings(self) -> tuple[str, ...]:
        """The first tag or word of a chat, with or without the start token before it."""
        openings = []
        for chat, tools in ([_QUESTION], None), ([_SYSTEM, _QUESTION], None), ([_QUESTION], _TOOLS):
            if not (text := self._tried(chat, True, tools=tools)):
                continue
            lead = without_start(re.split(f"{_RULE}|{_ASKED}", text)[0], self.start)
            first = re.match(rf"\s*({self.special.pattern}|{_TAG}|\S+)", lead)
            if first:
                openings += [first[1], self.start + first[0]]
            elif self.writes_start:  # A system prompt follows the start token directly.
                openings.append(self.start)
        return tuple(openings)

    def wrote_chat(self, text: str) -> bool:
        """Whether a text opens as this template's chats do, has its cue, and ends as they do."""
        has_start = bool(self.start) and text.lstrip().startswith(self.start)
        rest = without_start(text.lstrip(), self.start)
        opened = (self.start * has_start + rest, rest)
        if not any(form.startswith(self._chat_openings) for form in opened):
            return False
        if not (self._bare_cue and self._bare_cue in text):
            return False
        if not self.form().closing and self.special.search(self._bare_cue):
            return True  # It ends an answer with no token.
        ends = self.end, *self.end_tokens, *self.special.findall(self.form().tail)
        return text.rstrip().endswith(ends) or self.wrote(text)

    def with_one_start(self, text: str) -> str:
        """Text that the template wrote may have lost its start token, or gained a second."""
        if self.start and (self.writes_start or text.startswith(self.start)):
            return self.start + without_start(text, self.start)
        return text

    @property
    def prints_start_variable(self) -> bool:
        return WORD in self._tried([_QUESTION], True, kwargs={"bos_token": WORD})

    @cached_property
    def writes_start(self) -> bool:
        return bool(self.start) and self._tried([_QUESTION], True).startswith(self.start)

    @cached_property
    def writes_start_once(self) -> bool:
        """False where the start token also opens every turn, as SmolLM2's does."""
        return self.writes_start and self._tried([_QUESTION], True).count(self.start) == 1


def habits_of(tokenizer: Tokenizer) -> Habits:
    special = tokenizer.special_ids
    return _cached_habits(
        tokenizer.chat_template or adapters.default_chat_template(tokenizer),
        tokenizer.start_token or "",
        tokenizer.end_token,
        tuple(special),
        tuple(token for token in special if special[token] in tokenizer.base_end_ids),
    )


_cached_habits = functools.lru_cache(maxsize=8)(Habits)

"""Any Jinja chat template, used so that an answer is trained after the prompt that serves it.

The prompt is the template's rendering of the earlier turns, with the generation prompt. The answer
follows, with its reasoning and its end token. Answers share an example for as long as each prompt
goes on from the text before it; a template that rewrites earlier turns makes several examples.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from stoker.data.column_template import BadRow
from stoker.data.examples.pieces import Piece, Rendered, Template, with_loss_if, without_endings
from stoker.data.examples.probes import WORD, Kwargs, Message, habits_of, long_chat
from stoker.data.examples.template_messages import (
    NONCHARACTERS,
    REASONING_FIELDS,
    THINK,
    THINK_END,
    as_message,
    inline_reasoning,
    reasoning_of,
    renumber_calls,
    split_spellings,
)
from stoker.data.examples.turns import Turn
from stoker.data.tokenizer.base import Tokenizer, any_of
from stoker.errors import StokerError

_ANSWER_MARK = "zQanswerQz"


class _Answer(NamedTuple):
    body: str
    end: str


class ChatTemplate(Template):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        try:
            self.habits = habits_of(tokenizer)
            self.habits.form()
        except BadRow as error:
            raise StokerError(f"The tokenizer's chat template cannot be used: {error}.") from None
        self._history_leads: dict[str, str | None] = {}

    @property
    def full_source(self) -> str:  # type: ignore[override]
        return self.habits.full_source

    def needs_full_source(self, turns: Sequence[Turn]) -> bool:
        habits = self.habits
        if habits.plain_source is not habits.own_source or any(turn.functions for turn in turns):
            return True
        return turns[0].role == "system" and not habits.shows_system

    def is_templated(self, turns: Sequence[Turn]) -> bool:
        is_one_question = turns[0].role == "user" and all(turn.is_answer for turn in turns[1:2])
        return is_one_question and len(turns) <= 2 and self.habits.wrote(turns[0].content)

    def thinking_switch(self) -> str | None:
        return self.habits.thinking_switch

    def _end_tokens(self) -> Sequence[str]:
        return self.habits.end_tokens

    @cached_property
    def stop(self) -> re.Pattern[str]:
        """Finds a token that stops generation."""
        return any_of(self.stop_tokens)

    def without_spelled_ends(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        return self._stripped(turns, self.habits.start if self.habits.writes_start_once else "")

    def examples(self, turns: Sequence[Turn]) -> list[Rendered]:
        if self.is_templated(turns):
            return [Rendered(turns, self.templated_pieces(turns))]
        return list(_Chat(self, turns).examples())

    def pieces(self, turns: Sequence[Turn]) -> list[Piece]:
        if self.is_templated(turns):
            return self.templated_pieces(turns)
        chat = _Chat(self, turns)
        if not turns[-1].is_answer:
            return chat.framed(chat.next_prompt())
        return next(chat.examples(may_split=False)).pieces

    def templated_pieces(self, turns: Sequence[Turn]) -> list[Piece]:
        """The prompt as it stands, with one start token, and the answer with one end token."""
        habits = self.habits
        pieces = [Piece(habits.with_one_start(turns[0].content), "frame")]
        for answer in turns[1:]:
            closing = habits.form().closing or habits.end
            body = answer.content.rstrip().removesuffix(closing)
            body = answer.content if body == answer.content.rstrip() else body
            body = without_endings(body, self.stop_tokens)
            ending = Piece(body, "target_frame"), Piece(closing, "target_frame")
            pieces += with_loss_if(answer.trained, ending)
        return pieces

    def history_lead(self, has_system: bool, has_tools: bool, kwargs: Kwargs) -> str | None:
        """What follows the cue in an earlier answer; None if the template rewrites such chats."""
        key = json.dumps([has_system, has_tools, kwargs])
        if key not in self._history_leads:
            self._history_leads[key] = None
            with contextlib.suppress(BadRow):
                probe = long_chat(has_system, has_tools, kwargs)
                first, *others = _Chat(self, probe).examples()
                answer = next(piece.text for piece in first.pieces if piece.kind == "target_frame")
                self._history_leads[key] = None if others else answer.partition(WORD)[0]
        return self._history_leads[key]


class _Chat:
    """One conversation under a template. Turns are numbered without the tools' definitions."""

    def __init__(self, template: ChatTemplate, turns: Sequence[Turn]) -> None:
        self.template, self.habits = template, template.habits
        turns = template.without_spelled_ends(turns)
        is_adapted = template.needs_full_source(turns)
        self.source = self.habits.full_source if is_adapted else self.habits.plain_source
        self.definitions = [turn for turn in turns if turn.role == "tools"]
        self.turns = [turn for turn in turns if turn.role != "tools"]
        if not self.turns:
            raise BadRow("there is no message")
        self.kwargs = turns[-1].template_kwargs
        self.form = self.habits.form(self.kwargs)
        self.tools = self.definitions[0].functions if self.definitions else None
        self.messages = [as_message(turn) for turn in self.turns]
        self.has_tools = any(turn.functions for turn in turns)
        if self.has_tools and not self.habits.takes_any_call_id:
            renumber_calls(self.messages)
        self.splitter = ""
        self._keep_spellings_as_text(turns)
        last = len(self.turns) - 1
        self.answers = [at for at, turn in enumerate(self.turns[:-1]) if turn.is_target] + [last]

    def _keep_spellings_as_text(self, turns: Sequence[Turn]) -> None:
        """A noncharacter goes inside each special token that the row spells, and splits it."""
        texts = [turn.content for turn in turns]
        texts += [json.dumps(t[2:], ensure_ascii=False) for t in turns if t.extra or not t.is_plain]
        text, spellings = "\n".join(texts), self.template.tokenizer.spelled_as_text
        if not spellings.search(text):
            return
        self.splitter = next((mark for mark in NONCHARACTERS if mark not in text), "")
        if not self.splitter:
            raise BadRow("the text is full of Unicode noncharacters")
        self.messages = [
            split_spellings(message, spellings, self.splitter) | {"role": message["role"]}
            for message in self.messages
        ]
        self.tools = split_spellings(self.tools, spellings, self.splitter)

    def _render(self, messages: Sequence[Message], asking: bool) -> str:
        return self.habits.render(self.source, messages, asking, self.tools, self.kwargs)

    def framed(self, text: str, has_loss: bool = False) -> list[Piece]:
        parts = text.split(self.splitter) if self.splitter else [text]
        return [Piece(part, "target_frame" if has_loss else "frame") for part in parts]

    def _answer_pieces(self, answer: _Answer, at: int) -> list[Piece]:
        return [piece for text in answer for piece in self.framed(text, self.turns[at].trained)]

    def _prompt(self, at: int) -> str:
        return self._render(self.messages[:at], asking=True)

    def next_prompt(self) -> str:
        """For the answer that is to follow the last turn."""
        prompt = self._prompt(len(self.turns))
        self._require_shown(prompt, 0, len(self.turns))
        return prompt

    def _require_shown(self, prompt: str, start: int, end: int) -> None:
        for at in range(start, end):
            message = self.messages[at]
            text = message["content"].strip()
            if message["role"] == "assistant" or text in prompt:
                continue
            if json.dumps(text, ensure_ascii=False)[1:-1] in prompt:
                continue
            # The template may have changed the text, and not left it out.
            marked = [
                *self.messages[:at],
                message | {"content": WORD},
                *self.messages[at + 1 : end],
            ]
            if WORD not in self._render(marked, asking=True):
                raise BadRow(f"the chat template leaves out a turn of role {message['role']!r}")

    def _plain_text(self, at: int) -> str | None:
        """An answer's text as the template would write it, if the probes are enough to tell."""
        text = self.messages[at]["content"]
        if not self.turns[at].is_plain or inline_reasoning(text) or text.startswith(THINK):
            return None
        if text == text.strip() or self.form.trims is False:
            return text
        return text.strip() if self.form.trims else None

    def _prompts_in_one_rendering(self) -> dict[int, str]:
        """By answer. Under most templates the last prompt holds the others, and marks find them."""
        *earlier, last = self.answers
        texts = {at: text for at in earlier if at and (text := self._plain_text(at))}
        if not texts or any(reasoning_of(turn) for turn in self.turns if turn.is_answer):
            return {}
        has_system = self.turns[0].role == "system"
        lead = self.template.history_lead(has_system, self.has_tools, self.kwargs)
        if lead is None:
            return {}
        marked = list(self.messages[:last])
        for at, text in texts.items():
            marked[at] = marked[at] | {"content": _ANSWER_MARK + text}
        *parts, rest = self._render(marked, asking=True).split(_ANSWER_MARK)
        if len(parts) != len(texts) or not rest.endswith(self.form.cue):
            return {}
        starts = zip(texts, itertools.accumulate(parts), strict=True)
        cue = self.form.cue + lead
        prompts = {at: text.removesuffix(lead) for at, text in starts if text.endswith(cue)}
        return prompts | {last: "".join([*parts, rest])}

    def examples(self, may_split: bool = True) -> Iterator[Rendered]:
        """Without `may_split`, answers are strung together in one sequence."""
        served = list(self._served())
        first, pieces = served[0][0], self.framed(served[0][1])
        for number, (at, prompt, answer) in enumerate(served[:-1]):
            next_at, next_prompt, _ = served[number + 1]
            if kept := self._as_in_history(at, prompt, answer, next_prompt):
                between = next_prompt[len(prompt) + len(kept.body) + len(kept.end) :]
                pieces += [*self._answer_pieces(kept, at), *self.framed(between)]
                continue
            pieces += self._answer_pieces(answer, at)
            if may_split:
                yield Rendered(self._turns_training(first, at), pieces)
                first, pieces = next_at, self.framed(next_prompt)
            else:
                pieces += self.framed(self._between(at, next_at))
        last, _, answer = served[-1]
        yield Rendered(
            self._turns_training(first, last), pieces + self._answer_pieces(answer, last)
        )

    def _served(self) -> Iterator[tuple[int, str, _Answer]]:
        """Each trained answer's number, prompt and text."""
        checked, known = 0, self._prompts_in_one_rendering()
        for at in self.answers:
            try:
                prompt = known.get(at) or (self._prompt(at) if at else self._opening())
                self._require_shown(prompt, checked, at)
                answer = self._answer(at, prompt)
            except BadRow:
                is_asked = any(turn.role == "user" for turn in self.turns[:at])
                if is_asked or at == self.answers[-1]:
                    raise
                continue  # This template has no prompt for a greeting, which stays as context.
            checked = at
            yield at, prompt, answer

    def _opening(self) -> str:
        """What precedes an answer that is the first turn. No server asks for one."""
        if self.turns[0].functions:
            raise BadRow("a tool call comes before any question")
        text = self._render([{"role": "assistant", "content": WORD}], asking=False)
        return text.partition(WORD)[0]

    def _turns_training(self, first: int, last: int) -> list[Turn]:
        context = [t._replace(trained=False) if t.is_answer else t for t in self.turns[:first]]
        return [*self.definitions, *context, *self.turns[first : last + 1]]

    def _as_in_history(self, at: int, prompt: str, answer: _Answer, later: str) -> _Answer | None:
        """The answer as a later prompt has it, if that is fit to train on.

        It may lack an empty block of reasoning, and end in another token that stops generation.
        """
        if not later.startswith(prompt):
            return None
        history = later[len(prompt) :]
        for body in answer.body, self.habits.markers.without_empty_block(answer.body):
            if history.startswith(body + answer.end):
                return _Answer(body, answer.end)
            if history.startswith(body) and (end := self.template.stop.match(history, len(body))):
                return _Answer(body, end[0])
        return None

    def _between(self, at: int, next_at: int) -> str:
        """The text from one answer's end token to the start of the next answer."""
        marked = list(self.messages[:next_at])
        marked[at] = {"role": "assistant", "content": WORD}
        after = self._render(marked, asking=True).partition(WORD)[2]
        end = self.habits.special.match(after) if self.form.closing else None
        return after[end.end() :] if end else after

    def _answer(self, at: int, prompt: str) -> _Answer:
        form, markers, message = self.form, self.habits.markers, self.messages[at]
        plain_end = form.closing or self.habits.end
        text = self._plain_text(at)
        if text is not None and prompt.endswith(form.cue):
            return _Answer(form.lead + text, plain_end)
        content, is_open = message["content"], markers.are_open(prompt)
        if at == 0:
            return _Answer(content if text is None else text, plain_end)
        if content.startswith(THINK) and THINK_END not in content:  # begun, for the model to go on
            return _Answer(content.removeprefix(THINK).lstrip() if is_open else content, plain_end)

        reasoning, content = inline_reasoning(content) or ("", content)
        reasoning = (message.get("reasoning_content") or reasoning).strip()
        bare = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
        bare["content"] = content
        if markers.are_closed(prompt):  # Thinking is turned off.
            return self._written(at, prompt, bare)
        if reasoning:
            fields = dict.fromkeys(REASONING_FIELDS, reasoning)
            # Where the prompt has opened the block, the answer's text must not open another.
            written = self._written(at, prompt, bare | fields if is_open else message)
            if written.body.count(reasoning) > content.count(reasoning):
                return written
        body, end = self._written(at, prompt, bare if reasoning or is_open else message)
        if reasoning:
            opening = "" if is_open else markers.opening
            body = opening + reasoning + markers.closing + markers.without_empty_block(body)
        return _Answer(body, end)

    def _written(self, at: int, prompt: str, message: Message) -> _Answer:
        """What the template writes for an answer that is the last turn."""
        before = self.messages[:at]
        whole = self._render([*before, message], asking=False)
        if whole.startswith(prompt):
            text = whole[len(prompt) :]
        else:  # The two are aligned at the end of the turn before.
            before[-1] = before[-1] | {"content": before[-1]["content"].rstrip() + WORD}
            cue = self._render(before, asking=True).rpartition(WORD)[2]
            answered = self._render([*before, message], asking=False).rpartition(WORD)[2]
            text = self.habits.continuation(cue, answered)
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if any(text.count(name) < names.count(name) for name in names):
            raise BadRow("the chat template leaves out a tool call")
        closing = self.form.closing
        if names and not (closing and closing in text[-len(self.form.tail) :]):
            closing = self.habits.call_closing(self.kwargs, self.tools) or closing
        body, found, _ = text.rpartition(closing) if closing else ("", "", "")
        if found:
            return _Answer(body, closing)
        return _Answer(text.removesuffix(self.form.tail), self.habits.end)

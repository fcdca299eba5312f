"""Applying any Jinja chat template, so that each answer is trained after its inference prompt.

The prompt is the template's rendering of the earlier turns, with the generation prompt. The answer
follows, with its reasoning and its end token. Answers share one example as long as each prompt
extends the text before it. A template that rewrites earlier turns, as Qwen3's drops old reasoning,
makes several examples of one chat.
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
from stoker.data.examples.probes import WORD, ChatMessage, Kwargs, behaviour_of, long_chat
from stoker.data.examples.template_inputs import (
    NONCHARACTERS,
    REASONING_FIELDS,
    THINK,
    THINK_END,
    as_message,
    inline_reasoning,
    normalise_call_ids,
    reasoning_of,
    split_spellings,
)
from stoker.data.examples.turns import Turn
from stoker.data.tokenizer.base import Tokenizer, any_of
from stoker.errors import StokerError
from stoker.i18n import Message

_ANSWER_MARK = "zQanswerQz"


class _Answer(NamedTuple):
    body: str
    end: str


class ChatTemplate(Template):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        try:
            self.behaviour = behaviour_of(tokenizer)
            self.behaviour.form()
        except BadRow as error:
            raise StokerError(
                "The tokenizer's chat template cannot be used: {error}.", error=error
            ) from None
        self._prefixes: dict[str, str | None] = {}

    @classmethod
    def if_usable(cls, tokenizer: Tokenizer) -> "ChatTemplate | None":
        """Returns None if the tokenizer has no working template. Text and pairs need none."""
        try:
            return cls(tokenizer) if tokenizer.chat_template else None
        except StokerError:
            return None

    @property
    def full_source(self) -> str:  # type: ignore[override]
        return self.behaviour.full_source

    def needs_full_source(self, turns: Sequence[Turn]) -> bool:
        behaviour = self.behaviour
        return (
            behaviour.plain_source is not behaviour.original_source
            or any(turn.functions for turn in turns)
            or (turns[0].role == "system" and not behaviour.shows_system)
        )

    def is_templated(self, turns: Sequence[Turn]) -> bool:
        is_one_question = turns[0].role == "user" and all(turn.is_answer for turn in turns[1:2])
        return is_one_question and len(turns) <= 2 and self.behaviour.wrote_prompt(turns[0].content)

    def thinking_switch(self) -> str | None:
        return self.behaviour.thinking_switch

    def _end_tokens(self) -> Sequence[str]:
        return self.behaviour.end_tokens

    @cached_property
    def stop(self) -> re.Pattern[str]:
        """Matches a token that stops generation."""
        return any_of(self.stop_tokens)

    def without_start_and_end(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        start = self.behaviour.start if self.behaviour.writes_start_once else ""
        return self._stripped(turns, start)

    def examples(self, turns: Sequence[Turn]) -> list[Rendered]:
        if self.is_templated(turns):
            return [Rendered(turns, self.templated_pieces(turns))]
        return list(_Chat(self, turns).examples())

    def pieces(self, turns: Sequence[Turn]) -> list[Piece]:
        if self.is_templated(turns):
            return self.templated_pieces(turns)
        chat = _Chat(self, turns)
        if not turns[-1].is_answer:
            return chat.as_pieces(chat.next_prompt())
        return next(chat.examples(may_split=False)).pieces

    def templated_pieces(self, turns: Sequence[Turn]) -> list[Piece]:
        """Keeps an already templated pair as it is, but with one start and one end token."""
        behaviour = self.behaviour
        pieces = [Piece(behaviour.with_one_start(turns[0].content), "frame")]
        for answer in turns[1:]:
            terminator = behaviour.form().terminator or behaviour.end
            body = answer.content.rstrip().removesuffix(terminator)
            body = answer.content if body == answer.content.rstrip() else body
            body = without_endings(body, self.stop_tokens)
            ending = Piece(body, "target_frame"), Piece(terminator, "target_frame")
            pieces += with_loss_if(answer.trained, ending)
        return pieces

    def prefix_in_history(self, has_system: bool, has_tools: bool, kwargs: Kwargs) -> str | None:
        """Returns what the template puts between the generation prompt and an earlier answer.

        Returns None if the template rewrites the earlier turns of such chats.
        """
        key = json.dumps([has_system, has_tools, kwargs])
        if key not in self._prefixes:
            self._prefixes[key] = None  # Rendering the probe calls this method again.
            with contextlib.suppress(BadRow):
                probe = long_chat(has_system, has_tools, kwargs)
                first, *others = _Chat(self, probe).examples()
                answer = next(piece.text for piece in first.pieces if piece.kind == "target_frame")
                self._prefixes[key] = None if others else answer.partition(WORD)[0]
        return self._prefixes[key]


class _Chat:
    """Renders one conversation. Turns are indexed without the one that defines the tools."""

    def __init__(self, template: ChatTemplate, turns: Sequence[Turn]) -> None:
        self.template, self.behaviour = template, template.behaviour
        turns = template.without_start_and_end(turns)
        is_adapted = template.needs_full_source(turns)
        self.source = self.behaviour.full_source if is_adapted else self.behaviour.plain_source
        self.definitions = [turn for turn in turns if turn.role == "tools"]
        self.turns = [turn for turn in turns if turn.role != "tools"]
        if not self.turns:
            raise BadRow(Message("there is no message"))
        self.kwargs = turns[-1].template_kwargs
        self.form = self.behaviour.form(self.kwargs)
        self.tools = self.definitions[0].functions if self.definitions else None
        self.messages = [as_message(turn) for turn in self.turns]
        self.has_tools = any(turn.functions for turn in turns)
        if self.has_tools and not self.behaviour.takes_any_call_id:
            normalise_call_ids(self.messages)
        self.splitter = ""
        self._keep_spellings_as_text(turns)
        earlier = [index for index, turn in enumerate(self.turns[:-1]) if turn.is_target]
        self.answers = [*earlier, len(self.turns) - 1]  # the indices of the answers to render

    def _keep_spellings_as_text(self, turns: Sequence[Turn]) -> None:
        """Puts a noncharacter inside each special token that the row's text spells.

        `as_pieces` splits the text there, so the spelling is never read as the token.
        """
        texts = [turn.content for turn in turns]
        texts += [json.dumps(t[2:], ensure_ascii=False) for t in turns if t.extra or not t.is_plain]
        text, spellings = "\n".join(texts), self.template.tokenizer.spelled_as_text
        if not spellings.search(text):
            return
        self.splitter = next((mark for mark in NONCHARACTERS if mark not in text), "")
        if not self.splitter:
            raise BadRow(Message("the text is full of Unicode noncharacters"))
        self.messages = [
            split_spellings(message, spellings, self.splitter) | {"role": message["role"]}
            for message in self.messages
        ]
        self.tools = split_spellings(self.tools, spellings, self.splitter)

    def _render(self, messages: Sequence[ChatMessage], add_generation_prompt: bool) -> str:
        return self.behaviour.render(
            self.source, messages, add_generation_prompt, self.tools, self.kwargs
        )

    def as_pieces(self, text: str, has_loss: bool = False) -> list[Piece]:
        parts = text.split(self.splitter) if self.splitter else [text]
        return [Piece(part, "target_frame" if has_loss else "frame") for part in parts]

    def _answer_pieces(self, answer: _Answer, index: int) -> list[Piece]:
        has_loss = self.turns[index].trained
        return self.as_pieces(answer.body, has_loss) + self.as_pieces(answer.end, has_loss)

    def _prompt(self, index: int) -> str:
        """Returns the text before the answer at `index`."""
        if index:
            return self._render(self.messages[:index], add_generation_prompt=True)
        # An answer that opens the chat has no generation prompt.
        if self.turns[0].functions:
            raise BadRow(Message("a tool call comes before any question"))
        text = self._render([{"role": "assistant", "content": WORD}], add_generation_prompt=False)
        return text.partition(WORD)[0]

    def next_prompt(self) -> str:
        """Returns the prompt for an answer to the last turn."""
        prompt = self._prompt(len(self.turns))
        self._require_shown(prompt, 0, len(self.turns))
        return prompt

    def _require_shown(self, prompt: str, start: int, end: int) -> None:
        """Refuses the row if the prompt lacks any of the messages from `start` to `end`."""
        for index in range(start, end):
            message = self.messages[index]
            text = message["content"].strip()
            if message["role"] == "assistant" or text in prompt:
                continue
            if json.dumps(text, ensure_ascii=False)[1:-1] in prompt:
                continue
            # The template may have rewritten the text, so look for a probe word in its place.
            marked = self.messages[:end]
            marked[index] = message | {"content": WORD}
            if WORD not in self._render(marked, add_generation_prompt=True):
                role = message["role"]
                raise BadRow(
                    Message("the chat template leaves out a turn of role {role!r}", role=role)
                )

    def _plain_text(self, index: int) -> str | None:
        """Predicts an answer's text without rendering it, or returns None if that is not safe."""
        text = self.messages[index]["content"]
        if not self.turns[index].is_plain or inline_reasoning(text) or text.startswith(THINK):
            return None
        if text == text.strip() or self.form.trims is False:
            return text
        return text.strip() if self.form.trims else None

    def _prompts_in_one_rendering(self) -> dict[int, str]:
        """Maps answers' indices to their prompts, from a single rendering.

        This is a fast path. Under most templates the last prompt contains all the earlier ones, and
        a mark before each answer finds them. Prompts that are missing here are rendered one by one.
        """
        *earlier, last = self.answers
        texts = {index: text for index in earlier if index and (text := self._plain_text(index))}
        if not texts or any(reasoning_of(turn) for turn in self.turns if turn.is_answer):
            return {}
        has_system = self.turns[0].role == "system"
        prefix = self.template.prefix_in_history(has_system, self.has_tools, self.kwargs)
        if prefix is None:
            return {}
        marked = list(self.messages[:last])
        for index, text in texts.items():
            marked[index] = marked[index] | {"content": _ANSWER_MARK + text}
        *parts, rest = self._render(marked, add_generation_prompt=True).split(_ANSWER_MARK)
        if len(parts) != len(texts) or not rest.endswith(self.form.generation_prompt):
            return {}
        starts = zip(texts, itertools.accumulate(parts), strict=True)
        generation_prompt = self.form.generation_prompt + prefix
        prompts = {
            index: text.removesuffix(prefix)
            for index, text in starts
            if text.endswith(generation_prompt)
        }
        return prompts | {last: "".join([*parts, rest])}

    def examples(self, may_split: bool = True) -> Iterator[Rendered]:
        """Yields the chat's examples. Without `may_split`, all answers go in one sequence."""
        exchanges = list(self._prompts_and_answers())
        first, pieces = exchanges[0][0], self.as_pieces(exchanges[0][1])
        for number, (index, prompt, answer) in enumerate(exchanges[:-1]):
            next_index, next_prompt, _ = exchanges[number + 1]
            if kept := self._as_in_history(index, prompt, answer, next_prompt):
                between = next_prompt[len(prompt) + len(kept.body) + len(kept.end) :]
                pieces += [*self._answer_pieces(kept, index), *self.as_pieces(between)]
                continue
            pieces += self._answer_pieces(answer, index)
            if may_split:
                yield Rendered(self._turns_training(first, index), pieces)
                first, pieces = next_index, self.as_pieces(next_prompt)
            else:
                pieces += self.as_pieces(self._between(index, next_index))
        last, _, answer = exchanges[-1]
        pieces += self._answer_pieces(answer, last)
        yield Rendered(self._turns_training(first, last), pieces)

    def _prompts_and_answers(self) -> Iterator[tuple[int, str, _Answer]]:
        """Yields each trained answer's index, prompt and text."""
        checked, known = 0, self._prompts_in_one_rendering()
        for index in self.answers:
            try:
                prompt = known.get(index) or self._prompt(index)
                self._require_shown(prompt, checked, index)
                answer = self._answer(index, prompt)
            except BadRow:
                is_asked = any(turn.role == "user" for turn in self.turns[:index])
                if is_asked or index == self.answers[-1]:
                    raise
                continue  # This template has no prompt for a greeting, which stays as context.
            checked = index
            yield index, prompt, answer

    def _turns_training(self, first: int, last: int) -> list[Turn]:
        """Returns the turns up to `last`, with only the answers from `first` on trained."""
        context = [t._replace(trained=False) if t.is_answer else t for t in self.turns[:first]]
        return [*self.definitions, *context, *self.turns[first : last + 1]]

    def _as_in_history(
        self, index: int, prompt: str, answer: _Answer, later: str
    ) -> _Answer | None:
        """Returns the answer as the `later` prompt has it, or None if the template rewrote it.

        Two changes are allowed: an empty block of reasoning is dropped, or the stop token differs.
        """
        if not later.startswith(prompt):
            return None
        history = later[len(prompt) :]
        for body in answer.body, self.behaviour.markers.without_empty_block(answer.body):
            if history.startswith(body + answer.end):
                return _Answer(body, answer.end)
            if history.startswith(body) and (end := self.template.stop.match(history, len(body))):
                return _Answer(body, end[0])
        return None

    def _between(self, index: int, next_index: int) -> str:
        """Returns the text from one answer's end token to the start of the next answer."""
        marked = list(self.messages[:next_index])
        marked[index] = {"role": "assistant", "content": WORD}
        after = self._render(marked, add_generation_prompt=True).partition(WORD)[2]
        end = self.behaviour.special.match(after) if self.form.terminator else None
        return after[end.end() :] if end else after

    def _answer(self, index: int, prompt: str) -> _Answer:
        """Returns what the model should generate after `prompt`, reasoning included."""
        form, markers, message = self.form, self.behaviour.markers, self.messages[index]
        plain_end = form.terminator or self.behaviour.end
        text = self._plain_text(index)
        if text is not None and prompt.endswith(form.generation_prompt):
            return _Answer(form.prefix + text, plain_end)
        content, is_open = message["content"], markers.are_open(prompt)
        if index == 0:
            return _Answer(content if text is None else text, plain_end)
        if content.startswith(THINK) and THINK_END not in content:  # unfinished reasoning
            return _Answer(content.removeprefix(THINK).lstrip() if is_open else content, plain_end)

        reasoning, content = inline_reasoning(content) or ("", content)
        reasoning = (message.get("reasoning_content") or reasoning).strip()
        bare = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
        bare["content"] = content
        if markers.are_closed(prompt):  # Thinking is turned off.
            return self._render_answer(index, prompt, bare)
        if reasoning:
            fields = dict.fromkeys(REASONING_FIELDS, reasoning)
            # Where the prompt has opened the block, the answer's text must not open another.
            written = self._render_answer(index, prompt, bare | fields if is_open else message)
            if written.body.count(reasoning) > content.count(reasoning):
                return written
        body, end = self._render_answer(index, prompt, bare if reasoning or is_open else message)
        if reasoning:
            opening = "" if is_open else markers.opening
            body = opening + reasoning + markers.closing + markers.without_empty_block(body)
        return _Answer(body, end)

    def _render_answer(self, index: int, prompt: str, message: ChatMessage) -> _Answer:
        """Renders the answer as the last turn, and returns the text after the prompt."""
        before = self.messages[:index]
        whole = self._render([*before, message], add_generation_prompt=False)
        if whole.startswith(prompt):
            text = whole[len(prompt) :]
        else:  # The earlier turns were rewritten, so compare only what follows the last of them.
            before[-1] = before[-1] | {"content": before[-1]["content"].rstrip() + WORD}
            generation_prompt = self._render(before, add_generation_prompt=True).rpartition(WORD)[2]
            whole = self._render([*before, message], add_generation_prompt=False)
            text = self.behaviour.continuation(generation_prompt, whole.rpartition(WORD)[2])
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if any(text.count(name) < names.count(name) for name in names):
            raise BadRow(Message("the chat template leaves out a tool call"))
        terminator = self.form.terminator
        if names and not (terminator and terminator in text[-len(self.form.suffix) :]):
            terminator = self.behaviour.call_terminator(self.kwargs, self.tools) or terminator
        body, has_terminator, _ = text.rpartition(terminator) if terminator else ("", "", "")
        if has_terminator:
            return _Answer(body, terminator)
        return _Answer(text.removesuffix(self.form.suffix), self.behaviour.end)

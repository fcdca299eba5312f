"""Templates and truncation under `data.reader_version` 1 and 2, which stored runs resume with.

These versions render a whole chat once, and truncate tokens where version 3 truncates text. Nothing
here may change the tokens that it gives.
"""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from stoker.data.column_template import BadRow
from stoker.data.examples import default_templates as adapters
from stoker.data.examples.default_templates import default_chat_template
from stoker.data.examples.encoding import (
    MAX_CHARS_PER_TOKEN,
    Encoded,
    Encoder,
    Segment,
    common_limit,
    join_segments,
)
from stoker.data.examples.pieces import Piece, Template, with_loss_if
from stoker.data.examples.probes import TEMPLATE_DATE
from stoker.data.examples.template_inputs import NONCHARACTERS, split_spellings
from stoker.data.examples.templates import PairTemplate
from stoker.data.examples.turns import Turn
from stoker.data.tokenizer.base import Tokenizer, any_of
from stoker.errors import StokerError
from stoker.i18n import Message

MAX_TOKENS_PER_CHAR = 4
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class _Marks(NamedTuple):
    """Noncharacters that pass through a template, and show where users' text ended up."""

    start: str
    end: str
    splitter: str  # inside a special token's spelling, where that is to stay text
    call: str  # after the name in a turn's last tool call


# Rendering these shows how a template behaves.
_PROBE = [Turn("user", "a"), Turn("assistant", "b")]
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
_CALL_PROBE = [Turn("user", "a"), Turn("assistant", "", [_CALL])]
_PROBE_MARKS = _Marks(*NONCHARACTERS[: len(_Marks._fields)])


class Version2Encoder(Encoder):
    @classmethod
    def for_tokenizer(cls, tokenizer: Tokenizer) -> Encoder:
        is_chat = tokenizer.prompting.format == "chat"
        return cls(Version2ChatTemplate(tokenizer) if is_chat else PairTemplate(tokenizer))

    def as_context(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        return turns

    def _exchanges_to_train(
        self, turns: Sequence[Turn], max_tokens: int, too_long: str
    ) -> Sequence[Turn]:
        return self._drop_exchanges(turns, max_tokens, too_long == "cut_start")

    def _with_sources_truncated(
        self, turns: Sequence[Turn], max_tokens: int, too_long: str
    ) -> Encoded | None:
        from_start = too_long == "cut_start"
        if len(turns) > 2 and self._fits(turns, max_tokens):
            return self.encode(turns)
        chars = max_tokens * MAX_CHARS_PER_TOKEN
        if any(turn.is_target and turn.chars > chars for turn in turns):
            return None
        kept = slice(-chars, None) if from_start else slice(chars)
        pieces = self.template.pieces([turn.clipped(kept) for turn in turns])
        segments = list(self._segments(pieces, sources_apart=True))
        (ids,) = self._ids([segments])
        sources = [index for index, segment in enumerate(segments) if segment.is_source]
        lengths = [len(ids[index]) for index in sources]
        room = max_tokens - sum(map(len, ids)) + sum(lengths)
        if room < len(sources):
            return None
        longest = common_limit(lengths, room)
        for index in sources:
            ids[index] = self._truncate_ids(ids[index], longest, from_start)
        return join_segments(segments, ids)

    def _truncate_ids(self, ids: list[int], count: int, from_start: bool) -> list[int]:
        """Truncates at a character boundary, if that costs only a few tokens."""
        if len(ids) <= count:
            return ids
        for size in range(count, max(count - MAX_TOKENS_PER_CHAR, 0), -1):
            kept = ids[-size:] if from_start else ids[:size]
            text = self.tokenizer.decode(kept)
            if (text[:1] if from_start else text[-1:]) != "\N{REPLACEMENT CHARACTER}":
                break
        return kept


class Version1Encoder(Version2Encoder):
    """Tokenises an answer as if it followed a special token, and keeps all white space."""

    def _encode_after_text(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer.encode_inner(texts)

    def _without_swallowed_space(self, segments: list[Segment]) -> list[Segment]:
        return segments


class Version2ChatTemplate(Template):
    """Any Jinja chat template. Marks around each turn's text locate it in the output.

    A template writes a turn with tool calls in its own way. Such a turn is whatever stands
    between the generation prompt and the first end token after its last call.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        original = tokenizer.chat_template or default_chat_template(tokenizer)
        self.full_source = _with_tools(original)
        self._original, self._full = map(_with_fixed_date, (original, self.full_source))
        self._generation_prompts: dict[tuple[str, str], str] = {}
        self._unit = re.compile(f"({self.special.pattern[1:-1]}|.)", re.DOTALL)
        try:
            self.pieces(_PROBE)
        except BadRow as error:
            raise StokerError(
                "The tokenizer's chat template cannot be used: {error}.", error=error
            ) from None

    def pieces(self, turns: Sequence[Turn]) -> list[Piece]:
        marks = _unused_marks(turns)
        parts = self._render(turns, marks).split(marks.end)
        if len(parts) != 1 + sum(not turn.functions for turn in turns):
            raise BadRow(Message("the chat template leaves out or repeats one of the turns"))
        pieces: list[Piece] = []
        rest = parts.pop(0)  # the output that is not yet in `pieces`, up to the next end mark
        for number, turn in enumerate(turns):
            if turn.role == "tools":
                continue
            frame, opened, text = rest.partition(marks.start)
            if not turn.is_answer:
                pieces += [Piece(frame, "frame"), Piece(text, "source")]
                rest = parts.pop(0)
                continue
            # Text after the generation prompt counts in the loss, such as reasoning.
            generation_prompt = self._shared_start(
                self._generation_prompt(turns[: number + 1], marks, frame), frame
            )
            prefix = frame[len(generation_prompt) :]
            if turn.functions:
                if (last_call := prefix.find(marks.call)) < 0:
                    raise BadRow(Message("the chat template leaves out a tool call"))
                terminator = (
                    self._end_of_call.search(prefix, last_call) if generation_prompt else None
                )
                if not terminator:
                    raise BadRow(
                        Message("it is not clear where the chat template puts a tool call")
                    )
                answer = [Piece(prefix[: terminator.end()], "target_frame")]
                rest = rest[len(generation_prompt) + terminator.end() :]
                if self._leaves_answers_open:
                    end, rest = self._split_end(rest)
                    answer.append(end)
            else:
                end, rest = self._split_end(parts.pop(0))
                prefix_piece = Piece(prefix, "target_frame" if opened else "target")
                answer = [prefix_piece, Piece(text, "target"), end]
            pieces += [Piece(generation_prompt, "frame"), *with_loss_if(turn.trained, answer)]
        if not turns[-1].is_answer:
            pieces.append(Piece(rest, "frame"))
        return [
            Piece(part, kind)
            for text, kind in pieces
            for part in text.replace(marks.call, "").split(marks.splitter)
        ]

    def _shared_start(self, generation_prompt: str, frame: str) -> str:
        """Compares whole special tokens, so that `<think>` and `<tool_call>` do not share `<t`."""
        if frame.startswith(generation_prompt):
            return generation_prompt
        units = [self._unit.findall(text) for text in (generation_prompt, frame)]
        return "".join(os.path.commonprefix(units))  # noqa: RUF071

    def _split_end(self, frame: str) -> tuple[Piece, str]:
        """Splits off the token that closes an answer. One is added if the template writes none."""
        match = self.special.search(frame)
        if match and not frame[: match.start()].strip():
            return Piece(frame[: match.end()], "target_frame"), frame[match.end() :]
        return Piece(self.tokenizer.end_token, "target_frame"), frame

    @cached_property
    def _end_of_call(self) -> re.Pattern[str]:
        """Some templates close a call with another token than an answer, as `<|eom_id|>`."""
        last = self.special.findall(self._render(_CALL_PROBE, _PROBE_MARKS))[-1:]
        # Others close the last answer with another token than those before it.
        pieces = self.pieces(_PROBE * 2)
        ends = [end.text.strip() for text, end in itertools.pairwise(pieces) if text.text == "b"]
        return any_of([*last, *ends, self.tokenizer.end_token])

    @cached_property
    def _leaves_answers_open(self) -> bool:
        """Tells whether no token ends an answer. GLM stops by starting the next turn."""
        after_answer = self._render(_PROBE, _PROBE_MARKS).rpartition(_PROBE_MARKS.end)[2]
        return not self.special.search(after_answer)

    def _generation_prompt(self, turns: Sequence[Turn], marks: _Marks, frame: str) -> str:
        """Returns what the template writes to ask for the last turn."""
        *before, answer = turns
        if all(turn.role == "tools" for turn in before):
            return "" if answer.functions else frame
        last = before[-1] = Turn("assistant", "b") if before[-1].functions else before[-1]
        kind = last.role, last.content[len(last.content.rstrip()) :]
        # What follows a system prompt or a tool's result may depend on the row.
        if kind not in self._generation_prompts or last.role in ("system", "tool"):
            tail = self._render(before, marks, add_generation_prompt=True).rpartition(marks.end)[2]
            self._generation_prompts[kind] = self._split_end(tail)[1] if last.is_answer else tail
        return self._generation_prompts[kind]

    def _render(
        self, turns: Sequence[Turn], marks: _Marks, add_generation_prompt: bool = False
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        tools = [
            self._keep_spellings_as_text(t.functions, marks) for t in turns if t.role == "tools"
        ]
        # Both sources write a plain chat alike, and the original is faster.
        source = self._original if all(turn.is_plain for turn in turns) else self._full
        try:
            (text,), _ = render_jinja_template(
                [[self._message(turn, marks) for turn in turns if turn.role != "tools"]],
                tools=tools[0] if tools else None,
                chat_template=source,
                add_generation_prompt=add_generation_prompt or not turns[-1].is_answer,
                bos_token=self.tokenizer.start_token or "",
                eos_token=self.tokenizer.end_token,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(Message("the chat template refuses it ({error})", error=error)) from None
        return text

    def _message(self, turn: Turn, marks: _Marks) -> dict[str, Any]:
        fields: dict[str, Any] = dict(turn.extra)
        if turn.reasoning:
            fields |= dict.fromkeys(("reasoning_content", "thinking"), turn.reasoning)
        if turn.functions:
            *calls, last = turn.functions
            marked = last["function"] | {"name": last["function"]["name"] + marks.call}
            fields["tool_calls"] = [*calls, {**last, "function": marked}]
            fields["content"] = turn.content
        fields = self._keep_spellings_as_text(fields, marks)
        return {"role": turn.role, "content": _marked(turn.content, marks), **fields}

    def _keep_spellings_as_text(self, value: Any, marks: _Marks) -> Any:
        """Protects users' text that will be in a frame, where special tokens are parsed."""
        return split_spellings(value, self.tokenizer.spelled_as_text, marks.splitter)

    def _end_tokens(self) -> Sequence[str]:
        ends = [self.pieces(_PROBE)[-1].text.strip()]
        with contextlib.suppress(BadRow):  # Not every template can write a call.
            ends += self.special.findall(self.pieces(_CALL_PROBE)[-1].text)[-1:]
        return ends


def _with_tools(template: str) -> str:
    front = "" if re.search(r"\btools\b", template) else adapters.DEFINITIONS
    front += "" if "tool_calls" in template else adapters.CALLS_AND_REASONING
    return adapters.prepend(front, template)


def _with_fixed_date(source: str) -> str:
    return _TODAY.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), source)


def _unused_marks(turns: Sequence[Turn]) -> _Marks:
    texts = [turn.content for turn in turns]
    texts += [json.dumps(t, ensure_ascii=False) for t in turns if t.extra or not t.is_plain]
    unused = (mark for mark in NONCHARACTERS if not any(mark in text for text in texts))
    if len(marks := list(itertools.islice(unused, len(_Marks._fields)))) < len(_Marks._fields):
        raise BadRow(Message("the text is full of Unicode noncharacters"))
    return _Marks(*marks)


def _marked(content: str, marks: _Marks) -> str:
    """The marks go inside any leading and trailing white space, which many templates trim."""
    start = len(content) - len(content.lstrip())
    end = max(len(content.rstrip()), start)
    return content[:start] + marks.start + content[start:end] + marks.end + content[end:]

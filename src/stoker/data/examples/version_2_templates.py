"""Templates and truncation under `data.reader_version` 1 and 2, which stored runs resume with.

These versions render a whole chat once, and cut tokens where version 3 cuts text. Nothing here may
change the tokens that it gives.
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
from stoker.data.examples.encoding import Encoded, Encoder, joined
from stoker.data.examples.pieces import Piece, Template, with_loss_if
from stoker.data.examples.probes import TEMPLATE_DATE
from stoker.data.examples.shortening import MOST_CHARS_A_TOKEN, level
from stoker.data.examples.template_messages import NONCHARACTERS, split_spellings
from stoker.data.examples.templates import PairTemplate
from stoker.data.examples.turns import Turn
from stoker.data.tokenizer.base import Tokenizer, any_of
from stoker.errors import StokerError

MOST_TOKENS_A_CHARACTER = 4
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class _Marks(NamedTuple):
    """Noncharacters that pass through a template, and show where users' text ended up."""

    start: str
    end: str
    splitter: str  # inside a special token's spelling, where that is to stay text
    call: str  # after the name in a turn's last tool call


# What a template makes of these shows its habits.
_PROBE = [Turn("user", "a"), Turn("assistant", "b")]
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
_CALL_PROBE = [Turn("user", "a"), Turn("assistant", "", [_CALL])]
_PROBE_MARKS = _Marks(*NONCHARACTERS[: len(_Marks._fields)])


class Version2Encoder(Encoder):
    def __init__(self, tokenizer: Tokenizer, is_version_1: bool) -> None:
        is_chat = tokenizer.prompting.format == "chat"
        template = Version2ChatTemplate if is_chat else PairTemplate
        super().__init__(template(tokenizer))
        self.is_version_1 = is_version_1

    def as_context(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        return turns

    def _exchanges_to_train(self, turns: Sequence[Turn], most: int, cut: str) -> Sequence[Turn]:
        return self._fewer_exchanges(turns, most, cut == "cut_start")

    def _with_sources_cut(self, turns: Sequence[Turn], most: int, cut: str) -> Encoded | None:
        cut_start = cut == "cut_start"
        if len(turns) > 2 and self._fits(turns, most):
            return self.encode(turns)
        chars = most * MOST_CHARS_A_TOKEN
        if any(turn.is_target and turn.chars > chars for turn in turns):
            return None
        kept = slice(-chars, None) if cut_start else slice(chars)
        pieces = self.template.pieces([turn.clipped(kept) for turn in turns])
        runs = list(self._runs(pieces, sources_apart=True))
        (ids,) = self._ids([runs])
        sources = [index for index, run in enumerate(runs) if run.is_source]
        lengths = [len(ids[index]) for index in sources]
        room = most - sum(map(len, ids)) + sum(lengths)
        if room < len(sources):
            return None
        longest = level(lengths, room)
        for index in sources:
            ids[index] = self._cut(ids[index], longest, cut_start)
        return joined(runs, ids)

    def _cut(self, ids: list[int], count: int, cut_start: bool) -> list[int]:
        """Truncates at a character boundary, if that costs only a few tokens."""
        if len(ids) <= count:
            return ids
        for size in range(count, max(count - MOST_TOKENS_A_CHARACTER, 0), -1):
            kept = ids[-size:] if cut_start else ids[:size]
            edge = (
                self.tokenizer.decode(kept)[:1] if cut_start else self.tokenizer.decode(kept)[-1:]
            )
            if edge != "\N{REPLACEMENT CHARACTER}":
                break
        return kept


class Version2ChatTemplate(Template):
    """Any Jinja chat template. Marks around each turn's text locate it in the output.

    A template writes a turn with tool calls in its own way. Such a turn is whatever stands
    between the generation prompt and the first closing token after its last call.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        own = tokenizer.chat_template or default_chat_template(tokenizer)
        self.full_source = _with_tools(own)
        self._own, self._full = map(_with_fixed_date, (own, self.full_source))
        self._cues: dict[tuple[str, str], str] = {}
        self._unit = re.compile(f"({self.special.pattern[1:-1]}|.)", re.DOTALL)
        try:
            self.pieces(_PROBE)
        except BadRow as error:
            raise StokerError(f"The tokenizer's chat template cannot be used: {error}.") from None

    def pieces(self, turns: Sequence[Turn]) -> list[Piece]:
        marks = _unused_marks(turns)
        parts = self._render(turns, marks).split(marks.end)
        if len(parts) != 1 + sum(not turn.functions for turn in turns):
            raise BadRow("the chat template leaves out or repeats one of the turns")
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
            cue = self._shared_start(self._cue(turns[: number + 1], marks, frame), frame)
            lead = frame[len(cue) :]
            if turn.functions:
                if (last_call := lead.find(marks.call)) < 0:
                    raise BadRow("the chat template leaves out a tool call")
                if not (cue and (closing := self._end_of_call.search(lead, last_call))):
                    raise BadRow("it is not clear where the chat template puts a tool call")
                answer = [Piece(lead[: closing.end()], "target_frame")]
                rest = rest[len(cue) + closing.end() :]
                if self._leaves_answers_open:
                    end, rest = self._split_end(rest)
                    answer.append(end)
            else:
                end, rest = self._split_end(parts.pop(0))
                lead_piece = Piece(lead, "target_frame" if opened else "target")
                answer = [lead_piece, Piece(text, "target"), end]
            pieces += [Piece(cue, "frame"), *with_loss_if(turn.trained, answer)]
        if not turns[-1].is_answer:
            pieces.append(Piece(rest, "frame"))
        return [
            Piece(part, kind)
            for text, kind in pieces
            for part in text.replace(marks.call, "").split(marks.splitter)
        ]

    def _shared_start(self, cue: str, frame: str) -> str:
        """In whole special tokens: `<think>` and `<tool_call>` do not share `<t`."""
        if frame.startswith(cue):
            return cue
        units = [self._unit.findall(text) for text in (cue, frame)]
        return "".join(os.path.commonprefix(units))  # noqa: RUF071

    def _split_end(self, frame: str) -> tuple[Piece, str]:
        """The token that closes an answer, and the rest. An answer must have one to stop at."""
        found = self.special.search(frame)
        if found and not frame[: found.start()].strip():
            return Piece(frame[: found.end()], "target_frame"), frame[found.end() :]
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
        """As GLM's does, where the model stops by opening the next turn."""
        after_answer = self._render(_PROBE, _PROBE_MARKS).rpartition(_PROBE_MARKS.end)[2]
        return not self.special.search(after_answer)

    def _cue(self, turns: Sequence[Turn], marks: _Marks, frame: str) -> str:
        """The generation prompt: what the template writes to ask for the last turn."""
        *before, answer = turns
        if all(turn.role == "tools" for turn in before):
            return "" if answer.functions else frame
        last = before[-1] = Turn("assistant", "b") if before[-1].functions else before[-1]
        kind = last.role, last.content[len(last.content.rstrip()) :]
        # What follows a system prompt or a tool's result may depend on the row.
        if kind not in self._cues or last.role in ("system", "tool"):
            tail = self._render(before, marks, asking=True).rpartition(marks.end)[2]
            self._cues[kind] = self._split_end(tail)[1] if last.is_answer else tail
        return self._cues[kind]

    def _render(self, turns: Sequence[Turn], marks: _Marks, asking: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        tools = [self._inert(t.functions, marks) for t in turns if t.role == "tools"]
        try:
            (text,), _ = render_jinja_template(
                [[self._message(turn, marks) for turn in turns if turn.role != "tools"]],
                tools=tools[0] if tools else None,
                # The two write a plain chat alike, and the shorter is faster.
                chat_template=self._own if all(turn.is_plain for turn in turns) else self._full,
                add_generation_prompt=asking or not turns[-1].is_answer,
                bos_token=self.tokenizer.start_token or "",
                eos_token=self.tokenizer.end_token,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the chat template refuses it ({error})") from None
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
        content = _marked(turn.content, marks)
        return {"role": turn.role, "content": content, **self._inert(fields, marks)}

    def _inert(self, value: Any, marks: _Marks) -> Any:
        """Users' text that will be part of the frame, where special tokens are parsed."""
        return split_spellings(value, self.tokenizer.spelled_as_text, marks.splitter)

    def _end_tokens(self) -> Sequence[str]:
        ends = [self.pieces(_PROBE)[-1].text.strip()]
        with contextlib.suppress(BadRow):  # Not every template can write a call.
            ends += self.special.findall(self.pieces(_CALL_PROBE)[-1].text)[-1:]
        return ends


def _with_tools(template: str) -> str:
    front = "" if re.search(r"\btools\b", template) else adapters.DEFINITIONS
    front += "" if "tool_calls" in template else adapters.CALLS_AND_REASONING
    return adapters.in_front(front, template)


def _with_fixed_date(source: str) -> str:
    return _TODAY.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), source)


def _unused_marks(turns: Sequence[Turn]) -> _Marks:
    texts = [turn.content for turn in turns]
    texts += [json.dumps(t, ensure_ascii=False) for t in turns if t.extra or not t.is_plain]
    unused = (mark for mark in NONCHARACTERS if not any(mark in text for text in texts))
    if len(marks := list(itertools.islice(unused, len(_Marks._fields)))) < len(_Marks._fields):
        raise BadRow("the text is full of Unicode noncharacters")
    return _Marks(*marks)


def _marked(content: str, marks: _Marks) -> str:
    """The marks go inside any leading and trailing white space, which many templates trim."""
    start = len(content) - len(content.lstrip())
    end = max(len(content.rstrip()), start)
    return content[:start] + marks.start + content[start:end] + marks.end + content[end:]

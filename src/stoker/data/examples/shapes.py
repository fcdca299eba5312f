"""The shapes of fine-tuning data: which columns a row has, and the turns that they make."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stoker.config.settings import DataSettings
from stoker.data.column_template import BadRow, ColumnTemplate, Joined, as_text
from stoker.data.examples import anthropic, transcripts, version_1, version_2
from stoker.data.examples.choice_columns import CHOICE_COLUMN, are_hidden, choices_in
from stoker.data.examples.messages import read_messages
from stoker.data.examples.template_kwargs import KWARGS_COLUMNS
from stoker.data.examples.turns import (
    Turn,
    as_flag,
    as_list,
    holds_something,
    looks_like_turns,
    read_turns,
    tools_turn,
)
from stoker.data.readers import Columns
from stoker.data.readers.base import Holds, from_json_cell
from stoker.errors import StokerError

Shape = tuple[str, ...]

CONVERSATIONS: list[Shape] = [("messages",), ("conversations",), ("conversation",)]
PAIRS: list[Shape] = [
    ("instruction", "output"),
    ("source", "target"),
    ("src_txt", "tgt_txt"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("input", "output"),
]
# These give way to a column of plain text.
MORE_PAIRS: list[Shape] = [
    ("instruction", "response"),
    ("instruction", "answer"),
    ("prompt", "generation"),
    ("question", "response"),
    ("query", "response"),
    ("query", "answer"),
    ("problem", "solution"),
    ("problem", "answer"),
    ("input", "target"),
    ("inputs", "targets"),
    ("context", "target"),
    ("content", "summary"),
    ("article", "summary"),
    ("message_1", "message_2"),
]
PREFERENCES = (
    "its rows are preference pairs, which are for `stoker dpo`. To fine-tune on the "
    "chosen ones, add --data.target chosen, and --data.source with the prompt's column"
)
CHOICES = (
    "its rows are multiple-choice questions, and the model would never see the choices. To show "
    "them, join the columns, as in --data.source '{question}\\nA. {A}\\nB. {B}' or "
    "'{question}\\n{choices}', and name the answer's column with --data.target"
)
REFUSED: dict[Shape, str] = {
    ("chosen", "rejected"): PREFERENCES,
    ("chosen_messages", "rejected_messages"): "its rows are preference pairs, which are for "
    "`stoker dpo`. To fine-tune on the chosen ones, add --data.target chosen_messages",
    **{(q, c): CHOICES for q in ("question", "query") for c in ("choices", "options")},
    ("completions", "labels"): "its rows are steps with labels, for training a reward model",
    ("input_ids",): "its rows are token ids. Give the text that they were made from",
    ("segments",): "its rows are labelled segments. Give them as messages, with a `weight` of 0 "
    "on the answers that are not to be learned",
}
# Beside a pair's source, these join it.
BEFORE_SOURCE = ("instruction", "context", "article", "passage")
AFTER_SOURCE = ("question", "input")
BESIDE_SOURCE = (*BEFORE_SOURCE, *AFTER_SOURCE)
# Where a row has a prompt and no one target, the first of these is the prompt.
PROMPTS = (
    *("prompt", "messages", "conversations", "conversation"),
    *("instruction", "question", "query", "problem", "input"),
)
CHAT_EXTRAS = ("system", "history", "system_prompt", "tools", "functions")
WANTED_FLAGS = ("label", "kto_tag")
REMEDY = "name the source and its answer with --data.source and --data.target"
# The usual columns that hold more than text.
HOLDS: dict[str, Holds] = {
    **dict.fromkeys(("messages", "conversations", "conversation", "chat"), "structure"),
    **dict.fromkeys(("chosen_messages", "rejected_messages", "history"), "structure"),
    **dict.fromkeys(("tools", "functions", "chat_template_kwargs"), "structure"),
    **dict.fromkeys(("choices", "options"), "structure"),
    **dict.fromkeys(("context", "article", "passage"), "lines"),
}
_PLACEHOLDER = re.compile("<(image|video|audio)>")


class WrongKindOfData(Exception):
    """The file is for another kind of training, so that skipping rows would not help."""


class Parsed(NamedTuple):
    turns: list[Turn]
    left: dict[str, Any]  # the row's values that are not used
    unused_fields: list[str]  # of its turns
    rejected: Sequence[Turn] = ()  # the other conversation of a preference pair
    columns: Mapping[str, Any] = {}  # what a reward function is told beside a prompt


class Shapes:
    def __init__(self, data: DataSettings) -> None:
        self.data, self.is_version_1 = data, data.reader_version == 1
        self.is_current = data.reader_version >= 3
        self._read_turns = read_messages if self.is_current else read_turns
        self._last: tuple[Shape, Shape] = (), ()
        self.is_named = bool(data.source or data.target)
        source, target = data.source or "source", data.target or "target"
        if source == target:
            raise StokerError(f"data.source and data.target are both {source!r}.")
        self.source, self.target = ColumnTemplate(source), ColumnTemplate(target)
        self.columns = self._columns()
        self.columns.holds = HOLDS | self._named_holds() | dict(self.columns.holds)
        if self.is_current and not self.is_named:
            self.columns.matching = CHOICE_COLUMN
        self.reads_template_kwargs = data.reader_version >= 3 and data.format != "pairs"
        if self.reads_template_kwargs:
            self.columns = replace(self.columns, optional=[*self.columns.optional, *KWARGS_COLUMNS])

    def _columns(self) -> Columns:
        is_chat = self.data.format != "pairs"
        if self.is_named:
            choices = [(*self.source.columns, *self.target.columns)]
            if not (self.data.source or self.is_version_1):  # It may hold whole conversations.
                choices.append(tuple(self.target.columns))
            optional = [*WANTED_FLAGS, *(["system", "tools"] if is_chat else [])]
        else:
            choices = [*(CONVERSATIONS if is_chat else []), *PAIRS]
            choices += [] if self.is_version_1 else [*MORE_PAIRS, *REFUSED]
            optional = [*BESIDE_SOURCE, *WANTED_FLAGS]
            optional += CHAT_EXTRAS if is_chat else ()
            if self.is_current:
                choices += transcripts.MOSS_SHAPES if is_chat else []
                optional += ["body", *transcripts.MOSS_SYSTEM_COLUMNS]
        if self.is_version_1:
            known = () if self.is_named else version_1.OPTIONAL_COLUMNS
            optional = [name for name in optional if name in known]
        last_resorts = [*REFUSED, *transcripts.MOSS_SHAPES, tuple(self.target.columns)]
        nested = not self.is_version_1
        return Columns(choices, REMEDY, optional, nested=nested, last_resorts=last_resorts)

    def _named_holds(self) -> dict[str, Holds]:
        templates = (side for side in (self.source, self.target) if not side.is_one_column)
        return {column: "part" for template in templates for column in template.columns}

    def shape_of(self, values: Mapping[str, Any]) -> Shape:
        if (names := tuple(values)) != self._last[0]:  # Most rows are like the one before.
            shape = next(shape for shape in self.columns.choices if values.keys() >= set(shape))
            self._last = names, tuple(shape)
        return self._last[1]

    def turns(self, values: Mapping[str, Any], others: Sequence[str]) -> Parsed:
        """`others` names the row's columns that were not read."""
        shape = self.shape_of(values)
        if shape in REFUSED and not self.is_named:
            if self.is_current and REFUSED[shape] == CHOICES and not values[shape[1]]:
                raise BadRow(f"it is not clear which column is the answer; {REMEDY}")
            raise WrongKindOfData(REFUSED[shape])
        if self.is_version_1:
            values = version_1.values(values, shape, shape in CONVERSATIONS and not self.is_named)
        left = {name: value for name, value in values.items() if name not in shape}
        left = anthropic.openai_columns(left) if self.is_current else left
        unused_fields: list[str] = []
        if self.is_named:
            turns = self._named_pair(values, unused_fields)
        elif shape in CONVERSATIONS:
            turns = self._read_turns(values[shape[0]], unused_fields)
        elif shape in transcripts.MOSS_SHAPES:
            turns = self._read_turns(transcripts.moss_messages(values[shape[0]]), unused_fields)
            for name in transcripts.MOSS_SYSTEM_COLUMNS:
                if holds_something(left.get(name)) and turns and turns[0].role != "system":
                    turns.insert(0, Turn("system", as_text(left.pop(name)).strip()))
        else:
            pair = self._pair(shape, values, left, unused_fields)
            turns = [*self._history(left.pop("history", None), unused_fields), *pair]
        turns = _with_opening(turns, left)
        if not self.is_version_1:
            self._refuse_other_kinds(turns, shape, left, {name.strip().lower() for name in others})
        if left and _is_unwanted(left, shape):
            turns = [turn._replace(trained=False) for turn in turns]
        return Parsed(turns, left, unused_fields)

    def framing(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The `data.format` that a row of prompts or preferences implies."""
        has_extras = values.keys() & {"instruction", *CHAT_EXTRAS}
        is_chat = has_extras or any(map(self._as_turns, values.values()))
        return {"format": "chat" if is_chat else "pairs"}

    def _named_pair(self, values: Mapping[str, Any], unused: list[str]) -> list[Turn]:
        has_source = values.keys() >= set(self.source.columns)
        source, target = self.source.value(values), self.target.value(values)
        if has_source:
            return self._exchange(source, target, unused)
        if not looks_like_turns(from_json_cell(target)):
            raise BadRow("there is no column 'source'; name the model's input with --data.source")
        return self._read_turns(target, unused)

    def _pair(
        self, shape: Shape, values: Mapping[str, Any], left: dict[str, Any], unused: list[str]
    ) -> list[Turn]:
        name, target = shape[0], values[shape[1]]
        if self._as_turns(values[name]):
            return self._exchange(values[name], target, unused)
        source, parts = as_text(values[name]), []
        middle: Shape = () if name in BESIDE_SOURCE else (name,)
        if name == "question":  # SVAMP and ASDiv keep a problem's facts apart from its question.
            middle = ("body",)
        for column in (*BEFORE_SOURCE, *middle, *AFTER_SOURCE):
            if column == name:
                parts.append(source)
            elif column == "input" and name == "instruction":  # Alpaca
                parts.append(as_text(left.pop(column, None)))
            elif column in left and _is_text(left[column]) and not self.is_version_1:
                part = as_text(left.pop(column))
                parts.append("" if part.strip() in source else part)  # A prompt may quote it.
        return self._exchange(Joined.of(filter(str.strip, parts), "\n\n"), target, unused)

    def _exchange(self, source: Any, target: Any, unused: list[str]) -> list[Turn]:
        """Either side may be a list of messages, as TRL has them."""
        asked = self._as_turns(source)
        # Beside a plain source, an answer in JSON is the text to learn.
        answered = self._as_turns(target)
        if answered and not asked and isinstance(target, str):
            answered = answered if self.is_current and _answers(answered, source) else None
        before = self._read_turns(asked, unused) if asked else [Turn("user", as_text(source))]
        if not answered:
            if isinstance(target, list) and len(target) > 1:
                raise BadRow(
                    "the target holds list items, and it is not clear which is the answer; "
                    "name one with --data.target 'COLUMN[0]'"
                )
            return [*before, Turn("assistant", as_text(target))]
        after = self._read_turns(answered, unused)
        if not after[0].is_answer:  # It repeats the prompt.
            return after
        return [*(turn._replace(trained=False) for turn in before), *after]

    def _history(self, history: Any, unused: list[str]) -> list[Turn]:
        if not self.is_version_1 and (messages := self._as_turns(history)):
            return self._read_turns(messages, unused)
        turns = []
        for exchange in as_list(history or [], "the history"):
            if not isinstance(exchange, list) or len(exchange) != 2:
                raise BadRow("each item of the history should be a question and its answer")
            turns += [Turn("user", as_text(exchange[0])), Turn("assistant", as_text(exchange[1]))]
        return turns

    def _as_turns(self, value: Any) -> list[Any] | None:
        if isinstance(value, str) and (self.is_version_1 or not value.startswith(("[", "{"))):
            return None
        if not looks_like_turns(value := from_json_cell(value)):
            return None
        return value if isinstance(value, list) else [value]

    def hides_choices(self, row: Mapping[str, Any], prompt: Sequence[Turn], answer: str) -> bool:
        """Whether the row's columns hold choices that its prompt does not show."""
        if not self.is_current:
            return version_2.has_choices({name.strip().lower() for name in row})
        if not any(map(CHOICE_COLUMN.fullmatch, map(str.strip, row))):
            return False
        shown = "\n".join(turn.content for turn in prompt)
        return are_hidden(choices_in(row, shown, answer), shown)

    def _refuse_other_kinds(
        self, turns: Sequence[Turn], shape: Shape, left: Mapping[str, Any], others: set[str]
    ) -> None:
        if not turns:
            return
        if "chosen" in others and not (turns[-1].is_answer and turns[-1].content):
            raise WrongKindOfData(PREFERENCES)
        answer, row = turns[-1].content, left if self.is_current else dict.fromkeys(others)
        is_pair = not (self.is_named or shape in CONVERSATIONS)
        needs_choices = is_pair and (shape[0] in ("question", "query") or names_a_choice(answer))
        if needs_choices and self.hides_choices(row, turns[:-1], answer):
            raise WrongKindOfData(CHOICES)
        for turn in turns:
            if (found := _PLACEHOLDER.search(turn.content)) and {found[1], found[1] + "s"} & others:
                raise BadRow(f"its {found[0]} stands for a file, and Stoker trains on text alone")


def names_a_choice(answer: str) -> bool:
    return bool(re.fullmatch(r"[A-Ja-j]|[A-J]+|\d", answer.strip()))


def _answers(messages: list[Any], source: Any) -> bool:
    """Whether messages in a table's cell repeat the source as their question, and so are turns."""
    with contextlib.suppress(BadRow):
        questions = (turn for turn in read_messages(messages, []) if turn.role == "user")
        return any(turn.content.strip() == as_text(source).strip() for turn in questions)
    return False


def _is_text(value: Any) -> bool:
    lines = value if isinstance(value, list) else [value]
    return not any(isinstance(line, list | dict) for line in lines)


def _with_opening(turns: list[Turn], left: dict[str, Any]) -> list[Turn]:
    """The tools, the system prompt, then the rest. A conversation's own win over a column's."""
    tools = [turn for turn in turns if turn.role == "tools"]
    if not (tools or left):
        return turns
    turns = [turn for turn in turns if turn.role != "tools"]
    for name in ("tools", "functions"):
        if from_json_cell(left.get(name)) == []:
            del left[name]
        elif not tools and (defined := tools_turn(left.get(name))):
            tools = [defined]
            del left[name]
    for name in ("system", "system_prompt"):
        has_own = bool(turns) and turns[0].role == "system"
        if (system := as_text(left.get(name))).strip() and not has_own:
            turns.insert(0, Turn("system", system))
            del left[name]
    functions = [function for turn in tools for function in turn.functions]
    return [Turn("tools", "", functions), *turns] if tools else turns


def _is_unwanted(left: dict[str, Any], shape: Shape) -> bool:
    """KTO's flag. Outside TRL's columns, a `label` of 0 or "no" is more likely a class."""
    for name in WANTED_FLAGS:
        is_kto = name == "kto_tag" or shape == ("prompt", "completion")
        is_boolean = str(left.get(name)).strip().lower() in ("true", "false")
        if (is_kto or is_boolean) and (flag := as_flag(left.get(name))) is not None:
            del left[name]
            return not flag
    return False

"""Multiple-choice questions, from the columns that the well-known benchmarks use."""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stoker import console
from stoker.config.settings import DataSettings
from stoker.data.account import Account
from stoker.data.column_template import BadRow, as_text
from stoker.data.datasets import RowReader
from stoker.data.examples.choices import (
    FROM_0,
    LABELS,
    LETTERS,
    AmbiguousAnswers,
    AnswerKey,
    choices_in,
    read_answers,
)
from stoker.data.pretrain.documents import refuse_unless_skipping
from stoker.data.readers import Columns, Record, is_plain_text, read_records
from stoker.data.readers.base import ColumnKind, from_printed_cell, place_message
from stoker.errors import StokerError
from stoker.i18n import Message, message_of, tr

QUESTIONS = ("question", "query", "ctx", "question_stem", "问题", "题目")
PASSAGES = ("passage", "context", "article")
CHOICE_LISTS = ("choices", "options", "endings")
CHOICE_COLUMNS = [
    [prefix + letter for letter in LETTERS[:10]]
    for prefix in ("", "option_", "option ", "choice_", "选项", "option", "choice", "choice ")
]
NUMBERED_COLUMNS = [
    [f"{word}{gap}{number}" for number in range(first, 10)]
    for first in (0, 1)
    for word in ("choice", "option", "ending", "选项")
    for gap in ("", "_", " ")
]
CHOICE_COLUMNS += NUMBERED_COLUMNS
ANSWERS = (
    *("gold", "answerKey", "answer_index", "answer_idx", "answer"),
    *("correct_answer", "label", "target", "答案", "正确答案"),
)
HELLASWAG = ("activity_label", "ctx_a", "ctx_b")
REMEDY = Message(
    "a multiple-choice file has `question`, then `choices` or the columns A, B and so on, "
    "and `answer`"
)
PLACES_SHOWN = 3
_LABEL = re.compile(r"\s*[(（]?([A-Z])[)）.．、:：]\s*")


class Question(NamedTuple):
    place: str
    text: str
    choices: list[str]
    gold: int = -1  # the index of the right choice
    passage: str = ""
    is_prompt: bool = False  # `text` is the whole prompt, as in lm-eval's `query`.


@dataclass
class QuestionFile:
    path: Path
    questions: list[Question]
    skipped: list[str]  # the places of broken rows
    account: Account
    notation: str  # how its answers name a choice; a key of `choices.NOTATIONS`


def question_columns(data: DataSettings) -> Columns:
    choice_columns = [*([name] for name in CHOICE_LISTS), *(names[:2] for names in CHOICE_COLUMNS)]
    shapes = [(question, *choices) for question in QUESTIONS for choices in choice_columns]
    shapes.append(("question", "answerKey"))  # ARC's first release has the choices in `question`.
    optional = [*_answer_columns(data), *PASSAGES, *HELLASWAG, *itertools.chain(*CHOICE_COLUMNS)]
    holds: dict[str, ColumnKind] = {
        **dict.fromkeys(CHOICE_LISTS, "structure"),
        **dict.fromkeys(PASSAGES, "lines"),
        **dict.fromkeys(_answer_columns(data), "part"),
        "question": "key",  # ARC's is an object.
    }
    optional = list(dict.fromkeys(optional))
    return Columns(shapes, REMEDY, optional, holds=holds, implied_header=_mmlu_header)


def _mmlu_header(rows: Sequence[list[str]]) -> list[str] | None:
    """MMLU's files have no header. Each row is a question, its choices and a letter."""
    letters = list(LETTERS[: max(len(rows[0]) - 2, 0)])
    whole = rows[:-1] or rows  # The last row may continue below the lines that were read.
    if not 2 <= len(letters) <= 10:
        return None
    fits = all(len(row) == len(rows[0]) and row[-1].strip().upper() in letters for row in whole)
    return ["question", *letters, "answer"] if fits else None


def _answer_columns(data: DataSettings) -> Sequence[str]:
    return [data.target] if data.target else ANSWERS


def holds_questions(file: Path, data: DataSettings) -> bool:
    """Judges by the first rows. Any error is reported when the whole file is read."""
    if is_plain_text(file, data):
        return False
    with (
        contextlib.suppress(StokerError),
        contextlib.closing(read_records(file, question_columns(data), data)) as records,
    ):
        return any(_has_choices(record, data) for record in itertools.islice(records, 10))
    return False


def _has_choices(record: Record, data: DataSettings) -> bool:
    """A maths problem may have empty `options`, or its operands in `a` and `b`."""
    values, name_in_file = record.values, record.columns.name_in_file
    if record.problem:
        return False
    if "answerKey" in values or any(name.startswith("ending") for name in values):
        return True
    question = next(values[name] for name in QUESTIONS if name in values)
    answer = next(filter(None, map(values.get, _answer_columns(data))), "")
    row = {name_in_file[column]: value for column, value in values.items()}
    return bool(choices_in(row, str(question), str(answer)))


def read_questions(file: Path, data: DataSettings) -> QuestionFile:
    if is_plain_text(file, data):
        raise StokerError("{file} is plain text; {remedy}.", file=file, remedy=REMEDY)
    skipped, account = [], Account()

    def skip(place: str, problem: str) -> None:
        refuse_unless_skipping(data, file, place, problem)
        skipped.append(place)

    records = list(RowReader([file], question_columns(data), data, account).records(file))
    column = _answer_column(records, data)
    questions, keys = [], []
    for record in records:
        unused = dict(record.values)
        try:
            if record.problem:
                raise BadRow(record.problem)
            answer = _answer(unused.pop(column, None))
            question, labels = _question(record.place, unused)
        except BadRow as error:
            skip(record.place, message_of(error))
            continue
        name_in_file, others = record.columns.name_in_file, record.columns.others
        used = [name for key, name in name_in_file.items() if key not in unused]
        account.add_columns(used, [*others, *(n for n in name_in_file.values() if n not in used)])
        questions.append(question)
        keys.append(AnswerKey(answer, question.choices, labels))
    if not questions:
        raise StokerError(
            "{file} holds no question that can be read; {remedy}.", file=file, remedy=REMEDY
        )

    notation, golds = _golds(file, keys, column, questions[0].is_prompt)
    answered = []
    for question, key, gold in zip(questions, keys, golds, strict=True):
        if gold is not None:
            answered.append(question._replace(gold=gold))
        elif key.answer:
            problem = Message(
                "the answer {answer!r} is not one of the {count} choices; the file's answers are "
                "{notation}",
                answer=key.answer[:40],
                count=len(key.choices),
                notation=notation,
            )
            skip(question.place, problem)
        else:
            skip(question.place, Message("the question has no answer"))
    return QuestionFile(file, answered, skipped, account, notation)


def _golds(
    file: Path, keys: Sequence[AnswerKey], column: str, is_prompt: bool
) -> tuple[str, list[int | None]]:
    if all(key.answer in ("", "-1") for key in keys):
        raise StokerError(
            "{file} has questions and no answers, as a test split often does. Give the validation "
            "split, or name the answers' column with --data.target.",
            file=file,
        )
    # lm-eval's `gold` and HellaSwag's `label` count from 0 by definition.
    counts_from_0 = column == "gold" or (column == "label" and is_prompt)
    try:
        notation, golds = read_answers(keys, FROM_0 if counts_from_0 else LABELS)
    except AmbiguousAnswers as error:
        raise StokerError(
            "{file}: the answers in {column!r} could be {error}, and no row tells which. Write "
            "them as the letters A, B and so on.",
            file=file,
            column=column,
            error=error,
        ) from None
    if golds.count(None) == len(golds):
        raise StokerError(
            "{file}: no value of {column!r}, such as {answer!r}, names a choice. Name the "
            "answers' column with --data.target.",
            file=file,
            column=column,
            answer=keys[0].answer[:40],
        )
    return notation, golds


def show_files(files: Sequence[QuestionFile]) -> None:
    """Prints the columns that were read, and the rows that were skipped."""
    account = Account()
    for file in files:
        account.add_columns(file.account.used, file.account.unused)
    account.show()
    if skipped := [f"{file.path.name} {place}" for file in files for place in file.skipped]:
        first = Message(", ").join(map(place_message, skipped[:PLACES_SHOWN]))
        console.note(
            tr(
                "{count:,} broken question(s) are skipped, first {first}.",
                count=len(skipped),
                first=first,
            )
        )


def _answer_column(records: Sequence[Record], data: DataSettings) -> str:
    """Picks the first filled answer column. AGIEval has an empty `answer` beside its `label`."""
    for name in _answer_columns(data):
        if any(record.values.get(name) not in (None, "") for record in records):
            return name
    return ""


def _answer(value: Any) -> str:
    if isinstance(value, list):
        if len(value) > 1:
            raise BadRow(Message("the question has several right answers, and accuracy needs one"))
        value = value[0] if value else None
    return as_text(value).strip()


def _question(place: str, unused: dict[str, Any]) -> tuple[Question, list[str]]:
    """Returns the question and its choices' labels. Removes the columns it uses from `unused`."""
    column = next(name for name in QUESTIONS if name in unused)
    asked = unused.pop(column)
    if isinstance(asked, dict) and "stem" in asked:
        asked, (choices, labels) = asked["stem"], _listed_choices(asked.get("choices"))
    else:
        choices, labels = _choices(unused)
    text, is_prompt = as_text(asked), column in ("query", "ctx")
    if column == "ctx" and "activity_label" in unused:
        text, choices = _hellaswag(text, choices, unused)
    elif not is_prompt:
        text, choices = text.strip(), _without_letters(choices)
    if not text.strip():
        raise BadRow(Message("the question is empty"))
    if len(choices) < 2:
        raise BadRow(
            Message("the question has {count} choice(s), and needs two or more", count=len(choices))
        )
    if not all(choice.strip() for choice in choices):
        raise BadRow(Message("one of the choices is empty"))
    passages = [as_text(unused.pop(name)).strip() for name in PASSAGES if name in unused]
    passage = "\n".join(item for item in passages if item not in text)
    return Question(place, text, choices, passage=passage, is_prompt=is_prompt), labels


def _choices(unused: dict[str, Any]) -> tuple[list[str], list[str]]:
    if name := next((name for name in CHOICE_LISTS if name in unused), None):
        return _listed_choices(unused.pop(name))
    names = next((names for names in CHOICE_COLUMNS if unused.keys() >= set(names[:2])), [])
    present = itertools.takewhile(unused.__contains__, names)
    choices = [as_text(unused.pop(name)) for name in present]
    while choices and not choices[-1].strip():  # This question has fewer than the others.
        choices.pop()
    return choices, [name[-1] for name in names] if names in NUMBERED_COLUMNS else []


def _listed_choices(value: Any) -> tuple[list[str], list[str]]:
    """Returns texts and labels, from a list, ARC's two forms, or an object of letters."""
    value, labels = from_printed_cell(value), list[Any]()
    if isinstance(value, Mapping) and "text" in value:
        value, labels = value["text"], value.get("label") or []
    elif isinstance(value, Mapping):
        # Arrow gives every row the fields that any row has.
        labels = [label for label in value if value[label] is not None]
        value = [value[label] for label in labels]
    elif isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
        value, labels = ([item.get(field) for item in value] for field in ("text", "label"))
    if not isinstance(value, list) or not isinstance(labels, list):
        raise BadRow(Message('the choices should be a list, such as ["yes", "no"]'))
    return list(map(as_text, value)), list(map(as_text, labels))


def _without_letters(choices: Sequence[str]) -> list[str]:
    """Strips `(A)`, `(B)`... but not the `E.` of `E. coli`. One letter may be out of order."""
    labels = [match for choice in choices if (match := _LABEL.match(choice))]
    in_order = sum(match[1] == letter for match, letter in zip(labels, LETTERS, strict=False))
    if len(labels) == len(choices) and in_order >= max(len(choices) - 1, 2) and labels[0][1] == "A":
        choices = [match.string[match.end() :] for match in labels]
    return [choice.strip() for choice in choices]


def _hellaswag(text: str, endings: Sequence[str], unused: dict[str, Any]) -> tuple[str, list[str]]:
    """Formats a question as lm-eval does: after its activity, and without WikiHow's tags."""

    def cleaned(text: str) -> str:
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    if unused.keys() >= {"ctx_a", "ctx_b"}:
        text = f"{as_text(unused.pop('ctx_a'))} {as_text(unused.pop('ctx_b')).capitalize()}"
    return cleaned(f"{as_text(unused.pop('activity_label'))}: {text}"), list(map(cleaned, endings))

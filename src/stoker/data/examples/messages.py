"""Reading messages at `data.reader_version` 3: other programs' forms first become OpenAI's."""

from typing import Any

from stoker.data.account import concerns_loss
from stoker.data.column_template import BadRow
from stoker.data.examples.anthropic import openai_messages, openai_tools
from stoker.data.examples.turns import (
    WEIGHT_FIELDS,
    Turn,
    as_flag,
    as_list,
    exchange_of,
    fields_of,
    holds_answer,
    holds_something,
    read_turns,
)

# The value of each field that means "train on this turn". torchtune's `masked` says the opposite.
_TRAINED_WHEN = {
    **dict.fromkeys((*WEIGHT_FIELDS, "loss_scale", "trainable", "output_with_loss"), True),
    "masked": False,
}
_USUAL_FIELDS = {"role", "content", "from", "value"}


def read_messages(messages: Any, unused: list[str]) -> list[Turn]:
    """Adds to `unused` the fields that hold something and are not read."""
    rewritten: list[dict[str, Any]] = []
    for message in as_list(messages, "the conversation"):
        fields = fields_of(message)
        if not fields.keys() <= _USUAL_FIELDS:
            fields = _with_one_weight(fields)
        if "tools" in fields:
            fields["tools"] = openai_tools(fields["tools"])
        for part in _weighted_exchange(fields) or [fields]:
            rewritten += openai_messages(part)
    return read_turns(rewritten, unused)


def _weighted_exchange(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """A question and its answer in one object become messages, so that the answer has a weight."""
    if "weight" not in fields or not (exchange := exchange_of(fields)):
        return []
    rest = dict(fields)
    system, question, answer = (rest.pop(name, None) for name in ("system", *exchange))
    opening = [{"role": "system", "content": system}] if holds_something(system) else []
    asked = {"role": "user", "content": question}
    return [*opening, asked, rest | {"role": "assistant", "content": answer}]


def _with_one_weight(fields: dict[str, Any]) -> dict[str, Any]:
    """An answer is trained unless one of its fields says otherwise."""
    given = {n: value for n, value in fields.items() if concerns_loss(n) and holds_something(value)}
    masking = [n for n in given if n in _TRAINED_WHEN and as_flag(given[n]) is not _TRAINED_WHEN[n]]
    if not holds_answer(fields):  # It has no loss. A field that asks for one gets a note.
        satisfied = [name for name in masking if as_flag(given[name]) is not None]
        return {name: value for name, value in fields.items() if name not in satisfied}
    for name, value in given.items():
        if name not in _TRAINED_WHEN:
            raise BadRow(
                f"a turn's `{name}` sets its loss in a way that Stoker cannot follow, since it "
                "masks only whole turns; give the turn a `weight` of 0 or 1 instead"
            )
        if as_flag(value) is None:
            raise BadRow(f"a turn has a {name} of {str(value)[:40]}, which should be 0 or 1")
    others = {name: value for name, value in fields.items() if name not in given}
    return others | {"weight": not masking} if given else others

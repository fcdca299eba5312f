"""What `data.reader_version` 1 does differently from version 2."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.data import readers, sources
from stoker.data.column_template import BadRow, as_text, text_problem
from stoker.data.examples import shapes
from stoker.data.examples.turns import Turn, as_list, fields_of, require_role
from stoker.data.legacy import version_2
from stoker.data.pretrain import documents
from stoker.data.readers import Columns, Record
from stoker.i18n import Message

OPTIONAL_COLUMNS = ("input", "system", "history")
ROLES = "user human assistant gpt chatgpt model bot system developer tool observation"


class FileFinder(version_2.FileFinder):
    """Every file of a known format is read, whatever its name says."""

    def find(self, patterns: Sequence[str]) -> sources.FoundFiles:
        return self._collect(patterns)[0]

    def _chooses_by_name(self, path: Path) -> bool:
        return False

    def _of_other_formats(self, files: Sequence[Path]) -> list[Path]:
        known = readers.READERS.keys() - {".arrow"}
        return [f for f in files if Path(f.name.lower().removesuffix(".gz")).suffix not in known]


class FileReader(version_2.FileReader):
    def _looks_like_utf16(self, head: bytes) -> bool:
        return False


class TextColumns(documents.TextColumns):
    """Nested fields are not looked into, and a list of lines is not text."""

    nested = False
    text_types = (str,)


class _AnyShapes(shapes.Shapes):
    def _as_turns(self, value: Any) -> list[Any] | None:
        """A string is always text, even if it spells messages in JSON."""
        return None if isinstance(value, str) else super()._as_turns(value)


class PreferenceShapes(_AnyShapes, version_2.PreferenceShapes):
    pass


class PromptShapes(_AnyShapes, version_2.PromptShapes):
    pass


class Shapes(_AnyShapes, version_2.Shapes):
    """Knows fewer shapes. It must refuse what release 0.1 did, since runs skipped those rows."""

    def _columns(self) -> Columns:
        columns = super()._columns()
        if self.is_named:
            return replace(columns, choices=columns.choices[:1], optional=[], nested=False)
        known = (*shapes.CONVERSATIONS, *shapes.PAIRS)
        choices = [shape for shape in columns.choices if shape in known]
        optional = [name for name in columns.optional if name in OPTIONAL_COLUMNS]
        return replace(columns, choices=choices, optional=optional, nested=False)

    def turns(self, values: Mapping[str, Any], unread: Sequence[str]) -> shapes.ParsedRow:
        shape = self.shape_of(values)
        if shape in shapes.CONVERSATIONS and not self.is_named:
            messages = as_list(values[shape[0]])
            return super().turns({**values, shape[0]: list(map(_plain_message, messages))}, unread)
        for name in (*shape, "input") if "instruction" in shape else shape:
            if isinstance(values.get(name), list | dict):
                raise BadRow(text_problem(values[name]))
        return super().turns(values, unread)

    def format_of_named(self, record: Record) -> str:
        return "pairs"

    def has_prompt(self, turns: Sequence[Turn]) -> bool:
        return True

    def _joins_source(self, value: Any) -> bool:
        return False

    def _history(self, history: Any, unused_fields: list[str]) -> list[Turn]:
        return shapes.history_of_pairs(history)

    def _refuse_other_kinds(self, *_: Any) -> None:
        pass


def _plain_message(message: Any) -> dict[str, Any]:
    fields = fields_of(message)
    role = require_role(fields, ROLES.split())
    has_more = fields.get("tool_calls") or fields.get("reasoning_content")
    if has_more or fields.get("weight", 1) not in (1, None):
        raise BadRow(
            Message("a turn has tool calls, reasoning or a weight: set data.reader_version to 2")
        )
    if "content" not in fields and "value" not in fields:
        raise BadRow(Message("a turn has neither `content` nor `value`"))
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise BadRow(Message("a turn has a part that is not text"))
        content = "".join(as_text(part.get("text")) for part in content)
    return {"role": role, "content": as_text(content)}

"""What `data.reader_version` 2 does differently. Each class overrides its current namesake."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stoker.data import in_memory, readers, sources
from stoker.data.examples import preferences, prompts, shapes
from stoker.data.examples.turns import Turn, read_turns
from stoker.data.pretrain import documents
from stoker.data.readers import arrow, json_files, tables
from stoker.data.readers.base import Columns, RawRow, Record, record_of
from stoker.data.splits import Split, split_named_in

# The first of these that a row has is its prompt, or its answer.
PROMPTS = (
    *("prompt", "messages", "conversations", "conversation"),
    *("instruction", "question", "query", "problem", "source", "input"),
)
ANSWERS = (
    *("answer", "solution", "ground_truth", "target", "output", "completion", "response"),
    *("label", "reward_model.ground_truth"),
)
_CHOICE_COLUMN = re.compile(r"choices|options|(choice|option|op|选项)[_ ]?[b2]")


class _FolderWalk(sources.FolderWalk):
    """Any folder with a `metrics.jsonl` is skipped whole, and an export's manifest is not known."""

    markers = (*sources.NOT_A_CORPUS, (sources.METRICS,))

    def _is_log(self, file: Path) -> bool:
        return False


class FileFinder(sources.FileFinder):
    """Each file's name alone tells its split. Manifests and `data.eval_path` are not left out."""

    walk_class = _FolderWalk

    def _splits(self, relative_paths: Sequence[Path]) -> list[Split | None]:
        return [split_named_in(path) for path in relative_paths]

    def _evaluation_files(self, training_patterns: Sequence[str]) -> set[Path]:
        return set()

    def _manifests(self, files: list[Path], train_file: Path) -> list[Path]:
        return []

    def _refuse_test_data(self, path: Path, root: Path, example: Path) -> None:
        pass


class _ArrowRows(arrow.ArrowRows):
    """All rows are read by the same columns, and only nulls deep inside them are dropped."""

    def columns_to_load(self) -> list[str]:
        return list(dict.fromkeys(self.use.name_in_file.values()))

    def _row_cleaner(self, schema: Any, decoders: Any) -> Callable[[Any], Any]:
        return _without_deep_nulls


def _without_deep_nulls(value: Any, depth: int = 0) -> Any:
    if isinstance(value, list):
        return [_without_deep_nulls(item, depth) for item in value]
    if not isinstance(value, dict):
        return value
    kept = ((key, item) for key, item in value.items() if item is not None or depth < 2)
    return {key: _without_deep_nulls(item, depth + 1) for key, item in kept}


class FileReader(readers.FileReader):
    """Cells stay as their format has them, with no `Normaliser`."""

    formats = readers.READERS | {
        # A whole pandas table in one JSON object is not recognised.
        ".json": functools.partial(json_files.read_json, unpack=json_files.wrapped_rows),
        # A CR inside a cell becomes LF.
        ".csv": tables.delimited_rows,
        ".tsv": tables.delimited_rows,
        ".parquet": functools.partial(arrow.read_parquet, rows_class=_ArrowRows),
        ".arrow": functools.partial(arrow.read_arrow, rows_class=_ArrowRows),
    }

    def _record_maker(self) -> Callable[[RawRow], Record]:
        return lambda row: record_of(row.place, row.cells, row.use)


class RowWriter(in_memory.RowWriter):
    """Arrow's padding stays. Of a value that JSON lacks, only the type is kept."""

    def rows(self) -> Iterable[Any]:
        if not in_memory.is_data_frame(self.source):
            return self.source
        return self.source.astype(object).where(self.source.notna(), None).to_dict("records")

    def line(self, row: dict[str, Any]) -> str:
        return json.dumps(row, default=_as_json)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else {"python_type": type(value).__name__}


class Framing(documents.Framing):
    """All text is plain, even if it spells a start or end token or is a templated chat."""

    def cache_key(self) -> list[object]:
        return [self.tokenizer.prompting.parse_special_tokens]

    def is_templated(self, text: str) -> bool:
        return False

    def _plain_passage(self, text: str, is_first: bool, is_last: bool) -> documents.Passage:
        return documents.Passage(text, is_last, self.tokenizer.opening_ids if is_first else [])


class _AnyShapes(shapes.Shapes):
    """What differs for rows of every kind: SFT, preferences and prompts."""

    rows_searched_for_chats = 0  # The first row alone decides between pairs and chats.

    def _with_shared_columns(self, columns: Columns) -> Columns:
        return columns

    def apply_template_kwargs(
        self, parsed: shapes.ParsedRow, values: Mapping[str, Any]
    ) -> shapes.ParsedRow:
        return parsed

    def hides_choices(self, row: Mapping[str, Any], prompt: Sequence[Turn], answer: str) -> bool:
        """Judges by the columns' names alone."""
        names = {name.strip().lower() for name in row}
        return names >= {"a", "b"} or any(map(_CHOICE_COLUMN.fullmatch, names))


class Shapes(_AnyShapes):
    """Anthropic's and MOSS's forms are unknown, and so is a `body` beside a question."""

    transcript_shapes: Sequence[shapes.Shape] = ()
    more_optional: Sequence[str] = ()

    def _read_turns(self, messages: Any, unused_fields: list[str]) -> list[Turn]:
        return read_turns(messages, unused_fields)

    def _other_values(self, values: Mapping[str, Any], shape: shapes.Shape) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name not in shape}

    def _refuse_shape(self, shape: shapes.Shape, values: Mapping[str, Any]) -> None:
        raise shapes.WrongKindOfData(shapes.REFUSED[shape])

    def _repeats_source(self, messages: list[Any], source: Any) -> bool:
        return False

    def _refuse_other_kinds(
        self,
        turns: Sequence[Turn],
        shape: shapes.Shape,
        unused: Mapping[str, Any],
        unread: set[str],
    ) -> None:
        # The columns of choices are not read in this version, so their names are among `unread`.
        super()._refuse_other_kinds(turns, shape, dict.fromkeys(unread), unread)


class PreferenceShapes(_AnyShapes, preferences.PreferenceShapes):
    """A transcript with `Human:` and `Assistant:` is plain text."""

    prompt_columns = PROMPTS
    side_class = Shapes

    def _is_transcript(self, value: Any) -> bool:
        return False


class PromptShapes(_AnyShapes, prompts.PromptShapes):
    """Ranks the columns differently, shows all context, and allows two prompts or two answers."""

    prompt_columns = PROMPTS
    answer_columns = ANSWERS
    context_columns = shapes.BESIDE_SOURCE
    pair_class = Shapes

    def shape_of(self, values: Mapping[str, Any]) -> shapes.Shape:
        return shapes.Shapes.shape_of(self, values)

    def _stands_alone(self, source: str) -> bool:
        return False

    def _refuse_rival_prompts(self, values: Mapping[str, Any], question: Turn) -> None:
        pass

    def _refuse_rival_answers(self, values: Mapping[str, Any], column: str) -> None:
        pass

    def turns(self, values: Mapping[str, Any], unread: Sequence[str]) -> shapes.ParsedRow:
        return super().turns(values, unread)._replace(unused={})

"""Every format, as users save it, gives the tokens of the clean text."""

import csv
import datetime
import gzip
import io
import json
import os
import random

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stoker.config.settings import DataSettings
from stoker.data import readers
from stoker.data.sources import store_prefix
from stoker.errors import StokerError

TEXTS = ["The cat, asleep; a|b", '  He said "hi"\nand left', "小猫看见了月亮。", "a\tb"]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(header=("id", "text"), rows=ROWS, **dialect):
    out = io.StringIO()
    lines = [header, *(row.values() for row in rows)]
    csv.writer(out, lineterminator="\n", **dialect).writerows(lines)
    return out.getvalue()


def parquet():
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), out, row_group_size=3)
    return out.getvalue()


def workbook(*sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(list(row))
    book.save(out)
    return out.getvalue()


CELLS = [row.values() for row in ROWS]
FILES = {
    "clean.xlsx": workbook([("id", "text"), *CELLS]),
    "TITLED.XLSX": workbook([["五月"], [], ("ID", " Text "), *CELLS[:2], [], *CELLS[2:]]),
    "sheets.xlsx": workbook(
        [("id", "text"), *CELLS[:2]], [["notes"]], [("id", "text"), *CELLS[2:]]
    ),
    "我的 语料/五月 (1).csv": table(),
    "tabs.csv": table(delimiter="\t"),
    "clean.jsonl": JSONL,
    "clean.json": json.dumps(ROWS, indent=2),
    "clean.csv": table(),
    "clean.tsv": table(delimiter="\t"),
    "clean.parquet": parquet(),
    "strings.json": json.dumps(TEXTS),
    "lines.json": JSONL,
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "zipped.parquet.gz": gzip.compress(parquet()),
    "UPPER.CSV.GZ": gzip.compress(table().encode()),
    "bom.jsonl": "\ufeff" + JSONL,
    "bom.json": "\ufeff" + json.dumps(ROWS),
    "bom.csv": "\ufeff" + table(),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "blank-lines.jsonl": JSONL.replace("\n", "\n \n"),
    "semicolons.csv": table(delimiter=";"),
    "excel-hint.csv": "sep=;\n" + table(delimiter=";"),
    "header-case.csv": table(header=("ID", " Text ")),
    "empty-rows.csv": table() + "\n,\n,\n",
    "title.csv": "Export of May,\n\n" + table(),
    "one-column.csv": table(["text"], [{"text": text} for text in TEXTS]),
    "joined.csv": table(rows=ROWS[:2]) + "\ufeff" + table(rows=ROWS[2:]),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "').replace('"text"', "text"),
}


@pytest.mark.parametrize("name", FILES)
def test_file_gives_the_clean_tokens(name, write, prepare, tokens_of):
    assert prepare(write(name, FILES[name])).tokens.tolist() == tokens_of(TEXTS)


@pytest.mark.parametrize("name", ["clean.json", "strings.json", "lines.json"])
def test_json_values_may_straddle_blocks(name, write, prepare, tokens_of, monkeypatch):
    monkeypatch.setattr(readers.json_files, "BLOCK_CHARS", 7)
    assert prepare(write(name, FILES[name])).tokens.tolist() == tokens_of(TEXTS)


@pytest.mark.parametrize("content", ["one\n\n两\n", "\ufeffone\r\n\r\n两\r\n"])
def test_a_text_file_is_one_document(content, write, prepare, tokens_of):
    assert prepare(write("book.txt", content)).tokens.tolist() == tokens_of(["one\n\n两\n"])


def test_a_cell_may_pass_the_csv_modules_limit(write, prepare, tokens_of):
    text = "The cat sees the moon. " * 7000
    assert prepare(write("long.csv", f"id,text\n1,{text}\n")).tokens.tolist() == tokens_of([text])


def test_a_folder_and_a_store_of_one_name_are_told_apart(stoker, write, tokenizer_folder, tmp_path):
    folder = write("corpus/a.txt", "one").parent
    for _ in range(2):
        stoker(
            "prepare", "--data.path", folder, "--tokenizer.path", tokenizer_folder, "--out", folder
        )
    assert (store_prefix(str(folder)), store_prefix(f"{folder}/")) == (folder, None)


def test_a_workbooks_cells_read_as_they_are_shown(write, prepare, tokens_of, tmp_path):
    book = openpyxl.Workbook()
    cells = [("text", "@"), (7, "000"), (0.125, "0.0%"), (0.1 + 0.2, "General"), (42, "General")]
    cells += [(1 / 3, "0.00_);[Red]\\(0.00\\)"), (1234.5, "#,##0.00"), (2.5, "0")]
    for number, (value, form) in enumerate([*cells, (datetime.date(2024, 5, 1), "yyyy-mm-dd")], 1):
        book.active.cell(number, 1, value).number_format = form
    book.save(tmp_path / "a.xlsx")
    expected = tokens_of(["007", "12.5%", "0.3", "42", "0.33", "1,234.50", "3", "2024-05-01"])
    assert prepare(tmp_path / "a.xlsx").tokens.tolist() == expected


def read_all(path):
    return list(readers.read_records(path, readers.Columns([("text",)], ""), DataSettings()))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r")), max_size=5),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_table_and_json(write, monkeypatch, texts, delimiter):
    monkeypatch.setattr(readers.json_files, "BLOCK_CHARS", 5)
    rows = [{"id": "1", "text": text} for text in texts]
    for name, content in (
        ("a.csv", table(rows=rows, delimiter=delimiter)),
        ("a.json", json.dumps(rows)),
    ):
        assert [record.values["text"] for record in read_all(write(name, content))] == texts


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith(("clean", "zipped"))])
def test_a_mangled_file_is_read_or_refused_by_name(name, write):
    chance, content = random.Random(0), write(name, FILES[name]).read_bytes()
    for _ in range(int(os.environ.get("STOKER_FUZZ_ROUNDS", 30))):
        mangled, at = bytearray(content), chance.randrange(len(content))
        noise = chance.choice([b"", b'"', b"\n", b"\0", b"[", b"\r", chance.randbytes(2)])
        mangled[at : at + chance.choice([0, 1, len(noise), 9999])] = noise
        try:
            assert all(
                record.problem or "text" in record.values
                for record in read_all(write(name, mangled))
            )
        except StokerError as error:
            assert name in str(error)


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16", "utf-16-le"])
def test_named_column_and_encoding(encoding, write, prepare, tokens_of):
    path = write(
        "a.csv",
        ("\ufeff" * (encoding != "utf-16") + table(header=("编号", "正文"))).encode(encoding),
    )
    store = prepare(path, "--data.text", "正文", "--data.encoding", encoding)
    assert store.tokens.tolist() == tokens_of(TEXTS)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [(["."], "abc"), (["*"], "abc"), (["**/*.json*"], "ac"), (["sub", "*.txt", "."], "cba")],
)
def test_folders_and_globs_give_each_file_once_and_nothing_of_ours(
    patterns, expected, write, prepare, tokens_of, tmp_path, monkeypatch
):
    prepare(write("a.jsonl", ["a"]))
    write("b.txt", "b")
    write("sub/c.jsonl", ["c"])
    write("sub/.hidden.txt", "no")
    write("run/metrics.jsonl", '{"step": 1}')
    monkeypatch.chdir(tmp_path)
    assert prepare(*patterns).tokens.tolist() == tokens_of(expected)

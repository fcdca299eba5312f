"""Bad input gets one message and leaves nothing; what is left out is counted."""

import gzip

import pytest
from support import snapshot

from stoker import i18n
from stoker.data import readers
from stoker.data.pretrain.store import Store

GOOD = '{"text": "fine"}\n'
BAD = {
    "cut.jsonl": (GOOD + '{"text": "cu', "line 2: not valid JSON"),
    "column.jsonl": ('{"body": "x"}', "line 1: there is no column 'text'. The columns are 'body'"),
    "number.jsonl": (GOOD + '\n{"text": 3}', "line 3: the column holds int"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "line 1: the text holds half of a surrogate"),
    "deep.jsonl": (GOOD + "[" * 100_000, "line 2: the JSON is nested too deeply"),
    "array.jsonl": (f"[\n{GOOD}]", "line 1: this is a JSON array"),
    "broken.json": (f'[\n{GOOD},{{"text": oops}}]', "line 3: not valid JSON"),
    "cut.json": (f"[\n{GOOD}", "line 3: the file ends inside its array"),
    "column.csv": ("id,body\n1,x\n", "The columns are 'id', 'body'"),
    "text-as-value.csv": ("body,kind\nx,text\ny,code\n", "The columns are 'body', 'kind'"),
    "twice.csv": ("text,text\na,b\n", "two columns are named 'text'"),
    "comma.csv": ('id,text\n1,"a\nb"\n2,c,d\n', "line 4 (row 3): 3 cell(s) under 2 column"),
    "break.csv": (
        "id,text\n1,a\nb\n",
        "line 3: 1 cell(s) under 2 column(s); a text that holds a line",
    ),
    "false.xlsx": (GOOD, "not a readable .xlsx workbook"),
    "quote.csv": ('id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is not closed"),
    "gbk.txt": ("小猫看见了月亮".encode("gbk"), "--data.encoding gb18030"),
    "late-byte.jsonl": (GOOD.encode() * 1000 + b"\xff", "not utf-8 text somewhere after line "),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode())[:-9], "damaged or incomplete .gz"),
    "false.parquet": (GOOD, "not a readable Parquet file"),
    "empty.jsonl": ("", "There is no text"),
    "book.docx": ("x", "The formats are .jsonl"),
}


@pytest.mark.parametrize("name", BAD)
def test_one_message_and_nothing_half_made(name, write, run_prepare, tmp_path):
    content, expected = BAD[name]
    message = run_prepare(write(name, content), status=2).err
    assert name in message and expected in message and message.count("\n") == 1
    assert {path.name for path in tmp_path.glob("out/*")} <= {".store.lock"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["missing.jsonl"], "No file, folder or prepared store matches missing.jsonl"),
        (["--tokenizer.path", "missing.json"], "no tokenizer at missing.json"),
        (["--tokenizer.end_token", "</s>"], "has no token '</s>'"),
        (["--tokenizer.add_start"], "needs a start token"),
        (["--out", "."], "--out is the start of the files' names"),
    ],
)
def test_bad_flags(flags, expected, corpus, run_prepare):
    assert expected in run_prepare(corpus, *flags, status=2).err


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_record_past_the_limit_is_refused(name, write, run_prepare, monkeypatch):
    for module in readers.base, readers.json_files:
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", 1000)
    monkeypatch.setattr(readers.json_files, "BLOCK_CHARS", 100)
    content = f"text\n{'a' * 5000}" if name == "a.csv" else f'{{"text": "{"a" * 5000}"}}'
    assert "over the limit of 1,000 characters" in run_prepare(write(name, content), status=2).err


def test_a_failure_keeps_the_earlier_store(write, run_prepare, tmp_path):
    run_prepare(write("good.jsonl", GOOD))
    before = snapshot(tmp_path / "out")
    run_prepare(write("bad.jsonl", GOOD + "{"), status=2)
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("name", "content", "counts"),
    [
        (
            "a.jsonl",
            GOOD + '{\n{"text": " "}\n{"text": null}\n',
            "2 empty document(s) and 1 broken",
        ),
        ("a.json", GOOD + '\n{"text": "cu\n{"text": ""}\n', "1 empty document(s) and 1 broken"),
        ("a.csv", 'id,text\n0,fine\n1,"never closed\n2,b\n3,c\n', "3 broken"),
    ],
)
def test_left_out_rows_are_counted(name, content, counts, write, run_prepare, tokens_of, tmp_path):
    printed = run_prepare(write(name, content), "--data.skip_broken").err
    assert f"Left out {counts}" in printed and f"{name}, line 3" in printed
    assert Store(tmp_path / "out/store").tokens.tolist() == tokens_of(["fine"])


@pytest.mark.parametrize("name", ["store.json", "store.bin", "store.idx", "store.tokenizer/a"])
def test_prepare_never_overwrites_what_it_did_not_make(name, corpus, write, run_prepare, tmp_path):
    path = write(f"out/{name}", '["stoker-store"]')
    assert "Stoker did not make it" in run_prepare(corpus, status=2).err
    assert snapshot(tmp_path) == {path: b'["stoker-store"]'}


def test_reasons_for_skipped_rows_are_shown_in_chinese_and_stored_in_english(write, prepare):
    path = write("a.jsonl", '{"text": "fine"}\n{"text": 5}\n{"body": "x"}\n{"text": ""}\n')
    left_out = prepare(path, "--data.skip_broken", "true", "--lang", "zh").info.left_out
    assert left_out.examples[0] == f"{path}, line 2: the column holds int, not text"
    with i18n.language("zh"):
        shown = left_out.describe().translated()
    assert "第 2 行：该列的类型是 int，不是文本" in shown
    assert "第 3 行：没有 'text' 列。现有的列：'body'；请用 --data.text 选择" in shown
    assert "第 4 行：没有文本" in shown

"""Logs as people, Windows and spreadsheets save them give the clean file's curves."""

import csv
import io
import json
import time
import zipfile
from itertools import product

import openpyxl
import pytest

from stoker.errors import StokerError
from stoker.runs.logs import read_log, workbook
from stoker.runs.logs import text as limits

ROWS = [{"step": 10 * n, "loss": 4 - n / 8, "lr": n / 1024} for n in range(1, 6)]
GRID = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
CLEAN = {tag: [(row["step"], row[tag]) for row in ROWS] for tag in ("loss", "lr")}
TITLE = "Training loss by step"


def table(grid=GRID, **options):
    csv.writer(text := io.StringIO(), lineterminator="\n", **options).writerows(grid)
    return text.getvalue()


def each_row(template):
    return "".join(template.format(**row) + "\n" for row in ROWS)


def with_notes(note):
    return [[*GRID[0], "note"], *([*row, note] for row in GRID[1:])]


LOGS = {
    "table": table(),
    "json lines": "".join(json.dumps(row) + "\n" for row in ROWS),
    "json list": json.dumps(ROWS, indent=1),
    "trainer state": json.dumps({"log_history": ROWS}, indent=1),
    "console": each_row("{{'loss': {loss}, 'learning_rate': {lr}, 'step': {step}}}"),
    "printed": each_row("step {step} | loss {loss} | lr {lr}"),
    "megatron": each_row(" iteration {step}/ 50 | learning rate: {lr} | lm loss: {loss} |"),
}
FORMS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "empty rows": lambda text: "\n" * 80 + text.replace("\n", "\n\n \n"),
    "title": lambda text: f"{TITLE}\n第一次实验\n\n{text}",
}
TABLES = {
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "quotes": table(quoting=csv.QUOTE_ALL),
    "header case": table([[" STEP", "Train Loss ", " Learning Rate "], *GRID[1:]]),
    "break in the header": table([["step", "train\nloss", "lr"], *GRID[1:]]),
    "empty cells": table([["", "", ""], *GRID[:3], ["", "", ""], *GRID[3:]]),
    "title with a comma": "Loss, step\n" + table(),
    "quoted breaks": table(with_notes('a "b"\n70,9.5,1,c\n\nd')),
    "a cell of many lines": table(with_notes("line\n" * 80)),
    "long cells": table(with_notes("长" * 200_000)),
}


def points(curves):
    return {
        tag: list(zip(series.steps.tolist(), series.values.tolist(), strict=True))
        for tag, series in curves.series.items()
    }


@pytest.fixture
def write(tmp_path):
    def write_file(text, name="训练 日志 [1].LOG", encoding="utf-8"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return path

    return write_file


@pytest.fixture
def write_book(tmp_path):
    def write_sheets(**sheets):
        book = openpyxl.Workbook()
        for title, grid in sheets.items():
            sheet = book.create_sheet(title)
            for row in grid:
                sheet.append(row)
        book.save(path := tmp_path / "损失 曲线.XLSX")
        return path

    return write_sheets


@pytest.mark.parametrize(
    ("log", "form"), [pair for pair in product(LOGS, FORMS) if pair != ("json list", "title")]
)
def test_every_text_format(write, log, form):
    assert points(read_log(write(FORMS[form](LOGS[log])))) == CLEAN


@pytest.mark.parametrize("form", TABLES)
def test_tables(write, form):
    assert points(read_log(write(TABLES[form]))) == CLEAN


@pytest.mark.parametrize("form", FORMS)
def test_a_runs_own_files(write, form):
    write(FORMS[form]('{"step": 0, "event": "start", "uniform_loss": 9}\n'), "跑 1/events.jsonl")
    curves = read_log(write(FORMS[form](LOGS["json lines"]), "跑 1/metrics.jsonl").parent, "utf-16")
    assert (points(curves), curves.baselines) == (CLEAN, {"uniform_loss": 9})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("METRICS.CSV", LOGS["table"]),
        ("Trainer_State.JSON", LOGS["trainer state"]),
        ("metrics.jsonl", LOGS["json lines"].replace('"lr"', '"learning_rate"')),
    ],
    ids=["csv", "state", "jsonl"],
)
def test_a_log_in_a_folder(write, name, text):
    assert points(read_log(write(text, f"实验 一/{name}").parent)) == CLEAN


def test_a_workbook(stoker, write_book):
    grid = [[TITLE], [], *with_notes("a\nb")[:3], [], *GRID[3:]]
    path = write_book(about=[["by", "me"]], first=grid, second=GRID[:2])
    curves = read_log(path)
    assert points(curves) == CLEAN
    assert curves.notes == [
        "Left out (1): the sheet “about”.",
        "Left out (1): lines above the header.",
        "Left out (1): columns without numbers.",
        "Left out (1): the sheet “second”.",
    ]
    assert "5 training" in stoker("doctor", path).out
    path.write_bytes(path.read_bytes()[:-99])
    assert "not a readable .xlsx" in stoker("doctor", path, status=2).err


@pytest.mark.parametrize("log", LOGS)
def test_an_encoding_is_named_and_never_guessed(write, log):
    text = LOGS[log].replace('"lr"', '"学习率"') if "json" in log else f"第一次实验\n{LOGS[log]}"
    path = write(text, encoding="gb18030")
    with pytest.raises(StokerError, match=r"\.LOG is not utf-8 text.*--data\.encoding gb18030"):
        read_log(path)
    assert points(read_log(path, "gb18030")) == CLEAN
    assert points(read_log(write(LOGS[log], encoding="utf-16"), "utf-16")) == CLEAN


def test_both_verbs_take_the_encoding(stoker, write, tmp_path):
    path = write(table([["步数", "损失", "学习率"], *GRID[1:]]), encoding="gb18030")
    stoker("doctor", path, "--data.encoding", "gb18030", "--json", tmp_path / "found.json")
    assert json.loads((tmp_path / "found.json").read_text())["version"] == 1
    stoker("report", path, "--data.encoding", "gb18030", "--out", tmp_path / "page.html")
    assert "data.encoding" in stoker("doctor", path, "--data.encoding", "hex", status=2).err


def test_a_growing_log_may_end_inside_a_character(write):
    path = write(LOGS["printed"] + "50%|█")
    path.write_bytes(path.read_bytes()[:-1])
    curves = read_log(path)
    assert (points(curves), curves.notes) == (CLEAN, ["Left out (1): unfinished or damaged lines."])


def test_a_quote_that_never_closes_costs_one_line(write):
    curves = read_log(write(table(GRID[:3]) + '25,"3.\n' + table(GRID[3:])))
    assert points(curves) == CLEAN
    assert curves.notes == ["Left out (1): unfinished or damaged lines, first at line 4."]


def test_an_empty_loss_is_counted(write):
    curves = read_log(write(table([*GRID[:3], [25, "n/a", ""], *GRID[3:]])))
    assert (points(curves), curves.notes) == (CLEAN, ["Left out (1): steps whose loss is empty."])


def test_a_flag_that_would_do_nothing_is_refused(stoker, write):
    assert "is for a script" in stoker("doctor", "--python", "x", write(table()), status=2).err
    assert "is for a log" in stoker("doctor", "--vocab_size", 9, write("", "a.py"), status=2).err


def test_no_column_hides_another(write):
    curves = read_log(write("step,lm_loss,loss,lr,lr\n1,2,3,4,5\n"))
    assert points(curves) == {
        tag: [(1, value)] for value, tag in enumerate(["loss", "loss (2)", "lr", "lr (2)"], 2)
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{TITLE}\nepoch;loss\n1;2\n", "no `step` column. Its columns are: epoch, loss."),
        ("step,cost\n1,2\n", "no `loss` column. Its columns are: step, cost."),
        ('{"n": 1, "cost": 2}\n' * 2, "no `step` or `loss` column. Its columns are: n, cost."),
        ('{"step": [1], "cost": [2]}', "no `loss` column. Its columns are: step, cost."),
        ('{"log_history": [{"step": 1, "f1": 2}]}', "Its columns are: step, f1."),
    ],
)
def test_a_missing_column_lists_those_that_exist(write, text, message):
    with pytest.raises(StokerError, match=message):
        read_log(write(text))


def test_a_missing_column_of_a_workbook(write_book):
    with pytest.raises(StokerError, match=r"Its columns are: step, cost\."):
        read_log(write_book(first=[[TITLE], ["step", "cost"], [1, 2]]))


@pytest.mark.parametrize("name", ["log", "events.jsonl"])
def test_the_limit_on_a_line(write, name):
    path = write('{"step": 1}\n', name)
    with path.open("r+b") as file:
        file.truncate(limits.MAX_LINE_LENGTH + 100)
    with pytest.raises(StokerError, match="line 2 is over 64,000,000 characters"):
        read_log(path if name == "log" else path.parent)


@pytest.mark.parametrize("depth", [limits.MAX_JSON_DEPTH, 100_000])
@pytest.mark.parametrize(
    ("name", "frame"),
    [("log", "%s\n{}"), ("log", "[%s]"), ("log", '{"log_history": [%s]}'), ("events.jsonl", "%s")],
)
def test_the_limit_on_nesting(write, name, frame, depth):
    path = write(frame % f'{{"step": 1, "loss": 2, "a": {"[" * depth}{"]" * depth}}}', name)
    with pytest.raises(StokerError, match="nested over 100 levels"):
        read_log(path if name == "log" else path.parent)


def test_the_limit_on_a_workbook(write_book, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_BYTES", 1 << 20)
    with zipfile.ZipFile(path := write_book(first=GRID), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("more", bytes(1 << 20))
    with pytest.raises(StokerError, match=r"unpacks to over 1\.0 MB"):
        read_log(path)


@pytest.mark.parametrize("unit", ["1", " ", "a/", "a ", "_", " (", "valid", '"', 'a","b\n'])
def test_a_repetitive_line_takes_no_longer_than_any_other(write, unit):
    starts = ("", "step ", "step 1 loss", '{"loss": 1,', " iteration 1/ 5 | learning ")
    text = "".join(start + unit * (20_000 // len(unit)) + "x\n" for start in starts)
    began = time.process_time()
    for log in ("table", "printed"):
        read_log(write(LOGS[log] + text))
    assert time.process_time() - began < 3

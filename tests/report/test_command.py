"""Where a report is written, and when."""

import os
import re
import subprocess
import sys

import faults
from support import train_words


def test_default_places(stoker, eventful_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = eventful_run("a", 40), eventful_run("b", 40)
    for _ in range(2):
        assert str(first / "report.html") in stoker("report", first).out
    stoker("report", first, second)
    assert "<h1>2 runs</h1>" in (tmp_path / "report.html").read_text()


def test_mistakes_are_named_and_nothing_is_overwritten(stoker, write_run, tmp_path):
    run, mine = write_run("run"), tmp_path / "mine.html"
    mine.write_text("<!doctype html>mine")
    for out in (mine, tmp_path):
        assert "is not a Stoker report" in stoker("report", run, "--out", out, status=2).err
    assert mine.read_text() == "<!doctype html>mine"
    assert "does not exist" in stoker("report", run / "no", status=2).err
    assert "holds no metrics.jsonl" in stoker("report", tmp_path, status=2).err


def test_a_name_that_is_not_utf8(stoker, write_run):
    run = write_run(os.fsdecode(b"run\xff"))
    stoker("report", run)
    assert "<h1>run\\udcff</h1>" in (run / "report.html").read_text()


def test_the_page_follows_lang(stoker, eventful_run):
    run = eventful_run("run", 600)
    stoker("report", run, "--lang", "zh")
    page = re.search("<main>.*</main>", (run / "report.html").read_text(), re.DOTALL)[0]
    headings = re.findall("<(?:h2|th)(?: [^>]*)?>([^<]+)<", page)
    assert len(headings) > 15
    assert [heading for heading in headings if heading.isascii()] == []


def test_no_torch(write_run):
    code = "import sys, stoker.cli; stoker.cli.main(sys.argv[1:]); print('torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, "report", write_run("run")])
    assert printed.endswith(b"report.html.\nFalse\n")


def test_a_run_ends_with_its_report(stoker, corpus, tmp_path):
    stoker(*train_words(corpus, tmp_path / "run"))
    assert ">finished</span>" in (tmp_path / "run/report.html").read_text()


def test_a_run_that_a_guard_stops_has_a_report(stoker, corpus, tmp_path, monkeypatch):
    faults.nan_gradient(monkeypatch.setattr, 3)
    stopping = {"monitor.check_for_nan_in_loss_and_grad": True}
    stoker(*train_words(corpus, tmp_path / "run", stopping), status=2)
    assert "Step 3 is not finite" in (tmp_path / "run/report.html").read_text()


def test_a_failure_to_draw_does_not_fail_the_run(stoker, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.report.page.render", lambda *_: 1 / 0)
    assert "report was not written" in stoker(*train_words(corpus, tmp_path / "run")).err


def test_another_trainers_log_is_drawn_with_its_findings(stoker, tmp_path):
    log, page = tmp_path / "<log>.csv", tmp_path / "page.html"
    log.write_text("step,loss\n1,120\n2,90\n")
    stoker("report", log, "--out", page)
    assert '<p data-role="error">error: initial-loss</p>' in page.read_text()
    assert "<log>" not in page.read_text()

"""Each tracker with its real client, offline; and trackers that fail."""

import html
import json
import os
import signal
import subprocess
import sys

import pytest
from support import events, metric, slow, snapshot

from stoker.config.settings import Settings
from stoker.integrations.trackers import trackers
from stoker.integrations.trackers.trackers import Trackers

STEPS = {"eval.every": 2, "log.project": "one"}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("WANDB_", "SWANLAB_", "MLFLOW_")):
            monkeypatch.delenv(name)
    for name, value in {
        "HOME": tmp_path / "home",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "SWANLAB_MODE": "offline",
        "SWANLAB_PROBE_HARDWARE": "false",
        "SWANLAB_PROBE_REQUIREMENTS": "false",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }.items():
        monkeypatch.setenv(name, str(value))
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path)


class Recorded:
    """What a client has stored."""

    def __init__(self):
        self.ids, self.points, self.texts, self.config = set(), {}, {}, {}

    def add(self, tag, step, value):
        self.points.setdefault(tag, []).append((step, value))


def log_records(path):
    """W&B and SwanLab both write LevelDB's log format, after a header of 7 bytes."""
    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield record
            record = b""


def read_wandb(run):
    from wandb.proto.wandb_internal_pb2 import Record

    found = Recorded()
    for file in sorted(run.glob("trackers/wandb/wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, log_records(file)):
            found.ids |= {record.run.run_id} - {""}
            found.config |= {item.key: json.loads(item.value_json) for item in record.config.update}
            row = {
                item.key or ".".join(item.nested_key): json.loads(item.value_json)
                for item in record.history.item
            }
            for tag, value in row.items():
                found.add(tag, row["step"], value)
                if tag.endswith(".path"):
                    page = (file.parent / "files" / value).read_bytes().decode()
                    text = page.removesuffix("</pre>").split(">", 2)[2]
                    found.texts[tag.removesuffix(".path"), row["step"]] = html.unescape(text)
    return found


def read_swanlab(run):
    import yaml
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record

    found = Recorded()
    for file in sorted(run.glob("trackers/swanlab/run-*/*.swanlab")):
        config = yaml.safe_load((file.parent / "files/config.yaml").read_text())
        found.config |= {key: entry["value"] for key, entry in config.items()}
        for record in map(Record.FromString, log_records(file)):
            found.ids |= {record.start.id} - {""}
            if record.HasField("scalar"):
                found.add(record.scalar.key, record.scalar.step, record.scalar.value.number)
            for item in record.media.value.items:
                text = next(file.parent.rglob(item.filename)).read_bytes().decode()
                found.texts[record.media.key, record.media.step] = text
    return found


def read_mlflow(run):
    """The file store is plain text."""
    found = Recorded()
    for folder in (each.parent for each in run.parent.glob("mlruns/*/*/metrics")):
        found.ids.add(folder.name)
        for file in [*folder.glob("params/*"), *folder.glob("tags/*")]:
            found.config[file.name] = file.read_text()
        for file in folder.glob("metrics/*"):
            for _, value, step in map(str.split, file.read_text().splitlines()):
                found.add(file.name, int(step), float(value))
        for file in folder.glob("artifacts/**/step-*.txt"):
            key = str(file.parent.relative_to(folder / "artifacts"))
            found.texts[key, int(file.stem[5:])] = file.read_bytes().decode()
    return found


READERS = {"wandb": read_wandb, "swanlab": read_swanlab, "mlflow": read_mlflow}


def opened(run, name):
    return Trackers(Settings.from_flat({"log.trackers": [name]}), run)


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_a_run_and_its_resume_reach_one_tracker_run(train, run, name):
    before = dict(os.environ), sys.excepthook, signal.getsignal(signal.SIGINT)
    monitored = {"monitor.local_norm_format": "log", "monitor.weight_state_format": "log"}
    first = train({"log.trackers": name, "train.steps": 4, **STEPS, **monitored})
    assert f"{name}: " in first.out
    assert "tracker" not in first.err + train({"train.steps": 6, **STEPS}).err
    assert (dict(os.environ), sys.excepthook, signal.getsignal(signal.SIGINT)) == before

    found = READERS[name](run)
    assert found.ids == {json.loads((run / "trackers" / name / "run.json").read_text())["id"]}
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    tags = {tag for row in rows for tag in row} - {"step"}
    assert {"loss", "val_loss"} < tags and any("/" in tag for tag in tags)
    for tag in tags:
        assert found.points[tag.replace("/", ".") if name == "mlflow" else tag] == metric(run, tag)
    samples = [found.texts["sample", step] for step in (2, 4, 6)]
    assert samples == [event["text"] for event in events(run, "sample")]
    assert (str(found.config["model.width"]), str(found.config["train.steps"])) == ("32", "6")


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_texts_and_steps_that_are_taken_again(run, capsys, name):
    sent = opened(run, name)
    sent.event(0, "baseline", {"val_loss": 3.0})
    for step, loss in (1, 2.0), (2, 9.0), (2, 1.5), (3, 1.0):
        sent.metrics(step, {"loss": loss, "val_bpb": None})
    sent.event(3, "finding", {"code": "plateau", "message": "Flat."})
    for rank in "best", "worst":
        sent.event(3, "ranked_sample", {"rank": rank, "text": "<b>月亮</b>"})
    sent.event(3, "finish", {})
    sent.close()
    assert capsys.readouterr().err == ""
    found = READERS[name](run)
    again = [] if name == "swanlab" else [(2, 1.5)]
    assert found.points["loss"] == [(1, 2.0), (2, 9.0), *again, (3, 1.0)]
    assert found.points["val_loss"] == [(0, 3.0)]
    assert found.texts == {
        ("finding/plateau", 3): "code: plateau\nmessage: Flat.",
        ("ranked_sample/best", 3): "rank: best\ntext: <b>月亮</b>",
        ("ranked_sample/worst", 3): "rank: worst\ntext: <b>月亮</b>",
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_a_client_records_nothing_of_its_surroundings(run, tmp_path, monkeypatch, name):
    monkeypatch.delenv("SWANLAB_PROBE_REQUIREMENTS")
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    author = ["-c", "user.name=hunter2", "-c", "user.email=hunter2@example.invalid"]
    for words in (
        ["init", "-b", "hunter2"],
        ["remote", "add", "origin", "https://me:hunter2@example.invalid/private.git"],
        [*author, "commit", "--allow-empty", "-m", "hunter2"],
    ):
        subprocess.run(["git", *words], check=True, capture_output=True)
    sent = opened(run, name)
    sent.metrics(1, {"loss": 2.0})
    sent.close()
    assert READERS[name](run).points["loss"] == [(1, 2.0)]
    written = snapshot(run) | snapshot(tmp_path / "mlruns")
    private = b"hunter2", b"example.invalid", b"trackers.clients", b"trackers/clients", b"numpy=="
    uploaded = {path: content for path, content in written.items() if path.suffix != ".log"}
    assert [
        (p, word) for p, content in uploaded.items() for word in private if word in content
    ] == []


@pytest.mark.slow
def test_a_wandb_run_of_the_users_own_is_left_alone(run, tmp_path):
    import wandb

    try:
        own = wandb.init(dir=tmp_path)
        sent = opened(run, "wandb")
        sent.metrics(1, {"loss": 2.0})
        sent.close()
        own.log({"mine": 1})
        assert wandb.run is own
        assert (own.summary["mine"], own.summary.get("loss")) == (1, None)
    finally:
        wandb.teardown()
    assert read_wandb(run).points["loss"] == [(1, 2.0)]


@pytest.mark.slow
def test_a_real_client_that_cannot_start_does_not_stop_training(train, run, tmp_path):
    (tmp_path / "mlruns").write_text("not a folder")
    assert train({"log.trackers": "mlflow"}).err.count("The tracker mlflow") == 1
    assert events(run, "finish")[0]["step"] == 10


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Puts a SwanLab that runs `fault` in one of its calls before the real one."""

    def install(call, fault):
        (package := tmp_path / "site/swanlab").mkdir(parents=True)
        (package / "sdk.py").touch()
        (package / "__init__.py").write_text(
            "import os, signal, time\nfrom unittest.mock import MagicMock\n"
            f"Settings, init = MagicMock(), MagicMock()\ndef fault(*_, **__): {fault}\n"
            f"init{call and '.return_value.'}{call}.side_effect = fault\n"
        )
        monkeypatch.syspath_prepend(package.parent)

    return install


@pytest.mark.parametrize(
    ("call", "fault", "reason"),
    [
        ("", "input('API key?')", "EOFError"),
        slow("log", "raise OSError('lost')", "OSError: lost"),
        slow("log", "os._exit(7)", "status 7"),
        slow("log", "signal.raise_signal(signal.SIGALRM)", "stopped answering"),
        slow("finish", "raise OSError('lost')", "OSError: lost"),
    ],
)
def test_a_fault_gives_one_note(train, run, faulty, call, fault, reason):
    faulty(call, fault)
    notes = train({"log.trackers": "swanlab"}).err
    assert notes.count("The tracker swanlab") == 1
    assert reason in notes
    assert events(run, "finish")[0]["step"] == 10


@pytest.mark.parametrize(("most", "reason"), [(10**5, "keep up"), (10**9, "did not finish")])
def test_a_client_that_hangs_blocks_nothing(run, faulty, monkeypatch, capsys, most, reason):
    faulty("", "time.sleep(600)")
    monkeypatch.setattr(trackers, "FINISH_SECONDS", 0)
    monkeypatch.setattr(trackers, "MAX_UNSENT_BYTES", most)
    sent = opened(run, "swanlab")
    process = sent._senders[0]._process
    for step in range(50):  # Far more than a pipe holds.
        sent.event(step, "sample", {"text": "a" * 100_000})
    sent.close()
    (note,) = capsys.readouterr().err.splitlines()
    assert reason in note
    assert process.wait() == -signal.SIGKILL


def test_a_missing_library_is_named_before_any_work(train, run, monkeypatch):
    for module in "wandb", "wandb.sdk":
        monkeypatch.setitem(sys.modules, module, None)
    assert "pip install 'stoker[wandb]'" in train({"log.trackers": "wandb"}, status=2).err
    assert not run.exists()

"""Whatever is written is read back, and a damaged file is refused only with good reason."""

import codecs
import csv
import io
import json
import math
import zipfile

import openpyxl
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from stoker.doctor.files import examine_file
from stoker.doctor.rules.logs import diagnose_log
from stoker.errors import StokerError
from stoker.report.charts import chart_data
from stoker.report.tables import Tables
from stoker.runs.logs import read_log
from stoker.runs.torch_file import read_torch_file

quick = settings(max_examples=25)


def as_table(losses, delimiter=",", note="a"):
    rows = [["step", "note", "loss"], *([step, note, loss] for step, loss in losses.items())]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue().encode()


def as_events(losses):
    writer = RecordWriter(file := io.BytesIO())
    for step, loss in losses.items():
        event = Event(step=step)
        event.summary.value.add(tag="train/loss", simple_value=loss)
        writer.write(event.SerializeToString())
    return file.getvalue()


def as_workbook(losses):
    book = openpyxl.Workbook()
    for row in [("step", "loss"), *losses.items()]:
        book.active.append([str(cell) for cell in row])
    book.save(file := io.BytesIO())
    return file.getvalue()


def as_objects(losses):
    return [{"step": step, "loss": loss, "lr": 1e-4} for step, loss in losses.items()]


def as_lines(template):
    return lambda losses: "".join(template % point + "\n" for point in losses.items()).encode()


WRITERS = {
    "table.csv": as_table,
    "book.xlsx": as_workbook,
    "tfevents": as_events,
    "list.json": lambda losses: json.dumps(as_objects(losses)).encode(),
    "state.json": lambda losses: json.dumps({"log_history": as_objects(losses)}, indent=1).encode(),
    "lines.jsonl": lambda losses: "\n".join(map(json.dumps, as_objects(losses))).encode(),
    "metrics.jsonl": lambda losses: "\n".join(map(json.dumps, as_objects(losses))).encode(),
    "console.log": as_lines("{'step': %d, 'loss': %r, 'epoch': 0.5}"),
    "printed.log": as_lines("iter %d: loss %r, time 41.27ms"),
    "megatron.log": as_lines(" iteration %d/ 500 | learning rate: 1E-04 | lm loss: %E |"),
    "mindformers.log": as_lines("Epoch:[ 1/ 1], step:[ %d/ 500], loss: %r, overflow cond: False"),
}
LOSSES = {step: 2 + 8 / step for step in range(1, 21)}
WEIGHT = torch.arange(12.0).view(3, 4)
curves = st.dictionaries(
    st.integers(0, 10**9), st.floats(0, 1024, width=32) | st.just(math.nan), min_size=1, max_size=12
).map(lambda losses: dict(sorted(losses.items())))
ODD = [b"nan", b"-1", b"1e308", b"1e999", b"9" * 5000, b'"', b"\n", b"null", b"[", b"{}", b"\xff"]
edits = st.lists(
    st.tuples(
        st.integers(0, 9999),
        st.sampled_from([0, 1, 1, 4, 10**6]),
        st.sampled_from(ODD) | st.binary(max_size=2),
    ),
    min_size=1,
    max_size=3,
)


def edited(data, changes):
    for place, removed, added in changes:
        at = place * 7919 % (len(data) + 1)
        data = data[:at] + added + data[at + removed :]
    return data


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    (folder / "events.jsonl").touch()

    def write_file(name, data):
        (folder / name).unlink(missing_ok=True)  # It may still be mapped.
        (folder / name).write_bytes(data)
        return folder / name

    return write_file


def read_back(path):
    loss = read_log(path).series["loss"]
    return dict(zip(loss.steps.tolist(), loss.values.tolist(), strict=True))


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=12)
@given(losses=curves)
def test_what_is_written_is_read(write, name, losses):
    path = write(name, WRITERS[name](losses))
    assert read_back(path) == pytest.approx(losses, nan_ok=True)


@quick
@given(losses=curves, delimiter=st.sampled_from(",;\t"), note=st.text('a1 ,;\t"\n\r损', max_size=9))
def test_no_text_in_a_cell_changes_the_curve(write, losses, delimiter, note):
    path = write("table.csv", as_table(losses, delimiter, note))
    assert read_back(path) == pytest.approx(losses, nan_ok=True)


def unless_refused(read, path):
    try:
        return read(path)
    except StokerError:
        return None


def is_utf8(data):
    """A log that is still being written may end in the middle of a character."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data)
    except UnicodeDecodeError:
        return False
    return True


def members(data):
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except Exception:
        return None


def has_an_intact_loss(name, written, damaged):
    """Whether the damage spared a record, and all that the format needs to reach that record."""
    lines, damaged_lines = written.splitlines(True), damaged.splitlines(True)
    match name:
        case "book.xlsx":
            return damaged.startswith(written[:4]) and members(damaged) == members(written)
        case "tfevents":  # Only the record before it tells where a record begins.
            return damaged.startswith(as_events({1: LOSSES[1]}))
        case "state.json":  # It is read up to the first damage.
            return damaged.startswith(written[: written.index(b"}") + 1])
        case "list.json":  # It is one line, and so is read whole or not at all.
            try:
                return any(row in json.loads(damaged) for row in as_objects(LOSSES))
            except (ValueError, TypeError):
                return False
        case "table.csv":
            return damaged_lines[:1] == lines[:1] and bool({*lines[1:]} & {*damaged_lines})
    return bool({*lines} & {*damaged_lines})


@pytest.mark.parametrize("name", WRITERS)
@quick
@given(changes=edits)
@example(changes=[(0, 0, b"")])
@example(changes=[(0, 10**6, b"")])
@example(changes=[(1, 0, b"\xff")])
def test_a_damaged_log_is_read_while_it_has_an_intact_loss(write, name, changes):
    written = WRITERS[name](LOSSES)
    damaged = edited(written, changes)
    run = unless_refused(read_log, write(name, damaged))
    if name == "metrics.jsonl":  # Our own run is always read, even if nothing is left of it.
        assert run is not None
    elif not damaged or not (name in ("book.xlsx", "tfevents") or is_utf8(damaged)):
        assert run is None
    elif has_an_intact_loss(name, written, damaged):
        assert run is not None
        assert "loss" in run.series
    if run is not None:
        json.dumps([diagnose_log(run).to_json(), chart_data([run])], allow_nan=False)
        Tables.of(run)


@given(bit=st.integers(0, 8 * len(as_events(LOSSES)) - 1))
@example(bit=8 * 12 - 1)
@example(bit=8 * 12)
def test_a_flipped_bit_in_an_event_file_is_never_believed(write, bit):
    data = bytearray(as_events(LOSSES))
    data[bit // 8] ^= 1 << bit % 8
    record, offset = divmod(bit // 8, len(data) // len(LOSSES))
    # A record's first 12 bytes give its length. Without that, the later records are lost too.
    steps = list(LOSSES)
    survivors = steps[:record] + ([] if offset < 12 else steps[record + 1 :])
    path = write("tfevents", data)
    if not survivors:
        assert unless_refused(read_log, path) is None
        return
    assert read_back(path) == pytest.approx({step: LOSSES[step] for step in survivors})
    assert read_log(path).notes


def as_torch(zipped):
    saved = {"weight": WEIGHT, "optimizer": {"param_groups": [{"lr": 0.1}]}}
    torch.save(saved, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return file.getvalue()


CHECKPOINTS = {
    "zip": as_torch(True),
    "legacy": as_torch(False),
    "safetensors": save({"weight": WEIGHT}),
}


def is_intact(kind, damaged):
    """Whether the format's own library still loads the checkpoint, with the weight's shape."""
    if kind == "zip" and members(damaged) != members(CHECKPOINTS[kind]):
        return False  # PyTorch does not verify the checksums, and we do.
    try:
        tensors = (
            load(damaged)
            if kind == "safetensors"
            else torch.load(io.BytesIO(damaged), weights_only=True)
        )
        return tensors["weight"].shape == WEIGHT.shape
    except Exception:
        return False


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("kind", CHECKPOINTS)
@given(changes=edits)
@example(changes=[(0, 0, b"")])
def test_a_damaged_checkpoint_is_read_while_it_still_loads(write, kind, changes):
    damaged = edited(CHECKPOINTS[kind], changes)
    diagnosis = unless_refused(examine_file, write("saved", damaged))
    if diagnosis is None:
        assert not is_intact(kind, damaged)
    else:
        diagnosis.to_json()


@pytest.mark.parametrize("kind", CHECKPOINTS)
@quick
@given(data=st.data())
def test_a_truncated_checkpoint_is_refused(write, kind, data):
    length = data.draw(st.integers(0, len(CHECKPOINTS[kind]) - 1))
    assert unless_refused(examine_file, write("saved", CHECKPOINTS[kind][:length])) is None


@pytest.mark.parametrize("kind", CHECKPOINTS)
@quick
@given(values=st.binary(min_size=48, max_size=48))
def test_no_values_of_a_weight_get_a_checkpoint_refused(write, kind, values):
    damaged = CHECKPOINTS[kind].replace(WEIGHT.numpy().tobytes(), values)
    examine_file(write("saved", damaged)).to_json()


@pytest.mark.parametrize("damage", [b"Nr\xff\xff\xff\x7f", b"\x8e" + b"\x7f" * 8])
def test_a_damaged_size_in_a_pickle_is_not_allocated(write, damage):
    with pytest.raises(StokerError, match="damaged"):
        read_torch_file(write("saved", b"\x80\x02" + damage + b"."))


def test_a_flipped_bit_in_a_tensor_is_noticed_when_it_is_read(write):
    data = as_torch(True).replace(torch.tensor([11.0]).numpy().tobytes(), b"\0\0\x31\x41")
    with pytest.raises(ValueError, match="checksum"):
        read_torch_file(write("saved", data))["weight"].read()

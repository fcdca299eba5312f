"""The settings that choose columns, rows and the tokens that have a loss."""

import json
from pathlib import Path

import pytest
from hf_models import write_base

from stoker.config.parsing import parse_settings
from stoker.config.settings import Settings
from stoker.data.cache import Cache
from stoker.data.examples.audit import rendered
from stoker.data.examples.sets import open_examples
from stoker.data.pretrain.documents import Documents
from stoker.data.prompt_format import choose_chat_template, set_prompt_format
from stoker.data.tokenizer import open_tokenizer
from stoker.errors import StokerError


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
def examples(base, tmp_path, monkeypatch):
    """All calls share one cache, so a setting that its key forgets gives a wrong result."""
    monkeypatch.chdir(tmp_path)

    def open_(**data):
        given = {"train.seq_len": 99, "eval.tokens": data.get("val_size", 0) and 99}
        given |= {f"data.{name}": value for name, value in (data | {"format": "chat"}).items()}
        settings, tokenizer = Settings.from_flat(parse_settings(given, "")), open_tokenizer(base)
        set_prompt_format(tokenizer, settings.data)
        return open_examples(settings, tokenizer, Cache(tmp_path / "cache"))

    return open_


def write(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def pairs(name, numbers):
    return write(name, [{"prompt": f"q{n}", "completion": f"{n}"} for n in numbers])


def texts(examples, part="training"):
    selection = getattr(examples, part)
    shown = (rendered(selection.store.read(n), examples.tokenizer).plain for n in selection.numbers)
    return [text.replace("<open>", "").replace("<close>", "|").strip() for text in shown]


def answers(examples, part="training"):
    return [int(text.partition("⟦")[2][:-2]) for text in texts(examples, part)]


def test_max_samples_takes_the_first_rows_of_each_path(examples, capsys):
    pairs("folder/a.jsonl", range(2)), pairs("folder/b.jsonl", range(2, 6))
    paths = ["folder", pairs("c.jsonl", range(10, 15))]
    assert len(answers(examples(path=paths))) == 11
    for _ in ("built", "cached"):
        assert answers(examples(path=paths, max_samples=3)) == [0, 1, 2, 10, 11, 12]
        assert "5 left out by data.max_samples" in capsys.readouterr().out


def test_mask_history_and_train_on_prompt(examples):
    path = write("a.jsonl", [{"prompt": "c", "completion": "d", "history": [["a", "b"]]}])
    assert texts(examples(path=path)) == ["user a|assistant ⟦b|⟧user c|assistant ⟦d|⟧"]
    assert texts(examples(path=path, mask_history=True)) == [
        "user a|assistant b|user c|assistant ⟦d|⟧"
    ]
    assert texts(examples(path=path, train_on_prompt=True)) == [
        "⟦user a|assistant b|user c|assistant d|⟧"
    ]
    with pytest.raises(StokerError, match="only for SFT"):
        examples(path=path, train_on_prompt=True, mask_history=True)


def test_with_mask_history_a_long_chat_loses_its_oldest_turns(examples):
    row = {"prompt": "c", "completion": "d", "history": [["x" * 70, "y"], ["a", "b"]]}
    found = examples(path=write("a.jsonl", [row]), mask_history=True, too_long="cut_end")
    assert texts(found) == ["user a|assistant b|user c|assistant ⟦d|⟧"]


def test_data_sets_with_different_columns_train_together(examples):
    tasks = write("a.jsonl", [{"i": "a", "x": "b", "o": "c"}, {"i": "d", "x": "", "o": "e"}])
    turns = [{"by": "S", "text": "-"}, {"by": "Q", "text": "f"}, {"by": "A", "text": "g"}]
    roles = {"S": "drop", "Q": "user", "A": "assistant"}
    layouts = [
        {"columns": {"prompt": ["{i}+{x}", "i"], "completion": "o"}, "system": "s"},
        {"columns": {"messages": "t"}, "fields": {"role": "by", "content": "text"}, "roles": roles},
    ]
    assert texts(examples(path=[tasks, write("b.jsonl", [{"t": turns}])], layouts=layouts)) == [
        "system s|user a+b|assistant ⟦c|⟧",
        "system s|user d|assistant ⟦e|⟧",
        "user f|assistant ⟦g|⟧",
    ]


def test_slices_of_one_file_train_and_validate(examples):
    path = pairs("a.jsonl", range(10))
    found = examples(
        path=path, layouts={"rows": ":80%"}, eval_path=path, eval_layouts={"rows": "-2:"}
    )
    assert (answers(found), answers(found, "validation")) == (list(range(8)), [8, 9])


@pytest.mark.parametrize(("samples", "distinct"), [(4, 4), (25, 10)])
def test_samples_repeat_only_once_every_row_is_drawn(examples, samples, distinct):
    drawn = answers(examples(path=pairs("a.jsonl", range(10)), layouts={"samples": samples}))
    assert (len(drawn), len(set(drawn))) == (samples, distinct)


@pytest.mark.parametrize(("size", "count"), [(0.3, 12), (5, 5)])
def test_val_size(examples, size, count):
    assert len(examples(path=pairs("a.jsonl", range(40)), val_size=size).validation) == count


@pytest.mark.parametrize(
    ("layouts", "error"),
    [
        (["{"], "is not a layout"),
        ([{"rows": "half"}], "is not a layout"),
        ([{"colums": {}}], "is not a layout"),
        ([{}, {}], "2 layouts for 1 path"),
        ([{"columns": {"prompt": "absent", "completion": "completion"}}], "no column 'absent'"),
    ],
)
def test_bad_layouts(examples, layouts, error):
    with pytest.raises(StokerError, match=error):
        examples(path=pairs("a.jsonl", range(3)), layouts=layouts)


def test_lines_of_a_text_file_can_be_documents(tmp_path):
    (file := tmp_path / "a.txt").write_text("one\n\ntwo\nthree")
    given = {"data.path": file, "data.layouts": {"lines": True}, "data.max_samples": 3}
    documents = Documents([file], Settings.from_flat(parse_settings(given, "")).data)
    assert [text.text for text in documents.read("")] == ["one", "two"]
    assert (documents.left_out.empty, documents.account.unselected) == (1, 1)


def test_a_model_without_its_own_template_can_be_refused(base):
    tokenizer = open_tokenizer(base)
    tokenizer.chat_template = None
    with pytest.raises(StokerError, match="no chat template of its own"):
        choose_chat_template(tokenizer, Settings.from_flat({"data.chat_template": "own"}).data)

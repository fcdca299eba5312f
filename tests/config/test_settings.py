"""Settings from flags and YAML."""

import io
import sys

import pytest

from stoker import console
from stoker.cli import VERBS, main
from stoker.cli.flags import Parser, user_request
from stoker.config.parsing import SETTINGS, config_text, no_such_settings
from stoker.config.settings import Settings
from stoker.errors import StokerError


@pytest.fixture
def parse(tmp_path):
    def parse(flags="", yaml="", only=()):
        path = tmp_path / "run.yaml"
        path.write_bytes(yaml.encode())
        parser = Parser("stoker train")
        parser.add_settings(*only)
        arguments = parser.parse_args(["--config", str(path), *flags.split()])
        return user_request(arguments, "train").settings

    return parse


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("optim.lr", "1e-4", 0.0001),
        ("optim.lr", "1", 1.0),
        ("train.tokens", "2e9", 2_000_000_000),
        ("train.steps", "10_000", 10_000),
        ("train.seed", "9007199254740993", 2**53 + 1),
        ("data.path", "a.jsonl", ["a.jsonl"]),
        ("data.weights", "2", [2.0]),
        ("data.text", "no", "no"),
        ("data.text", "007", "007"),
        ("model.tied", "False", False),
        ("model.tied", "yes", True),
        ("optim.name", "AdamW", "adamw"),
    ],
)
def test_flags_and_yaml_read_alike(name, text, value, parse):
    nested = name.replace(".", ":\n  ") + f": {text}"
    for given in (parse(f"--{name} {text}"), parse(yaml=nested), parse(yaml=f"{name}: {text}")):
        assert given == {name: value} and type(given[name]) is type(value)


@pytest.mark.parametrize(
    ("flags", "yaml", "expected"),
    [
        ("--optim.lr 2", "optim: {lr: 1, clip: 3}", {"optim.lr": 2, "optim.clip": 3}),
        ("--train.epochs 2", "train: {steps: 5}", {"train.epochs": 2}),
        ("--data.path a b --data.path c", "data: {path: [d]}", {"data.path": ["a", "b", "c"]}),
        ("--model.tied", "model:\ntrain: {steps: null}", {"model.tied": True}),
        ("", "\ufeffdata:\r\n  text: 正文\r\n", {"data.text": "正文"}),
    ],
)
def test_what_is_given(flags, yaml, expected, parse):
    assert parse(flags, yaml) == expected


def test_a_verb_takes_only_its_own_settings_from_a_file(parse):
    assert parse(yaml="data: {text: a}\noptim: {lr: 1}", only=["data."]) == {"data.text": "a"}


def test_saved_settings_read_back_the_same(parse):
    values = {"data.path": ["null", "语料 *.csv"], "optim.lr": 1e-5, "log.sample_prompt": " a:\n"}
    settings = Settings.from_flat(values)
    assert Settings.from_flat(parse(yaml=config_text(settings))) == settings


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--train.stpes 1", "Did you mean --train.steps?"),
        ("--lr=1", "Did you mean --optim.lr?"),
        ("--train.steps 0", "--train.steps: must be at least 1, not 0"),
        ("--train.steps 1.5", "expected a whole number"),
        ("--model.dropout 1", "must be below 1"),
        ("--optim.lr nan", "expected a number"),
        ("--data.weights 1 0", "must be above 0"),
        ("--optim.name sgd", "expected one of muon, adamw"),
        ("--data.encoding hex", "not a text encoding"),
        ("--config missing.yaml", "missing.yaml: No such file"),
        ("", "needs --out"),
    ],
)
def test_bad_flags(flags, expected, stoker):
    assert expected in stoker("train", *flags.split(), status=2).err


@pytest.mark.parametrize(
    ("yaml", "expected"),
    [
        ("trian: {steps: 1}", "Did you mean train.steps?"),
        ("train: {steps: [1, 2]}", "train.steps: expected a single value"),
        ("train: {steps: 1}\ntrain: {seed: 1}", "`train` is given twice"),
        ("train: {steps: 1}\ntrain.steps: 2", "train.steps is given twice"),
        ("train:\n\tsteps: 1", "plain space or colon: tab"),
        ("train:\n  steps：1", "Line 2 has a character"),
        ("train：\n  steps: 1", "fullwidth colon"),
        ("train:\n  steps:\xa01\n  seed: 2", "no-break space"),
        ("train:\n\u3000steps: 1", "ideographic space"),
        ("- train", "should hold sections"),
        ("version: 99", "Upgrade Stoker"),
    ],
)
def test_bad_yaml(yaml, expected, parse):
    with pytest.raises(StokerError, match=r"run\.yaml") as caught:
        parse(yaml=yaml)
    assert expected in str(caught.value)


@pytest.mark.parametrize("name", ["optimiser", "optim.beta3", "train.layers_", "path", "lora.r"])
def test_a_name_is_suggested_only_if_it_is_surely_the_one(name):
    assert "Did you mean" not in no_such_settings([name], SETTINGS)


@pytest.mark.parametrize("verb", VERBS)
def test_help(verb, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([verb, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: stoker {verb}")


def test_text_that_the_locale_cannot_spell_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    monkeypatch.setattr("stoker.cli.prepare.run", lambda _: console.say("猫\x1b"))
    assert main(["prepare", "--out", "unused"]) == 0
    assert sys.stdout.buffer.getvalue() == b"\\u732b\\x1b\n"

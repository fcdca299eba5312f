"""Help that can be scanned, and answers to other trainers' names."""

import re

import pytest
from rich.cells import cell_len

from stoker.cli import VERBS, main
from stoker.cli.flags import Parser
from stoker.config.foreign_names import FOREIGN_SETTINGS
from stoker.config.parsing import SETTINGS
from stoker.config.settings import help_by_setting


def settings_in_help(capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        main(words)
    return set(re.findall(r"^  --(\w+\.\w+)", capsys.readouterr().out, re.M))


@pytest.mark.parametrize("verb", ["train", "finetune", "plan"])
def test_help_shows_a_dozen_settings_and_the_rest_on_request(capsys, verb):
    assert len(settings_in_help(capsys, verb, "--help")) == 12
    assert settings_in_help(capsys, verb, "--help", "all") == SETTINGS.keys()
    of_lora = {name for name in SETTINGS if name.startswith("lora.")}
    assert settings_in_help(capsys, verb, "-h", "lora") == of_lora


@pytest.mark.parametrize("verb", VERBS)
def test_each_verbs_help_names_real_settings(capsys, verb):
    assert settings_in_help(capsys, verb, "--help") <= SETTINGS.keys()


def test_foreign_flags_are_all_answered_at_once(stoker):
    error = stoker("train", "--hidden_size", 8, "--num-hidden-layers=2", status=2).err
    assert re.findall(r"Stoker calls it (\S+)\.$", error, re.M) == ["model.width", "model.layers"]


def test_a_foreign_value_is_answered(stoker):
    error = stoker("finetune", "--optim.name", "adamw_torch", status=2).err
    assert "not 'adamw_torch'. Stoker calls it adamw." in error


def test_the_answers_name_real_settings():
    named = set(re.findall(r"\b[a-z]+\.[a-z_]+\d?", " ".join(FOREIGN_SETTINGS.values())))
    assert len(named) > 5
    assert named <= SETTINGS.keys()


def test_every_setting_has_help_in_whole_sentences():
    texts = help_by_setting()
    assert texts.keys() == SETTINGS.keys()
    assert [text for text in texts.values() if not re.fullmatch(r"[A-Z].{15,}\.", text)] == []


@pytest.mark.parametrize("verb", VERBS)
def test_chinese_help_has_no_english_sentence_and_fits_the_terminal(capsys, monkeypatch, verb):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit, match="0"):
        main([verb, "--lang", "zh", "--help", *(["all"] if verb == "train" else [])])
    _, *lines = capsys.readouterr().out.splitlines()
    help_lines = [line for line in lines if not line.startswith("  -")]
    assert max(map(cell_len, help_lines)) <= 80
    assert [line for line in lines if re.search(r" (the|The|of|is|Default:) ", line)] == []


def test_help_may_have_a_percent_sign(capsys):
    parser = Parser("stoker test", "About 5% of it.")
    parser.add_argument("--share", help="Up to 10% (of all).")
    parser.show_help(None)
    assert re.findall(r"\d+%+", capsys.readouterr().out) == ["5%", "10%"]


@pytest.mark.parametrize("words", ["--lang zh", "--help --lang zh", "--lang=zh -h"])
def test_the_list_of_verbs_in_chinese(stoker, words):
    assert re.search(r"^  train +预训练模型", stoker(*words.split()).out, re.M)


@pytest.mark.parametrize(
    ("words", "english", "chinese"),
    [
        ("export", "arguments are required: model", "缺少必需的参数：model"),
        ("export m --out", "--out: expected one argument", "--out：后面需要一个值"),
        ("eval m --tasks", "expected at least one argument", "--tasks：后面至少需要一个值"),
        ("export m --dtype int4", "invalid choice: 'int4'", "--dtype：'int4' 无效"),
        ("export m --adapters=1", "ignored explicit argument", "不能带值 '1'"),
        ("export m n", "unrecognized arguments: n", "无法识别的参数：n"),
        ("eval m --limit 0", "--limit: must be at least 1", "不能小于 1"),
        ("train --optim.lr x", "expected a number", "--optim.lr：应为数字"),
        ("train --hidden_size 1", "calls it model.width", "它在 Stoker 中叫 model.width"),
        ("train --config absent.yaml", "No such file", "文件或目录不存在"),
        ("generate m --chat", "There is no setting --chat.", "没有 --chat 这个设置"),
        ("import m --vocab-file v", "There is no setting --vocab-file.", "没有 --vocab-file"),
        ("megatron --mock-data", "give a token store", "请用 --data-path 给出 token 库"),
    ],
)
def test_a_bad_command_is_explained_in_either_language(stoker, words, english, chinese):
    assert english in stoker(*words.split(), status=2).err
    assert chinese in stoker("--lang", "zh", *words.split(), status=2).err

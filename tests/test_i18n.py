"""Every message has its Chinese, and every verb speaks it."""

import ast
import pickle
import re
import string
import tomllib

import pytest
from messages import TEMPLATED, calls, has_words, messages_by_file, package_of, trees

from stoker import StokerError, cli, i18n
from stoker.i18n import Message, catalogue

PACKAGES = sorted({package_of(path) for path in trees()})
CHINESE = re.compile("[一-鿿]")
SHOWN = {"console.say", "console.note", "console.error", "console.progress_bar"}


def fields(template):
    return {name for _, name, _, _ in string.Formatter().parse(template) if name}


def messages_of(package):
    files = messages_by_file().items()
    return [text for path, texts in files if package_of(path) == package for text in texts]


def calls_of(package):
    files = trees().items()
    return [(p, call) for p, tree in files if package_of(p) == package for call in calls(tree)]


def literal_parts(node):
    """The string constants that become part of this expression's value."""
    if isinstance(node, ast.JoinedStr | ast.BoolOp):
        return [part for value in node.values for part in literal_parts(value)]
    if isinstance(node, ast.BinOp):
        return literal_parts(node.left) + literal_parts(node.right)
    if isinstance(node, ast.IfExp):
        return literal_parts(node.body) + literal_parts(node.orelse)
    return [node]


@pytest.mark.parametrize("package", PACKAGES)
def test_no_message_lacks_its_chinese(package):
    assert [text for text in messages_of(package) if text not in catalogue("zh")] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_no_english_goes_round_the_catalogue(package):
    around = []
    for path, call in calls_of(package):
        name = ast.unparse(call.func)
        if not call.args or name not in TEMPLATED | SHOWN:
            continue
        is_template = name in TEMPLATED and isinstance(call.args[0], ast.Constant)
        if not is_template and any(map(has_words, literal_parts(call.args[0]))):
            around.append(f"{path}:{call.lineno}")
    assert around == []


@pytest.mark.parametrize("package", PACKAGES)
def test_both_languages_have_the_fields_that_the_call_gives(package):
    wrong = []
    for path, call in calls_of(package):
        given = {keyword.arg for keyword in call.keywords}
        template = call.args[0] if call.args and ast.unparse(call.func) in TEMPLATED else None
        if isinstance(template, ast.Constant) and given and None not in given:
            chinese = catalogue("zh").get(template.value, template.value)
            if not fields(template.value) == fields(chinese) == given:
                wrong.append(f"{path}:{call.lineno}")
    assert wrong == []


def test_the_catalogue_has_no_unused_or_conflicting_entry():
    used = {text for texts in messages_by_file().values() for text in texts}
    assert catalogue("zh").keys() - used == set()
    for path in (i18n.LOCALE / "zh").glob("*.toml"):
        assert tomllib.loads(path.read_text("utf-8")).items() - catalogue("zh").items() == set()


@pytest.mark.parametrize("verb", cli.VERBS)
def test_every_verb_gives_its_help_and_its_errors_in_chinese(verb, capsys):
    with pytest.raises(SystemExit):
        cli.main([verb, "--lang", "zh", "--help"])
    assert CHINESE.search(capsys.readouterr().out)
    assert cli.main([verb, "--lang=zh", "--no-such-flag"]) == 2
    error = capsys.readouterr().err
    assert error.startswith("错误：")
    assert CHINESE.search(error.removeprefix("错误："))


def test_a_message_is_english_until_it_is_shown():
    message = Message("Note: {text}", text=Message("validation loss")) + " {1}"
    assert message == "Note: validation loss {1}"
    assert pickle.loads(pickle.dumps(message)).in_language("zh") == "提示：验证损失 {1}"


def test_an_error_is_translated_as_it_leaves_for_the_caller():
    with pytest.raises(StokerError, match="提示：验证损失"), i18n.language("zh"):
        error = StokerError("Note: {text}", text=StokerError("validation loss"))
        assert str(error) == "Note: validation loss"  # as a log would store it
        raise pickle.loads(pickle.dumps(error))

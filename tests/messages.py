"""Finding the source's messages, as gettext's `xgettext` would."""

import ast
import functools
import re
from pathlib import Path

import stoker.i18n
from stoker.config.settings import help_by_setting

ROOT = Path(stoker.__file__).parent
# The first argument of these is a template.
TEMPLATED = {
    *("tr", "Message", "StokerError", "GuardError", "RewardError", "RewardInterrupted"),
    *("Skipped", "Inapplicable"),
}


@functools.cache
def trees():
    paths = sorted(ROOT.rglob("*.py"))
    return {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in paths}


def package_of(path):
    return path.parts[0] if len(path.parts) > 1 else "common"


@functools.cache
def calls(tree):
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return sorted(nodes, key=lambda call: (call.lineno, call.col_offset))


def has_words(node):
    """Whether it is a string with words, beside its fields."""
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_text and bool(re.search("[A-Za-z]{2}", re.sub(r"\{[^{}]*\}", "", node.value)))


def _candidates(path, tree):
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    if package_of(path) == "cli" and "add_flags" in functions:
        yield tree.body[0].value  # A verb's docstring is its line of help.
    if path == Path("config/settings.py"):
        yield from map(ast.Constant, help_by_setting().values())
    for call in calls(tree):
        name = ast.unparse(call.func)
        if name in TEMPLATED:
            yield from call.args[:1]
        elif name.endswith(".add_argument"):
            yield from (keyword.value for keyword in call.keywords if keyword.arg == "help")


@functools.cache
def messages_by_file():
    """Each file's string constants that are looked up in the catalogue."""
    return {
        path: [
            node.value
            for node in _candidates(path, tree)
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value
            if has_words(node) or node.value in stoker.i18n.catalogue("zh")
        ]
        for path, tree in trees().items()
    }

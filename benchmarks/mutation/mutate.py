"""Makes all of a script's mutants, in a seeded order. The text is edited in place, so every other
line stays as its author wrote it."""

import ast
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from benchmarks.mutation import edits

# The benchmark steers a script through these lines, or compares what they print.
PROTECTED = re.compile(r"\b(print|environ|SEED|seed|manual_seed|__name__)\b")
DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
BLOCKS = (ast.For, ast.While, ast.If, ast.With)


@dataclass(frozen=True)
class Mutant:
    kind: str
    source: str
    part: str
    function: str  # Empty outside functions.
    line: int
    # Of the function in the mutated source, or else of the statement; both ends included.
    first_line: int
    last_line: int
    change: str


@dataclass(frozen=True)
class Site:
    """A statement, and where it stands."""

    statement: ast.stmt
    block: list[ast.stmt]
    parent: ast.AST
    scopes: tuple[ast.FunctionDef | ast.ClassDef, ...]

    @property
    def function(self) -> ast.FunctionDef | None:
        return next((s for s in reversed(self.scopes) if isinstance(s, ast.FunctionDef)), None)


@dataclass(frozen=True)
class Rewrite:
    kind: str
    lines: list[str]
    span: tuple[int, int]  # The statement's lines afterwards.
    change: str


def mutants(source: str, part_of: Mapping[str, str], seed: int = 0) -> list[Mutant]:
    rng = random.Random(seed)
    tree, lines = ast.parse(source), source.splitlines()
    found: dict[str, Mutant] = {}
    for site in sites(tree):
        if is_protected(site.statement):
            continue
        for rewrite in (*expressions(site, tree, lines, rng), *statements(site, lines, rng)):
            text = "\n".join(rewrite.lines) + "\n"
            if text != source and text not in found:
                found[text] = describe(
                    site, rewrite, text, len(rewrite.lines) - len(lines), part_of
                )
    drawn = list(found.values())
    rng.shuffle(drawn)
    return drawn


def describe(site: Site, new: Rewrite, text: str, added: int, part_of: Mapping[str, str]) -> Mutant:
    first, last = new.span
    name = ""
    if function := site.function:
        name = ".".join(scope.name for scope in site.scopes)
        first, last = start(function), function.end_lineno + added
    return Mutant(new.kind, text, part(site, part_of), name, new.span[0], first, last, new.change)


def part(site: Site, part_of: Mapping[str, str]) -> str:
    """The most specific entry of the script's table."""
    path = [scope.name for scope in site.scopes]
    scopes = [".".join(path[:depth]) for depth in range(len(path), 0, -1)]
    variables = [] if isinstance(site.statement, BLOCKS) else sorted(stored(site.statement))
    keys = [f"{scopes[0]}:{name}" if scopes else name for name in variables]
    # A bare call, such as `init_weights(model)`, belongs with the function that it calls.
    if path and isinstance(call := getattr(site.statement, "value", None), ast.Call) and not keys:
        named = [ast.unparse(node) for node in (call.func, *call.args)]
        keys = [named[0], *(name.replace("self.", f"{path[0]}.") for name in named if "." in name)]
    for key in (*keys, *scopes):
        if key in part_of:
            return part_of[key]
    raise KeyError(f"line {site.statement.lineno} is in no part")


def sites(parent: ast.AST, scopes: tuple = ()) -> Iterator[Site]:
    for block in getattr(parent, "body", []), getattr(parent, "orelse", []):
        for statement in block:
            if isinstance(statement, DEFINITIONS):
                yield from sites(statement, (*scopes, statement))
            elif scopes or not isinstance(statement, ast.If):  # Not the `__main__` guard.
                yield Site(statement, block, parent, scopes)
                yield from sites(statement, scopes)


def start(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", [])))


def is_protected(statement: ast.stmt) -> bool:
    if isinstance(statement, (ast.Import, ast.ImportFrom, *DEFINITIONS)):
        return True
    if isinstance(statement, BLOCKS):
        return all(is_protected(inner) for inner in statement.body)
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return True
    return bool(PROTECTED.search(ast.unparse(statement)))


def stored(node: ast.AST) -> set[str]:
    return {
        ast.unparse(each)
        for each in ast.walk(node)
        if isinstance(each, ast.Name | ast.Attribute) and isinstance(each.ctx, ast.Store)
    }


def families(site: Site, tree: ast.Module) -> list[set[str]]:
    """The groups of names that could be typed for one another here."""
    groups = []
    if function := site.function:
        known = {argument.arg for argument in function.args.args} - {"self"}
        for node in ast.walk(function):
            if isinstance(node, ast.Name) and node.lineno < site.statement.lineno:
                known |= stored(node)
        groups.append(known)
    if site.scopes:
        groups.append({name for name in stored(site.scopes[0]) if name.startswith("self.")})
    settings = [s for s in tree.body if isinstance(s, ast.Assign) and not is_protected(s)]
    groups.append({name for setting in settings for name in stored(setting)})
    return groups


def nodes(parent: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """A statement's own expressions, each with its parent."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt | ast.JoinedStr) or node is getattr(parent, "annotation", 0):
            continue
        yield node, parent
        if edits.number(node) is None:
            yield from nodes(node)


def expressions(
    site: Site, tree: ast.Module, lines: list[str], rng: random.Random
) -> Iterator[Rewrite]:
    statement = site.statement
    groups = families(site, tree)
    for node, parent in ((statement, site.parent), *nodes(statement)):
        for kind, new in (
            *edits.constants(node, parent),
            *edits.operators(node),
            *edits.arguments(node),
            *edits.names(node, groups, rng),
        ):
            old, text = ast.unparse(node), ast.unparse(new)
            if old != text:
                span = statement.lineno, statement.end_lineno
                yield Rewrite(kind, replace(lines, node, new), span, f"{old} -> {text}")


def replace(lines: list[str], node: ast.AST, new: ast.AST) -> list[str]:
    """The same number of lines, with other text in the node's place."""
    text, breaks = ast.unparse(new), node.end_lineno - node.lineno
    # The parser counts columns in bytes.
    before = lines[node.lineno - 1].encode()[: node.col_offset].decode()
    after = lines[node.end_lineno - 1].encode()[node.end_col_offset :].decode()
    bare = isinstance(new, ast.Name | ast.Constant | ast.Attribute | ast.Call)
    if isinstance(new, ast.stmt):
        text += "\n" * breaks
    elif breaks or not bare or (text.isdigit() and after.startswith(".")):
        text = "(" + text + "\n" * breaks + ")"  # Brackets keep the precedence.
    middle = (before + text + after).split("\n")
    return [*lines[: node.lineno - 1], *middle, *lines[node.end_lineno :]]


def statements(site: Site, lines: list[str], rng: random.Random) -> Iterator[Rewrite]:
    statement = site.statement
    if isinstance(statement, BLOCKS):
        return
    first, last = statement.lineno, statement.end_lineno
    own, text = lines[first - 1 : last], ast.unparse(statement)
    dropped = replace(lines, statement, ast.Pass())
    yield Rewrite("dropped", dropped, (first, last), f"{text} -> pass")
    if isinstance(statement, ast.Return):  # What follows a return never runs.
        return
    doubled = [*lines[:last], *own, *lines[last:]]
    yield Rewrite("doubled", doubled, (first, last + len(own)), f"{text} -> twice")
    if targets := list(destinations(site)):
        after, column = rng.choice(targets)
        own = [" " * column + line[statement.col_offset :] for line in own]
        rest = [*lines[: first - 1], *lines[last:]]
        at = after if after < first else after - len(own)
        moved = [*rest[:at], *own, *rest[at:]]
        change = f"{text} -> from line {first} to line {at + 1}, column {column}"
        yield Rewrite("moved", moved, (at + 1, at + len(own)), change)


def destinations(site: Site) -> Iterator[tuple[int, int]]:
    """The line after which a statement could stand, and its column: past one or two neighbours,
    or just outside its block."""
    index, column = site.block.index(site.statement), site.statement.col_offset
    for neighbour in site.block[max(index - 2, 0) : index][::-1]:
        if is_protected(neighbour):
            break
        yield neighbour.lineno - 1, column
    for neighbour in site.block[index + 1 : index + 3]:
        if is_protected(neighbour) or isinstance(neighbour, ast.Return):
            break
        yield neighbour.end_lineno, column
    if isinstance(site.parent, BLOCKS) and len(site.block) > 1:
        yield site.parent.lineno - 1, site.parent.col_offset
        yield site.parent.end_lineno, site.parent.col_offset

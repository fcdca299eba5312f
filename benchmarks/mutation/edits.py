"""Every way to change one expression. None of them knows what the script does."""

import ast
import copy
import random
from collections.abc import Iterator, Sequence
from typing import Any

OPERATORS: dict[type, type] = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult},
    **{ast.FloorDiv: ast.Mod, ast.Mod: ast.FloorDiv, ast.Pow: ast.Mult},
    **{ast.BitAnd: ast.BitOr, ast.BitOr: ast.BitAnd, ast.And: ast.Or, ast.Or: ast.And},
    **{ast.Lt: ast.GtE, ast.GtE: ast.Lt, ast.Gt: ast.LtE, ast.LtE: ast.Gt},
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.Is: ast.IsNot, ast.IsNot: ast.Is},
    **{ast.In: ast.NotIn, ast.NotIn: ast.In},
}
OFF_BY_ONE: dict[type, type] = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}

_PAIRS = (
    "sin/cos min/max tril/triu mean/sum softmax/log_softmax zeros/ones zeros_/ones_ train/eval "
    "sqrt/rsqrt exp/log argmax/argmin rand/randn normal_/uniform_ any/all Adam/SGD AdamW/SGD "
    "cross_entropy/nll_loss CrossEntropyLoss/NLLLoss tanh/sigmoid no_grad/enable_grad "
    "clone/detach zeros_like/ones_like"
)
LOOKALIKES = {a: b for pair in _PAIRS.split() for a, b in (pair.split("/"), pair.split("/")[::-1])}

AXIS_KEYWORDS = {"dim", "axis", "dims"}
AXIS_CALLS = {
    *("transpose", "permute", "unsqueeze", "squeeze", "flatten", "size", "softmax"),
    *("log_softmax", "sum", "mean", "argmax", "cumsum", "flip", "unbind"),
}

Edit = tuple[str, ast.AST]  # The kind of mutation, and what replaces the node.


def changed(node: ast.AST, **fields: Any) -> ast.AST:
    other = copy.copy(node)
    vars(other).update(fields)
    return other


def number(node: ast.AST) -> int | float | None:
    """The value of a numeric literal, which the parser keeps apart from its sign."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        value = number(node.operand)
        return None if value is None else -value
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return node.value
    return None


def is_axis(node: ast.AST, parent: ast.AST) -> bool:
    if isinstance(parent, ast.keyword):
        return parent.arg in AXIS_KEYWORDS
    return isinstance(parent, ast.Call) and getattr(parent.func, "attr", None) in AXIS_CALLS


def constants(node: ast.AST, parent: ast.AST) -> Iterator[Edit]:
    if isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield "constant", ast.Constant(not node.value)
    value = number(node)
    if value is None:
        return
    kind = "constant"
    if isinstance(value, float):
        others = [value * 10, value * 100, value / 10, value / 100, 0.0] if value else [1.0]
        others = [float(f"{other:.6g}") for other in others]
    elif is_axis(node, parent):
        kind, others = "axis", [axis for axis in (-2, -1, 0, 1, 2) if axis != value]
    elif abs(value) <= 2:
        others = [value + 1, value - 1]
    else:
        others = [1, value // 2, value + 1, value * 2]
    for other in others:
        yield kind, ast.parse(repr(other), mode="eval").body


def operators(node: ast.AST) -> Iterator[Edit]:
    """An operator is swapped for its opposite, or left out. A call of one value counts as one."""
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign) and type(node.op) in OPERATORS:
        yield "operator", changed(node, op=OPERATORS[type(node.op)]())
    if isinstance(node, ast.BinOp):
        yield "operator", node.left
        yield "operator", node.right
    if isinstance(node, ast.UnaryOp) and number(node) is None:
        yield "operator", node.operand
    if isinstance(node, ast.Compare):
        for table in OPERATORS, OFF_BY_ONE:
            if other := table.get(type(node.ops[0])):
                yield "operator", changed(node, ops=[other(), *node.ops[1:]])
    if isinstance(node, ast.Call):
        if len(node.args) == 1 and not isinstance(node.args[0], ast.Starred):
            yield "operator", node.args[0]
        elif not node.args and isinstance(node.func, ast.Attribute):
            yield "operator", node.func.value


def arguments(node: ast.AST) -> Iterator[Edit]:
    """A keyword is left to its default, or two neighbours change places."""
    if not isinstance(node, ast.Call):
        return
    for keyword in node.keywords:
        yield "argument", changed(node, keywords=[k for k in node.keywords if k is not keyword])
    for i in range(len(node.args) - 1):
        swapped = [*node.args[:i], node.args[i + 1], node.args[i], *node.args[i + 2 :]]
        yield "argument", changed(node, args=swapped)


def names(node: ast.AST, families: Sequence[set[str]], rng: random.Random) -> Iterator[Edit]:
    """A name becomes its lookalike, or one other of its family: locals, globals or attributes."""
    if not isinstance(node, ast.Name | ast.Attribute) or not isinstance(node.ctx, ast.Load):
        return
    field = "id" if isinstance(node, ast.Name) else "attr"
    text = ast.unparse(node)
    family = next((family for family in families if text in family), set())
    if others := sorted(family - {text}):
        yield "name", ast.parse(rng.choice(others), mode="eval").body
    elif lookalike := LOOKALIKES.get(getattr(node, field)):
        yield "name", changed(node, **{field: lookalike})

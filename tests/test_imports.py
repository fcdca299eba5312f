"""Imports point one way, and the command line starts without torch."""

import ast
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import stoker

ROOT = Path(stoker.__file__).parent
OBSERVE = ROOT / "doctor" / "observe"
# Each imports only from its own layer, those after it, and the parts that are not listed.
LAYERS = [
    {"cli", "__main__", "__init__"},
    {"api"},
    {"integrations", "report", "trainer", "evaluation"},
    {"objectives"},
]
PARTS = sorted({path.relative_to(ROOT).with_suffix("").parts[0] for path in ROOT.rglob("*.py")})


def parts_imported_by(part):
    names = []
    for path in [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0 or OBSERVE in path.parents, f"{path} has a relative import"
                names += [f"{node.module}.{alias.name}" for alias in node.names]
    ours = [name for name in names if name.startswith("stoker.")]
    return {"readers" if ".data.readers" in name else name.split(".")[1] for name in ours}


@pytest.mark.parametrize("part", PARTS)
def test_imports_point_one_way(part):
    forbidden = set().union(*itertools.takewhile(lambda layer: part not in layer, LAYERS))
    if part in ("monitor", "doctor"):
        forbidden |= {"model", "data"}
    assert parts_imported_by(part) & forbidden == set()


@pytest.mark.parametrize("path", sorted(OBSERVE.rglob("*.py")), ids=lambda path: path.name)
def test_the_observer_runs_where_only_python_3_10_and_torch_are_installed(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes(), feature_version=(3, 10))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level <= 1
            names |= set() if node.level else {node.module}
    assert {name.split(".")[0] for name in names} - sys.stdlib_module_names <= {"torch"}


def test_private_pytorch_functions_are_called_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\.(_(?!_)|ops\b)|from torch\S* import _")
    users = [p for p in ROOT.rglob("*.py") if OBSERVE not in p.parents]
    code = {p.name: re.sub(r'".*"', "", p.read_text()) for p in users}
    assert [name for name, text in code.items() if private.search(text)] == ["torch_compat.py"]


def test_no_torch_until_a_verb_needs_it():
    code = (
        "import sys, stoker, stoker.cli, stoker.config, stoker.cli.prepare;"
        "import stoker.cli.doctor, stoker.doctor.live, stoker.doctor.checks;"
        "stoker.StokerError;"
        "print([name for name in ('torch', 'transformers') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"

"""What each part may import. `import-linter` holds the layers: see `pyproject.toml`."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import stoker

ROOT = Path(stoker.__file__).parent
OBSERVE = ROOT / "doctor" / "observe"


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
        "import stoker.cli.doctor, stoker.doctor.live, stoker.doctor.rules.live;"
        "stoker.StokerError;"
        "print([name for name in ('torch', 'transformers') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"

"""Train a small model on Python's standard library, with no download."""

import json
import shlex
import shutil
import sysconfig
import tokenize
from argparse import Namespace
from pathlib import Path

from stoker import console, files
from stoker.cli.flags import Parser, path
from stoker.cli.imports import importing_torch
from stoker.config.settings import by_section
from stoker.errors import StokerError
from stoker.outputs import RUN, require_writable

PROMPT = "def __init__(self"
# Tests and tables of characters are large, and say little about Python.
LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idlelib", "encodings", "pydoc_data"}
SETTINGS = {
    "tokenizer.vocab_size": 2048,
    "model.layers": 2,
    "model.width": 128,
    "train.seq_len": 128,
    "train.batch_size": 16,
    "train.steps": 500,
    "eval.every": 100,
    "eval.tokens": 16_384,
    "log.sample_prompt": PROMPT,
}


def add_flags(parser: Parser) -> None:
    parser.add_argument("--out", type=path, default=Path("runs/demo"), help="The run's folder.")
    parser.add_lang()
    parser.add_settings("train.steps", "train.device")


def run(arguments: Namespace) -> None:
    with importing_torch():
        from stoker import api

    out: Path = arguments.out
    require_writable(out, RUN)  # before the corpus is put beside it
    corpus = out.resolve().with_name(f"{out.resolve().name}-stdlib.jsonl")
    if not corpus.exists():
        _write_corpus(corpus)
    console.say("Training a small model on the source of Python's standard library.\n")
    given = {"data.path": [str(corpus)], **SETTINGS, **arguments.given}
    trained = api.train(out=out, lang=arguments.lang, **by_section(given))

    console.say(f"\nThe model continues `{PROMPT}`:\n", style="bold")
    console.say(f"{PROMPT}{api.load(trained).generate(PROMPT, max_new_tokens=100)}")
    console.say("\nTry next:", style="bold")
    for words in (
        ["generate", str(out), "--prompt", "import os"],
        ["export", str(out), "--out", f"{out}-hf"],
        ["train", "--data.path", "YOUR_CORPUS.jsonl", "--out", "runs/mine"],
    ):
        console.say("  " + shlex.join([_command(), *words]))


def _command() -> str:
    """As the user can type it: `make demo` does not activate the environment."""
    script = Path(sysconfig.get_path("scripts"), "stoker")
    if shutil.which("stoker") or not script.exists():
        return "stoker"
    return str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script)


def _write_corpus(path: Path) -> None:
    root = Path(sysconfig.get_path("stdlib"))
    lines = []
    for source in sorted(root.rglob("*.py")):
        if LEFT_OUT.isdisjoint(source.relative_to(root).parts):
            with tokenize.open(source) as file:
                text = file.read()
            if text.strip():
                lines.append(json.dumps({"text": text}) + "\n")
    if not lines:
        raise StokerError(f"This Python has no source files in {root}, and the demo needs them.")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(path, "".join(lines))

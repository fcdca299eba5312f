"""Train a small model on Python's standard library, with no download."""

import json
import shlex
import shutil
import sysconfig
import tokenize
from argparse import Namespace
from pathlib import Path

from stoker import console, files
from stoker.cli.flags import Parser, importing_torch, path
from stoker.config.settings import by_section
from stoker.errors import StokerError
from stoker.i18n import tr
from stoker.outputs import RUN, require_writable

PROMPT = "def __init__(self"
# Tests and tables of characters are large, and say little about Python.
SKIPPED_FOLDERS = {
    *("site-packages", "dist-packages"),
    *("test", "tests", "idlelib", "encodings", "pydoc_data"),
}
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
    parser.add_argument(
        "--out",
        type=path,
        default=Path("runs/demo"),
        help="The folder for the demo's run. Default: runs/demo.",
    )
    parser.add_settings("train.steps", "train.device")


def run(arguments: Namespace) -> None:
    with importing_torch():
        from stoker import api

    out: Path = arguments.out
    require_writable(out, RUN)  # This comes before the corpus is written beside it.
    corpus = out.resolve().with_name(f"{out.resolve().name}-stdlib.jsonl")
    if not corpus.exists():
        _write_corpus(corpus)
    console.say(tr("Training a small model on the source of Python's standard library.\n"))
    settings = {"data.path": [str(corpus)], **SETTINGS, **arguments.settings}
    trained = api.train(out=out, lang=arguments.lang, **by_section(settings))

    console.say(tr("\nThe model continues `{prompt}`:\n", prompt=PROMPT), style="bold")
    console.say(f"{PROMPT}{api.load(trained).generate(PROMPT, max_new_tokens=100)}")
    console.say(tr("\nTry next:"), style="bold")
    for words in (
        ["generate", str(out), "--prompt", "import os"],
        ["export", str(out), "--out", f"{out}-hf"],
        ["train", "--data.path", "YOUR_CORPUS.jsonl", "--out", "runs/mine"],
    ):
        console.say("  " + shlex.join([_command(), *words]))


def _command() -> str:
    """Returns the command as the user can type it. `make demo` activates no environment."""
    script = Path(sysconfig.get_path("scripts"), "stoker")
    if shutil.which("stoker") or not script.exists():
        return "stoker"
    return str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script)


def _write_corpus(path: Path) -> None:
    root = Path(sysconfig.get_path("stdlib"))
    lines = []
    for source in sorted(root.rglob("*.py")):
        if SKIPPED_FOLDERS.isdisjoint(source.relative_to(root).parts):
            with tokenize.open(source) as file:
                text = file.read()
            if text.strip():
                lines.append(json.dumps({"text": text}) + "\n")
    if not lines:
        raise StokerError(
            "This Python has no source files in {root}, and the demo needs them.", root=root
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(path, "".join(lines))

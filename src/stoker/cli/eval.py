"""Measure a model: loss on text, answers to pairs or chats, accuracy on benchmarks."""

import json
from argparse import Namespace

from stoker.cli.flags import FRAMING, READING, Parser, path
from stoker.cli.imports import importing_torch
from stoker.config.parsing import number


def add_flags(parser: Parser) -> None:
    parser.add_model()
    parser.add_argument("--json", type=path, metavar="FILE", help="Also write the scores here.")
    parser.add_argument("--predictions", type=path, metavar="FILE", help="Where the answers go.")
    parser.add_argument(
        "--max_new_tokens",
        type=number(int, at_least=0),
        help="Longest answer; 0 for the loss alone. Default: by the targets, and 256 at most.",
    )
    parser.add_argument(
        "--choices",
        choices=["text", "letters"],
        help="Score each choice's text (the default), or list them and score their letters.",
    )
    parser.add_argument(
        "--tasks",
        nargs="+",
        action="extend",
        default=[],
        metavar="TASK",
        help="Run lm-eval's tasks, by name or YAML file, in place of --data.path.",
    )
    parser.add_argument(
        "--include_path", type=path, metavar="DIR", help="A folder of your own task YAMLs."
    )
    parser.add_argument(
        "--limit",
        type=number(int, at_least=1),
        metavar="N",
        help="Only the first questions of each file or task.",
    )
    parser.add_settings(
        *READING,
        *FRAMING,
        "data.source",
        "data.target",
        "data.too_long",
        "data.isolate_documents",
        "data.reset_positions",
        "train.seq_len",
        "train.micro_batch_size",
        "train.device",
        "train.precision",
        "train.seed",
        "eval.tokens",
        "eval.shots",
    )


def run(arguments: Namespace) -> None:
    with importing_torch():
        from stoker.evaluation.evaluate import evaluate
        from stoker.evaluation.request import SCORES_FILE, Request

    request = Request(**{name: getattr(arguments, name) for name in Request._fields})
    scores = evaluate(arguments.model, arguments.checkpoint, arguments.given, request)
    if arguments.json:
        SCORES_FILE.write(arguments.json, json.dumps(scores))

"""Work out a run's size, memory, layout and time, without allocating anything."""

import argparse
import json
from argparse import Namespace
from pathlib import Path

from stoker.cli.flags import Parser, path
from stoker.cli.imports import importing_torch
from stoker.cli.train import ESSENTIALS
from stoker.config.parsing import number
from stoker.output_marks import TextOutput
from stoker.outputs import inputs_of, require_writable

PLAN_FILE = TextOutput("an earlier plan")


def add_flags(parser: Parser) -> None:
    parser.add_argument("--json", type=path, metavar="FILE", help="Also write the plan here.")
    parser.add_argument(
        "--devices", type=number(int, at_least=1), help="Plan for this many; default: those here."
    )
    parser.add_argument(
        "--device_memory",
        type=number(float, above=0),
        metavar="GB",
        help="Plan for GPUs with this much memory each, and not for this machine.",
    )
    parser.add_argument(
        "--gpu", metavar="NAME", help="For the estimate of speed, such as A100; H100."
    )
    parser.add_argument(
        "--gpus_per_node", type=number(int, at_least=1), default=8, help="Default: 8."
    )
    parser.add_argument(
        "--network_gbps",
        type=number(float, above=0),
        default=400,
        help="Between nodes, for each GPU. Default: 400.",
    )
    parser.add_argument("--out", type=path, default=Path("run"), help="Accepted as by `train`.")
    parser.add_lang(argparse.SUPPRESS)
    parser.add_all_settings(ESSENTIALS)


def run(arguments: Namespace) -> None:
    if arguments.json:
        inputs = inputs_of(arguments.given) | {"--config": [arguments.config]}
        require_writable(arguments.json, PLAN_FILE.kind, inputs, "--json")
    with importing_torch():
        from stoker.trainer.plan import Hardware, make_plan, show_plan

    hardware = Hardware(arguments.gpu, arguments.gpus_per_node, arguments.network_gbps)
    plan = make_plan(arguments.given, arguments.devices, arguments.device_memory, hardware)
    show_plan(plan)
    if arguments.json:
        PLAN_FILE.write(arguments.json, json.dumps(plan.figures, indent=2))

"""Fine-tune a pretrained model on pairs or chats, or resume the run in --out."""

from argparse import Namespace

from stoker.cli.flags import MAIN_RUN_SETTINGS, Parser, run_training

MAIN_SETTINGS = (*MAIN_RUN_SETTINGS, "data.source", "data.target", "lora.rank")


def add_flags(parser: Parser) -> None:
    parser.add_training_flags(MAIN_SETTINGS)


def run(arguments: Namespace) -> None:
    run_training("finetune", arguments)

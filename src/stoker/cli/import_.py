"""Read the weights of a Megatron GPT, PanGu-α or ModelScope GPT-3 into a model folder."""

from argparse import Namespace

from stoker.cli.flags import Parser, importing_torch, path
from stoker.config.settings import Settings


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "folder",
        type=path,
        help="The folder to read: what Megatron wrote to its --save, or a ModelScope model.",
    )
    parser.add_argument("--out", type=path, metavar="DIR", help="The model folder to write.")
    parser.add_settings("tokenizer.path", "tokenizer.merges", "tokenizer.end_token", "model.heads")


def run(arguments: Namespace) -> None:
    with importing_torch():
        from stoker.convert.megatron.importing import import_model

    import_model(arguments.folder, arguments.out, Settings.from_flat(arguments.settings))

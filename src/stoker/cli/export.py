"""Write a model and its tokenizer as a stock Hugging Face folder, or as a GGUF file."""

import re
from argparse import ArgumentTypeError, Namespace

from stoker.cli.flags import Parser, importing_torch, path
from stoker.i18n import tr


def add_flags(parser: Parser) -> None:
    parser.add_model()
    parser.add_argument(
        "--out",
        type=path,
        metavar="DIR|FILE.gguf",
        help="The folder to write, or a file name that ends in .gguf.",
    )
    parser.add_argument(
        "--dtype",
        choices=["fp32", "bf16", "fp16", "q8_0"],
        help="The data type of the exported weights. The default for a folder is the base "
        "model's, and q8_0 is only for GGUF.",
    )
    parser.add_argument(
        "--max_shard_size",
        type=_size,
        metavar="SIZE",
        help="Split the weights into files of at most this size. Default: 5GB.",
    )
    parser.add_argument(
        "--adapters",
        action="store_true",
        help="Export a LoRA run's adapters for PEFT, instead of merging them into the model.",
    )


def _size(text: str) -> str:
    if not re.fullmatch(r"\d+(\.\d+)?[KMGT]B", text.upper()) or float(text[:-2]) < 0.001:
        raise ArgumentTypeError(tr("{text!r} is not a size such as 500MB or 2GB.", text=text))
    return text


def run(arguments: Namespace) -> None:
    with importing_torch():
        from stoker.convert.export import export

    export(
        arguments.model,
        arguments.checkpoint,
        arguments.out,
        arguments.adapters,
        arguments.dtype,
        arguments.max_shard_size,
    )

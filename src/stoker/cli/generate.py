"""Continue or answer a prompt, or a file of prompts, formatted as in training."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from stoker import console
from stoker.cli.flags import (
    PROMPT_FORMAT_SETTINGS,
    Parser,
    importing_torch,
    path,
    prints_unicode,
    with_default,
)
from stoker.config.parsing import number
from stoker.config.settings import Settings
from stoker.data.column_template import unescaped
from stoker.errors import StokerError
from stoker.inference.options import OPTIONS, checked_stop

if TYPE_CHECKING:
    from stoker.inference.chat import Chat
    from stoker.inference.text_generator import TextGenerator

LOADING_SETTINGS = (*PROMPT_FORMAT_SETTINGS, "model.backend", "train.device", "train.precision")
PROMPT_FILE_SETTINGS = ("data.source", "data.encoding", "data.file_format", "data.skip_broken")
DEFAULTS = {name: option.default for name, option in OPTIONS.items()}


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "--prompt",
        default="",
        help="The text to continue or answer. Without one, the model begins a new document.",
    )
    parser.add_argument(
        "--prompts",
        type=path,
        metavar="FILE",
        help="Answer every prompt in this table, or text file with one prompt on each line. The "
        "answers are printed as JSON lines.",
    )
    add_generation_flags(parser, DEFAULTS, *PROMPT_FILE_SETTINGS)


def run(arguments: Namespace) -> None:
    if arguments.prompts:
        _answer_file(arguments)
    else:
        print_stream(_start(arguments).answer_once(arguments.prompt))


def _start(arguments: Namespace) -> "Chat":
    model = load_model(arguments, is_chat=False)
    return start_chat(model, arguments, DEFAULTS | user_options(arguments))


def _answer_file(arguments: Namespace) -> None:
    if arguments.prompt:
        raise StokerError("Give either --prompt or --prompts, not both.")
    with importing_torch():
        from stoker.inference.chat import answer_prompts, read_prompts

    file_settings = {
        name: value for name, value in arguments.settings.items() if name in PROMPT_FILE_SETTINGS
    }
    rows = read_prompts(arguments.prompts, Settings.from_flat(file_settings).data)
    for answer in answer_prompts(_start(arguments), rows):
        print(json.dumps(answer, ensure_ascii=not prints_unicode()), flush=True)


# `stoker chat` uses the functions below too.


def add_generation_flags(parser: Parser, defaults: Mapping[str, Any], *settings: str) -> None:
    """`defaults` is only shown in the help: a flag that is not given stays None."""
    parser.add_model()
    parser.add_argument("--system", default="", help="The system prompt, for a chat model.")
    for name, (kind, bounds, _, help_text) in OPTIONS.items():
        parser.add_argument(
            f"--{name}", type=number(kind, **bounds), help=with_default(help_text, defaults[name])
        )
    parser.add_argument(
        "--stop",
        action="append",
        type=lambda text: checked_stop(unescaped(text))[0],
        metavar="TEXT",
        help="Stop generating before this text, in which \\n is a line break. It may be repeated.",
    )
    parser.add_settings(*LOADING_SETTINGS, *settings)


def user_options(arguments: Namespace) -> dict[str, Any]:
    """Returns the sampling options that the user gave."""
    return {name: value for name in OPTIONS if (value := getattr(arguments, name)) is not None}


def load_model(arguments: Namespace, is_chat: bool) -> "TextGenerator":
    with importing_torch():
        from stoker import api

    settings = arguments.settings
    keywords = {name.split(".")[1]: settings[name] for name in LOADING_SETTINGS if name in settings}
    model = api.load(arguments.model, checkpoint=arguments.checkpoint, **keywords)
    if (is_chat or arguments.system) and "format" not in keywords:
        model.use_chat_template()
    return model


def start_chat(model: "TextGenerator", arguments: Namespace, options: Mapping[str, Any]) -> "Chat":
    from stoker.inference.chat import Chat
    from stoker.inference.sampling import Sampling

    sampling = Sampling(**{name: options[name] for name in options if name != "max_new_tokens"})
    return Chat(model, arguments.system, options["max_new_tokens"], sampling, arguments.stop or ())


def print_stream(parts: Iterable[str]) -> None:
    for text in parts:
        print(console.printable(text) if sys.stdout.isatty() else text, end="", flush=True)
    print(flush=True)

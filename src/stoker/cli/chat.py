"""Talk with a model, which remembers the conversation."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from stoker import console
from stoker.cli import generate
from stoker.cli.flags import Parser
from stoker.i18n import Message, tr
from stoker.inference.options import model_prefers_greedy, model_sampling_options

if TYPE_CHECKING:
    from stoker.inference.chat import Chat

DEFAULTS = generate.DEFAULTS | {"max_new_tokens": 1024}


def add_flags(parser: Parser) -> None:
    parser.add_argument("--prompt", default="", help="Begin the conversation with this message.")
    shown_defaults = {
        name: Message("the model's, or {value}", value=value) for name, value in DEFAULTS.items()
    }
    generate.add_generation_flags(parser, shown_defaults | {"seed": None})


def run(arguments: Namespace) -> None:
    model = generate.load_model(arguments, is_chat=True)
    user_options = generate.user_options(arguments)
    # The user's options override the model's generation_config.json, which overrides ours.
    generation_config = model.tokenizer.sampling_defaults
    options = DEFAULTS | model_sampling_options(generation_config)
    wants_sampling = any(name in user_options for name in ("top_k", "top_p", "seed"))
    if model_prefers_greedy(generation_config) and not wants_sampling:
        options["temperature"] = 0.0
    _converse(generate.start_chat(model, arguments, options | user_options), arguments.prompt)


def _converse(chat: "Chat", first_message: str) -> None:
    was_interrupted = False
    for message in _user_messages(first_message):
        if message.strip() == "/clear":
            chat.clear()
            continue
        try:
            with contextlib.closing(chat.answer(message)) as answer:
                generate.print_stream(answer)
            was_interrupted = False
        except KeyboardInterrupt:
            print()
            # Piped input never waits at the prompt, where Ctrl-C would end the chat.
            if was_interrupted and not sys.stdin.isatty():
                raise
            was_interrupted = True


def _user_messages(first_message: str) -> Iterator[str]:
    if first_message:
        yield first_message
    if sys.stdin.isatty():
        import readline  # noqa: F401  (gives `input` its history, and edits Chinese by character)

        console.say(
            tr(
                "Type a message. Ctrl-C stops an answer, /clear forgets the conversation, and "
                "Ctrl-D ends it."
            ),
            "dim",
        )
    with contextlib.suppress(EOFError):
        while True:
            line = input("> " if sys.stdin.isatty() else "")
            if line.strip():
                yield line

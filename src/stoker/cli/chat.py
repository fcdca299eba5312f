"""Talk with a model, which remembers the conversation."""

from argparse import Namespace

from stoker.cli import asking
from stoker.cli.flags import Parser
from stoker.inference.options import advised_options, advises_greedy

DEFAULTS = asking.DEFAULTS | {"max_new_tokens": 1024}


def add_flags(parser: Parser) -> None:
    parser.add_argument("--prompt", default="", help="The first message.")
    shown = {name: f"the model's, or {value}" for name, value in DEFAULTS.items()}
    asking.add_flags(parser, shown | {"seed": None})


def run(arguments: Namespace) -> None:
    model, given = asking.load_model(arguments, is_chat=True), asking.given_options(arguments)
    advice = model.tokenizer.sampling_defaults
    options = DEFAULTS | advised_options(advice)
    if advises_greedy(advice) and given.keys().isdisjoint(["top_k", "top_p", "seed"]):
        options["temperature"] = 0.0
    asking.converse(asking.start_chat(model, arguments, options | given), arguments.prompt)

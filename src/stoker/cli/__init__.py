"""The `stoker` command: dispatches to a subcommand, and turns errors into exit codes."""

import argparse
import io
import os
import sys
import threading
from collections.abc import Sequence

from stoker import __version__, allocator, console
from stoker.cli import (
    chat,
    demo,
    doctor,
    dpo,
    eval,
    export,
    finetune,
    generate,
    grpo,
    import_,
    megatron,
    plan,
    prepare,
    report,
    train,
)
from stoker.cli.flags import Parser, given_settings
from stoker.container import follow_cpu_quota
from stoker.errors import StokerError, Stopped, explaining_os_errors, writing_to
from stoker.transformers_version import require_transformers

# Each module has `add_flags` and `run`, and its docstring is its line of help.
VERBS = {
    "demo": demo,
    "prepare": prepare,
    "train": train,
    "finetune": finetune,
    "dpo": dpo,
    "grpo": grpo,
    "plan": plan,
    "eval": eval,
    "generate": generate,
    "chat": chat,
    "export": export,
    "import": import_,
    "megatron": megatron,
    "doctor": doctor,
    "report": report,
}
SECONDS_TO_EXIT = 10
WITHOUT_TRANSFORMERS = ("doctor", "report")


def _overview() -> str:
    verbs = [f"  {verb:10}{module.__doc__}" for verb, module in VERBS.items()]
    closing = "`stoker VERB --help` lists a verb's settings."
    return "\n".join(["usage: stoker VERB [options]", "", *verbs, "", closing])


def _parse(verb: str, words: Sequence[str]) -> argparse.Namespace:
    if verb not in VERBS:
        raise StokerError(f"There is no verb {verb!r}.\n\n{_overview()}")
    parser = Parser(f"stoker {verb}", VERBS[verb].__doc__)
    VERBS[verb].add_flags(parser)
    if verb == "doctor":
        words, script_args = doctor.split_after_script(words)
        parser.set_defaults(script_args=script_args)
    if parser.get_default("unknown") is None:
        arguments = parser.parse_args(words)
    else:  # The subcommand explains unknown flags better than argparse does.
        arguments, arguments.unknown = parser.parse_known_args(words)
    arguments.given = given_settings(arguments)
    if getattr(arguments, "out", True) is None:
        raise StokerError(f"`stoker {verb}` needs --out, to know where to write.")
    return arguments


def _without_local_rank(words: Sequence[str]) -> Sequence[str]:
    """`torch.distributed.launch` puts this flag before the verb, and also sets LOCAL_RANK."""
    if words and words[0].startswith(("--local-rank=", "--local_rank=")):
        return words[1:]
    return words[2:] if words and words[0] in ("--local-rank", "--local_rank") else words


def _stopped(status: int, is_program: bool) -> int:
    """Python waits for all threads before it exits, and a reward may have left one hanging."""
    if is_program:
        timer = threading.Timer(SECONDS_TO_EXIT, os._exit, [status])
        timer.daemon = True
        timer.start()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    verb, *words = _without_local_rank(sys.argv[1:] if argv is None else argv) or ["--help"]
    if verb in ("-h", "--help", "--version"):
        print(f"stoker {__version__}" if verb == "--version" else _overview())
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A Chinese sample must not crash a run whose locale cannot encode it.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with explaining_os_errors():
            arguments = _parse(verb, words)
            if verb not in WITHOUT_TRANSFORMERS:
                require_transformers()
            if verb != "doctor":  # The user's script gets the environment as it is.
                follow_cpu_quota()
                allocator.may_tune = True
            with writing_to(getattr(arguments, "json", None)):
                return VERBS[verb].run(arguments) or 0
    except StokerError as error:
        console.error(str(error))
        return 2
    except Stopped as stop:
        return _stopped(stop.status, is_program=argv is None)
    except BrokenPipeError:
        return 141
    except KeyboardInterrupt:
        return _stopped(130, is_program=argv is None)

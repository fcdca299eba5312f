"""Pretrain a model from the flags of a Megatron launch script."""

from argparse import Namespace

from stoker import console
from stoker.cli.flags import Parser, importing_torch, print_config
from stoker.config.settings import CheckpointSettings, by_section
from stoker.convert.megatron.shape import family_of
from stoker.environment import launched_rank, launched_ranks
from stoker.errors import StokerError
from stoker.i18n import Message
from stoker.integrations.megatron import folders, model
from stoker.integrations.megatron.flags import VERSIONS, choose_version, read_flags
from stoker.integrations.megatron.flags import add_flags as add_megatron_flags
from stoker.integrations.megatron.translate import translate

# These settings have no Megatron flag, and keep Stoker's spelling.
STOKER_SETTINGS = (
    "data.cache",
    "tokenizer.end_token",
    "train.device",
    "train.compile",
    "parallel.shard",
    "checkpoint.keep",
    "log.sample_",
)


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "--arch",
        choices=model.ARCHS,
        help="The model family to build. By default the shape and --vocab-file decide.",
    )
    parser.add_argument(
        "--megatron-version",
        choices=VERSIONS,
        help="The Megatron version that the flags were written for. By default their spelling "
        "decides.",
    )
    parser.add_argument(
        "--print-config",
        action="store_true",
        help="Print the equivalent YAML config for `stoker train`, and stop.",
    )
    add_megatron_flags(parser)
    parser.add_settings(*STOKER_SETTINGS)
    parser.set_defaults(unknown=[])


def run(arguments: Namespace) -> None:
    flags = read_flags(vars(arguments), arguments.unknown)
    arch = model.choose_arch(
        arguments.arch, flags.get("--vocab-file"), family_of(model.shape(flags))
    )
    version = choose_version(arguments.megatron_version, vars(arguments))
    notes: list[str] = [
        Message(
            "Building {name} (--arch {arch}), {reason}.",
            name=model.ARCHS[arch.value],
            arch=arch.value,
            reason=arch.reason,
        ),
        Message(
            "Reading the flags as --megatron-version {version}, {reason}.",
            version=version.value,
            reason=version.reason,
        ),
    ]
    settings = (
        translate(flags, arch.value, version.value, launched_ranks(), notes) | arguments.settings
    )
    if weights := folders.starting_weights(flags, notes):
        settings["model.init_from"] = str(weights)
        del settings["model.vocab_multiple"]  # The weights are already padded.
        if arch.value not in ("gpt2", "pangu"):
            del settings["model.arch"]  # Several families fit one shape.
        if arch.value == "qwen2":
            del settings["model.output_bias"]  # An import may be Llama with a zero bias.
    if save := folders.folder(flags, "--save"):
        notes.append(
            Message(
                "--save {save} is a Stoker run folder. Unlike Megatron it prunes checkpoints, to "
                "the newest {keep} (--checkpoint.keep) and the best.",
                save=save,
                keep=settings.get("checkpoint.keep", CheckpointSettings.keep),
            )
        )

    if arguments.print_config:
        _print_notes(notes)
        print_config(settings)
        return
    if not save:
        raise StokerError("`stoker megatron` needs --save, to know where to write.")
    folders.require_or_note_checkpoint(flags, notes)
    _print_notes(notes)

    with importing_torch():
        from stoker import api

    api.train(out=save, lang=arguments.lang, **by_section(settings))


def _print_notes(notes: list[str]) -> None:
    if launched_rank() == 0:
        for note in notes:
            console.note(note)

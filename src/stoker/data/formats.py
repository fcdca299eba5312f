"""Whether data is text, pairs or chats, and how a model's prompts are framed as a result."""

import contextlib
import itertools
from dataclasses import replace
from pathlib import Path

from stoker import console
from stoker.config.settings import DataSettings, fill
from stoker.data.account import Account
from stoker.data.column_template import unescaped
from stoker.data.examples.building import Tally
from stoker.data.examples.default_templates import default_chat_template, with_defaults
from stoker.data.examples.encoding import Encoder
from stoker.data.examples.rows import detect_format, detect_framing, has_columns, read_rows
from stoker.data.examples.shapes import Shapes
from stoker.data.examples.template_kwargs import given_kwargs
from stoker.data.examples.templates import template_for
from stoker.data.examples.version_2_templates import Version2Encoder
from stoker.data.sources import Split, find_files, find_tables, require_paths, store_prefix
from stoker.data.tokenizer import open_tokenizer
from stoker.data.tokenizer.base import Prompting, Tokenizer
from stoker.errors import StokerError

# A few rows may go on with punctuation. With more, the white space is stray and no separator.
PAIRS_LOOKED_AT, SEPARATED_SHARE = 1000, 0.8


def choose_format(
    data: DataSettings, usual: DataSettings | None = None, use: Split = "train"
) -> DataSettings:
    """By the files' columns. `usual` names those of an earlier run, for files that have them."""
    paths = require_paths(data.path)
    if any(map(store_prefix, paths)):
        data = fill(data, format="text")
    if data.format == "text":
        return data
    with console.muted():  # The files are looked for again, with the same notes.
        files = find_files(paths, data, use).files
    names_no_column = not (data.source or data.target)
    if usual and names_no_column and has_columns(files[0], usual, data):
        data = fill(data, source=usual.source, target=usual.target, format=usual.format)
    return fill(data, format=data.format or detect_format(files, data))


def choose_framing(data: DataSettings, kind: type[Shapes]) -> DataSettings:
    """The same for rows that can only be of one kind, such as preference pairs."""
    with console.muted():
        files = find_tables(require_paths(data.path), data).files
    return fill(data, **detect_framing(files[0], kind(data)))


def choose_chat_template(tokenizer: Tokenizer, data: DataSettings) -> None:
    """Applies the two settings. The template then holds them, for resuming and for every export."""
    if data.chat_template:
        tokenizer.chat_template, tokenizer.named_templates = _named_template(data.chat_template), {}
        tokenizer.use(replace(tokenizer.prompting, format="chat"))
    if kwargs := given_kwargs(data):
        if not tokenizer.chat_template:
            raise StokerError(
                "data.chat_template_kwargs is for a chat template, and this model has none. "
                "Leave it out, or name a template with --data.chat_template."
            )
        tokenizer.chat_template = with_defaults(tokenizer.chat_template, kwargs)


def _named_template(name: str) -> str:
    if "{{" in name or "{%" in name:
        return name
    path = Path(name).expanduser()
    if path.suffix != ".json" and (path.is_file() or path.suffix in (".jinja", ".j2", ".txt")):
        try:
            return path.read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise StokerError(f"data.chat_template: {path} cannot be read: {error}.") from None
    if template := open_tokenizer(path.parent if path.is_file() else name).chat_template:
        return template
    raise StokerError(f"data.chat_template: {name} has no chat template. Name a Jinja file.")


def prefer_chat_template(data: DataSettings, tokenizer: Tokenizer) -> DataSettings:
    """Pairs go through a model's chat template, since that is how the model will be served."""
    has_template = tokenizer.chat_template and tokenizer.prompting.format != "pairs"
    if data.format == "pairs" and data.separator is None and data.reader_version > 1:
        return replace(data, format="chat") if has_template else data
    return data


def prefer_own_separator(data: DataSettings, use: Split = "train") -> DataSettings:
    """Nothing is inserted into pairs that have white space between their sides already."""
    if data.format != "pairs" or data.separator is not None or data.reader_version < 3:
        return data
    # Any fault in the data is reported when all of it is read.
    with console.muted(), contextlib.suppress(StokerError):
        files = find_tables(require_paths(data.path), data, use).files
        with contextlib.closing(read_rows(files, Shapes(data), Account(), "")) as rows:
            pairs = [row.turns[-2:] for row in itertools.islice(rows, PAIRS_LOOKED_AT)]
        joints = [pair[0].content[-1:] + pair[1].content[:1] for pair in pairs if len(pair) == 2]
        separated = sum(any(map(str.isspace, joint)) for joint in joints)
        if joints and separated >= SEPARATED_SHARE * len(joints):
            return replace(data, separator="")
    return data


def set_prompt_format(tokenizer: Tokenizer, data: DataSettings) -> None:
    """The tokenizer carries it, so that a model is served in the format that it was trained in."""
    tokenizer.knows_template |= "chat" in (tokenizer.prompting.format, data.format)
    tokenizer.may_drop_characters = data.reader_version < 3
    separator = tokenizer.prompting.separator if data.separator is None else data.separator
    tokenizer.use(Prompting(data.format, unescaped(separator), data.parse_special_tokens))
    if data.format == "chat" and not tokenizer.chat_template:
        tokenizer.chat_template = default_chat_template(tokenizer)


def encoder_for(tokenizer: Tokenizer, data: DataSettings) -> Encoder:
    if data.reader_version < 3:
        return Version2Encoder(tokenizer, is_version_1=data.reader_version == 1)
    return Encoder(template_for(tokenizer))


def serve_as_trained(encoder: Encoder, tally: Tally, data: DataSettings, is_training: bool) -> None:
    """Gives the tokenizer, which is saved with the model, what the rows needed of its template."""
    tokenizer = encoder.tokenizer
    if tally.needs_full_template or (data.reader_version < 3 and tally.has_tools_or_reasoning):
        tokenizer.chat_template = encoder.template.full_source
    if is_training and tokenizer.chat_template and tally.template_kwargs:
        tokenizer.chat_template = with_defaults(tokenizer.chat_template, tally.template_kwargs)


def as_trained(data: DataSettings, tokenizer: Tokenizer) -> DataSettings:
    """For prompts: special tokens' spellings mean in them what they meant in training."""
    data = fill(data, format=tokenizer.prompting.format)
    return replace(data, parse_special_tokens=tokenizer.prompting.parse_special_tokens)

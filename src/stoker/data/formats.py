"""Whether data is text, pairs or chats, and how a model's prompts are framed as a result."""

from dataclasses import replace

from stoker import console
from stoker.config.settings import DataSettings, fill
from stoker.data.column_template import unescaped
from stoker.data.examples.default_templates import default_chat_template
from stoker.data.examples.rows import detect_format, detect_framing, has_columns
from stoker.data.examples.shapes import Shapes
from stoker.data.sources import Split, find_files, find_tables, require_paths, store_prefix
from stoker.data.tokenizer.base import Prompting, Tokenizer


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


def prefer_chat_template(data: DataSettings, tokenizer: Tokenizer) -> DataSettings:
    """Pairs go through a model's chat template, since that is how the model will be served."""
    has_template = tokenizer.chat_template and tokenizer.prompting.format != "pairs"
    if data.format == "pairs" and data.separator is None and data.reader_version > 1:
        return replace(data, format="chat") if has_template else data
    return data


def set_prompt_format(tokenizer: Tokenizer, data: DataSettings) -> None:
    """The tokenizer carries it, so that a model is served in the format that it was trained in."""
    separator = tokenizer.prompting.separator if data.separator is None else data.separator
    tokenizer.use(Prompting(data.format, unescaped(separator), data.parse_special_tokens))
    if data.format == "chat" and not tokenizer.chat_template:
        tokenizer.chat_template = default_chat_template(tokenizer)


def as_trained(data: DataSettings, tokenizer: Tokenizer) -> DataSettings:
    """For prompts: special tokens' spellings mean in them what they meant in training."""
    data = fill(data, format=tokenizer.prompting.format)
    return replace(data, parse_special_tokens=tokenizer.prompting.parse_special_tokens)

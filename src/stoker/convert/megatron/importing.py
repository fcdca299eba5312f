"""`stoker import`: from a Megatron or ModelScope checkpoint to a model folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stoker import console
from stoker.config.settings import Settings, TokenizerSettings
from stoker.convert.hf.model import MODEL_FOLDER, write_model_folder
from stoker.convert.megatron.legacy import load_megatron_weights, megatron_settings, read_shards
from stoker.convert.megatron.modelscope import read_modelscope
from stoker.convert.megatron.torch_dist import (
    DistFolder,
    dist_settings,
    is_torch_dist,
    load_dist_weights,
)
from stoker.data.tokenizer import Tokenizer, open_tokenizer
from stoker.data.tokenizer.modelscope import (
    is_modelscope_folder,
    is_sharded,
    open_modelscope_tokenizer,
    vocabulary_file,
)
from stoker.data.tokenizer.opening import ADDING_A_VOCABULARY, holds_tokenizer
from stoker.errors import StokerError
from stoker.i18n import Message, tr
from stoker.models.loading import MEGATRON_TRACKER_FILE
from stoker.models.native.decoder import meta_decoder
from stoker.models.size import parameter_count
from stoker.models.weights import materialize
from stoker.outputs import inputs_of, require_writable


def import_model(folder: Path, out: Path, flags: Settings) -> None:
    inputs = {Message("the checkpoint"): [folder]} | inputs_of(flags.flat())
    require_writable(out, MODEL_FOLDER.kind, inputs)
    tokenizer: Tokenizer | None
    dist_folder = None
    if is_modelscope_folder(folder):
        shards, settings = read_modelscope(folder, flags.model.heads)
        name = shards[0].kind
        tokenizer = _modelscope_tokenizer(folder, flags.tokenizer)
    elif is_torch_dist(folder):
        dist_folder = DistFolder(folder)
        settings = dist_settings(dist_folder, flags.model.heads)
        name = Message("Megatron's GPT")
        tokenizer = _find_tokenizer(folder, flags.tokenizer, dist_folder.args)
    else:
        shards = read_shards(folder)
        settings = megatron_settings(shards, flags.model.heads)
        name = "PanGu-α" if settings.query_layer else "GPT-2"
        tokenizer = _find_tokenizer(folder, flags.tokenizer, shards[0].args)
    if tokenizer and tokenizer.vocab_size > settings.vocab_size:
        raise StokerError(
            "The vocabulary has {tokens:,} tokens, and the model only "
            "{rows:,}. Name the one it was trained with in --tokenizer.path.",
            tokens=tokenizer.vocab_size,
            rows=settings.vocab_size,
        )
    model = materialize(meta_decoder(settings), torch.device("cpu"))
    if dist_folder:
        load_dist_weights(dist_folder, model)
        source = Message("a torch_dist checkpoint")
    else:
        load_megatron_weights(shards, model)
        source = Message("{count} shard(s)", count=len(shards))
    form = write_model_folder(out, model, tokenizer, (dist_folder or shards[0]).iteration)
    console.say(
        tr(
            "Imported {name} with {count:,} parameters from {source} to {out} as {form}.",
            name=name,
            count=parameter_count(settings),
            source=source,
            out=out,
            form=form,
        )
    )
    if tokenizer is None:
        console.note(
            tr(
                "A checkpoint holds no vocabulary, and none was found. {remedy}",
                remedy=ADDING_A_VOCABULARY,
            )
        )


def _modelscope_tokenizer(folder: Path, settings: TokenizerSettings) -> Tokenizer:
    if not settings.path:
        if not (path := vocabulary_file(folder)).is_file():
            raise StokerError("{path} is missing. Restore it, or give --tokenizer.path.", path=path)
        return open_modelscope_tokenizer(path, settings)
    path = Path(settings.path).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    # This model's tokenizer.json needs jieba pre-tokenisation, wherever the file is kept.
    if is_sharded(folder) and path.suffix == ".json" and path.is_file() and not settings.merges:
        return open_modelscope_tokenizer(path, settings)
    return open_tokenizer(settings.path, settings)


def _find_tokenizer(
    folder: Path, settings: TokenizerSettings, saved_args: dict[str, Any]
) -> Tokenizer | None:
    """Looks in the flags, then beside the checkpoint, then at the path that training used."""
    if settings.path:
        return open_tokenizer(settings.path, settings)
    if settings.merges:
        raise StokerError("tokenizer.merges needs its vocab.json: give that as --tokenizer.path.")
    parent = folder.resolve().parent
    for candidate in (folder, parent) if (parent / MEGATRON_TRACKER_FILE).is_file() else (folder,):
        if holds_tokenizer(candidate):
            console.say(tr("Using the vocabulary in {path}.", path=candidate))
            return open_tokenizer(candidate, settings)
    vocab, merges = (str(saved_args.get(name) or "") for name in ("vocab_file", "merge_file"))
    if _is_file(f"{vocab}.model") or (_is_file(vocab) and _is_file(merges)):
        console.say(tr("Using the vocabulary that training used, {path}.", path=vocab))
        return open_tokenizer(vocab, replace(settings, merges=merges))
    model_path = saved_args.get("tokenizer_model")
    if model_path and _is_file(f"{model_path}/tokenizer.json"):
        console.say(tr("Using the vocabulary that training used, {path}.", path=model_path))
        return open_tokenizer(str(model_path), settings)
    return None


def _is_file(name: str) -> bool:
    try:
        return Path(name).is_file()
    except OSError:  # A path from another machine may lead into someone else's home.
        return False

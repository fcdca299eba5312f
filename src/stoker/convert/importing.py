"""`stoker import`: from a Megatron or ModelScope checkpoint to a model folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stoker import console
from stoker.config.presets import parameter_count
from stoker.config.settings import Settings, TokenizerSettings
from stoker.convert.folder import MODEL_FOLDER, write_model_folder
from stoker.convert.megatron import load_megatron_weights, megatron_settings
from stoker.convert.megatron_dist import dist_settings, load_dist_weights
from stoker.convert.megatron_dist_folder import DistFolder, is_torch_dist
from stoker.convert.megatron_folder import TRACKER, read_shards
from stoker.convert.modelscope import read_modelscope
from stoker.convert.modelscope_folder import is_modelscope_folder, is_sharded
from stoker.data.tokenizer import Tokenizer, open_tokenizer
from stoker.data.tokenizer.modelscope import open_modelscope_tokenizer, vocabulary_file
from stoker.data.tokenizer.opening import ADDING_A_VOCABULARY, holds_tokenizer
from stoker.errors import StokerError
from stoker.model.decoder import allocate, blank_decoder
from stoker.outputs import inputs_of, require_writable


def import_model(folder: Path, out: Path, given: Settings) -> None:
    require_writable(out, MODEL_FOLDER.kind, {"the checkpoint": [folder]} | inputs_of(given.flat()))
    tokenizer: Tokenizer | None
    dist = None
    if is_modelscope_folder(folder):
        shards, settings = read_modelscope(folder, given.model.heads)
        name, tokenizer = shards[0].kind, _modelscope_tokenizer(folder, given.tokenizer)
    elif is_torch_dist(folder):
        dist = DistFolder(folder)
        settings = dist_settings(dist, given.model.heads)
        name, tokenizer = "Megatron's GPT", _find_tokenizer(folder, given.tokenizer, dist.args)
    else:
        shards = read_shards(folder)
        settings = megatron_settings(shards, given.model.heads)
        name = "PanGu-α" if settings.query_layer else "GPT-2"
        tokenizer = _find_tokenizer(folder, given.tokenizer, shards[0].args)
    if tokenizer and tokenizer.vocab_size > settings.vocab_size:
        raise StokerError(
            f"The vocabulary has {tokenizer.vocab_size:,} tokens, and the model only "
            f"{settings.vocab_size:,}. Name the one it was trained with in --tokenizer.path."
        )
    model = allocate(blank_decoder(settings), torch.device("cpu"))
    if dist:
        load_dist_weights(dist, model)
    else:
        load_megatron_weights(shards, model)
    form = write_model_folder(out, model, tokenizer, (dist or shards[0]).iteration)
    source = "a torch_dist checkpoint" if dist else f"{len(shards)} shard(s)"
    console.say(
        f"Imported {name} with "
        f"{parameter_count(settings):,} parameters from {source} "
        f"to {out} as {form}."
    )
    if tokenizer is None:
        console.note(f"A checkpoint holds no vocabulary, and none was found. {ADDING_A_VOCABULARY}")


def _modelscope_tokenizer(folder: Path, settings: TokenizerSettings) -> Tokenizer:
    if not settings.path:
        if not (path := vocabulary_file(folder)).is_file():
            raise StokerError(f"{path} is missing. Restore it, or give --tokenizer.path.")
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
    """From the flags, else from files with the checkpoint, else from where training had it."""
    if settings.path:
        return open_tokenizer(settings.path, settings)
    if settings.merges:
        raise StokerError("tokenizer.merges needs its vocab.json: give that as --tokenizer.path.")
    above = folder.resolve().parent
    for place in (folder, above) if (above / TRACKER).is_file() else (folder,):
        if holds_tokenizer(place):
            console.say(f"Using the vocabulary in {place}.")
            return open_tokenizer(place, settings)
    vocab, merges = (str(saved_args.get(name) or "") for name in ("vocab_file", "merge_file"))
    if _is_file(f"{vocab}.model") or (_is_file(vocab) and _is_file(merges)):
        console.say(f"Using the vocabulary that training used, {vocab}.")
        return open_tokenizer(vocab, replace(settings, merges=merges))
    if (named := saved_args.get("tokenizer_model")) and _is_file(f"{named}/tokenizer.json"):
        console.say(f"Using the vocabulary that training used, {named}.")
        return open_tokenizer(str(named), settings)
    return None


def _is_file(name: str) -> bool:
    try:
        return Path(name).is_file()
    except OSError:  # A path from another machine may lead into someone else's home.
        return False

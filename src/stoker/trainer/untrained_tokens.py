"""Tokens that the data uses, and that the base model has no embedding for or never learned.

LoRA freezes the embedding and the LM head, so without this a base model such as Qwen2.5 could never
learn to write its own template's end token.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker import console
from stoker.config.settings import Settings
from stoker.data.examples.sets import ExampleSet
from stoker.data.examples.templates import stop_ids
from stoker.data.pretrain.corpus import Corpus
from stoker.data.run_data import RunData
from stoker.data.tokenizer import Tokenizer
from stoker.errors import StokerError
from stoker.i18n import tr
from stoker.models.building import meta_model
from stoker.models.loading import SavedModel
from stoker.models.weights import untrained_rows

BLOCK_TOKENS, MAX_BLOCKS, MAX_EXAMPLES = 1 << 18, 256, 4096  # how much of the data is sampled
# A rarer token is ignored unless it is special: it could not be learned, and each one has a cost.
MIN_FREQUENCY = 1e-5
MAX_SHOWN = 6


def require_own_vocabulary(base: SavedModel, tokenizer: Tokenizer) -> None:
    """Added tokens may lie past the embedding's end, as one of Gemma 3 1B's does. No others may."""
    rows = base.settings.vocab_size
    if not set(range(rows, tokenizer.vocab_size)) <= set(tokenizer.special_ids.values()):
        raise StokerError(
            "The tokenizer has {vocab_size:,} tokens, and the embedding of {location} only "
            "{rows:,} rows. Give the model its own tokenizer.",
            vocab_size=tokenizer.vocab_size,
            location=base.location,
            rows=rows,
        )


def with_rows_to_learn(
    settings: Settings, base: SavedModel, data: RunData, user_settings: Mapping[str, Any]
) -> Settings:
    """Grows the embedding, or sets `lora.token_ids`, as needed. A resume reads the result back."""
    tokenizer = data.tokenizer
    if tokenizer.vocab_size > settings.model.vocab_size <= _highest_id(data):
        new = range(settings.model.vocab_size, tokenizer.vocab_size)
        settings = settings.changed({"model.vocab_size": tokenizer.vocab_size})
        console.note(
            tr(
                "The embedding grows to hold {tokens}, since the data uses tokens past its end.",
                tokens=_shown(new, tokenizer),
            )
        )
    if not settings.lora.rank or "lora.token_ids" in user_settings:
        return settings
    planned = settings.lora.token_ids or []
    untrained = sorted(_untrained_ids(settings, base, data) - set(planned))
    if not untrained:
        return settings
    console.note(
        tr(
            "The base model never learned {tokens}, which the data uses. Their rows of the "
            "embedding and the LM head train beside the adapters (lora.token_ids).",
            tokens=_shown(untrained, tokenizer),
        )
    )
    return settings.changed({"lora.token_ids": [*planned, *untrained]})


def _untrained_ids(settings: Settings, base: SavedModel, data: RunData) -> set[int]:
    used = _used_ids(data)
    # The LM head is checked only for targets: no model learns to write, say, the start token.
    model = meta_model(base.settings)
    to_check = {model.embedding_name: used}
    if not settings.model.tied:
        to_check[model.head_name] = used & _target_ids(data, used)
    rows = base.settings.vocab_size
    untrained = {token for token in used if token >= rows}
    for name, table in base.weights():
        if name in to_check:
            untrained |= untrained_rows(table, sorted(n for n in to_check.pop(name) if n < rows))
        if not to_check:
            break
    return untrained


def _used_ids(data: RunData) -> set[int]:
    """A large store is sampled in blocks from all over it."""
    size = data.tokenizer.vocab_size
    counts = np.zeros(size, np.int64)
    for store in data.stores:
        tokens = store.index.tokens
        for start in range(0, len(tokens), max(BLOCK_TOKENS, len(tokens) // MAX_BLOCKS)):
            block = tokens[start : start + BLOCK_TOKENS].astype(np.int64)
            counts += np.bincount(block.clip(0, size), minlength=size)[:size]
    special = {token for token in data.tokenizer.special_ids.values() if counts[token]}
    return special | set(np.flatnonzero(counts > MIN_FREQUENCY * counts.sum()).tolist())


def _target_ids(data: RunData, used: set[int]) -> set[int]:
    """The tokens that the model is to write. Stop tokens count even in GRPO, with no targets."""
    targets = set(stop_ids(data.tokenizer))
    if not isinstance(data, ExampleSet):
        return targets | (used - set(data.tokenizer.opening_ids))
    store = data.training.store
    for number in np.unique(np.linspace(0, len(store) - 1, MAX_EXAMPLES, dtype=int)).tolist():
        ids, is_target = store.read(number)
        targets.update(ids[is_target].tolist())
    return targets


def _highest_id(data: RunData) -> int:
    stores = list(data.stores)
    if isinstance(data, ExampleSet):
        stores.append(data.validation.store)
    elif isinstance(data, Corpus):
        stores += data.eval_stores
    return max(int(store.index.tokens.max(initial=0)) for store in stores)


def _shown(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    first = " ".join(repr(tokenizer.decode([token])) for token in ids[:MAX_SHOWN])
    more = len(ids) - MAX_SHOWN
    return first + (tr(" and {more:,} more", more=more) if more > 0 else "")

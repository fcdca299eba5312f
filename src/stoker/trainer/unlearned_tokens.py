"""Tokens that a run's data uses, and that its base has no row for or never learned.

LoRA freezes embedding and head, so without this a base such as Qwen2.5's could never learn to
write its own template's end token.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker import console
from stoker.config.settings import Settings
from stoker.console import tr
from stoker.data.examples.sets import ExampleSet
from stoker.data.examples.templates import stop_ids
from stoker.data.pretrain.corpus import Corpus
from stoker.data.tokenizer import Tokenizer
from stoker.errors import StokerError
from stoker.model.untrained_rows import untrained_rows
from stoker.objectives.objective import RunData
from stoker.trainer.trained import Trained

BLOCK_TOKENS, MOST_BLOCKS, MOST_EXAMPLES = 1 << 18, 256, 4096
# An ordinary token that is rarer could not be learned, and training any row has a cost.
RAREST_SHARE = 1e-5
MOST_SHOWN = 6


def require_own_vocabulary(origin: Trained, tokenizer: Tokenizer) -> None:
    """Added tokens may lie past the embedding's end, as one of Gemma 3 1B's does. No others may."""
    rows = origin.settings.vocab_size
    if not set(range(rows, tokenizer.vocab_size)) <= set(tokenizer.special_ids.values()):
        raise StokerError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, and the embedding of "
            f"{origin.location} only {rows:,} rows. Give the model its own tokenizer."
        )


def with_rows_to_learn(
    settings: Settings, origin: Trained, data: RunData, given: Mapping[str, Any]
) -> Settings:
    """Of a new run. The result is saved with its settings, so a resume never looks again."""
    tokenizer = data.tokenizer
    if tokenizer.vocab_size > settings.model.vocab_size <= _highest_id(data):
        new = range(settings.model.vocab_size, tokenizer.vocab_size)
        settings = settings.changed({"model.vocab_size": tokenizer.vocab_size})
        shown = _shown(new, tokenizer)
        console.note(
            tr(
                f"The embedding grows to hold {shown}, since the data uses tokens past its end.",
                f"数据用到了词嵌入之外的 token，因此扩大词嵌入以容纳 {shown}。",
            )
        )
    if not settings.lora.rank or "lora.token_ids" in given:
        return settings
    planned = settings.lora.token_ids or []
    if not (found := sorted(_unlearned(settings, origin, data) - set(planned))):
        return settings
    shown = _shown(found, tokenizer)
    console.note(
        tr(
            f"The base model never learned {shown}, which the data uses. Their rows of embedding "
            "and head train beside the adapters (lora.token_ids).",
            f"数据用到了基座模型从未学过的 {shown}，"
            "它们在词嵌入和输出层中的行会与适配器一起训练（lora.token_ids）。",
        )
    )
    return settings.changed({"lora.token_ids": [*planned, *found]})


def _unlearned(settings: Settings, origin: Trained, data: RunData) -> set[int]:
    used = _used_ids(data)
    # A healthy head has never learned the tokens that only prompts hold, such as the start token.
    to_check = {"embedding.weight": used}
    if not settings.model.tied:
        to_check["head.weight"] = used & _target_ids(data, used)
    rows = origin.settings.vocab_size
    found = {token for token in used if token >= rows}
    for name, table in origin.weights():
        if name in to_check:
            found |= untrained_rows(table, sorted(n for n in to_check.pop(name) if n < rows))
        if not to_check:
            break
    return found


def _used_ids(data: RunData) -> set[int]:
    """A large store is sampled in blocks from all over it."""
    size = data.tokenizer.vocab_size
    counts = np.zeros(size, np.int64)
    for store in data.stores:
        tokens = store.index.tokens
        for start in range(0, len(tokens), max(BLOCK_TOKENS, len(tokens) // MOST_BLOCKS)):
            block = tokens[start : start + BLOCK_TOKENS].astype(np.int64)
            counts += np.bincount(block.clip(0, size), minlength=size)[:size]
    special = {token for token in data.tokenizer.special_ids.values() if counts[token]}
    return special | set(np.flatnonzero(counts > RAREST_SHARE * counts.sum()).tolist())


def _target_ids(data: RunData, used: set[int]) -> set[int]:
    """The tokens that the model is to write. GRPO's rows have no answers, but those must end."""
    targets = set(stop_ids(data.tokenizer))
    if not isinstance(data, ExampleSet):
        return targets | (used - set(data.tokenizer.opening_ids))
    store = data.training.store
    for number in np.unique(np.linspace(0, len(store) - 1, MOST_EXAMPLES, dtype=int)).tolist():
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
    first = " ".join(repr(tokenizer.decode([token])) for token in ids[:MOST_SHOWN])
    more = len(ids) - MOST_SHOWN
    return first + (tr(f" and {more:,} more", f" 等 {len(ids):,} 个") if more > 0 else "")

"""Transformers' own classes follow the single process, replicated and under FSDP."""

import pytest
from support import curves, slow, tiny_tune_words

from stoker.cli import main

pytestmark = pytest.mark.xdist_group("two ranks")

NAMES = "loss", "grad_norm", "val_loss", "reward", "kl", "balance_loss"


@pytest.mark.parametrize(
    ("kind", "verb", "changes"),
    [
        ("lfm2", "finetune", {}),  # It is padded, and the ranks have different numbers of batches.
        slow("qwen3_5_moe", "finetune", {"train.activation_checkpointing": True}),
        slow("qwen3_5", "grpo", {"grpo.beta": 0.1}),
        slow("gemma2", "dpo", {"lora.rank": 2, "lora.dora": True, "lora.token_ids": [3]}),
        slow("gemma2", "grpo", {"lora.rank": 2, "grpo.beta": 0.1}),
        slow("deepseek_v3", "finetune", {"optim.name": "muon", "train.batch_size": 1}),
        slow("mllama", "finetune", {}),  # Text leaves its cross-attention without gradients.
    ],
)
def test_two_ranks_follow_one(two_ranks, tiny, tuning_rows, tmp_path, kind, verb, changes):
    def words(name, layout):
        return tiny_tune_words(tiny(kind), tuning_rows, tmp_path / name, changes | layout, verb)

    assert main(words("alone", {"train.steps": 2})) == main(words("alone", {})) == 0
    commands = [
        words(name, {"parallel.shard": name == "shards", "train.steps": steps})
        for name in ("copies", "shards")
        for steps in (2, 3)
    ]
    assert "plain one" not in two_ranks(*commands)
    expected = pytest.approx(curves(tmp_path / "alone", *NAMES), rel=2e-3, abs=1e-4)
    assert curves(tmp_path / "copies", *NAMES) == expected
    assert curves(tmp_path / "shards", *NAMES) == expected

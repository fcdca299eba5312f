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
        slow("gemma2", "grpo", {"train.unfrozen": ["blocks.-1.mlp"], "grpo.beta": 0.1}),
        slow("llama", "finetune", {"train.unfrozen": ["blocks.-1.mlp", "lm_head"]}),
        slow("llama", "dpo", {"lora.rank": 2, "train.unfrozen": ["embed_tokens"]}),
        slow("gpt_oss", "finetune", {"lora.rank": 2, "lora.targets": ["experts.down_proj"]}),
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


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"lora.rank": 2}])
def test_unfrozen_weights_follow_under_tensor_parallelism(
    two_ranks, tiny, tuning_rows, tmp_path, changes
):
    def words(name, layout):
        settings = changes | layout | {"train.unfrozen": ["blocks.-1.mlp", "lm_head"]}
        return tiny_tune_words(tiny("llama"), tuning_rows, tmp_path / name, settings)

    assert main(words("alone", {})) == 0
    two_ranks(words("split", {"parallel.tensor": 2}))
    expected = pytest.approx(curves(tmp_path / "alone", *NAMES), rel=2e-3, abs=1e-4)
    assert curves(tmp_path / "split", *NAMES) == expected

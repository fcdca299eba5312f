"""Mixtral: Mistral with a mixture of experts in every block."""

from dataclasses import replace

from stoker.model.families.mistral import UNIFORM_MISTRAL

MIXTRAL = replace(
    UNIFORM_MISTRAL,
    model_type="mixtral",
    class_name="MixtralForCausalLM",
    settings=UNIFORM_MISTRAL.settings | {"experts": 8, "normalize_routing": True},
    config_keys=UNIFORM_MISTRAL.config_keys
    | {"experts": "num_local_experts", "active_experts": "num_experts_per_tok"},
    block_weight_names=UNIFORM_MISTRAL.block_weight_names
    | {
        "mlp.router": "block_sparse_moe.gate",
        "mlp.experts.gate": "block_sparse_moe.experts.{}.w1",
        "mlp.experts.down": "block_sparse_moe.experts.{}.w2",
        "mlp.experts.up": "block_sparse_moe.experts.{}.w3",
    },
)

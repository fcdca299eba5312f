"""GPT-2, and PanGu-α, which adds a query layer to it."""

from dataclasses import replace

from stoker.models.native.families.family import Family

GPT2 = Family(
    model_type="gpt2",
    class_name="GPT2LMHeadModel",
    settings={
        "norm": "layer",
        "norm_eps": 1e-5,
        "activation": "gelu_tanh",
        "positions": "learned",
        "qkv_bias": True,
        "output_bias": True,
        "mlp_bias": True,
        "qk_norm": False,
        "tied": True,
        "query_layer": False,
    },
    config_keys={
        "vocab_size": "vocab_size",
        "tied": "tie_word_embeddings",
        "layers": "n_layer",
        "width": "n_embd",
        "heads": "n_head",
        "ffn_width": "n_inner",
        "context": "n_positions",
        "norm_eps": "layer_norm_epsilon",
        "dropout": "resid_pdrop",
        "attention_dropout": "attn_pdrop",
        "activation": "activation_function",
    },
    repeated_keys={"embd_pdrop": "dropout", "n_ctx": "context"},
    activations={
        "gelu": "gelu",
        "gelu_new": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
        "gelu_fast": "gelu_tanh",
    },
    weight_names={
        "embedding": "transformer.wte",
        "position_embedding": "transformer.wpe",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
    },
    block_prefix="transformer.h",
    block_weight_names={
        "attention_norm": "ln_1",
        "attention.query": "attn.c_attn",  # The three are stored as one matrix.
        "attention.key": "attn.c_attn",
        "attention.value": "attn.c_attn",
        "attention.output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    transposed=True,
    other_fields=(
        "reorder_and_upcast_attn",
        *("summary_type", "summary_use_proj", "summary_activation"),  # Only other heads use these.
        *("summary_proj_to_labels", "summary_first_dropout"),
    ),
)

PANGU = replace(GPT2, settings=GPT2.settings | {"activation": "gelu", "query_layer": True})

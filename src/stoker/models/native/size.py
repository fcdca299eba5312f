"""Our decoder's parameter counts, worked out from its settings alone."""

from stoker.config.settings import ModelSettings


def parameter_count(model: ModelSettings) -> int:
    blocks = (model.layers + model.query_layer) * block_parameter_count(model)
    return blocks + _norm_size(model) + embedding_and_head_parameter_count(model)


def expert_parameter_count(model: ModelSettings) -> int:
    """Counts the parameters of all the experts in one block."""
    return (model.experts or 0) * 3 * model.width * model.ffn_width


def embedding_and_head_parameter_count(model: ModelSettings) -> int:
    """Counts the token and position embeddings, and the LM head."""
    position_tables = (model.positions == "learned") + model.query_layer
    rows = model.vocab_size * (1 if model.tied else 2) + model.context * position_tables
    return rows * model.width


def block_parameter_count(model: ModelSettings) -> int:
    width, inner = model.width, model.ffn_width
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    # A bias counts as one more input of its projection.
    attention = (width + model.qkv_bias) * (queries + 2 * keys)
    attention += (queries + model.output_bias) * width + 2 * model.head_size * model.qk_norm
    mlp = (2 if model.is_gated else 1) * (width + model.mlp_bias) * inner
    mlp += (inner + model.mlp_bias) * width
    if model.experts:
        mlp = model.experts * (mlp + width)  # Each expert has a row in the router.
    return attention + mlp + (4 if model.post_norms else 2) * _norm_size(model)


def _norm_size(model: ModelSettings) -> int:
    return model.width * (2 if model.norm == "layer" else 1)

"""The model that today's Megatron builds from its arguments. Nothing here imports torch.

Both `stoker megatron` and `stoker import` use this, so that they agree on what an argument means.
"""

from collections.abc import Mapping
from typing import Any

from stoker.errors import StokerError

# The keys are Megatron's parsed arguments. One that is absent has Megatron's default.
Args = Mapping[str, Any]


def model_settings_of(args: Args) -> dict[str, Any]:
    """The `model.*` settings, without that prefix, other than the basic sizes."""
    bias, norm = args.get("add_bias_linear", True), args.get("normalization", "LayerNorm")
    if args.get("qk_layernorm") and norm != "RMSNorm":
        raise StokerError(
            "--qk-layernorm needs --normalization RMSNorm: Stoker has no LayerNorm on queries "
            "and keys."
        )
    shape: dict[str, Any] = {
        "norm": "rms" if norm == "RMSNorm" else "layer",
        "qk_norm": bool(args.get("qk_layernorm")),
        "qkv_bias": bool(bias or args.get("add_qkv_bias")),
        "output_bias": bool(bias),
        "mlp_bias": bool(bias),
    }
    if args.get("group_query_attention"):
        shape["kv_heads"] = args.get("num_query_groups") or 1
    if args.get("swiglu"):
        # Megatron rounds 8/3 of the width down, where our own default rounds it up.
        ffn_width = args.get("ffn_hidden_size") or args["hidden_size"] // 24 * 64
        shape |= {"activation": "swiglu", "ffn_width": ffn_width}
    return shape | _positions(args) | _experts(args)


def family_of(shape: Mapping[str, Any]) -> str:
    """The nearest `model.arch`. It only decides which class an export tries first."""
    if shape.get("experts"):
        return "qwen3_moe" if shape["qk_norm"] else "mixtral"
    if shape["positions"] == "learned":
        return "gpt2"
    if shape["qk_norm"]:
        return "qwen3"
    return "qwen2" if shape["qkv_bias"] and not shape["output_bias"] else "llama"


def _positions(args: Args) -> dict[str, Any]:
    legacy_flag = args.get("use_rotary_position_embeddings")
    if not legacy_flag and args.get("position_embedding_type") != "rope":
        if not args.get("add_position_embedding", True):
            raise StokerError("--no-position-embedding needs --position-embedding-type rope.")
        return {"positions": "learned"}
    rope = {"positions": "rope", "rope_base": args.get("rotary_base", 10_000)}
    if args.get("rotary_percent", 1) != 1:
        rope["rope_fraction"] = args["rotary_percent"]
    if linear := args.get("rotary_seq_len_interpolation_factor"):
        rope |= {"rope_scaling": "linear", "rope_factor": linear}
    if args.get("use_rope_scaling"):
        if linear:
            raise StokerError(
                "Stoker scales RoPE in one way at a time. Give --use-rope-scaling or "
                "--rotary-seq-len-interpolation-factor."
            )
        # Megatron has no flag for Llama 3.1's other constants.
        factor = args.get("rope_scaling_factor", 8)
        rope |= {"rope_scaling": "llama3", "rope_factor": factor, "rope_context": 8192}
    return rope


def _experts(args: Args) -> dict[str, Any]:
    if not (count := args.get("num_experts")):
        return {}
    if not args.get("swiglu") or args.get("add_bias_linear", True):
        raise StokerError(
            "--num-experts needs --swiglu and --disable-bias-linear: Stoker's experts are gated "
            "MLPs with no biases."
        )
    # A softmax over the chosen logits equals the softmax over all, normalised over the chosen.
    experts = {
        "experts": count,
        "active_experts": args.get("moe_router_topk", 2),
        "normalize_routing": not args.get("moe_router_pre_softmax"),
    }
    if ffn_width := args.get("moe_ffn_hidden_size"):
        experts["ffn_width"] = ffn_width
    return experts

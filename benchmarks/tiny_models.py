"""A tiny model with random weights, of any type that Transformers has.

python -m benchmarks.tiny_models FOLDER [TYPE...] writes one folder for each type.
"""

import argparse
import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

import tokenizers
import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

# Built whole, with the tower. The value is the type of its image processor.
WITH_TOWER = {
    "emu3": "Emu3ImageProcessor",
    "gemma3": "Gemma3ImageProcessor",
    "gemma4": "Gemma4ImageProcessor",
    "glm4v": "Glm4vImageProcessor",
    "llama4": "Llama4ImageProcessor",
    "llava": "CLIPImageProcessor",
    "mistral3": "PixtralImageProcessor",
    "mllama": "MllamaImageProcessor",
    "qwen2_5_vl": "Qwen2VLImageProcessor",
    "qwen3_5": "Qwen2VLImageProcessor",
    "qwen3_5_moe": "Qwen2VLImageProcessor",
    "qwen3_vl": "Qwen2VLImageProcessor",
}

WIDTH, HEADS, HEAD_DIM, LAYERS, FFN_WIDTH = 64, 4, 16, 4, 96
VOCAB_SIZE, CONTEXT, WINDOW, EXPERTS = 304, 256, 8, 4
MAX_PARAMETERS = 20_000_000

# The special tokens come first, because RoBERTa counts positions from the id of its padding.
# Then come the 256 bytes, and then the ids that stand for images and audio.
SPECIAL_TOKENS = ["<eod>", "<pad>", "<open>", "<close>", "<bos>"]
EOS, PAD, OPEN, CLOSE, BOS = range(len(SPECIAL_TOKENS))
FIRST_MEDIA_TOKEN = len(SPECIAL_TOKENS) + 256
CHAT_TEMPLATE = (
    "{% for m in messages %}<open>{{ m.role }} {{ m.content }}<close>{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant {% endif %}"
)

# A value, and the fields that take it in any config where they are set.
SIZE_RULES = [
    (WIDTH, "hidden_size d_model n_embd emb_dim embedding_dim word_embed_proj_dim lru_width"),
    (WIDTH, "out_hidden_size hidden_size_global backbone_hidden_size ple_embed_dim"),
    (WIDTH, "projection_dim projector_input_dim projector_output_dim"),
    (WIDTH, "vision_output_dim adapter_in_dim adapter_out_dim adapter_input_size"),
    (32, "embedding_size input_embedding_size output_embedding_size output_channels"),
    (32, "pronunciation_embed_dim shape_embed_dim prompt_mid_dim router_hidden_size"),
    (32, "ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels"),
    (FFN_WIDTH, "intermediate_size ffn_dim ffn_hidden_size d_ff d_inner dff dim_ff mlp_dim"),
    (FFN_WIDTH, "decoder_ffn_dim encoder_ffn_dim feed_forward_size intermediate_size_mlp"),
    (FFN_WIDTH, "dense_intermediate_size first_dense_intermediate_size"),
    (FFN_WIDTH, "mlp_only_intermediate_size"),
    (32, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size"),
    (32, "shared_expert_intermediate_size shared_experts_intermediate_size"),
    (32, "moe_shared_expert_intermediate_size block_multiple_of"),
    (HEADS, "num_attention_heads n_head n_heads num_heads attention_heads num_kv_heads"),
    (HEADS, "decoder_attention_heads encoder_attention_heads swa_num_attention_heads"),
    (HEADS, "num_decoder_attention_heads num_encoder_attention_heads num_query_groups"),
    (HEADS, "linear_num_heads linear_num_value_heads"),
    (2, "linear_num_key_heads swa_num_key_value_heads kv_n_heads"),
    (HEAD_DIM, "head_dim d_head d_kv dim_head kv_channels attention_head_size swa_head_dim"),
    (HEAD_DIM, "global_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (HEAD_DIM, "v_head_dim index_head_dim indexer_head_dim query_pre_attn_scalar"),
    (8, "qk_nope_head_dim qk_rope_head_dim rotary_dim"),
    (16, "q_lora_rank kv_lora_rank o_lora_rank adapter_rank laurel_rank hc_lowrank"),
    (16, "loop_gate_rank hidden_size_per_layer_input"),
    (2, "index_num_heads o_groups heads_per_ngram"),
    # As many as real models have. With few, sparse attention's scores tie at zero, and which keys
    # win then depends on the sequence's length, in Transformers' own forward pass too.
    (32, "index_n_heads indexer_n_heads"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers"),
    (LAYERS, "num_blocks"),
    (2, "depth encoder_layers num_encoder_layers num_layers_per_stack num_global_layers"),
    (2, "conf_num_hidden_layers max_window_layers"),
    # How often a kind of layer comes, so that four layers have every kind.
    (2, "attn_layer_period layer_group_size num_kv_shared_layers"),
    (1, "attn_layer_offset first_k_dense_replace num_dense_layers"),
    (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k zero_expert_num"),
    (1, "n_group num_expert_group topk_group n_groups"),
    (WINDOW, "sliding_window sliding_window_size window_size attention_window_size"),
    (WINDOW, "attention_chunk_size keep_window_size local_attention_window_len"),
    (WINDOW, "local_attn_chunk_length lsh_attn_chunk_length chunk_size mamba_chunk_size"),
    (WINDOW, "index_topk indexer_budget block_size index_num_local_tokens"),
    (2 * WINDOW, "local_attention"),
    (8, "state_size ssm_state_size mamba_d_state time_step_rank mamba_dt_rank"),
    (8, "mamba_n_heads mamba_num_heads"),
    (16, "mamba_d_head mamba_head_dim"),
    (CONTEXT, "max_position_embeddings n_positions n_ctx max_seq_len context_length"),
    (CONTEXT, "max_target_positions max_source_positions original_max_position_embeddings"),
    (CONTEXT, "model_max_length"),
    (VOCAB_SIZE, "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (VOCAB_SIZE, "shape_vocab_size pronunciation_vocab_size encoder_hash_byte_group_vocab"),
    (VOCAB_SIZE, "ngram_vocab_size_base"),
    (16, "num_position_embeddings"),
    (2, "split_ngram_parts"),
]
SIZES = {name: value for value, names in SIZE_RULES for name in names.split()}
TOKEN_IDS = {"eos_token_id": EOS, "pad_token_id": PAD, "bos_token_id": BOS}
TOKEN_IDS |= {"decoder_start_token_id": BOS, "forced_eos_token_id": None}
TOKEN_IDS |= {"begin_suppress_tokens": None}

HYBRID = ["linear_attention", "full_attention"] * 2
SLIDING = ["sliding_attention", "full_attention"] * 2
CONVOLUTIONS = ["conv", "full_attention"] * 2
DENSE_THEN_MOE = ["dense", "sparse", "sparse", "sparse"]
ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
MROPE = ROPE | {"mrope_section": [2, 3, 3]}
TOWER = {"hidden_size": WIDTH, "intermediate_size": FFN_WIDTH, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
GEMMA4 = {"layer_types": SLIDING, "global_head_dim": 2 * HEAD_DIM}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2}
GEMMA4_MOE |= {"moe_intermediate_size": 32}
GEMMA4_DRAFT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
GEMMA4_DRAFT |= {"enable_moe_block": False, "num_kv_shared_layers": LAYERS}
DOTS3 = {"swa_num_attention_heads": HEADS, "swa_num_key_value_heads": HEADS}
DOTS3 |= {"swa_q_lora_rank": 16, "swa_kv_lora_rank": 16, "swa_v_head_dim": HEAD_DIM}
DOTS3 |= {"swa_qk_nope_head_dim": 8, "swa_qk_rope_head_dim": 8, "swa_head_dim": HEAD_DIM}
QWEN4 = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": HEAD_DIM}
QWEN4 |= {"indexer_budget": WINDOW, "indexer_compress_ratio": 2}

# What the rules get wrong, and what a class's defaults leave unset or switched off. The key is the
# model_type of a config or a sub-config.
OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere": {"logit_scale": 0.5},
    "cohere2": {"logit_scale": 0.5},
    "cohere2_moe": {"logit_scale": 0.5, "mlp_layer_types": DENSE_THEN_MOE},
    "cohere_compass_text": {
        "layer_types": SLIDING,
        "rope_parameters": dict.fromkeys(SLIDING, ROPE | {"mrope_section": [3, 3, 2]}),
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "dots1": {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": DOTS3,
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1, EXPERTS, EXPERTS, EXPERTS]},
    "emu3": {"vocabulary_map": {"<image>": FIRST_MEDIA_TOKEN, "<|extra_200|>": VOCAB_SIZE - 1}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 2], "hidden_size": 64},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"layer_types": SLIDING},
    "gemma4": {"vision_config": TOWER | {"head_dim": HEAD_DIM, "position_embedding_size": 64}},
    "gemma4_text": GEMMA4 | GEMMA4_MOE | {"num_kv_shared_layers": 2},
    "gemma4_unified_text": GEMMA4,
    "glm4v_text": {"rope_parameters": MROPE},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "hunyuan_v1_dense": {"head_dim": HEAD_DIM},
    "hunyuan_v1_moe": {"head_dim": HEAD_DIM},
    "inkling_text": {"logits_mup_width_multiplier": 2.0},
    "laguna": {"layer_types": SLIDING},
    "lfm2": {"layer_types": CONVOLUTIONS, "full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": CONVOLUTIONS},
    "mamba2": {"num_heads": 8},
    "mellum": {"layer_types": SLIDING, "mlp_layer_types": DENSE_THEN_MOE},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "mlp_layer_types": DENSE_THEN_MOE,
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": 2,
    },
    "ministral": {"head_dim": HEAD_DIM, "layer_types": SLIDING},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "qwen2_5_vl_text": {"rope_parameters": MROPE},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0]},
    "qwen4_exp_text": QWEN4,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "lsh"] * 2, "hash_seed": 0},
    "xlm": {"causal": True, "pad_index": PAD, "eos_index": EOS, "bos_index": BOS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def causal_model_types() -> list[str]:
    with_tower = WITH_TOWER.keys() & MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys()
    return sorted(with_tower | MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys())


def auto_class(model_type: str) -> type:
    """The auto class that builds this type, and loads its folder."""
    return AutoModelForImageTextToText if model_type in WITH_TOWER else AutoModelForCausalLM


def _layers_to_keep(per_layer: list[list[Any]]) -> list[int]:
    """The first layer of each kind. The last layer and the first ones make up the number."""
    kinds = list(zip(*per_layer, strict=True))
    kept = sorted({kinds.index(kind) for kind in kinds})[:LAYERS]
    for layer in [len(kinds) - 1, *range(len(kinds))]:
        if len(kept) < LAYERS and layer not in kept:
            kept.append(layer)
    return sorted(kept)


def _per_layer_fields(config: PreTrainedConfig, fields: dict[str, Any]) -> dict[str, list[Any]]:
    """Lists such as `layer_types`, cut down to the layers that are kept."""
    layers = getattr(config, "num_hidden_layers", None)
    lists = {
        name: list(value)
        for name, value in fields.items()
        if isinstance(value, list | tuple) and len(value) == layers and len(value) > LAYERS
    }
    # A list of layer numbers, such as `moe_layers`, tells no kinds apart.
    numbers = {name for name, value in lists.items() if len(set(value)) > 2 * LAYERS}
    kinds = {name: value for name, value in lists.items() if name not in numbers}
    kept = _layers_to_keep(list(kinds.values()))
    shortened = {name: [value[layer] for layer in kept] for name, value in kinds.items()}
    return shortened | {name: list(range(LAYERS)) for name in numbers}


def _shrink(config: PreTrainedConfig) -> PreTrainedConfig:
    """A new config, so that its class derives the other fields again and checks them."""
    # `attribute_map` stores some fields under another name.
    stored = vars(config)
    fields = {
        field.name: stored.get(config.attribute_map.get(field.name, field.name))
        for field in dataclasses.fields(config)
    }
    changes: dict[str, Any] = _per_layer_fields(config, fields)
    media_tokens = iter(range(FIRST_MEDIA_TOKEN, VOCAB_SIZE))
    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            changes[name] = _shrink(value).to_dict()
        elif name in TOKEN_IDS:
            changes[name] = TOKEN_IDS[name]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            changes[name] = next(media_tokens)
        elif name in SIZES and isinstance(value, int) and value > 0:
            changes[name] = SIZES[name]
        elif name == "sliding_window" and value is None:
            changes[name] = None  # A parent may have switched off the class's default window.
        elif name == "intermediate_size" and isinstance(value, list):
            changes[name] = FFN_WIDTH
    if "num_key_value_heads" in fields:
        # Latent attention has a key and a value for each head.
        changes["num_key_value_heads"] = HEADS if "kv_lora_rank" in fields else 2
    if "qk_rope_head_dim" in fields and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        changes["head_dim"] = SIZES["qk_rope_head_dim"]
    if "is_decoder" in fields:
        changes["is_decoder"] = True
    if "use_sliding_window" in fields:
        changes |= {"use_sliding_window": True, "sliding_window": WINDOW}
        changes |= {"layer_types": SLIDING} if "layer_types" in fields else {}
    changes |= OVERRIDES.get(config.model_type, {})
    return type(config)(**json.loads(json.dumps(changes)))


def tiny_config(model_type: str) -> PreTrainedConfig:
    if model_type == "gemma4_assistant":  # Its defaults fail its own checks.
        text = tiny_config("gemma4_text").to_dict() | GEMMA4_DRAFT
        return CONFIG_MAPPING[model_type](text_config=text, backbone_hidden_size=WIDTH)
    return _shrink(CONFIG_MAPPING[model_type]())


def _perturb(model: PreTrainedModel) -> None:
    """At their initial values most weights hardly move the loss, and would hide a mistake."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.1 * torch.randn_like(parameter)


def tiny_model(model_type: str) -> PreTrainedModel:
    """In fp32 and eval mode, and the same at each call."""
    config, build = tiny_config(model_type), auto_class(model_type).from_config
    with torch.device("meta"):
        size = build(copy.deepcopy(config)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"The shrunken config still has {size:,} parameters.")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = build(config, dtype=torch.float32)
        _perturb(model)
    return model.eval()


def byte_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(SPECIAL_TOKENS + alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eod>", pad_token="<pad>", chat_template=CHAT_TEMPLATE
    )


def write_tiny_model(model_type: str, folder: Path) -> Path:
    tiny_model(model_type).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    if model_type in WITH_TOWER:
        preprocessor = {"image_processor_type": WITH_TOWER[model_type], "do_resize": True}
        (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    arguments = parser.parse_args()
    for model_type in arguments.types or causal_model_types():
        try:
            write_tiny_model(model_type, arguments.folder / model_type)
        except Exception as error:
            print(f"{model_type}: {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()

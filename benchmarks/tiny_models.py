"""A tiny model with random weights, of any type that Transformers has.

python -m benchmarks.tiny_models FOLDER [TYPE...] writes one folder for each type.
"""

import argparse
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
    "gemma3": "Gemma3ImageProcessor",
    "gemma4": "Gemma4ImageProcessor",
    "glm4v": "Glm4vImageProcessor",
    "llama4": "Llama4ImageProcessor",
    "llava": "CLIPImageProcessor",
    "mistral3": "PixtralImageProcessor",
    "qwen2_5_vl": "Qwen2VLImageProcessor",
    "qwen3_5": "Qwen2VLImageProcessor",
    "qwen3_5_moe": "Qwen2VLImageProcessor",
    "qwen3_vl": "Qwen2VLImageProcessor",
}

WIDTH, HEADS, HEAD_DIM, LAYERS, FFN_WIDTH = 64, 4, 16, 4, 96
VOCAB_SIZE, CONTEXT, WINDOW, EXPERTS = 304, 256, 8, 4
MAX_PARAMETERS = 20_000_000

# The first 256 tokens are bytes.
SPECIAL_TOKENS = ["<eod>", "<pad>", "<open>", "<close>", "<bos>"]
EOS, PAD, OPEN, CLOSE, BOS, FIRST_MEDIA_TOKEN = range(256, 262)
CHAT_TEMPLATE = (
    "{% for m in messages %}<open>{{ m.role }} {{ m.content }}<close>{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant {% endif %}"
)

# A value, and the fields that take it in any config where they are set.
SIZE_RULES = [
    (WIDTH, "hidden_size d_model n_embd emb_dim embedding_dim word_embed_proj_dim lru_width"),
    (WIDTH, "out_hidden_size hidden_size_global backbone_hidden_size ple_embed_dim"),
    (WIDTH, "attention_hidden_size projection_dim projector_input_dim projector_output_dim"),
    (WIDTH, "vision_output_dim adapter_out_dim"),
    (32, "embedding_size input_embedding_size output_embedding_size output_channels"),
    (32, "pronunciation_embed_dim shape_embed_dim prompt_mid_dim router_hidden_size"),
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
    (2, "index_n_heads index_num_heads indexer_n_heads o_groups heads_per_ngram"),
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
    (WINDOW, "index_topk indexer_budget block_size"),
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

# What the rules get wrong, by the model_type of a config or of a sub-config.
OVERRIDES: dict[str, dict[str, Any]] = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "bamba": {"attn_layer_indices": [1, 3]},
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 128},
    "xmod": {"default_language": "en_XX"},
    "xlm": {"causal": True, "pad_index": PAD, "eos_index": EOS, "bos_index": BOS},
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
    declared = {field.name for field in dataclasses.fields(config)}
    fields = {name: value for name, value in vars(config).items() if name in declared}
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
        elif name == "intermediate_size" and isinstance(value, list):
            changes[name] = FFN_WIDTH
    if "num_key_value_heads" in fields:
        # Latent attention has a key and a value for each head.
        changes["num_key_value_heads"] = HEADS if "kv_lora_rank" in fields else 2
    if "qk_rope_head_dim" in fields and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        changes["head_dim"] = SIZES["qk_rope_head_dim"]
    if "is_decoder" in fields:
        changes["is_decoder"] = True
    changes |= OVERRIDES.get(config.model_type, {})
    return type(config)(**json.loads(json.dumps(changes)))


def tiny_config(model_type: str) -> PreTrainedConfig:
    return _shrink(CONFIG_MAPPING[model_type]())


def _perturb(model: PreTrainedModel) -> None:
    """At their initial values most weights hardly move the loss, and would hide a mistake."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.1 * torch.randn_like(parameter)


def tiny_model(model_type: str) -> PreTrainedModel:
    """In fp32 and eval mode, and the same at each call."""
    build = auto_class(model_type).from_config
    with torch.device("meta"):
        size = build(tiny_config(model_type)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"The shrunken config still has {size:,} parameters.")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = build(tiny_config(model_type), dtype=torch.float32)
        _perturb(model)
    return model.eval()


def byte_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: index for index, character in enumerate(alphabet)}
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

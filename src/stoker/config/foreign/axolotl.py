"""Axolotl's keys and defaults."""

import re
from collections.abc import Mapping

from stoker.config.foreign import adapters, axolotl_datasets, trainer
from stoker.config.foreign.keys import Keys, Table
from stoker.i18n import Message

NAME = "Axolotl"
_PARALLEL_SIZES = {f"{axis}_parallel_size": axis for axis in ("tensor", "context", "expert")}
TABLE = Table(
    {
        **{"per_device_train_batch_size": 1, "num_train_epochs": 1, "output_dir": "model-out"},
        **{"lr_scheduler_type": "cosine", "warmup_ratio": 0.03, "bf16": "auto", "lora_dropout": 0},
        **{"sequence_len": 512, "val_set_size": 0, "excess_length_strategy": "drop"},
        **{"rl_beta": 0.1, "simpo_gamma": 0.5, "cpo_alpha": 1, "pretrain_multipack_attn": True},
        **dict.fromkeys(("datasets", "test_datasets", "pretraining_dataset", "sample_packing")),
        **dict.fromkeys(("chat_template", "chat_template_jinja", "chat_template_kwargs")),
        **dict.fromkeys(("train_on_inputs", "special_tokens", "tokens", "tokenizer_config")),
        **dict.fromkeys(("adapter", "lora_r", "lora_alpha", "use_rslora", "use_dora")),
        **dict.fromkeys(("lora_target_modules", "lora_target_linear", "lora_model_dir")),
        **dict.fromkeys(("load_in_4bit", "load_in_8bit", "fp8", "float32", "batch_size")),
        **dict.fromkeys(("rl", "orpo_alpha", "dpo_loss_type", "cosine_min_lr_ratio", "plugins")),
        **dict.fromkeys(
            ("reinit_weights", "unfrozen_parameters", "model_config", "bnb_config_kwargs")
        ),
        **dict.fromkeys((*_PARALLEL_SIZES, "dp_shard_size", "dp_replicate_size")),
        **dict.fromkeys(("wandb_project", "use_swanlab", "swanlab_project")),
        **dict.fromkeys(("model_quantization_config", "model_quantization_config_kwargs")),
        **dict.fromkeys(("use_mlflow", "mlflow_experiment_name")),
    },
    no_effect="""
        strict model_type cls_model_config tokenizer_type tokenizer_use_* tokenizer_legacy
        tokenizer_save_jinja_files processor_type freeze_mm_modules eot_tokens hf_use_auth_token
        base_model_ignore_patterns resize_token_embeddings_to_32x embeddings_skip_upcast
        dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset
        shuffle_merged_datasets shuffle_before_merging_datasets streaming *_multipack_buffer_size
        eval_sample_packing sample_packing_group_size sample_packing_bin_size sample_packing_eff_est
        pad_to_sequence_len batch_flattening eval_batch_size evals_per_epoch saves_per_epoch
        save_first_step eval_table_size eval_max_new_tokens do_causal_lm_eval eval_causal_lm_metrics
        auto_resume_from_checkpoints loss_watchdog_* gc_steps profiler_steps* use_tensorboard
        use_wandb wandb_* swanlab_* mlflow_* use_otel_metrics otel_* flash_attention flash_attn_*
        flash_optimum xformers_attention sdp_attention eager_attention flex_attention flex_attn_*
        sdpa_varlen fused_attn_kernel gemma4_hybrid_attn_impl lora_*_kernel use_kernels
        use_scattermoe use_sonicmoe use_dsv4_kernels use_glm_dsa_kernels experts_implementation
        llama4_linearized_experts cut_cross_entropy chunked_cross_entropy* tiled_mlp*
        layer_offloading selective_checkpointing experimental_skip_move_to_device device_map ddp
        max_memory gpu_memory_limit lora_on_cpu qlora_sharded_model_loading lora_fan_in_fan_out
        heads_k_stride ring_attn_func torchdistx_path fp8_* dpo_use_liger_kernel dpo_padding_free
        loraplus_lr_embedding eaft_* relora_* jagged_restart_* lisa_step_interval
        lisa_layers_attribute expert_parallel_* quantize_moe_experts eta_min adam_eps test_value
    """,
    lacking="""
        qat quantization gptq use_onebitllms nvfp4_merge_aware dsv4_fp4_grouped_mode llmcompressor
        lora_*_pattern peft peft_layer*
        peft_init_lora_weights peft_trainable_token_indices relora lisa_n_layers use_eaft diffusion
        ebft trl vllm reward_model process_reward_model num_labels trainer_cls use_ray ray_*
        dataset_exact_deduplication curriculum_sampling sample_packing_sequentially min_sample_len
        default_system_message added_tokens_overrides fix_untrained_tokens embedding_lr* lr_groups
        lr_quadratic_warmup cosine_constant_lr_ratio base_model_config overrides_of_model_config
        rope_scaling dpo_label_smoothing dpo_use_weighting dpo_loss_weights use_pose scaling_softmax
    """,
    aliases={
        "base_model": "model_name_or_path",
        "revision_of_model": "model_revision",
        "micro_batch_size": "per_device_train_batch_size",
        "num_epochs": "num_train_epochs",
        "optimizer": "optim",
        "lr_scheduler": "lr_scheduler_type",
        "bfloat16": "bf16",
        "float16": "fp16",
        "peft_use_dora": "use_dora",
        "peft_use_rslora": "use_rslora",
        "sequence_parallel_degree": "context_parallel_size",
    },
)
_LOSSES = {"dpo": "sigmoid", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}
# These plugins bring only kernels, a layout of the ranks or a tracker.
_HARMLESS_PLUGINS = ("cut_cross_entropy", "liger", "kernels", "expert_parallel", "swanlab")
_SPECIAL_TOKENS = Table(
    dict.fromkeys(("bos_token", "eos_token", "additional_special_tokens")), "pad_token unk_token"
)
_QUANTISATION = Table(
    {},
    "bnb_4bit_use_double_quant bnb_4bit_compute_dtype bnb_4bit_quant_storage",
    fixed={"bnb_4bit_quant_type": "nf4"},
)
_MODEL_CONFIG = Table(dict.fromkeys(("output_router_logits", "router_aux_loss_coef")), "use_cache")


def translate(keys: Keys) -> None:
    is_dpo = keys.is_given("rl") or keys.translation.verb == "dpo"
    _model(keys)
    _tokenizer(keys)
    objective = axolotl_datasets.translate(keys, is_dpo)
    if is_dpo:
        _preference_loss(keys)
    _parallelism(keys)
    if not keys.is_given("gradient_accumulation_steps") and (
        batch := keys.value("batch_size", int)
    ):
        micro_batch = keys.value("per_device_train_batch_size", int, at_least=1)
        keys.imply("gradient_accumulation_steps", batch // micro_batch)
    trainer.translate(keys, packs=objective == "sft" and keys.is_on("sample_packing"))
    keys.set("train.precision", "fp32" if keys.value("float32", bool) else None, "float32")
    if "optim.loraplus_ratio" in keys.translation.settings:
        # Axolotl takes LoRA+'s optimizer from PEFT, and passes it no weight decay.
        keys.set("optim.weight_decay", 0, "loraplus_lr_ratio")
        keys.has_no_effect("weight_decay")
    keys.copy("cosine_min_lr_ratio", "schedule.floor")
    _trackers(keys)
    for plugin in keys.words("plugins"):
        if not any(f"axolotl.integrations.{name}." in plugin for name in _HARMLESS_PLUGINS):
            keys.refuse("plugins", Message("Stoker lacks {name}", name=plugin))
    keys.has_no_effect("plugins")


def _model(keys: Keys) -> None:
    trainer.set_model(keys, keys.value("reinit_weights", bool))
    if keys.is_on("lora_model_dir"):
        keys.refuse("lora_model_dir", adapters.NAME_AS_BASE)
    if keys.is_on("adapter") and keys.choice("adapter", {"lora": True, "qlora": True}):
        adapters.translate_lora(keys, "adapter", keys.value("lora_target_linear", bool))
    adapters.translate_quantisation_flags(keys)
    keys.part(
        _QUANTISATION, keys.raw("bnb_config_kwargs"), "bnb_config_kwargs"
    ).account_for_the_rest()
    keys.copy("fp8", "train.fp8")
    # Stoker unpacks a quantised base model anyway, and can do nothing else with it.
    unpacks = str(keys.mapping("model_quantization_config_kwargs").get("dequantize")).lower()
    if keys.is_on("model_quantization_config") and unpacks != "true":
        keys.refuse("model_quantization_config")

    _unfrozen(keys)

    config = keys.part(_MODEL_CONFIG, keys.raw("model_config"), "model_config")
    if not config.value("output_router_logits", bool):
        keys.set("train.balance_weight", 0, "model_config")
    elif config.is_given("router_aux_loss_coef"):
        config.copy("router_aux_loss_coef", "train.balance_weight")
    else:
        how = Message("the balancing loss has the default of train.balance_weight, not the model's")
        config.differs("output_router_logits", how)
    config.account_for_the_rest()


def _unfrozen(keys: Keys) -> None:
    key = "unfrozen_parameters"
    patterns = list(map(str, keys.items(key)))
    prefixes = {re.sub(r"^\^|\.\*$", "", pattern) for pattern in patterns}
    # Leaving only the vision tower frozen is what Stoker does anyway.
    if not patterns or prefixes - {"embed_tokens"} == {"model.language_model", "lm_head"}:
        return
    if keys.is_on("adapter"):
        keys.refuse(key, Message("it would freeze adapters too; use lora_modules_to_save"))
    elif any(re.search(r".\[(\d+|\d*:\d*)\]$", pattern) for pattern in patterns):
        keys.refuse(key, Message("Stoker trains whole parameters, not ranges of their rows"))
    else:
        # Axolotl matches the start of a name, and takes a dot literally unless `+` follows it.
        literal = (re.sub(r"\.(?!\+)", r"\\.", pattern) for pattern in patterns)
        keys.set("train.unfrozen", [f"^(?:{pattern}).*" for pattern in literal], key)


def _tokenizer(keys: Keys) -> None:
    keys.copy("tokenizer_config", "tokenizer.path")
    if isinstance(keys.raw("tokens"), Mapping) and not keys.is_given("special_tokens"):
        keys.differs("tokens", Message("a mapping is read as special_tokens"))
        keys.imply("special_tokens", keys.raw("tokens"))
        keys.imply("tokens", None)
    special = keys.part(_SPECIAL_TOKENS, keys.raw("special_tokens"), "special_tokens")
    special.copy("bos_token", "tokenizer.start_token")
    special.copy("eos_token", "tokenizer.end_token")
    added = keys.items("tokens") + special.items("additional_special_tokens")
    keys.set("tokenizer.add_tokens", added or None, "tokens", "special_tokens")
    special.account_for_the_rest()


def _preference_loss(keys: Keys) -> None:
    loss = keys.choice("rl", _LOSSES)
    keys.set("dpo.loss", loss, "rl")
    if losses := keys.words("dpo_loss_type"):
        if losses in (["sigmoid"], ["ipo"]):
            keys.set("dpo.loss", losses[0], "dpo_loss_type")
        else:
            keys.refuse("dpo_loss_type")
    uses_alpha = keys.is_given("orpo_alpha") and not keys.is_given("rl_beta")
    keys.copy("orpo_alpha" if uses_alpha else "rl_beta", "dpo.beta")
    if loss == "simpo":
        keys.copy("simpo_gamma", "dpo.gamma")
        keys.copy("cpo_alpha", "dpo.sft_weight")


def _parallelism(keys: Keys) -> None:
    for key, axis in _PARALLEL_SIZES.items():
        keys.copy(key, f"parallel.{axis}")
    if (shards := keys.value("dp_shard_size", int) or 1) > 1:
        keys.set("parallel.shard", True, "dp_shard_size")
        if (keys.value("dp_replicate_size", int) or 1) > 1:
            keys.set("parallel.shard_size", shards, "dp_shard_size")


def _trackers(keys: Keys) -> None:
    for tracker, switch, project in (
        ("wandb", "wandb_project", "wandb_project"),
        ("swanlab", "use_swanlab", "swanlab_project"),
        ("mlflow", "use_mlflow", "mlflow_experiment_name"),
    ):
        if keys.is_on(switch):
            trainer.add_tracker(keys, tracker, switch)
            keys.copy(project, "log.project")

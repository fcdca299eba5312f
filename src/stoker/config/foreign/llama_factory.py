"""LLaMA-Factory's keys and defaults."""

import re

from stoker.config.foreign import adapters, trainer
from stoker.config.foreign.dataset_info import read_datasets
from stoker.config.foreign.datasets import set_datasets, set_validation
from stoker.config.foreign.keys import Keys, Table
from stoker.config.foreign.templates import set_template
from stoker.i18n import Message

NAME = "LLaMA-Factory"
TABLE = Table(
    {
        **{"finetuning_type": "lora", "dataset_dir": "data", "cutoff_len": 2048, "val_size": 0},
        **{"lora_r": 8, "lora_dropout": 0, "lora_target_modules": "all", "moe_aux_loss_coef": 0},
        **{"pref_loss": "sigmoid", "pref_beta": 0.1, "pref_ftx": 0, "simpo_gamma": 0.5},
        **{"enable_thinking": True, "disable_gradient_checkpointing": False},
        **dict.fromkeys(("stage", "dataset", "eval_dataset", "template", "default_system")),
        **dict.fromkeys(("max_samples", "mask_history", "train_on_prompt")),
        **dict.fromkeys(("packing", "neat_packing", "add_tokens", "add_special_tokens")),
        **dict.fromkeys(("lora_alpha", "use_rslora", "use_dora", "quantization_bit")),
        **dict.fromkeys(("pure_bf16", "fp8", "train_from_scratch", "adapter_name_or_path")),
        **dict.fromkeys(("use_swanlab", "swanlab_project", "freeze_extra_modules")),
        **{"freeze_trainable_layers": 2, "freeze_trainable_modules": "all"},
    },
    no_effect="""
        preprocessing_* overwrite_cache tokenized_path data_shared_file_system streaming buffer_size
        media_dir eval_on_each_dataset eval_num_beams plot_loss compute_accuracy print_param_status
        flash_attn enable_liger_kernel use_unsloth use_unsloth_gc use_reentrant_gc use_v1_kernels
        use_kv_cache use_fast_tokenizer resize_vocab upcast_* offload_folder infer_* *_hub_token
        double_quantization quantization_device_map fp8_* image_* video_* audio_sampling_rate
        crop_to_patches use_audio_in_video freeze_vision_tower freeze_multi_modal_projector
        create_new_adapter swanlab_* profiler_* profile_modules enable_torch_profiler vllm_*
        sglang_* do_sample max_length temperature top_p top_k num_beams max_new_tokens
        repetition_penalty length_penalty skip_special_tokens
        oft_* module_dropout galore_* apollo_* badam_* pissa_iter pissa_convert
        loraplus_lr_embedding asft_alpha eaft_alpha kt_* kto_* ppo_* reward_model*
    """,
    lacking="""
        pissa_init use_galore use_apollo use_badam use_adam_mini use_muon
        use_llama_pro use_dft_loss use_asft_loss use_eaft_loss mixture_of_depths shift_attn
        rope_scaling interleave_probs tool_format preserve_thinking disable_shuffling
        split_special_tokens new_special_tokens_config freeze_language_model dpo_label_smoothing
        pref_bco_weight ld_alpha ref_model* use_kt use_mca use_megatron_bridge use_hyper_parallel
        ray_* export_*
    """,
    fixed={
        "mix_strategy": "concat",
        "quantization_type": "nf4",
        "quantization_method": "bnb",
        "ignore_pad_token_for_loss": True,
    },
    aliases={
        "lora_rank": "lora_r",
        "lora_target": "lora_target_modules",
        "additional_target": "lora_modules_to_save",
        "early_stopping_steps": "early_stopping_patience",
    },
)
MAX_LAYERS = 1024
_STAGES = {"pt": "pretrain", "sft": "sft", "dpo": "dpo"}
_LOSSES = {name: name for name in ("sigmoid", "ipo", "orpo", "simpo")}


def translate(keys: Keys) -> None:
    usual = "dpo" if keys.translation.verb == "dpo" else "sft"
    objective = keys.choice("stage", _STAGES) or usual
    trainer.set_objective(keys, objective, "stage")
    _model(keys)
    _data(keys, objective)
    if objective == "dpo":
        _preference_loss(keys)
    packs = objective == "sft" and any([keys.is_on("packing"), keys.is_on("neat_packing")])
    trainer.translate(keys, packs)
    if keys.value("pure_bf16", bool):
        keys.set("train.precision", "bf16", "pure_bf16")
        keys.set("train.weight_bits", 16, "pure_bf16")
    if keys.value("use_swanlab", bool):
        trainer.add_tracker(keys, "swanlab", "use_swanlab")
        keys.copy("swanlab_project", "log.project")


def _model(keys: Keys) -> None:
    trainer.set_model(keys, keys.value("train_from_scratch", bool))
    if keys.is_on("adapter_name_or_path"):
        keys.refuse("adapter_name_or_path", adapters.NAME_AS_BASE)
    method = keys.choice("finetuning_type", {name: name for name in ("lora", "freeze", "full")})
    if method == "lora":
        adapters.translate_lora(keys, "finetuning_type")
    elif method == "freeze":
        _unfrozen(keys)
    if keys.is_on("quantization_bit") and (
        bits := keys.choice("quantization_bit", {"4": 4, "8": 8})
    ):
        adapters.translate_quantisation(keys, bits, "quantization_bit")
    # It is on by default there. Here it is turned on only if the run needs the memory.
    if keys.value("disable_gradient_checkpointing", bool):
        keys.set("train.activation_checkpointing", False, "disable_gradient_checkpointing")
    keys.copy("moe_aux_loss_coef", "train.balance_weight")
    keys.copy("fp8", "train.fp8")
    tokens = keys.words("add_tokens") + keys.words("add_special_tokens")
    keys.set("tokenizer.add_tokens", tokens or None, "add_tokens", "add_special_tokens")


def _unfrozen(keys: Keys) -> None:
    """A positive count means the last blocks, and a negative one the first."""
    count = keys.value("freeze_trainable_layers", int, at_least=-MAX_LAYERS, at_most=MAX_LAYERS)
    numbers = "|".join(map(str, range(-count, 0) if count > 0 else range(-count)))
    patterns = []
    for module in keys.words("freeze_trainable_modules") if count else ():
        part = "" if module == "all" else rf"\.{re.escape(module)}"
        patterns.append(rf"^blocks\.({numbers}){part}")
    patterns += map(re.escape, keys.words("freeze_extra_modules"))
    if not patterns:
        keys.refuse("freeze_trainable_layers", Message("nothing would train"))
    keys.set("train.unfrozen", patterns or None, "finetuning_type")


def _data(keys: Keys, objective: str) -> None:
    system = keys.text("default_system") if objective != "pretrain" else None
    for key in ("dataset", "eval_dataset"):
        datasets = read_datasets(keys, key, objective)
        for dataset in datasets if system else ():
            dataset.layout["system"] = system
        set_datasets(keys, key, datasets, is_eval=key == "eval_dataset")
    set_validation(keys, "val_size")
    keys.copy("cutoff_len", "train.seq_len")
    keys.copy("max_samples", "data.max_samples")
    if objective == "pretrain":
        keys.set("data.format", "text", "stage")
        return
    keys.set("data.too_long", "cut_end", "cutoff_len")
    template = keys.text("template")
    set_template(keys, template, "template")
    if not keys.value("enable_thinking", bool) or (template or "").endswith("_nothink"):
        kwargs = {"enable_thinking": False}
        keys.set("data.chat_template_kwargs", kwargs, "enable_thinking", "template")
    if objective == "sft":
        keys.copy("mask_history", "data.mask_history")
        keys.copy("train_on_prompt", "data.train_on_prompt")


def _preference_loss(keys: Keys) -> None:
    loss = keys.choice("pref_loss", _LOSSES)
    keys.set("dpo.loss", loss, "pref_loss")
    keys.copy("pref_beta", "dpo.beta")
    # ORPO has an SFT term already, and `pref_ftx` adds to it.
    keys.set("dpo.sft_weight", keys.value("pref_ftx", float) + (loss == "orpo"), "pref_ftx")
    if loss == "simpo":
        keys.copy("simpo_gamma", "dpo.gamma")
    if loss == "orpo":
        keys.differs("pref_loss", Message("the SFT term covers the prompt too, as in TRL"))

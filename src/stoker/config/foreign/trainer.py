"""The arguments of Transformers' Trainer, on which LLaMA-Factory, Axolotl and TRL all build."""

import json
from pathlib import Path

from stoker.config.foreign.keys import Keys, Table
from stoker.i18n import Message

TABLE = Table(
    {
        **{"num_train_epochs": 3, "max_steps": -1, "seed": 42, "data_seed": None},
        **{"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1},
        **{"optim": "adamw_torch", "learning_rate": 5e-5, "weight_decay": 0, "max_grad_norm": 1},
        **{"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8},
        **{"lr_scheduler_type": "linear", "warmup_ratio": 0},
        **dict.fromkeys(("lr_scheduler_kwargs", "warmup_steps", "output_dir")),
        **dict.fromkeys(("model_name_or_path", "resume_from_checkpoint", "bf16", "fp16")),
        **dict.fromkeys(("use_cpu", "gradient_checkpointing")),
        **dict.fromkeys(("deepspeed", "fsdp", "fsdp_config", "ddp_timeout", "report_to")),
        **dict.fromkeys(("logging_steps", "eval_steps", "save_steps", "save_total_limit")),
        **dict.fromkeys(("load_best_model_at_end", "early_stopping_patience", "push_to_hub")),
        # These are PEFT's, and are read only where LoRA is on.
        **dict.fromkeys(("lora_modules_to_save", "lora_target_parameters", "loraplus_lr_ratio")),
    },
    no_effect="""
        do_eval overwrite_output_dir run_name project trackio_* logging_* log_level*
        log_on_each_node disable_tqdm include_* eval_strategy eval_delay eval_on_start
        eval_accumulation_steps eval_do_concat_batches eval_use_gather_object batch_eval_metrics
        per_device_eval_batch_size prediction_loss_only metric_for_best_model greater_is_better
        save_strategy save_only_model save_on_each_node save_safetensors enable_jit_checkpoint hub_*
        dataloader_* ddp_* fsdp_* accelerator_config remove_unused_columns label_names
        length_column_name group_by_length gradient_checkpointing_kwargs
        activation_checkpointing_kwargs activation_offloading tf32 bf16_full_eval fp16_full_eval
        torch_compile* torch_empty_cache_steps use_liger_kernel liger_* use_cache
        auto_find_batch_size full_determinism skip_memory_metrics debug
        restore_callback_states_from_checkpoint average_tokens_across_devices local_rank
        trust_remote_code attn_implementation low_cpu_mem_usage cache_dir dataset_num_proc
        pad_to_multiple_of precompute_ref_*
    """,
    lacking="""
        label_smoothing_factor neftune_noise_alpha optim_args optim_target_modules
        parallelism_config ignore_data_skip do_predict predict_with_generate
    """,
    fixed={"do_train": True, "train_sampling_strategy": "random", "model_revision": "main"},
    aliases={
        "evaluation_strategy": "eval_strategy",
        "no_cuda": "use_cpu",
        "activation_checkpointing": "gradient_checkpointing",
    },
)
# Each implementation of AdamW, and the bits of its state.
_ADAMW_BITS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"), 32),
    "paged_adamw_32bit": 32,
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"), 8),
    "adamw_torch_4bit": 4,
}
_SCHEDULES = {
    **{name: name for name in ("linear", "cosine", "constant", "inverse_sqrt")},
    **{"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"},
}
_SCHEDULE_OPTIONS = Table(dict.fromkeys(("min_lr", "min_lr_rate")), fixed={"num_cycles": 0.5})
_TRACKERS = ("wandb", "swanlab", "mlflow")
# `train` runs any objective, and each of these verbs only its own.
_VERB_OF = {"pretrain": "finetune", "sft": "finetune", "dpo": "dpo", "grpo": "grpo"}


def translate(keys: Keys, packs: bool = False) -> None:
    """`packs` says that the tool's batch counts packed sequences, where ours counts examples."""
    _length_and_batch(keys, packs)
    _optimizer(keys)
    _schedule(keys)
    _devices(keys)
    _logs_and_checkpoints(keys)


def set_objective(keys: Keys, objective: str, key: str) -> None:
    """Sets the objective that `key` asks for, unless the verb asks for another."""
    verb = keys.translation.verb
    is_asked = keys.translation.takes_defaults or keys.is_given(key)
    if is_asked and verb in _VERB_OF.values() and verb != _VERB_OF[objective]:
        reason = Message(
            "this is {objective}, which `stoker {verb}` does not run; use `stoker train`",
            objective=objective,
            verb=verb,
        )
        keys.refuse(key, reason)
    keys.set("train.objective", objective, key)


def set_model(keys: Keys, from_scratch: bool) -> None:
    if from_scratch:
        keys.copy("model_name_or_path", "model.config")
        keys.copy("model_name_or_path", "tokenizer.path")
    else:
        keys.copy("model_name_or_path", "model.init_from")


def add_tracker(keys: Keys, tracker: str, key: str) -> None:
    trackers = keys.translation.settings.get("log.trackers", [])
    keys.set("log.trackers", list(dict.fromkeys([*trackers, tracker])), key)


def _length_and_batch(keys: Keys, packs: bool) -> None:
    setting = keys.translation.setting
    if (steps := keys.value("max_steps", int)) > 0:
        keys.set("train.steps", steps, "max_steps")
    else:
        keys.copy("num_train_epochs", "train.epochs")
    keys.copy("data_seed" if keys.is_given("data_seed") else "seed", "train.seed")
    names = "per_device_train_batch_size", "gradient_accumulation_steps"
    per_device, accumulation = (keys.value(name, int, at_least=1) for name in names)
    sharing = setting("parallel.tensor", 1) * setting("parallel.context", 1)
    sequences = per_device * accumulation * max(keys.translation.ranks // sharing, 1)
    if packs and (seq_len := setting("train.seq_len")):
        keys.set("train.batch_tokens", sequences * seq_len, *names)
    else:
        keys.set("train.batch_size", sequences, *names)
    if keys.is_given(names[0]):
        keys.set("train.micro_batch_size", per_device, names[0])


def _optimizer(keys: Keys) -> None:
    bits = keys.choice("optim", _ADAMW_BITS)
    keys.set("optim.name", "adamw", "optim", "learning_rate", "adam_beta1", "adam_beta2")
    keys.set("optim.state_bits", 8 if bits in (4, 8) else None, "optim")
    if bits == 4:
        keys.differs("optim", Message("the state has 8 bits, which is more exact and larger"))
    keys.copy("learning_rate", "optim.lr")
    keys.copy("weight_decay", "optim.weight_decay")
    keys.copy("adam_beta1", "optim.beta1")
    keys.copy("adam_beta2", "optim.beta2")
    keys.copy("adam_epsilon", "optim.eps")
    keys.copy("max_grad_norm", "optim.clip")


def _schedule(keys: Keys) -> None:
    key = "lr_scheduler_type"
    name = keys.choice(key, _SCHEDULES)
    keys.set("schedule.name", name, key)
    # Their linear schedule decays from the end of the warm-up.
    keys.set("schedule.tail", 1 if name == "linear" else None, key)
    options = keys.part(_SCHEDULE_OPTIONS, keys.raw("lr_scheduler_kwargs"), "lr_scheduler_kwargs")
    floor = options.value("min_lr_rate", float) or 0
    if (min_lr := options.value("min_lr", float)) and (lr := keys.translation.setting("optim.lr")):
        floor = min_lr / lr
    options.account_for_the_rest()
    keys.set("schedule.floor", floor, key, "lr_scheduler_kwargs")

    if keys.text(key) == "constant":  # It ignores any warm-up.
        keys.set("schedule.warmup", 0, key)
    elif keys.value("warmup_steps", float, at_least=0) or (
        keys.is_given("warmup_steps") and not keys.is_given("warmup_ratio")
    ):
        keys.copy("warmup_steps", "schedule.warmup")
    else:
        keys.set("schedule.warmup", keys.value("warmup_ratio", float, below=1), "warmup_ratio")
    if name == "inverse_sqrt" and keys.translation.setting("schedule.warmup") == 0:
        keys.refuse(key, Message("Stoker can follow it only with a warm-up"))


def _devices(keys: Keys) -> None:
    bf16, fp16 = keys.raw("bf16"), keys.value("fp16", bool)
    if bf16 != "auto" and keys.value("bf16", bool):
        keys.set("train.precision", "bf16", "bf16")
    elif fp16:
        keys.set("train.precision", "fp16", "fp16")
    elif bf16 != "auto":
        keys.set("train.precision", "fp32", "bf16")
    keys.set("train.device", "cpu" if keys.value("use_cpu", bool) else None, "use_cpu")
    if keys.is_on("gradient_checkpointing"):
        keys.set("train.activation_checkpointing", True, "gradient_checkpointing")
    keys.copy("ddp_timeout", "parallel.timeout")
    if keys.is_on("fsdp") or keys.is_on("fsdp_config"):
        _fsdp(keys)
    if keys.is_on("deepspeed"):
        _deepspeed(keys)


def _fsdp(keys: Keys) -> None:
    """FSDP's other options change only speed and memory."""
    options = keys.raw("fsdp_config")
    options = options if isinstance(options, dict) else {}
    on = {name.removeprefix("fsdp_") for name in options if str(options[name]).lower() == "true"}
    modes = " ".join(keys.words("fsdp")).split()
    keys.set("parallel.shard", "no_shard" not in modes, "fsdp", "fsdp_config")
    if "offload" in modes or "offload_params" in on:
        keys.set("parallel.offload", True, "fsdp", "fsdp_config")
    if "activation_checkpointing" in on:
        keys.set("train.activation_checkpointing", True, "fsdp_config")


def _deepspeed(keys: Keys) -> None:
    config = keys.raw("deepspeed")
    try:
        if not isinstance(config, dict):
            config = json.loads(Path(config).expanduser().read_bytes())
        zero = config.get("zero_optimization", {})
        stage = int(zero.get("stage", 0))
        offloads = zero.get("offload_optimizer", {}).get("device", "none") != "none"
        # A value other than `auto` in these would replace the Trainer's.
        own = [part for part in ("optimizer", "scheduler") if _has_own_values(config.get(part))]
    except (OSError, ValueError, TypeError, AttributeError) as error:
        keys.refuse("deepspeed", Message("it cannot be read: {error}", error=error))
        return
    if own:
        keys.refuse("deepspeed", Message("it has its own {part}; remove that", part=own[0]))
    keys.set("parallel.shard", stage > 0, "deepspeed")
    keys.set("parallel.offload", offloads or None, "deepspeed")


def _has_own_values(part: dict | None) -> bool:
    if not part:
        return False
    is_adam = str(part.get("type")).lower() in ("adam", "adamw")
    return not is_adam or any(value != "auto" for value in part.get("params", {}).values())


def _logs_and_checkpoints(keys: Keys) -> None:
    intervals = {
        "logging_steps": "log.every",
        "eval_steps": "eval.every",
        "save_steps": "checkpoint.every",
    }
    for key, setting in intervals.items():
        if (steps := keys.value(key, float)) and steps >= 1:
            keys.set(setting, steps, key)
        else:  # a fraction of the run
            keys.has_no_effect(key)
    if keys.is_on("save_total_limit"):
        keys.copy("save_total_limit", "checkpoint.keep")
    if keys.is_on("early_stopping_patience"):
        keys.copy("early_stopping_patience", "eval.patience")
        if not keys.translation.setting("eval.every"):
            reason = Message("it counts validations, so give eval_steps as a number of steps")
            keys.refuse("early_stopping_patience", reason)
    for name in keys.words("report_to"):
        if name in _TRACKERS:
            add_tracker(keys, name, "report_to")
        elif name.lower() not in ("none", "tensorboard"):  # Every run writes TensorBoard's files.
            keys.differs("report_to", Message("nothing is sent to {name}", name=name))
    if keys.value("push_to_hub", bool):
        keys.differs("push_to_hub", Message("nothing is sent to {name}", name="Hugging Face"))
    if keys.value("load_best_model_at_end", bool):
        how = Message("the best checkpoint is kept; choose it with --checkpoint best")
        keys.differs("load_best_model_at_end", how)
    if str(keys.raw("resume_from_checkpoint")).lower() not in ("true", "false", "none"):
        reason = Message("leave it out; the same command resumes a run that Stoker began")
        keys.refuse("resume_from_checkpoint", reason)

"""What Transformers, TRL, PEFT and LLaMA-Factory call our settings, for hints in errors."""

from stoker.i18n import Message

# Our name -> their names.
_SETTINGS = {
    "--out": "output_dir",
    "data.path": "dataset dataset_name dataset_dir train_file train_dataset",
    "data.eval_path": "eval_dataset validation_file",
    "data.text": "dataset_text_field text_column",
    "data.weights": "interleave_probs",
    "data.pack": "packing neat_packing",
    "data.cache": "cache_dir tokenized_path",
    "tokenizer.path": "tokenizer_name tokenizer_name_or_path",
    "model.init_from": "model_name_or_path model_name",
    "model.layers": "num_hidden_layers",
    "model.width": "hidden_size",
    "model.heads": "num_attention_heads",
    "model.kv_heads": "num_key_value_heads",
    "model.ffn_width": "intermediate_size",
    "lora.rank": "lora_rank lora_r use_peft finetuning_type",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.targets": "lora_target lora_target_modules target_modules",
    "lora.quantize": "load_in_4bit quantization_bit",
    "dpo.loss": "loss_type pref_loss",
    "dpo.beta": "pref_beta",
    "dpo.gamma": "simpo_gamma",
    "dpo.sft_weight": "pref_ftx rpo_alpha cpo_alpha",
    "grpo.reward": "reward_funcs",
    "grpo.group_size": "num_generations",
    "grpo.max_new_tokens": "max_completion_length",
    "grpo.iterations": "num_iterations",
    "grpo.clip": "epsilon",
    "grpo.clip_high": "epsilon_high",
    "train.steps": "max_steps",
    "train.epochs": "num_train_epochs",
    "train.seq_len": "max_length max_seq_length cutoff_len block_size",
    "train.micro_batch_size": "per_device_train_batch_size per_device_eval_batch_size",
    "train.seed": "seed data_seed",
    "train.device": "use_cpu no_cuda",
    "train.precision": "bf16 fp16 pure_bf16",
    "train.compile": "torch_compile",
    "train.activation_checkpointing": "gradient_checkpointing",
    "optim.name": "optim",
    "optim.lr": "learning_rate",
    "optim.beta1": "adam_beta1",
    "optim.beta2": "adam_beta2",
    "optim.eps": "adam_epsilon",
    "optim.clip": "max_grad_norm",
    "schedule.name": "lr_scheduler_type",
    "schedule.warmup": "warmup_steps warmup_ratio",
    "eval.patience": "early_stopping_patience early_stopping_steps",
    "parallel.timeout": "ddp_timeout",
    "parallel.shard": "fsdp deepspeed",
    "checkpoint.every": "save_steps save_strategy",
    "checkpoint.keep": "save_total_limit",
    "eval.every": "eval_steps eval_strategy evaluation_strategy",
    "log.every": "logging_steps",
}
# For these, renaming alone would change the meaning, or Stoker has no such setting.
_ADVICE = {
    "gradient_accumulation_steps": Message(
        "Give the whole batch of a step, over all devices, as train.batch_size. Gradient "
        "accumulation follows from it."
    ),
    "per_device_train_batch_size": Message(
        "The whole batch of a step is train.batch_size, and the part on a device at once is "
        "train.micro_batch_size."
    ),
    "resume_from_checkpoint": Message("Leave it out: the same command resumes the run in --out."),
    "overwrite_output_dir": Message("A run is never overwritten. Choose a new --out."),
    "template": Message(
        "The model's own chat template is used, unless data.chat_template names another."
    ),
    "enable_thinking": Message("Give --data.chat_template_kwargs '{\"enable_thinking\": false}'."),
    "val_size": Message(
        "Leave it out: a validation set is held out automatically. See also data.eval_path."
    ),
    **dict.fromkeys(("do_train", "stage"), Message("Leave it out: the verb says what to do.")),
}
FOREIGN_SETTINGS = {
    theirs: Message("Stoker calls it {name}.", name=ours)
    for ours, names in _SETTINGS.items()
    for theirs in names.split()
} | _ADVICE

# Their values -> ours, for `lora.targets`, `optim.name` and `schedule.name`.
FOREIGN_VALUES = {
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "output",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    **dict.fromkeys(("all", "all-linear"), "query key value output gate up down"),
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused"), "adamw"),
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine",
}

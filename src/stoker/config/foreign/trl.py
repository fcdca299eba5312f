"""The keys and defaults of TRL's scripts for SFT, DPO and GRPO."""

from stoker.config.foreign import adapters, trainer
from stoker.config.foreign.datasets import located, set_datasets, turn_off_validation
from stoker.config.foreign.keys import Keys, Table
from stoker.i18n import Message

NAME = "TRL"
# TRL's name -> ours. The defaults are the same.
_GRPO = {
    "reward_funcs": "grpo.reward",
    "reward_weights": "grpo.reward_weights",
    "num_generations": "grpo.group_size",
    "max_completion_length": "grpo.max_new_tokens",
    "temperature": "grpo.temperature",
    "num_iterations": "grpo.iterations",
    "epsilon": "grpo.clip",
    "epsilon_high": "grpo.clip_high",
    "beta": "grpo.beta",
}
TABLE = Table(
    {
        **dict.fromkeys(_GRPO),
        **{"max_length": 1024, "truncation_mode": "keep_start", "max_completion_length": 512},
        **{"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "bf16": "auto"},
        **{"dataset_train_split": "train", "dataset_test_split": "test", "eval_strategy": "no"},
        **dict.fromkeys(("learning_rate", "dataset_name", "dataset_config", "validation_file")),
        **dict.fromkeys(("dataset_text_field", "packing", "eos_token", "tokenizer_name")),
        **dict.fromkeys(("chat_template_path", "chat_template_kwargs", "loss_type")),
        **dict.fromkeys(("completion_only_loss", "assistant_only_loss", "router_aux_loss_coef")),
        **dict.fromkeys(("use_peft", "lora_target_modules", "use_rslora", "use_dora")),
        **dict.fromkeys(("load_in_4bit", "load_in_8bit")),
    },
    no_effect="""
        dtype torch_dtype use_bnb_nested_quant bnb_4bit_quant_storage dataset_streaming
        shuffle_dataset packing_strategy padding_free eval_packing pad_token ignore_bias_buffers
        use_vllm vllm_* log_completions num_completions_to_print ds3_gather_for_generation
        cache_implementation
    """,
    lacking="""
        model_init_kwargs dataset_kwargs loss_weights
        label_smoothing ld_alpha use_weighting sync_ref_model top_k min_p generation_kwargs delta
        generation_batch_size steps_per_generation mask_truncated_completions entropy_coef
        max_prompt_length
    """,
    fixed={
        **{"lora_task_type": "CAUSAL_LM", "bnb_4bit_quant_type": "nf4", "disable_dropout": True},
        **{"f_divergence_type": "reverse_kl", "top_p": 1.0, "repetition_penalty": 1.0},
        **{"scale_rewards": "group", "importance_sampling_level": "token"},
    },
    aliases={
        **dict.fromkeys(("max_seq_length", "block_size"), "max_length"),
        **{"train_file": "dataset_name", "dataset_config_name": "dataset_config"},
        "tokenizer_name_or_path": "tokenizer_name",
        "modules_to_save": "lora_modules_to_save",
        "target_parameters": "lora_target_parameters",
    },
)
_LOSSES: dict[str, dict[str, str | None]] = {
    "sft": {"nll": None, "chunked_nll": None},
    "dpo": {"sigmoid": "sigmoid", "ipo": "ipo"},
    "grpo": {"dapo": None},
}


def translate(keys: Keys) -> None:
    objective = _objective(keys)
    trainer.set_model(keys, from_scratch=False)
    _data(keys, objective)
    _adapters(keys)
    keys.copy("router_aux_loss_coef", "train.balance_weight")
    keys.set("dpo.loss", keys.choice("loss_type", _LOSSES[objective]), "loss_type")
    if objective == "sft":
        _loss_mask(keys)
    elif objective == "dpo":
        keys.copy("beta", "dpo.beta")
    else:
        for key, setting in _GRPO.items():
            keys.copy(key, setting)
    # For a text column the run is pretraining, whose batch counts packed sequences already.
    is_text = keys.is_given("dataset_text_field")
    keys.set("optim.lr", 2e-5 if objective == "sft" else 1e-6)
    trainer.translate(keys, packs=objective == "sft" and keys.is_on("packing") and not is_text)


def _objective(keys: Keys) -> str:
    """TRL has a script for each objective, so the verb decides, or else the keys."""
    if keys.translation.verb in ("dpo", "grpo"):
        return keys.translation.verb
    for objective, key in ("grpo", "reward_funcs"), ("grpo", "num_generations"), ("dpo", "beta"):
        if keys.is_given(key):
            trainer.set_objective(keys, objective, key)
            return objective
    return "sft"  # Whether that is text or examples is left to the data.


def _data(keys: Keys, objective: str) -> None:
    if name := keys.text("dataset_name"):
        subset = keys.text("dataset_config")
        set_datasets(keys, "dataset_name", [located(keys, name, subset, "dataset_train_split")])
        if keys.is_on("eval_strategy") and keys.is_given("dataset_test_split"):
            held_out = located(keys, name, subset, "dataset_test_split")
            set_datasets(keys, "dataset_test_split", [held_out], is_eval=True)
    keys.copy("validation_file", "data.eval_path")
    if not (keys.is_on("eval_strategy") or keys.translation.setting("data.eval_path")):
        turn_off_validation(keys, "eval_strategy")
    keys.copy("dataset_text_field", "data.text")
    keys.copy("tokenizer_name", "tokenizer.path")
    keys.copy("eos_token", "tokenizer.end_token")
    keys.copy("chat_template_path", "data.chat_template")
    keys.copy("chat_template_kwargs", "data.chat_template_kwargs")
    if objective != "grpo" and not keys.is_null("max_length"):
        keys.copy("max_length", "train.seq_len")
        cuts = {"keep_start": "cut_end", "keep_end": "cut_start"}
        keys.set("data.too_long", keys.choice("truncation_mode", cuts), "truncation_mode")


def _adapters(keys: Keys) -> None:
    # Among our own flags, `--lora_r 8` can only mean LoRA.
    is_implied = not keys.translation.takes_defaults and keys.is_given("lora_r")
    if keys.value("use_peft", bool) or is_implied or "lora.rank" in keys.translation.overridden:
        adapters.translate_lora(keys, "use_peft")
    adapters.translate_quantisation_flags(keys)


def _loss_mask(keys: Keys) -> None:
    switches = [keys.value(key, bool) for key in ("completion_only_loss", "assistant_only_loss")]
    if switches[0] is False and not switches[1]:
        keys.set("data.train_on_prompt", True, "completion_only_loss")
    elif not any(switches) and "data.train_on_prompt" not in keys.translation.overridden:
        how = Message(
            "only answers have a loss. For rows of `messages` TRL trains on the questions too, "
            "as --data.train_on_prompt does"
        )
        keys.differs("assistant_only_loss", how)

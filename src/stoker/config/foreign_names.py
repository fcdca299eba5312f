"""Other libraries' names that `foreign/` does not translate, for hints in errors."""

from stoker.i18n import Message

# Their name -> ours.
_SETTINGS = {
    "train_dataset": "data.path",
    "model_name": "model.init_from",
    "num_hidden_layers": "model.layers",
    "hidden_size": "model.width",
    "num_attention_heads": "model.heads",
    "num_key_value_heads": "model.kv_heads",
    "intermediate_size": "model.ffn_width",
    "target_modules": "lora.targets",
}
FOREIGN_SETTINGS = {
    theirs: Message("Stoker calls it {name}.", name=ours) for theirs, ours in _SETTINGS.items()
}

# Their values -> ours, for `optim.name` and `schedule.name`.
FOREIGN_VALUES = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused"), "adamw"),
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine",
}

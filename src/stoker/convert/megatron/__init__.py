"""`stoker import`: checkpoints of Megatron, PanGu-α and ModelScope."""

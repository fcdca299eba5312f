"""Transformers' own model classes behind `CausalLM`, for whatever our decoder cannot hold.

model.py       `TransformersLM`; start here
probe.py       tries each speed-up on a few tokens, and keeps those that give the same numbers
attention.py   our attention inside their class: packed documents, and our KV cache
norms.py       our RMSNorm in place of theirs
upcasting.py   fp32 computation from 16-bit weights
padding.py     a packed row as padded batches, for a model that cannot be packed
cache.py       the model's own cache, for a model that cannot use ours
structure.py   finds the blocks, the vision tower and the linear layers
config.py      config.json as our settings, and building the class from them
weights.py     reading a checkpoint
"""

"""The models.

causal_lm.py       `CausalLM`, the interface that the rest of Stoker uses
native/            our decoder, which implements it; start at `native/decoder.py`
native/families/   Llama, Qwen, GPT-2 and others; its `__init__.py` says how to add a family
transformers/      Transformers' own classes, which implement it for any other model
loading.py         opens a run, a checkpoint, a model folder or a hub name
building.py        chooses between the two kinds, and builds an empty model
base_model.py      records the model that a run starts from, and finds it again
lora.py            LoRA, QLoRA and DoRA, for both kinds
"""

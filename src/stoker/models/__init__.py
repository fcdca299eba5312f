"""The models.

causal_lm.py       `CausalLM`, the interface that the rest of Stoker uses
loading.py         opens a run, a checkpoint, a model folder or a hub name
base_model.py      records the model that a run starts from, and finds it again
native/            our decoder, which implements `CausalLM`; start at `native/decoder.py`
native/families/   Llama, Qwen, GPT-2 and others; its `__init__.py` says how to add a family
"""

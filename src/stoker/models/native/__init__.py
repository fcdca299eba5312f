"""Our decoder, which every model family is a setting of.

decoder.py, layers.py, rope.py, experts.py   the model
presets.py, families/                        its sizes and architectures
weights.py, lora.py                          initialising, loading and adapting its weights
fast_path.py                                 mixed precision, fp8 and `torch.compile`
hf_config.py, hf_weights.py, peft.py         Hugging Face's formats
folder.py                                    our own format, for what those cannot hold
"""

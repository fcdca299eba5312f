"""Exporting to Hugging Face, PEFT and GGUF, and importing from Megatron and ModelScope."""

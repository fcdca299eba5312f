"""Tokenizers. `base.Tokenizer` is the interface, and `open_tokenizer` loads any kind."""

from stoker.data.tokenizer.base import Tokenizer
from stoker.data.tokenizer.opening import open_tokenizer

__all__ = ["Tokenizer", "open_tokenizer"]

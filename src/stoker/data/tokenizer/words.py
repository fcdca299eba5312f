"""Cutting Chinese text into words with jieba, as PanGu-α and ModelScope's GPT-3 both do."""

import functools
import warnings
from typing import Any

from stoker.extras import import_needed


def cut_words(text: str) -> list[str]:
    """The words concatenate to the text. `<` and `>` are split off, to form no special token."""
    return _segmenter().lcut(text)


def optional_library(name: str) -> Any:
    # jieba's source is older than the warnings that Python and setuptools now give.
    with warnings.catch_warnings(action="ignore"):
        return import_needed(name, "This vocabulary")


@functools.cache
def _segmenter() -> Any:
    """Set up by hand: jieba's own start logs, and trusts a cache in the shared temporary folder."""
    segmenter = optional_library("jieba").Tokenizer()
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter

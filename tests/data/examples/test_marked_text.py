"""Tokenizers that put a space before each stretch of text, or whose tokens swallow white space."""

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers

from stoker.data.examples.encoding import Encoder
from stoker.data.examples.templates import template_for
from stoker.data.examples.turns import Turn
from stoker.data.tokenizer.base import PromptFormat
from stoker.data.tokenizer.huggingface import HuggingFaceTokenizer

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


@pytest.mark.parametrize("swallows", [False, True])
@pytest.mark.parametrize("marking", ["prepend", "always", "first", "byte-level"])
def test_a_chat_has_the_ids_of_its_whole_text(marking, swallows):
    backend = tokenizers.Tokenizer(models.BPE())
    if marking == "prepend":
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    elif marking == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=marking)
    backend.train_from_iterator(["a b\n"], trainers.BpeTrainer(vocab_size=1, show_progress=False))
    names = "<|user|>", "<|assistant|>", "<|end|>"
    backend.add_special_tokens(
        [AddedToken(name, rstrip=swallows, normalized=False) for name in names]
    )
    whole = backend.encode("<|user|>\na b<|end|>\n<|assistant|>\nb a<|end|>").ids

    tokenizer = HuggingFaceTokenizer(backend, "<|end|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.use(PromptFormat("chat"))
    encoder = Encoder(template_for(tokenizer))
    encoded = encoder.encode([Turn("user", "a b"), Turn("assistant", "b a")])
    assert encoded.ids.tolist() == whole
    assert encoder.prompt("a b") == encoded.prompt_and_answer()[0]

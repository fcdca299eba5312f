"""Tiny models that Transformers makes, to compare ours with."""

import json

import safetensors.torch
import tokenizers
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from stoker.convert.hf.model import write_hf_model
from stoker.models.loading import open_model
from stoker.models.native.hf_config import export_family

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "vocab_size": 97}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
SHAPE |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
TOKENS = torch.arange(96, 0, -4)[None]
TEMPLATE = (
    "{% for m in messages %}<open>{{ m.role }} {{ m.content }}<close>{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant {% endif %}"
)
SPECIAL = ["<eod>", "<spare>", "<open>", "<close>", "<picture>"]
SPARE, OPEN, CLOSE, PICTURE = range(257, 261)


def made_by_transformers(model_type, options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(SHAPE | options)))
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    tensors = change(safetensors.torch.load_file(path))
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(copies, path, {"format": "pt"})


@torch.no_grad()
def assert_same_logits(folder, theirs=None, exported=False):
    """Ours from `folder`, and if asked our export's, against Transformers' or PEFT's."""
    expected = (theirs or AutoModelForCausalLM.from_pretrained(folder))(TOKENS).logits
    ours = open_model(str(folder)).model
    assert_close(ours(TOKENS), expected, atol=2e-4, rtol=0)
    if exported:
        (out := folder / "exported").mkdir()
        write_hf_model(ours, export_family(ours.settings), out, None)
        logits = AutoModelForCausalLM.from_pretrained(out)(TOKENS).logits
        assert_close(logits, expected, atol=2e-4, rtol=0)
    return ours


def write_base(folder, rows=261, tied=False, twins=(), template=TEMPLATE):
    """`twins` names, for a table, the tokens whose rows are that of <spare>."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(alphabet, range(256), strict=True)), [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eod>", chat_template=template
    ).save_pretrained(folder)
    shape = {"vocab_size": rows, "tie_word_embeddings": tied, "num_hidden_layers": 2}
    model = made_by_transformers("llama", shape | {"max_position_embeddings": 256})
    for name, ids in dict(twins).items():
        table = model.get_submodule(name).weight.data
        table[ids] = table[SPARE] + 1e-3 * torch.randn(len(ids), 32)
    model.save_pretrained(folder)
    return folder

"""Exports give our ids, logits and chat text under Transformers 4.57, and under the locked 5.

Run as a script, this file reports what the Transformers on its path makes of some folders.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.slow
OLD = ["transformers==4.57.6", "tokenizers==0.22.2", "huggingface-hub==0.36.0"]
TEXT = "Hello world,  it's 2024.\n\n小猫看见了月亮。The cat sees a river. cafe\u0301 🙂" * 2
CHAT = [("user", "The cat?"), ("assistant", "小猫"), ("user", " 老师\n")]
STRETCH = {"rope_factor": 4.0, "rope_context": 16}
LONG = {"rope_short_factors": [1.0, 1.2, 1.5], "rope_long_factors": [1.1, 3.0, 4.0]}
CASES = {
    "qwen3": {"kv_heads": 2, "head_size": 16, "rope_base": 500.0},
    "qwen3-yarn": {"rope_scaling": "yarn", **STRETCH},
    "qwen2": {"kv_heads": 2},
    "qwen2-as-llama": {},
    "llama": {"rope_scaling": "llama3", "rope_fast_turns": 4.0, **STRETCH},
    "llama-prefix-space": {"rope_scaling": "linear", "rope_factor": 2.0},
    "gpt2": {},
    "mistral": {"sliding_window": 5, "head_size": 12},
    "mistral-no-window": {},
    "gemma3": {"sliding_window": 5, "full_attention_every": 2, "query_scale_size": 9}
    | {"rope_scaling": "linear", "rope_factor": 8.0, "rope_base": 500.0},
    "gemma3-no-window": {"sliding_window": 0, "tied": False},
    "phi3": {"sliding_window": 7},
    "phi3-longrope": {"rope_scaling": "longrope", "rope_fraction": 0.75, **LONG, **STRETCH}
    | {"context": 64},
    "smollm3": {"no_rope_every": 2, "rope_base": 500.0},
}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def as_transformers_sees(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids, messages = tokenizer(TEXT).input_ids, [{"role": r, "content": c} for r, c in CHAT]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ends = model.generation_config.eos_token_id
    return {
        "ids": ids,
        "chat": chat,
        "chat_ids": tokenizer(chat, add_special_tokens=False).input_ids,
        "ends": sorted(ends) if isinstance(ends, list) else [ends],
        "logits": model(torch.tensor([ids])).logits,
    }


@pytest.fixture(scope="module")
def old_packages(request):
    folder = request.config.cache.mkdir("-".join(OLD).replace("==", "-"))
    if not (done := folder / "installed").exists():
        install = [
            "install",
            "-q",
            "--no-compile",
            "--no-deps",
            "--upgrade",
            "--target",
            folder,
            *OLD,
        ]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        done.touch()
    return folder


def exported(name, base, folder):
    """Our own model and tokenizer, once they are written to `folder`."""
    from shared_fixtures import small_decoder
    from tokenizers import pre_tokenizers
    from transformers import Qwen2Tokenizer

    from stoker.config.settings import DataSettings, TokenizerSettings
    from stoker.convert.hf.model import Storage, write_model_folder
    from stoker.data.prompt_format import set_prompt_format
    from stoker.data.tokenizer import open_tokenizer
    from stoker.models.loading import open_model

    if name == SMOL:
        model, tokenizer = (trained := open_model(name)).model, trained.tokenizer
        storage = Storage(torch.bfloat16, "100MB")  # Its weights came in bf16, so none changes.
    else:
        start = TokenizerSettings(start_token="<|endoftext|>", add_start="-" not in name)
        tokenizer, storage = open_tokenizer(base, start), Storage(max_shard_size="100KB")
        if name == "qwen2":
            tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
            Qwen2Tokenizer({each: n for n, each in enumerate(tokens)}).save_pretrained(folder / "a")
            tokenizer = open_tokenizer(folder / "a")
        if name == "llama-prefix-space":
            tokenizer.backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        model = small_decoder(arch=name.split("-")[0], vocab_size=320, **CASES[name])
    set_prompt_format(tokenizer, DataSettings(format="chat"))
    write_model_folder(folder / "export", model, tokenizer, None, storage)
    return model, tokenizer


@pytest.mark.parametrize("names", [list(CASES), [SMOL]], ids=["families", "smollm2"])
@torch.no_grad()
def test_both_versions_agree_with_us(names, old_packages, base, tmp_path):
    from stoker.data.examples.encoding import Encoder
    from stoker.data.examples.templates import stop_ids, template_for
    from stoker.data.examples.turns import Turn

    ours = {name: exported(name, base, tmp_path / name) for name in names}
    folders = [tmp_path / name / "export" for name in names]
    old = subprocess.run(
        [sys.executable, __file__, *folders],
        env=os.environ | {"PYTHONPATH": str(old_packages)},
        capture_output=True,
        text=True,
    )
    assert (old.returncode, old.stdout) == (0, "4.57.6\n"), old.stderr
    assert "fix_mistral_regex" not in old.stderr and "not used" not in old.stderr
    for (name, (model, tokenizer)), folder in zip(ours.items(), folders, strict=True):
        under_4, under_5 = torch.load(folder.parent / "seen.pt"), as_transformers_sees(folder)
        ids = tokenizer.encode_prompt(TEXT)
        chat_ids = Encoder(template_for(tokenizer)).encode([Turn(*turn) for turn in CHAT]).ids
        if name == "llama-prefix-space":  # Training encodes an answer apart, so it gains a space.
            chat_ids = torch.tensor(under_5["chat_ids"])
        logits = model(torch.tensor([ids]))
        for seen in under_4, under_5:
            assert (seen["ids"], seen["chat_ids"]) == (ids, chat_ids.tolist()), name
            assert (seen["chat"], seen["ends"]) == (under_5["chat"], sorted(stop_ids(tokenizer)))
            print(name, f"{(seen['logits'] - logits).abs().max():.1e}")
            assert_close(seen["logits"], logits, atol=1e-3 if name == SMOL else 1e-4, rtol=0)


if __name__ == "__main__":
    import transformers

    for folder in map(Path, sys.argv[1:]):
        torch.save(as_transformers_sees(folder), folder.parent / "seen.pt")
    print(transformers.__version__)

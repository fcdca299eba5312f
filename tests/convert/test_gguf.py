"""What a GGUF file holds, and what is refused. test_llama_cpp.py runs the files."""

import shutil

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from support import train_words
from tokenizers import normalizers, pre_tokenizers

from stoker.convert.gguf.file import require_writable_gguf, write_gguf
from stoker.data.tokenizer import open_tokenizer
from stoker.errors import StokerError


@pytest.fixture
def tokenizer(base):
    return open_tokenizer(base / "tokenizer")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "model.gguf"


@pytest.fixture
def write(decoder, tokenizer, out):
    def run(dtype=None, **changes):
        model = decoder(**{"vocab_size": 328, "layers": 1} | changes)
        require_writable_gguf(out)
        write_gguf(out, model, tokenizer, dtype)
        return model

    return run


def fields(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.parametrize(
    ("dtype", "kind", "error"),
    [(None, "F16", 5e-4), ("bf16", "BF16", 4e-3), ("q8_0", "Q8_0", 5e-3), ("fp32", "F32", 0)],
)
def test_matrices_take_the_dtype_and_gains_stay_exact(write, out, capsys, dtype, kind, error):
    block = write(dtype, ffn_width=48).blocks[0]
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(out).tensors}
    up, gain = stored["blk.0.ffn_up.weight"], stored["blk.0.ffn_norm.weight"]
    assert up.tensor_type.name == kind
    values = gguf.dequantize(up.data, up.tensor_type)
    np.testing.assert_allclose(values, block.mlp.up.weight.detach(), atol=error, rtol=0)
    assert gain.data.tolist() == block.mlp_norm.weight.tolist()
    if dtype == "q8_0":
        assert stored["blk.0.ffn_down.weight"].tensor_type.name == "F16"
        assert "1 of 9 matrices stay in fp16" in capsys.readouterr().err


def test_end_tokens_padding_rows_and_sampling_are_written(write, tokenizer, out):
    tokenizer.base_end_ids = tokenizer.ids_of(["#", "$"])
    tokenizer.sampling_defaults = {"do_sample": True, "temperature": 0.5, "top_k": 20}
    write()
    metadata = {name.split(".")[-1]: value for name, value in fields(out).items()}
    ends = [metadata["tokens"][metadata[f"{name}_token_id"]] for name in ("eos", "eot", "eom")]
    assert ends == ["<|endoftext|>", "#", "$"]
    assert (metadata["pre"], metadata["add_bos_token"]) == ("qwen2", False)
    assert (metadata["temp"], metadata["top_k"]) == (0.5, 20)
    assert metadata["token_type"][319:] == [gguf.TokenType.NORMAL] + [gguf.TokenType.UNUSED] * 8
    lines = out.with_suffix(".Modelfile").read_text().splitlines()
    assert lines[1] == 'FROM "./model.gguf"'
    assert [line.removeprefix("PARAMETER ") for line in lines[3:]] == [
        *('stop "#"', 'stop "$"', 'stop "<|endoftext|>"'),
        *("num_ctx 256", "temperature 0.5", "top_k 20", "repeat_penalty 1.0"),
    ]


def test_sampling_values_without_do_sample_are_greedy(write, tokenizer, out):
    tokenizer.sampling_defaults = {"temperature": 0.9, "top_p": 0.6}
    write()
    assert "PARAMETER temperature 0.0" in out.with_suffix(".Modelfile").read_text().splitlines()


def test_a_window_that_llama_cpp_ignores_bounds_the_context(write, out, capsys):
    write(arch="mistral", sliding_window=64)
    assert fields(out)["llama.context_length"] == 64
    assert "no sliding window" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"arch": "pangu"}, "model.query_layer true"),
        ({"arch": "gpt2", "activation": "gelu"}, "model.activation gelu"),
        ({"output_bias": True}, "model.output_bias true"),
        ({"arch": "smollm3", "no_rope_every": 2}, "model.no_rope_every 2"),
        ({"rope_scaling": "llama3", "rope_fast_turns": 4}, "model.rope_scaling llama3"),
        ({"rope_scaling": "yarn", "rope_fast_turns": 16}, "model.rope_fast_turns 16"),
    ],
)
def test_a_setting_that_llama_cpp_lacks_is_named(write, out, changes, cause):
    with pytest.raises(StokerError, match=cause):
        write(**changes)
    assert not out.parent.exists()


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("normalizer", normalizers.Lowercase(), "no Lowercase normalizer"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(), "a space before each text"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(False, use_regex=False), "split pattern"),
        ("pre_tokenizer", pre_tokenizers.Metaspace(split=False), "no byte fallback"),
        ("model", tokenizers.models.WordLevel({"a": 1}, "a"), "it is WordLevel"),
    ],
)
def test_a_rule_that_llama_cpp_lacks_is_named(write, tokenizer, part, value, cause):
    setattr(tokenizer.backend, part, value)
    with pytest.raises(StokerError, match=cause):
        write()


def test_the_old_split_pattern_is_explained(decoder, out, request):
    old = open_tokenizer(request.config.rootpath / "tests/stored/0.1/lora-run/tokenizer")
    with pytest.raises(StokerError, match=r"earlier versions of Stoker.*pretrain again"):
        write_gguf(out, decoder(vocab_size=old.vocab_size), old, None)


@pytest.mark.parametrize("suffix", [".gguf", ".Modelfile"])
def test_only_an_earlier_export_is_replaced(write, out, suffix):
    write()
    write("bf16")
    theirs = out.with_suffix(suffix)
    content = b"GGUF" if suffix == ".gguf" else theirs.read_bytes() + b"SYSTEM Be brief.\n"
    theirs.write_bytes(content)
    with pytest.raises(StokerError, match=f"{suffix} is not an earlier export"):
        write()
    assert theirs.read_bytes() == content


def test_a_failed_export_leaves_the_earlier_one(write, tokenizer, out, monkeypatch):
    model = write()
    before = {path: path.read_bytes() for path in out.parent.iterdir()}
    with torch.no_grad():
        model.blocks[0].mlp.down.weight[0, 0] = 1e5
    with pytest.raises(StokerError, match=r"ffn_down\.weight .* --dtype bf16"):
        write_gguf(out, model, tokenizer, None)
    usage = shutil.disk_usage(out)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(StokerError, match="Not enough disk space"):
        write()
    assert {path: path.read_bytes() for path in out.parent.iterdir()} == before


def test_the_cache_keeps_tokenizers_of_other_patterns_apart(corpus, stoker, tmp_path, monkeypatch):
    cached = ["--data.cache", tmp_path / "cache"]
    with monkeypatch.context() as earlier:
        for module in ("cache", "tokenizer.bpe"):
            earlier.setattr(f"stoker.data.{module}.WORDS", r"\s?\S+")
        stoker(*train_words(corpus, tmp_path / "old", {"train.steps": 1}), *cached)
    stoker(*train_words(corpus, tmp_path / "new", {"train.steps": 1}), *cached)
    refused = stoker("export", tmp_path / "old", "--out", tmp_path / "old.gguf", status=2)
    assert "split pattern" in refused.err
    assert "new.Modelfile" in stoker("export", tmp_path / "new", "--out", tmp_path / "new.gguf").out

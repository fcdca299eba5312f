import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from megatron_layout import HEADS, ROWS, logits, random_shards, save_checkpoint
from support import snapshot
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer
from vocabularies import TEXT, write_gpt2_vocabulary, write_pangu_vocabulary

from stoker.config.settings import TokenizerSettings
from stoker.data.tokenizer import open_tokenizer

TOKENS = torch.randint(ROWS, (20,), generator=torch.Generator().manual_seed(0))
SHARD = "iter_0000007/mp_rank_00/model_optim_rng.pt"


def assert_same(ours, theirs):
    assert_close(ours[0], theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("pangu", "version"), [(True, None), *((False, v) for v in (None, 1, 2))])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("dtype", "legacy"), [(torch.float16, True), (torch.float32, False)])
def test_import_gives_the_reference_logits(imported, saved, pangu, version, count, dtype, legacy):
    shards = random_shards(pangu, count, dtype)
    save_checkpoint(saved, shards, version, {"layernorm_epsilon": 0.01}, legacy=legacy)
    before = snapshot(saved)
    assert_same(imported().model(TOKENS[None]), logits(shards, TOKENS, version, eps=0.01))
    assert snapshot(saved) == before


def test_transformers_opens_an_imported_gpt2(imported, saved, out, tmp_path):
    save_checkpoint(saved, shards := random_shards(False, 2))
    vocab, merges = write_gpt2_vocabulary(tmp_path / "words")
    ours = imported("--tokenizer.path", vocab, "--tokenizer.merges", merges)
    theirs = AutoModelForCausalLM.from_pretrained(out)
    assert_same(theirs(TOKENS[None]).logits, logits(shards, TOKENS))
    assert (theirs.config.vocab_size, theirs.config.eos_token_id) == (ROWS, 280)
    assert AutoTokenizer.from_pretrained(out)(TEXT).input_ids == ours.tokenizer.encode(TEXT)


@pytest.mark.parametrize("latest", ["7", "release"])
def test_a_merged_checkpoint_needs_its_heads(imported, refusal, saved, latest):
    inner = save_checkpoint(saved, shards := random_shards(True, 1), None, None, latest)
    assert "--model.heads" in refusal()
    for folder in (saved, inner):
        model = imported("--model.heads", HEADS, folder=folder).model
        assert_same(model(TOKENS[None]), logits(shards, TOKENS))


def test_saved_arguments_choose_the_gelu_and_the_dropout(imported, saved):
    args = {"bias_gelu_fusion": True, "hidden_dropout": 0.1, "attention_dropout": 0.2}
    save_checkpoint(saved, random_shards(False, 1), args=args)
    model = imported().settings
    assert (model.activation, model.dropout, model.attention_dropout) == ("gelu_tanh", 0.1, 0.2)


@pytest.mark.parametrize("legacy", [False, True])
def test_the_pickle_is_not_executed(imported, saved, tmp_path, legacy):
    marker = tmp_path / "marker"

    class Creates:
        def __reduce__(self):
            return open, (str(marker), "w")

    save_checkpoint(saved, random_shards(True, 1), legacy=legacy, optimizer=Creates())
    imported()
    assert not marker.exists()
    torch.load(saved / SHARD, weights_only=False)["optimizer"].close()
    assert marker.exists()


@pytest.mark.parametrize("pangu", [False, True])
@pytest.mark.parametrize("found_by", ["flags", "folder", "args", "copying"])
def test_generate_and_eval_with_the_vocabulary(stoker, saved, out, tmp_path, pangu, found_by):
    words = saved if found_by == "folder" else tmp_path / "words"
    vocab, merges = (write_pangu_vocabulary(words), "x") if pangu else write_gpt2_vocabulary(words)
    args = {"vocab_file": str(vocab), "merge_file": str(merges)} if found_by == "args" else {}
    inner = save_checkpoint(saved, shards := random_shards(pangu, 2), args=args)
    flags = ["--tokenizer.path", vocab, "--tokenizer.merges", merges] * (found_by == "flags")
    printed = stoker("import", inner, "--out", out, *flags)
    assert ("--tokenizer.path" in printed.err) == (found_by == "copying")
    if found_by == "copying":
        assert "weights but no vocabulary" in stoker("generate", out, status=2).err
        shutil.copytree(words, out, dirs_exist_ok=True)

    tokenizer = open_tokenizer(vocab, TokenizerSettings(merges=str(merges)))
    ids = tokenizer.encode(text := "The cat sees 小猫")
    following = int(logits(shards, ids)[-1, : tokenizer.vocab_size].argmax())
    greedy = ["--temperature", 0, "--max_new_tokens", 1, "--train.device", "cpu"]
    written = stoker("generate", out, "--prompt", text, *greedy).out
    assert text + written == tokenizer.decode([*ids, following]) + "\n"

    (data := tmp_path / "text.txt").write_text(text, encoding="utf-8")
    stoker("eval", out, "--data.path", data, "--json", tmp_path / "s", "--train.device", "cpu")
    loss = F.cross_entropy(logits(shards, ids), torch.tensor([*ids[1:], tokenizer.end_id]))
    assert json.loads((tmp_path / "s").read_text())["loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("embedding.tokentype_embeddings.weight", torch.zeros(2, 24)),
        ("transformer.layers.1.attention.dense.bias", None),
        ("transformer.layers.1.attention.query_key_value.bias", torch.zeros(5)),
        ("transformer.final_layernorm.weight", torch.zeros(5)),
        ("transformer.final_layernorm.bias", "text"),
    ],
)
def test_a_tensor_is_refused_by_name(refusal, saved, name, tensor):
    shards = [shard | {name: tensor} for shard in random_shards(False, 2)]
    save_checkpoint(saved, [{k: v for k, v in s.items() if v is not None} for s in shards])
    assert name in refusal()


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"args": {"apply_residual_connection_post_layernorm": True}}, [], "--apply-residual"),
        ({"args": {"num_layers": 4}}, [], "--num-unique-layers"),
        ({"version": 3.0}, [], "checkpoint_version 3.0"),
        ({}, ["--model.heads", 2], "trained with 4"),
        ({"args": None}, ["--model.heads", 3], "over 2 shards"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(refusal, saved, changes, flags, message):
    save_checkpoint(saved, random_shards(False, 2), **changes)
    assert message in refusal(*flags)


@pytest.mark.parametrize("legacy", [False, True])
def test_incomplete_checkpoints(refusal, saved, legacy):
    assert "not a Megatron checkpoint" in refusal()
    inner = save_checkpoint(saved, random_shards(True, 2), legacy=legacy)
    shutil.rmtree(inner / "mp_rank_01")
    assert "one of 2 shard(s)" in refusal()
    (saved / SHARD).write_bytes((saved / SHARD).read_bytes()[:-100])
    assert "is damaged" in refusal()
    shutil.rmtree(inner)
    assert "iter_0000007, which is missing" in refusal()


def test_import_replaces_only_its_own_files(stoker, imported, saved, out, tmp_path):
    save_checkpoint(saved, random_shards(True, 1))
    imported()
    (out / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    for taken, why in {out: "not part of an earlier", saved: "part of the checkpoint"}.items():
        assert why in stoker("import", saved, "--out", taken, status=2).err
    assert snapshot(tmp_path) == before


def test_other_verbs_point_to_import(stoker, saved):
    save_checkpoint(saved, random_shards(True, 1))
    assert f"stoker import {saved}" in stoker("generate", saved, status=2).err

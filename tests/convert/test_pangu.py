import json

import pytest
import torch
import torch.nn.functional as F
from support import train_words
from torch.testing import assert_close
from vocabularies import TEXT, write_pangu_vocabulary

from stoker.errors import StokerError
from stoker.models.loading import open_model
from stoker.models.native.folder import write_native_model


def test_the_query_layer_equals_a_plain_implementation(decoder):
    pangu, gpt2 = decoder(arch="pangu"), decoder(arch="gpt2", activation="gelu")
    weights, tokens = pangu.state_dict(), torch.randint(97, (1, 9))
    gpt2.load_state_dict({k: v for k, v in weights.items() if not k.startswith("query_")})

    def pair(name):
        return weights[f"query_block.{name}.weight"], weights[f"query_block.{name}.bias"]

    x = gpt2.hidden_states(tokens)[0]  # The final norm comes first.
    normed = F.layer_norm(x, (32,), *pair("attention_norm"))
    keys, values = (F.linear(normed, *pair(f"attention.{name}")) for name in ("key", "value"))
    queries = F.linear(weights["query_embedding.weight"], *pair("attention.query"))
    mixed = torch.zeros_like(x)
    for at in range(9):
        for head in (slice(start, start + 8) for start in range(0, 32, 8)):
            shares = (keys[: at + 1, head] @ queries[at, head] / 8**0.5).softmax(0)
            mixed[at, head] = shares @ values[: at + 1, head]
    x = x + F.linear(mixed, *pair("attention.output"))
    inner = F.gelu(F.linear(F.layer_norm(x, (32,), *pair("mlp_norm")), *pair("mlp.up")))
    x = x + F.linear(inner, *pair("mlp.down"))
    assert_close(pangu(tokens)[0], x @ weights["embedding.weight"].T, atol=1e-4, rtol=0)


def test_a_run_exports_and_the_export_starts_another(stoker, corpus, tmp_path):
    run, out, second = (tmp_path / name for name in ("run", "out", "second"))
    vocabulary = {"tokenizer.path": write_pangu_vocabulary(tmp_path), "tokenizer.vocab_size": None}
    stoker(*train_words(corpus, run, {"model.arch": "pangu"} | vocabulary))
    stoker("export", run, "--out", out)
    config = json.loads((out / "config.json").read_text())
    assert (config["format"], config["version"]) == ("stoker-model", 1)
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    words = ["--prompt", "小猫", "--seed", 1, "--max_new_tokens", 10]
    assert stoker("generate", out, *words).out == stoker("generate", run, *words).out

    unset = dict.fromkeys(["model.layers", "model.width", "tokenizer.vocab_size"])
    stoker(*train_words(corpus, second, unset | {"model.init_from": out, "optim.lr": 0}))
    first, *others = (open_model(str(folder)) for folder in (run, out, second))
    for other in others:
        assert_close(other.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)
        assert other.tokenizer.encode(TEXT) == first.tokenizer.encode(TEXT)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "Upgrade Stoker"),
        ('"layers": 2', '"layers": 1', "disagree on the tensor blocks.1"),
        ('"layers": 2', '"layers": "two"', "model.layers: expected a whole number"),
        ('"ffn_width": 128', '"ffn_width": 64', "The shape of blocks.0.mlp.up.weight"),
    ],
)
def test_a_folder_that_disagrees_with_itself(decoder, tmp_path, old, new, message):
    write_native_model(decoder(arch="pangu"), tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(StokerError, match=message):
        _ = open_model(str(tmp_path)).model

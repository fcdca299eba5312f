"""The loop, objectives, generation and evaluation know a model only as a `CausalLM`."""

import pytest
import torch
import torch.nn.functional as F
from support import curves, events, write_rows
from torch import nn

from stoker.data.batches import Collator
from stoker.evaluation.likelihood import LikelihoodScorer, truncated_example
from stoker.inference.generate import generate
from stoker.inference.sampling import Sampling
from stoker.models.causal_lm import CausalLM
from stoker.runs.checkpoints import Checkpoints, model_tensors
from stoker.runs.folder import RunFolder


class OneLayer(CausalLM):
    """One head of attention. It shares no layer and no name with our decoder."""

    def __init__(self, vocab_size, width=16):
        super().__init__(vocab_size, context=64, attention_layers=1)
        self.words, self.mix = nn.Embedding(vocab_size, width), nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, vocab_size)

    def logits(self, x, keys, mask):
        return self.out(x + F.scaled_dot_product_attention(self.mix(x), keys, keys, mask))

    def forward(self, tokens, positions, documents):
        x, index = self.words(tokens), torch.arange(tokens.size(1))
        distance = index[:, None] - index  # A document begins where its positions do.
        return self.logits(x, x, (distance >= 0) & (distance <= positions.mT))

    def next_logits(self, tokens, kv_caches, positions=None, mask=None):
        x = self.words(tokens)
        keys, _ = kv_caches[0].extend(x[:, :, None], x[:, :, None])
        return self.logits(x[:, -1:], keys[:, :, 0], mask if mask is None else mask[:, 0, -1:])[
            :, 0
        ]

    def init_weights(self, seed, unit_variance_embedding=False):
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.parameters():
            parameter.data.normal_(0, 0.1, generator=generator)

    def parameter_role(self, name):
        roles = {"words.weight": "embedding", "mix.weight": "matrix", "out.weight": "head"}
        return roles.get(name, "vector")


@pytest.fixture(autouse=True)
def in_place_of_the_decoder(monkeypatch):
    monkeypatch.setattr(
        "stoker.trainer.state.build_model",
        lambda parallelism: OneLayer(parallelism.settings.model.vocab_size),
    )


def saved_model(run):
    folder = RunFolder(run)
    model = OneLayer(folder.settings().model.vocab_size)
    Checkpoints(folder.checkpoints).latest().load_into(model_tensors(model, trainable=True))
    return model


def whole_logits(model, ids):
    return model(torch.tensor([ids]), torch.arange(len(ids))[None], None)[0]


def test_it_trains_and_resumes_to_the_same_weights(train, run, tmp_path):
    settings = {"schedule.name": "constant", "schedule.warmup": 2, "train.micro_batch_size": 3}
    train(settings | {"train.steps": 30}, out=tmp_path / "whole")
    train(settings | {"train.steps": 12})
    assert "Resuming after step 12" in train({"train.steps": 30}).out

    losses = curves(run, "loss")
    assert losses == curves(tmp_path / "whole", "loss")
    assert losses[-1] < losses[0] - 2
    assert saved_model(run).mix.weight.equal(saved_model(tmp_path / "whole").mix.weight)
    assert events(run, "sample")[-1]["text"]


def test_it_generates_and_scores_what_its_forward_pass_says(train, run):
    train()
    model, prompts = saved_model(run), [[5, 6, 7, 8], [9]]
    texts = [list(prompt) for prompt in prompts]
    for number, token in generate(model, prompts, 6, Sampling(temperature=0)):
        assert token == whole_logits(model, texts[number])[-1].argmax()
        texts[number].append(token)
    assert list(map(len, texts)) == [10, 7]

    scorer = LikelihoodScorer(model, Collator(model.vocab_size, 1), micro_batch_tokens=64)
    scores = scorer.score([[truncated_example(texts[0][:4], texts[0][4:], 64)]], count_misses=True)
    log_probs = whole_logits(model, texts[0][:-1])[3:].log_softmax(-1)
    assert scores.log_probs[0] == pytest.approx(log_probs.amax(-1).sum().item(), rel=1e-5)
    assert scores.misses[0] == 0


@pytest.mark.parametrize("objective", ["sft", "dpo", "grpo"])
def test_every_objective_trains_it(train, base, run, tmp_path, objective):
    rows = [{"prompt": f"{n} The cat", "chosen": " sees", "rejected": " likes"} for n in range(40)]
    changes = {
        "train.objective": objective,
        "data.path": write_rows(tmp_path / "rows.jsonl", rows),
        "data.source": "prompt",
        "data.target": "chosen",
        "tokenizer.path": base / "tokenizer",
        "tokenizer.vocab_size": None,
    }
    if objective == "grpo":
        changes |= {"grpo.reward": "regex:[a-m]", "grpo.max_new_tokens": 2}
    train(changes)
    losses = curves(run, "loss")
    assert len(losses) == 10 and max(curves(run, "grad_norm")) > 0
    assert objective == "grpo" or losses[-1] < losses[0]

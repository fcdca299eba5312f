"""A kind of training takes one class and one entry in the table."""

import pytest
import torch
import torch.nn.functional as F
from support import metric

from stoker.models.loading import open_model
from stoker.objectives import OBJECTIVES
from stoker.objectives.loss import Loss
from stoker.objectives.pretrain import Pretraining
from stoker.runs.folder import RunFolder
from stoker.trainer.draft import resumed_draft


class WorstToken(Pretraining):
    """Each sequence counts once, by its least likely token."""

    @staticmethod
    def defaults(settings, facts):
        return Pretraining.defaults(settings.filled({"optim.lr": 0.011}), facts)

    def loss(self, model, micro_batch):
        token_losses = model.next_token_loss(micro_batch, per_token=True).view(
            self.weight(micro_batch), -1
        )
        return Loss(token_losses.amax(1).sum(), {"mean_nats": token_losses.mean(1).sum()})

    def weight(self, micro_batch):
        return micro_batch.tokens.numel() // self.settings.train.seq_len

    def validation_batches(self, split, eval_index):
        return [self.batch(range(8))] if split == "validation" else []


@pytest.mark.parametrize("micro_batch_size", [3, 8])
def test_it_trains_validates_and_resumes_on_the_one_loop(train, run, monkeypatch, micro_batch_size):
    monkeypatch.setitem(OBJECTIVES, "worst_token", WorstToken)
    overrides = {"train.objective": "worst_token", "train.micro_batch_size": micro_batch_size}
    train(overrides | {"train.steps": 2})
    model, folder = open_model(str(run)).model, RunFolder(run)
    train({"train.steps": 3})

    settings = folder.settings()
    corpus = resumed_draft(settings, folder).open_data(folder)
    order = corpus.shuffled(corpus.training, 32, settings.train.seed)

    def plain_losses(first):
        rows = torch.from_numpy(order.read(torch.arange(first, first + 8).numpy()))
        return F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:], reduction="none")

    def logged(name, step):
        return pytest.approx(dict(metric(run, name))[step], rel=1e-4)

    assert settings.optim.lr == 0.011
    assert plain_losses(0).amax(1).mean().item() == logged("val_loss", 2)
    assert plain_losses(16).mean().item() == logged("mean_nats", 3)
    (loss := plain_losses(16).amax(1).mean()).backward()
    assert loss.item() == logged("loss", 3)
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert norm.item() == logged("grad_norm", 3)


def test_an_objective_must_read_the_datas_format(train):
    assert "is trained by pretrain" in train({"train.objective": "sft"}, status=2).err

"""Rows of embedding and head that train under LoRA, in the layouts that split those tables."""

import pytest
import torch
from hf_models import CLOSE, OPEN, write_base
from support import curves, tune_words

from stoker.models.loading import open_model

LORA = {"lora.rank": 2, "optim.lr": 0.01}


@pytest.mark.slow
def test_the_rows_train_alike_in_each_layout(stoker, torchrun, pairs, tmp_path):
    commands = []
    for tied in True, False:
        base = write_base(tmp_path / f"base-{tied}", tied=tied)
        changes = LORA | {"train.steps": 4, "lora.token_ids": [68, OPEN, CLOSE]}
        stoker(*tune_words(base, pairs, tmp_path / f"{tied}", changes))
        for layout in "tensor", "pipeline":
            split = changes | {f"parallel.{layout}": 2}
            commands.append(tune_words(base, pairs, tmp_path / f"{tied}-{layout}", split))
    torchrun(2, *commands)
    for run in [*tmp_path.glob("*-tensor"), *tmp_path.glob("*-pipeline")]:
        alone, names = tmp_path / run.name.partition("-")[0], ("loss", "grad_norm")
        assert curves(run, *names) == pytest.approx(curves(alone, *names), rel=1e-3)
        heads = (open_model(str(path)).model.head.weight for path in (run, alone))
        torch.testing.assert_close(*heads, atol=1e-3, rtol=0)

"""The benchmarks reach into the trainer, so a change to it could break them unnoticed."""

import math
from types import SimpleNamespace

import pytest
from support import SMALL_RUN

from benchmarks.contest import Contest


@pytest.mark.slow
def test_a_contest_trains_stoker_to_a_loss(corpus, tmp_path):
    settings = {"data.path": corpus} | SMALL_RUN
    contest = Contest(SimpleNamespace(scratch=tmp_path), settings)
    assert contest.final_loss("Stoker", steps=5) < math.log(contest.settings.model.vocab_size)

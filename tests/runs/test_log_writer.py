import itertools
import random

import pytest

from stoker.runs.log_writer import RunLog


@pytest.mark.parametrize("seed", range(20))
def test_a_log_keeps_all_before_its_first_later_row(tmp_path, seed):
    chance = random.Random(seed)
    steps = sorted(chance.choices(range(1, 9), k=chance.randrange(8)))
    lines = [(step, f'{{"step": {step}, "loss": 1.5}}\n') for step in steps]
    for stray in chance.choices(["\n", "笔记\n"], k=chance.randrange(3)):
        lines.insert(chance.randint(0, len(lines)), (0, stray))
    unfinished = chance.choice(["", '{"step": 9, "lo'])
    path = tmp_path / "metrics.jsonl"

    for resumed in range(10):
        path.write_text("".join(text for _, text in lines) + unfinished, "utf-8")
        kept = list(itertools.takewhile(lambda line, last=resumed: line[0] <= last, lines))
        assert RunLog(tmp_path, resumed).last_step == max((step for step, _ in kept), default=0)
        assert path.read_text("utf-8") == "".join(text for _, text in kept)

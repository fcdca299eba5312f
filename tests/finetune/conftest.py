import csv
import random

import pytest
from support import train_words

from stoker.cli import main
from stoker.data.tokenizer import open_tokenizer


@pytest.fixture(scope="session")
def base(corpus, tmp_path_factory):
    """A run to start from."""
    run = tmp_path_factory.mktemp("base") / "run"
    assert main(train_words(corpus, run, {"train.steps": 20, "model.kv_heads": 2})) == 0
    return run


@pytest.fixture
def tokenizer(base):
    return open_tokenizer(base)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """The target names the animal that the source begins with."""
    chance = random.Random(0)
    animals = {"The cat": "小猫", "That bird": "那只鸟", "My friend": "我的朋友"}
    path = tmp_path_factory.mktemp("pairs") / "pairs.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["source", "target"])
        for number in range(90):
            english, chinese = chance.choice(list(animals.items()))
            writer.writerow([f"{english} {number}" + " sees" * chance.randint(0, 3), chinese])
    return path

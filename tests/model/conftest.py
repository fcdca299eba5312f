import pytest
import torch

from stoker.config import ModelSettings
from stoker.model.decoder import Decoder
from stoker.model.presets import complete_model
from stoker.train.trained import open_trained


@pytest.fixture
def decoder():
    """Makes a small decoder in which every weight matters: a fresh one has zero matrices."""

    def make(**changes):
        shape = {"layers": 2, "width": 32, "heads": 4, "vocab_size": 97, "context": 256}
        model = Decoder(complete_model(ModelSettings(**shape | changes)))
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            is_gain = "norm" in name and name.endswith("weight")
            torch.nn.init.normal_(parameter, float(is_gain), 0.2)
        return model.eval()

    return make


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def imported(stoker, saved, out):
    def run(*flags, folder=saved):
        stoker("import", folder, "--out", out, *flags)
        return open_trained(str(out))

    return run


@pytest.fixture
def refusal(stoker, saved, out):
    def run(*flags):
        message = stoker("import", saved, "--out", out, *flags, status=2).err
        assert not out.exists()
        return message

    return run

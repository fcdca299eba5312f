import pytest

from stoker.models.loading import open_model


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
        return open_model(str(out))

    return run


@pytest.fixture
def refusal(stoker, saved, out):
    def run(*flags):
        message = stoker("import", saved, "--out", out, *flags, status=2).err
        assert not out.exists()
        return message

    return run

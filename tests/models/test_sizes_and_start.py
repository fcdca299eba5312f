import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from stoker.config.settings import ModelSettings, Settings
from stoker.models.native.decoder import meta_decoder
from stoker.models.native.families import FAMILIES
from stoker.models.native.presets import complete_model
from stoker.models.size import parameter_count
from stoker.models.weights import materialize
from stoker.recipe.learning_rate import has_unit_variance_embedding
from stoker.recipe.lengths import fill_shape

SWITCHES = ("tied", "qk_norm", "qkv_bias", "output_bias", "mlp_bias")


@given(
    st.builds(
        ModelSettings,
        arch=st.sampled_from(list(FAMILIES)),
        layers=st.integers(1, 3),
        width=st.integers(2, 100),
        heads=st.sampled_from([2, 6]),
        kv_heads=st.sampled_from([1, 2]),
        head_size=st.sampled_from([2, 10]),
        ffn_width=st.none() | st.integers(1, 50),
        **dict.fromkeys(SWITCHES, st.booleans()),
    )
)
def test_parameter_count_is_the_real_count(settings):
    assume(not (settings.mlp_bias and "experts" in FAMILIES[settings.arch].settings))
    model = meta_decoder(settings := complete_model(settings))
    assert parameter_count(settings) == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize(
    ("preset", "size"),
    [("gpt2-124m", 124_439_808), ("gpt3-1.3b", 1_317_654_528), ("pangu-2.6b", 2_625_295_360)],
)
def test_a_preset_has_its_exact_size(preset, size):
    settings = complete_model(ModelSettings(preset=preset))
    assert parameter_count(settings) == size
    assert sum(p.numel() for p in meta_decoder(settings).parameters()) == size


@pytest.mark.parametrize("arch", FAMILIES)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("width", [32, 128, 512])
def test_first_loss_is_near_uniform_guessing(arch, tied, optimizer, width):
    settings = Settings(model=ModelSettings(arch=arch, tied=tied, width=width, layers=1))
    settings = fill_shape(settings.changed({"optim.name": optimizer}), 1000)
    model = materialize(meta_decoder(settings.model), torch.device("cpu"))
    model.init_weights(0, has_unit_variance_embedding(settings))
    tokens = torch.randint(1000, (2, 65), generator=torch.Generator().manual_seed(0))
    loss = F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).item()
    assert loss == pytest.approx(math.log(1000), abs=0.3)

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.config.parsing import SETTINGS, config_text, read_config
from stoker.config.settings import Settings
from stoker.data.run_data import DataFacts
from stoker.models.native.presets import PRESETS
from stoker.objectives import OBJECTIVES
from stoker.planner.memory import Machine
from stoker.recipe.resolve import resolve

LAPTOP, CLUSTER = Machine(1, 16 * 10**9, True, 4), Machine(64, 80 * 10**9, False, 2)
CHOICES = st.fixed_dictionaries(
    {},
    optional={
        "model.preset": st.sampled_from(list(PRESETS)),
        "train.batch_size": st.integers(1, 512),
        "train.steps": st.integers(1, 10**6),
        "optim.name": st.sampled_from(["muon", "adamw"]),
        "optim.lr": st.floats(0, 1),
        "schedule.name": st.sampled_from(["cosine", "constant"]),
        "eval.tokens": st.integers(0, 10**6),
    },
)
KINDS = [("pretrain", "text", 0), ("sft", "chat", 100), ("dpo", "chat", 100), ("grpo", "chat", 100)]


@given(CHOICES, st.sampled_from(KINDS), st.integers(10**3, 10**12))
def test_every_setting_is_resolved_once(tmp_path_factory, choices, kind, tokens):
    objective, data_format, examples = kind
    if objective == "grpo":
        choices["grpo.reward"] = ["exact"]
        if "train.batch_size" in choices:
            choices["train.batch_size"] *= 8  # whole groups
    draft = Settings.from_flat(choices | {"train.objective": objective, "data.format": data_format})
    defaults = OBJECTIVES[objective].defaults
    facts = DataFacts(1000, tokens, tokens // 50, examples)
    settings = resolve(draft, defaults, facts, LAPTOP)
    values = settings.flat()
    assert choices.items() <= values.items()
    used = [name for name in values if name.split(".")[0] not in settings.unused_sections]
    assert not [
        name for name in used if SETTINGS[name].metadata["derived"] and values[name] is None
    ]

    elsewhere = resolve(draft, defaults, facts, CLUSTER).flat()
    assert {name for name in values if values[name] != elsewhere[name]} <= {
        "train.micro_batch_size",
        "optim.state_bits",
        "train.weight_bits",
    }

    # What a resume does: other facts and machines no longer change anything.
    (stored := tmp_path_factory.mktemp("run") / "config.yaml").write_text(config_text(settings))
    assert (
        resolve(
            Settings.from_flat(read_config(stored)), defaults, DataFacts(1000, 5000, 50, 7), CLUSTER
        )
        == settings
    )


def test_settings_cannot_be_changed():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Settings().train.steps = 1

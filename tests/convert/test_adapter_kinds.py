"""Adapters give the logits that PEFT gives on loading them, or are refused."""

import shutil
import sys

import peft
import pytest
import torch
from hf_models import assert_same_logits, edit_json, edit_tensors, made_by_transformers
from support import slow
from transformers import AutoModelForCausalLM

from stoker.errors import StokerError
from stoker.models.loading import open_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
TABLES = ["embed_tokens", "lm_head"]
SOME = ["q_proj", "down_proj"]


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": SOME} | options)


@pytest.fixture
def saved_by_peft(tmp_path):
    """Saves adapters whose values have moved, and returns them as PEFT loads them again."""

    def save(config, tied=False, model_type="llama", **options):
        base = tmp_path / "base"
        options |= {"tie_word_embeddings": tied, "num_hidden_layers": 2}
        made_by_transformers(model_type, options).save_pretrained(base)
        model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(tmp_path / "adapters")
        fresh = AutoModelForCausalLM.from_pretrained(base)
        return peft.PeftModel.from_pretrained(fresh, tmp_path / "adapters").eval()

    return save


@pytest.mark.parametrize(
    ("config", "tied"),
    [
        (lora(init_lora_weights="pissa"), False),
        (lora(modules_to_save=TABLES[:1]), True),
        slow(lora(init_lora_weights="olora"), False),
        slow(lora(use_dora=True), False),
        slow(lora(lora_bias=True), False),
        slow(lora(layers_to_transform=0), False),
        slow(lora(layer_replication=[[0, 2], [1, 2]]), False),
        slow(lora(modules_to_save=TABLES[1:]), True),
        slow(lora(modules_to_save=TABLES), True),
        slow(lora(modules_to_save=TABLES[:1], ensure_weight_tying=True), True),
        slow(lora(target_modules=TABLES[:1]), True),
        slow(lora(target_modules=TABLES[1:]), True),
        slow(lora(target_modules=TABLES[1:]), False),
        slow(lora(target_modules=TABLES, ensure_weight_tying=True), True),
        slow(lora(trainable_token_indices=[4, 8]), True),
        slow(lora(trainable_token_indices=[4, 8]), False),
        slow(peft.IA3Config(target_modules=SOME, feedforward_modules=SOME[1:]), False),
        slow(peft.LoHaConfig(r=2, target_modules=SOME), False),
        slow(peft.LoKrConfig(r=2, target_modules=SOME), False),
        slow(peft.VeraConfig(r=2, target_modules=SOME), False),
        slow(peft.AdaLoraConfig(target_modules=SOME, total_step=9), False),
    ],
)
def test_each_kind_gives_pefts_logits(saved_by_peft, tmp_path, config, tied):
    assert_same_logits(tmp_path / "adapters", saved_by_peft(config, tied), exported=True)


@pytest.mark.slow
def test_adapters_on_experts(saved_by_peft, tmp_path):
    config = lora(target_modules=["q_proj"], target_parameters=["mlp.experts.gate_up_proj"])
    assert_same_logits(tmp_path / "adapters", saved_by_peft(config, model_type="mixtral"))


def test_only_other_kinds_need_peft(saved_by_peft, tmp_path, monkeypatch):
    theirs = saved_by_peft(lora(use_rslora=True, rank_pattern={"q_proj": 3}))
    monkeypatch.setitem(sys.modules, "peft", None)
    assert_same_logits(adapters := tmp_path / "adapters", theirs)
    edit_json(adapters / "adapter_config.json", a_later_option=True)
    with pytest.raises(StokerError, match=r"a_later_option.*stoker\[peft\]"):
        open_model(str(adapters))


@pytest.mark.parametrize("dora", [False, slow(True)])
def test_adapters_in_their_bases_folder_are_applied(saved_by_peft, tmp_path, dora):
    theirs = saved_by_peft(lora(use_dora=dora))
    shutil.copytree(tmp_path / "adapters", tmp_path / "base", dirs_exist_ok=True)
    assert_same_logits(tmp_path / "base", theirs)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda found: {n: found[n] for n in found if "q_proj.lora_B" not in n}, "lacks.*lora_B"),
        slow(lambda found: found | {"base_model.model.score.weight": torch.ones(2)}, "score"),
        slow(lambda found: {}, "lacks"),
    ],
)
def test_missing_and_unknown_tensors_are_refused(saved_by_peft, tmp_path, change, cause):
    saved_by_peft(lora())
    edit_tensors(tmp_path / "adapters" / "adapter_model.safetensors", change)
    with pytest.raises(StokerError, match=cause):
        open_model(str(tmp_path / "adapters"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        lora(task_type="CAUSAL_LM", alora_invocation_tokens=[4]),
    ],
)
def test_what_cannot_be_merged_is_refused(saved_by_peft, tmp_path, config):
    saved_by_peft(config)
    with pytest.raises(StokerError, match="cannot merge"):
        open_model(str(tmp_path / "adapters"))

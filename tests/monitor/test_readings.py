"""What `stoker.Monitor` records in a plain loop."""

import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from monitor.loops import (
    EVERYTHING,
    Tiny,
    adamw,
    batches,
    bits,
    expected_rows,
    norm,
    recorded,
    take_step,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import stoker
from stoker.errors import StokerError


def run(out, steps=1, model=None, optimizers=None, count=1, scaler=None, **options):
    model = Tiny() if model is None else model
    optimizers = optimizers or [adamw(model)]
    monitor = stoker.Monitor(model, optimizers, out, **options)
    for step in range(1, steps + 1):
        assert take_step(model, optimizers, monitor, batches(step, count), scaler)
    monitor.close()
    return recorded(out)


def under(prefix, row):
    return {tag.removeprefix(prefix): v for tag, v in row.items() if tag.startswith(prefix)}


@pytest.mark.parametrize(("count", "scaled"), [(1, False), (3, False), (2, True)])
def test_every_metric_is_right(tmp_path, count, scaled):
    scaler = torch.amp.GradScaler("cpu", enabled=scaled, growth_interval=1)
    rows = run(tmp_path, 3, count=count, scaler=scaler, **EVERYTHING)
    for step, expected in expected_rows(3, count)[0].items():
        assert rows[step] == pytest.approx(expected, rel=1e-3)


def test_a_healthy_run_is_unchanged(tmp_path):
    def outcome(watched):
        model = Tiny()
        model.blocks.append(nn.Dropout(0.1))
        optimizer = adamw(model)
        monitor = watched and stoker.Monitor(
            model, optimizer, tmp_path, **EVERYTHING | {"power_iteration_num": 2}
        )
        for step in range(30):
            take_step(model, [optimizer], monitor, batches(step, 2))
        return bits(model, optimizer), torch.get_rng_state().tolist()

    assert outcome(True) == outcome(False)


def test_several_optimizers_are_read_after_the_last_has_stepped(tmp_path):
    model = Tiny()
    matrices = [block.qkv.weight for block in model.blocks]
    others = [w for name, w in model.named_parameters() if "qkv" not in name]
    adam, muon = torch.optim.AdamW(others), torch.optim.Muon(matrices, lr=0.1)
    row = run(tmp_path, 2, model, [adam, muon], **EVERYTHING)[2]
    assert row["weight_norm"] == pytest.approx(norm(*model.parameters()))
    momenta = [norm(muon.state[w]["momentum_buffer"]) for w in matrices]
    assert list(under("momentum_norm/", row).values()) == pytest.approx(momenta)
    assert len(under("adam_m_norm/", row)) == len(others)


def test_an_optimizer_that_never_steps_costs_no_row(tmp_path):
    model = Tiny()
    optimizers = [adamw(model.blocks), adamw(model.head)]
    monitor = stoker.Monitor(model, optimizers, tmp_path, **EVERYTHING)
    for step in range(3):
        take_step(model, optimizers[:1], monitor, batches(step))
    row = recorded(tmp_path)[2]
    assert row["local_lm_loss"] == row["loss"]
    assert row["lost_updates/head"] == 1


def test_frozen_weights_are_left_out(tmp_path):
    model = Tiny()
    model.embedding.requires_grad_(False)
    model.blocks[0].requires_grad_(False)
    row = run(tmp_path, 1, model, **EVERYTHING)[1]
    assert set(under("layer_grad_norm/", row)) == {"blocks.1", "head"}
    trained = [w for w in model.parameters() if w.requires_grad]
    assert row["weight_norm"] == pytest.approx(norm(*trained))
    assert row["grad_norm"] == pytest.approx(row["device_local_norm"])


def test_bf16_weights_lose_small_updates(tmp_path):
    model, before = Tiny().bfloat16(), Tiny().bfloat16()
    row = run(tmp_path, 1, model, [torch.optim.AdamW(model.parameters(), lr=1e-4)])[1]
    before(*batches(1)).backward()
    pairs = zip(before.parameters(), model.parameters(), strict=True)
    lost = torch.cat([(old == new)[old.grad != 0] for old, new in pairs]).float().mean()
    assert row["lost_updates"] == pytest.approx(lost.item())
    assert lost > 0.7


def test_a_rate_of_zero_loses_no_updates(tmp_path):
    model = Tiny()
    assert (
        "lost_updates" not in run(tmp_path, 1, model, [torch.optim.SGD(model.parameters(), 0)])[1]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("part", "compilations"), [("model", 1), ("forward", 2)])
def test_a_compiled_model_is_not_compiled_over_and_over(tmp_path, part, compilations):
    torch.compiler.reset()
    graphs = []

    def eager(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model = Tiny()
    if part == "model":
        model = torch.compile(model, backend=eager, fullgraph=True)
    else:
        model.forward = torch.compile(model.forward, backend=eager, fullgraph=True)
    rows = run(tmp_path, 4, model, **EVERYTHING | {"step_interval": 2})
    unseen = ("activation_rms", "max_attention_logit")
    expected = {k: v for k, v in expected_rows(4)[0][4].items() if not k.startswith(unseen)}
    assert rows[4] == pytest.approx(expected, rel=1e-3)
    assert len(graphs) == compilations


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_attention_logits_of_a_transformers_model(tmp_path, checkpointing):
    from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    shape = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=16, hidden_size=16, intermediate_size=16, **shape)
    )
    if checkpointing:
        model.gradient_checkpointing_enable()
    (tokens,), mask = batches(1), torch.ones(4, 7, dtype=torch.long)
    mask[0, 4:] = 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    monitor = stoker.Monitor(model, optimizer, tmp_path, max_attention_logit_format="log")
    loss = model(tokens, attention_mask=mask, labels=tokens).loss
    loss.backward()
    monitor.step(loss)
    optimizer.step()
    monitor.close()
    row = recorded(tmp_path)[1]
    seen = torch.ones(7, 7, dtype=torch.bool).tril() & mask.bool()[:, None, None]
    expected = {}

    def attend(module, query, key, value, _, **options):
        scores = (query @ key.repeat_interleave(2, 1).mT / 2).masked_fill(~seen, -torch.inf)
        for head, largest in enumerate(scores.amax((0, 2, 3)).tolist()):
            expected[f"max_attention_logit/model.layers.{module.layer_idx}/head_{head}"] = largest
        return sdpa_attention_forward(module, query, key, value, seen, **options)

    AttentionInterface.register("spelled_out", attend)
    model.set_attn_implementation("spelled_out")
    model.eval()(tokens)
    assert len(expected) == 8
    assert {tag: row[tag] for tag in expected} == pytest.approx(expected, rel=1e-4)
    assert not torch.overrides._get_current_function_mode_stack()


def test_attention_with_one_head_and_layers_inside_layers(tmp_path):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.inner = nn.Parameter(torch.ones(4)), nn.Linear(4, 4)

        def forward(self, x):
            return F.scaled_dot_product_attention(self.inner(x), x * self.gain, x)

    model = nn.ModuleDict({"attention": Attention()})
    optimizer, inputs = adamw(model), [torch.randn(2, 300, 4), torch.randn(3, 5, 4)]
    largest = max((model.attention.inner(x) @ x.mT / 2).max().item() for x in inputs)
    monitor = stoker.Monitor(model, optimizer, tmp_path, max_attention_logit_format="log")
    loss = sum(model.attention(x).sum() for x in inputs)
    loss.backward()
    monitor.step(loss)
    optimizer.step()
    assert recorded(tmp_path)[1]["max_attention_logit/attention"] == pytest.approx(largest)
    assert not torch.overrides._get_current_function_mode_stack()


def test_stable_rank_of_each_expert(tmp_path):
    model = Tiny()
    model.experts = nn.Parameter(torch.stack([torch.eye(3), torch.ones(3, 3)]))
    row = run(tmp_path, 1, model, **EVERYTHING, stable_rank_target="experts")[1]
    expected = {"0": 3, "1": 1, "max": 3, "min": 1, "mean": 2}
    expected = {f"experts/expert_{key}": value for key, value in expected.items()}
    assert under("weight_stable_rank/", row) == pytest.approx(expected)


def test_throughput_linearity(tmp_path, monkeypatch):
    clock = SimpleNamespace(perf_counter=functools.partial(next, itertools.count(0, 0.5)))
    monkeypatch.setattr("stoker.monitor.recorder.time", clock)
    rows = run(tmp_path, 2, throughput_baseline=10, global_batch_size=4)
    assert rows[2]["throughput_linearity"] == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"target": "head"}, {"head.weight", "head.bias"}),
        ({"target": [r"1\.qkv", "^emb"]}, {"blocks.1.qkv.weight", "embedding.weight"}),
        ({"target": ["blocks", "weight"], "invert": True}, {"head.bias"}),
    ],
)
def test_target_selects_parameters_and_leaves_totals_whole(tmp_path, options, names):
    row = run(tmp_path, **EVERYTHING, **options)[1]
    assert set(under("local_norm/", row)) == set(under("adam_v_norm/", row)) == names
    assert row["device_local_norm"] == pytest.approx(row["grad_norm"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": ["head", "tail"]}, "'tail' matches no parameter"),
        ({"target": "("}, "not a regular expression"),
        ({"target": ".", "invert": True}, "leaves no parameter"),
        ({"stable_rank_target": "tail"}, "matches no parameter"),
        ({"step_intervall": 2}, "Did you mean monitor.step_interval"),
        ({"step_interval": 0}, "at least 1"),
        ({"local_norm_format": "csv"}, "expected one of log, tensorboard"),
        ({"throughput_baseline": 3}, "needs global_batch_size"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(StokerError, match=message):
        run(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "formats", [None, ["none"], ["log"], ["tensorboard"], ["log", "tensorboard"]]
)
def test_each_format_goes_to_its_place(tmp_path, capsys, formats):
    row = run(tmp_path, count=2, weight_state_format=formats, local_loss_format=formats)[1]
    said, board = capsys.readouterr().out, EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    logs, plots = (output in (formats or []) for output in ("log", "tensorboard"))
    assert said.count("micro_local_lm_loss") == 2 * logs
    for tag in ("weight_norm", "local_lm_loss"):
        assert (tag in row) == (logs or plots)
        assert (f"step 1 {tag}: {row.get(tag, 0):.6g}" in said) == logs
        assert (tag in board.Tags()["scalars"]) == plots
        if plots:
            assert [(e.step, e.value) for e in board.Scalars(tag)] == [(1, pytest.approx(row[tag]))]


def test_intervals(tmp_path):
    intervals = {"step_interval": 2, "health_interval": 3, "stable_rank_step_interval": 5}
    rows = run(tmp_path, 6, **EVERYTHING | intervals)

    def steps_with(tag):
        return [step for step, row in rows.items() if tag in row]

    assert steps_with("loss") == steps_with("embedding_local_norm") == [1, 2, 3, 4, 5, 6]
    assert steps_with("weight_norm") == steps_with("local_norm/head.bias") == [2, 4, 6]
    assert steps_with("update_ratio") == [1, 3, 6]
    assert steps_with("weight_stable_rank/head.weight") == [5]
    assert rows[4]["local_lm_loss"] == rows[4]["loss"]


def test_print_struct_lists_trainable_names_and_stops(tmp_path, capsys):
    model = Tiny()
    model.blocks.requires_grad_(False)
    with pytest.raises(SystemExit, match="0"):
        run(tmp_path, 1, model, print_struct=True)
    assert capsys.readouterr().out.split() == ["embedding.weight", "head.weight", "head.bias"]

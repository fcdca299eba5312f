"""What a user's reward function is given, and what happens when it exits or hangs."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import pytest
from support import curves, events, slow, tune_words

import stoker
from stoker import StokerError
from stoker.errors import Stopped
from stoker.objectives import rollouts
from stoker.trainer import signals


@pytest.fixture
def grpo(base, prompts, run):
    return lambda reward, steps=2, eval_tokens=0: stoker.grpo(
        out=run,
        model={"init_from": base},
        data={"path": prompts},
        grpo={"reward": reward, "max_new_tokens": 4, "group_size": 2},
        train={"steps": steps, "batch_size": 4},
        eval={"tokens": eval_tokens, "every": 9},
    )


def test_a_reward_follows_the_run_and_logs_to_it(grpo, run):
    seen, loops = [], set()

    async def judge(completions, trainer_state, log_metric, log_extra):
        loops.add(asyncio.get_running_loop())
        seen.append(
            (trainer_state.global_step, sum("loss" in row for row in trainer_state.log_history))
        )
        for value in (1, 2 + trainer_state.max_steps):
            log_metric("asked", value)
        log_metric("loss", 99)
        log_extra("copy", completions)
        return list(map(len, completions))

    grpo(judge, eval_tokens=16)
    assert seen == [(0, 0), (0, 0), (1, 1), (2, 2)]  # The first and the last are validations.
    assert len(loops) == 1
    assert curves(run, "asked", "val_asked") == [2.5] * 3
    assert curves(run, "logged/loss") == [99] * 2 and max(curves(run, "loss")) < 99
    assert [event["extra"]["copy"] for event in events(run, "ranked_sample")] == [
        event["text"] for event in events(run, "ranked_sample")
    ]


def test_special_tokens_are_in_the_ids_and_not_in_the_text(grpo, monkeypatch):
    recorded, original = [], rollouts.RolloutSampler.__init__

    def never_stopping(sampler, *arguments):
        original(sampler, *arguments)
        sampler.stop_ids, recorded[:] = [], [sampler.tokenizer]

    def generate(model, prompts, limit, sampling, *rest):
        tokens = [recorded[0].end_id, *recorded[0].encode("The cat")][:limit]
        for row in range(len(prompts)):
            sampling.log_probs[row] += [0.0] * len(tokens)
            yield from ((row, token) for token in tokens)

    def reward(completions, completion_ids):
        recorded.append((completions[0], completion_ids[0]))
        return [0] * len(completions)

    monkeypatch.setattr(rollouts.RolloutSampler, "__init__", never_stopping)
    monkeypatch.setattr(rollouts, "generate", generate)
    grpo(reward, steps=1)
    tokenizer, (text, ids) = recorded
    assert (ids[0], text) == (tokenizer.end_id, tokenizer.decode(ids[1:]))


def failing_in_step_2(fail, is_async):
    calls = []

    def judge(completions):
        calls.append(completions)
        return fail() if len(calls) > 1 else list(map(len, completions))

    async def async_judge(completions):
        return judge(completions)

    return async_judge if is_async else judge


@pytest.mark.parametrize("is_async", [False, slow(True)])
def test_a_reward_that_exits_is_named_and_the_run_saved(grpo, run, is_async):
    with pytest.raises(StokerError, match=r"(?s)judge raised SystemExit.*Step 1 is saved"):
        grpo(failing_in_step_2(sys.exit, is_async))
    assert [event["step"] for event in events(run, "checkpoint")] == [1]


def hang():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(30)


def retry_whatever_happens():
    os.kill(os.getpid(), signal.SIGTERM)
    for _ in range(30):
        try:
            time.sleep(1)
        except:  # noqa: E722
            continue


@pytest.mark.parametrize(
    ("fail", "is_async"), [(hang, False), slow(hang, True), slow(retry_whatever_happens, False)]
)
def test_a_signal_ends_a_reward_that_hangs(grpo, run, capsys, monkeypatch, fail, is_async):
    monkeypatch.setattr(signals, "REWARD_SECONDS", 0.1, raising=False)
    with pytest.raises(Stopped) as stopped:
        grpo(failing_in_step_2(fail, is_async), steps=3)
    assert stopped.value.status == 128 + signal.SIGTERM
    assert "judge had not returned" in capsys.readouterr().err
    assert [event["step"] for event in events(run, "checkpoint")] == [1]


@pytest.mark.slow
def test_ctrl_c_ends_the_program_though_the_rewards_threads_hang(base, prompts, run, tmp_path):
    (file := tmp_path / "judge.py").write_text(
        "import concurrent.futures, os, signal, time\n"
        "def judge(completions, trainer_state):\n"
        "    with concurrent.futures.ThreadPoolExecutor() as pool:\n"
        "        if trainer_state.global_step == 2:\n"
        "            os.kill(os.getpid(), signal.SIGINT)\n"
        "            pool.submit(time.sleep, 999).result()\n"
        "    return list(map(len, completions))\n"
    )
    flags = {"grpo.reward": f"{file}:judge", "grpo.max_new_tokens": 4, "eval.tokens": 0}
    command = [sys.executable, "-m", "stoker", *tune_words(base, prompts, run, flags, "grpo")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 130 and "Step 2 is saved" in done.stderr, done.stderr
    assert "judge.py, line" in done.stderr

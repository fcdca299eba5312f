"""The last lines of a run: what went wrong on the way, and which checkpoint to use."""

import json
import re
import signal
from collections import Counter
from pathlib import Path

from stoker import console
from stoker.checkpoint.checkpoints import Checkpoint
from stoker.console import Text, tr
from stoker.monitor.writers import RunLog
from stoker.trainer.better_checkpoint import note_better_checkpoint
from stoker.trainer.state import RunState

SKIP_REASONS = {
    "overflow": Text("fp16 overflow", "fp16 溢出"),
    "non_finite": Text("NaN or Inf", "NaN 或 Inf"),
    "spike": Text("spike", "尖峰"),
}
_COUNTED_EVENT = re.compile(rb'"event": "(skip|start|rollback)"')


def say_how_it_ended(state: RunState, log: RunLog, stopped_by: int) -> None:
    step, out = state.step, state.run.path
    if log.rank == 0:
        _say_troubles(state)
    if summary := state.objective.summary():
        console.say(summary)
    if stopped_by:
        name = signal.Signals(stopped_by).name
        log.event(step, "stop", signal=name)
        console.say(
            tr(
                f"{name}: saved step {step:,}. The same command resumes the run.",
                f"{name}：已保存第 {step:,} 步。再运行同一条命令即可继续。",
            )
        )
        return
    if step < state.settings.train.steps:
        waited = state.validation.since_best
        log.event(step, "early_stop", validations=waited)
        console.say(
            tr(
                f"Stopped early at step {step:,}: no new best in {waited} validation(s).",
                f"在第 {step:,} 步提前停止：连续 {waited} 次验证没有改善。",
            )
        )
    log.event(step, "finish")
    if log.rank == 0:
        note_better_checkpoint(Checkpoint(state.saver.checkpoints.path_of(step)))
    console.say(tr(f"Finished. The run is in {out}.", f"训练完成，结果在 {out}。"))


def _count_troubles(events: Path) -> tuple[Counter[str], int]:
    """Skips by reason, and rollbacks: those of earlier starts and of abandoned steps too."""
    skips, rollbacks = Counter[str](), 0
    since_rollback: dict[int, str] = {}
    with events.open("rb") as lines:
        for row in map(json.loads, filter(_COUNTED_EVENT.search, lines)):
            if row["event"] == "skip":
                since_rollback[row["step"]] = row["reason"]
            elif row["event"] == "start":
                # A resume takes the steps after its checkpoint again, and they count once.
                since_rollback = {n: why for n, why in since_rollback.items() if n <= row["step"]}
            else:
                skips.update(since_rollback.values())
                since_rollback, rollbacks = {}, rollbacks + 1
    return skips + Counter(since_rollback.values()), rollbacks


def _say_troubles(state: RunState) -> None:
    skips, rollbacks = _count_troubles(state.run.path / "events.jsonl")
    if not (skips or rollbacks):
        return
    reasons = ", ".join(f"{SKIP_REASONS[why].translated()}: {n:,}" for why, n in skips.items())
    reasons = reasons and tr(f" ({reasons})", f"（{reasons}）")
    console.say(
        tr(
            f"{skips.total():,} step(s) skipped{reasons} and {rollbacks:,} rollback(s). "
            f"{state.updates:,} of {state.step:,} steps updated the weights.",
            f"跳过 {skips.total():,} 步{reasons}，回滚 {rollbacks:,} 次。"
            f"{state.step:,} 步中有 {state.updates:,} 步更新了权重。",
        ),
        style="yellow",
    )

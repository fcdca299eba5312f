"""Examining a script: run it for a few steps, stop it, and judge what was observed."""

import signal
import tempfile
from typing import Any

from stoker.console import Text
from stoker.doctor.findings import Diagnosis, Finding
from stoker.doctor.running import scratch
from stoker.doctor.running.script import Script
from stoker.doctor.running.watching import Outcome


def examine(script: Script, fast_forward: float) -> tuple[Diagnosis, dict[str, Any]]:
    """Also returns the record. Under a launcher, only rank 0's diagnosis holds anything."""
    outcome = script.watched({"fast_forward": fast_forward})
    diagnosis = Diagnosis() if scratch.launched_rank() else _diagnose(outcome, script)
    return diagnosis, outcome.record


def _diagnose(outcome: Outcome, script: Script) -> Diagnosis:
    diagnosis = Diagnosis()
    steps = len(outcome.record.get("steps", ()))
    if outcome.record:
        from stoker.doctor.checks import judge

        diagnosis = judge(outcome.record)
    if outcome.ending == "crash" and outcome.record:
        # What was found on the way may be the cause, so it comes first.
        diagnosis.findings.insert(len(diagnosis.errors), _crash(outcome, steps, bool(script.stops)))
        diagnosis.checked.append("crash")
    elif not steps and not diagnosis.errors:
        diagnosis = Diagnosis(context=diagnosis.context)  # No training was seen, so none passed.
    if ending := _ending(outcome, steps, script.timeout):
        diagnosis.context.append(ending)
        if outcome.tail and (outcome.ending == "crash" or not steps):
            tail = "".join(f"\n  | {line}" for line in outcome.tail.split("\n"))
            diagnosis.context.append(Text(f"Its last output:{tail}", f"最后的输出：{tail}"))
    return diagnosis


def _ending(outcome: Outcome, steps: int, timeout: float) -> Text | None:
    if outcome.ending == "crash":
        how = _how(outcome.status)
        return Text(
            f"The script crashed ({how}) after {steps} optimizer step(s).",
            f"脚本在 {steps} 个优化器步之后崩溃（{how.zh}）。",
        )
    if outcome.ending == "refused":
        return Text(
            f"The script ended after {steps} optimizer step(s), as it could not go on without what "
            "the doctor stopped. Switch that off to have more examined.",
            f"脚本离不开被 doctor 拦下的操作，在 {steps} 个优化器步之后结束。"
            "关闭该操作即可检查更多内容。",
        )
    if outcome.ending == "disk":
        return Text(
            f"The script was stopped after {steps} optimizer step(s), as its files were filling "
            f"{tempfile.gettempdir()}. Set TMPDIR to a larger disk.",
            f"脚本写出的文件即将占满 {tempfile.gettempdir()}，已在 {steps} 个优化器步之后停止。"
            "请把 TMPDIR 设到更大的磁盘。",
        )
    if outcome.ending == "timeout":
        seen = f"Only {steps} optimizer step(s) ran" if steps else "No optimizer stepped"
        seen_zh = f"只运行了 {steps} 个优化器步" if steps else "没有任何优化器执行 step"
        return Text(
            f"{seen} within the time limit of {timeout:g} s. For a slow script, raise --timeout.",
            f"在 {timeout:g} 秒的时限内{seen_zh}。如果脚本较慢，请调大 --timeout。",
        )
    if steps:
        return None
    return Text(
        "No optimizer stepped before the script ended or was stopped. Check that these arguments "
        "make it train, and that its loop calls the `step()` of a torch.optim.Optimizer.",
        "直到脚本结束或被停止，没有任何优化器执行 step。请确认这些参数会启动训练，"
        "且循环中调用了 torch.optim.Optimizer 的 `step()`。",
    )


def _how(status: int | None) -> Text:
    if status is None:
        return Text("an uncaught exception", "未捕获的异常")
    if status < 0:
        name = signal.strsignal(-status)
        return Text(f"signal {-status}, {name}", f"信号 {-status}，{name}")
    return Text(f"exit status {status}", f"退出码 {status}")


def _crash(outcome: Outcome, steps: int, has_stops: bool) -> Finding:
    lines = outcome.tail.split("\n")
    error = next((line for line in lines[::-1] if "Error: " in line), lines[-1]).strip()
    how = _how(outcome.status)
    fix = Text(
        "Mend the error in the output above, and run the doctor again.",
        "先修复上面输出中的错误，再重新运行 doctor。",
    )
    if has_stops:
        fix = Text(
            f"{fix} If the script needs the result of something that the doctor stopped, the crash "
            "is the doctor's own: do that beforehand, or switch it off.",
            f"{fix.zh}如果脚本需要被 doctor 拦下的操作的结果，这次崩溃就来自 doctor："
            "请事先完成该操作，或关闭它。",
        )
    elif "Permission denied" in outcome.tail:
        fix = Text(
            f"{fix} The refusal may be the doctor's own: it lets no native code or other program "
            "write to your files. If so, prepare those files first, or switch that writing off.",
            f"{fix.zh}这次拒绝也可能来自 doctor：它不允许原生代码或其他程序写入你的文件。"
            "若是如此，请先准备好这些文件，或关闭这项写入。",
        )
    return Finding(
        "crash",
        "error",
        Text(
            f"The script crashed after {steps} optimizer step(s): {error or how}",
            f"脚本在 {steps} 个优化器步之后崩溃：{error or how.zh}",
        ),
        fix,
        {"status": outcome.status, "steps": steps, "output": outcome.tail},
    )

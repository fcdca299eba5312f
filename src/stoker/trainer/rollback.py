"""Rollback: restoring a healthy checkpoint, and going on from there with other data."""

import itertools

from stoker import console, files
from stoker.checkpoint.checkpoints import Checkpoint, Checkpoints
from stoker.console import Text, tr
from stoker.errors import GuardError
from stoker.monitor.guard import RECENT_STEPS
from stoker.monitor.writers import RunLog
from stoker.trainer.state import RunState

# A failure this many steps after the last counts as new, and resets the retry count.
STEPS_TO_FORGIVE = 100
PASS_OVER_GROWTH = 4


def roll_back(state: RunState, reason: Text, log: RunLog) -> None:
    settings, saver, step = state.settings.monitor, state.saver, state.step
    saver.wait()
    troubles = state.troubles if step <= max(state.troubles, default=0) + STEPS_TO_FORGIVE else []
    if len(troubles) >= settings.max_rollbacks:
        log.event(step, "give_up", explanation=reason, attempts=len(troubles))
        saver.world.fail(GuardError(_explanation(state, reason, len(troubles))))

    # Only a good step after a checkpoint shows that its weights were sound.
    last_good_step = step - (state.guard.skips or RECENT_STEPS)
    failed_again = step <= max(troubles, default=0)
    # Once going back has failed, a few good steps prove nothing: the damage was slow to show.
    trusted_before = (
        troubles[0] - settings.max_skips - RECENT_STEPS if failed_again else last_good_step
    )
    target = saver.world.from_leader(
        lambda: (
            None
            if _only_the_start_is_sound(state, trusted_before)
            else _choose(saver.checkpoints, last_good_step, further_back=failed_again)
        )
    )
    # The bad data may continue, so skip further ahead on each retry.
    cursor = state.batches.cursor + settings.max_skips * PASS_OVER_GROWTH ** len(troubles)
    first_loss = state.validation.first_loss
    passed_over = cursor - (target.state()["data"]["cursor"] if target else 0)
    state.restore(target, cursor)
    state.validation.first_loss = first_loss
    state.troubles = [*troubles, step]

    # Persist the rollback, so that resuming after a crash does not replay the bad data.
    saver.world.from_leader(lambda: _abandon_after(state, target))
    log.rewind(state.step)
    if target is None:
        state.save(log, None, {"healthy": True}, in_background=False)
    details = {"to_step": state.step, "batches_passed_over": passed_over}
    log.event(step, "rollback", explanation=reason, attempt=len(state.troubles), **details)
    console.note(
        tr(
            f"At step {step:,}, {reason}. Going back to step {state.step:,} and passing over "
            f"{passed_over:,} batches (try {len(state.troubles)} of {settings.max_rollbacks}).",
            f"第 {step:,} 步：{reason.zh}。回滚到第 {state.step:,} 步，并跳过 {passed_over:,} "
            f"个 batch（第 {len(state.troubles)} 次尝试，最多 {settings.max_rollbacks} 次）。",
        )
    )


def _only_the_start_is_sound(state: RunState, trusted_before: int) -> bool:
    """Late in a run, where earlier checkpoints were pruned, starting over would cost too much."""
    healthy = (each.step for each in state.saver.checkpoints.all() if each.is_healthy())
    return trusted_before <= next(healthy, 0) <= state.settings.checkpoint.every


def _choose(checkpoints: Checkpoints, last_good_step: int, further_back: bool) -> Checkpoint | None:
    """The newest healthy one that is old enough, or else the oldest healthy one."""
    healthy = [checkpoint for checkpoint in checkpoints.all() if checkpoint.is_healthy()]
    old_enough = [checkpoint for checkpoint in healthy if checkpoint.step < last_good_step]
    by_preference = itertools.chain(old_enough[::-1][further_back:], healthy)
    return next((checkpoint for checkpoint in by_preference if not checkpoint.damage()), None)


def _abandon_after(state: RunState, target: Checkpoint | None) -> None:
    if target is not None:
        target.amend(state.values())
    for checkpoint in reversed(state.saver.checkpoints.all()):
        if checkpoint.step > state.step:
            files.remove_folder(checkpoint.path)


def _explanation(state: RunState, reason: str, tries: int) -> str:
    scaler, scale = state.loss_scaler, ""
    if scaler.enabled and scaler.value > 1 and not scaler.overflow_is_expected:
        scale = (
            f"  the fp16 loss scale cannot fall below {scaler.value:g}: lower loss_scale.minimum\n"
        )
    if state.guard.batches_an_epoch <= 1:
        return (
            f"The run stops at step {state.step:,}: {reason}. Each step trains on all the data, so "
            f"going back {tries} time(s) found no other batch and led to the same place. Its "
            f"checkpoints are whole.\n{scale}Try an optim.lr under {state.settings.optim.lr:g}, "
            "or a smaller train.batch_size. events.jsonl names the rows of each skipped step."
        )
    return (
        f"The run stops at step {state.step:,}: {reason}, and it has already gone back {tries} "
        "time(s) and tried other data. Its checkpoints are whole, and events.jsonl lists each step "
        "that was refused. The likely causes, in order:\n"
        f"{scale}"
        f"  the rate is too high: try an optim.lr under {state.settings.optim.lr:g},"
        " or a longer schedule.warmup\n"
        "  much of the data is damaged: read the documents that the skip events name\n"
        "  a device is faulty: resume on others, with a higher --monitor.max_rollbacks"
    )

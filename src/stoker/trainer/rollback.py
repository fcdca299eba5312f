"""Rollback: restoring a healthy checkpoint, and going on from there with other data."""

from stoker import console, files
from stoker.errors import GuardError
from stoker.i18n import Message, tr
from stoker.monitor.guard import RECENT_STEPS
from stoker.runs.checkpoints import Checkpoint
from stoker.runs.log_writer import RunLog
from stoker.trainer.state import TrainState

# A failure this many steps after the last one counts as new, and resets the retry count.
RETRY_RESET_STEPS = 100
SKIP_AHEAD_GROWTH = 4  # The bad data may go on, so each retry skips this many times more of it.


def roll_back(state: TrainState, reason: Message, log: RunLog) -> None:
    """Restores an earlier checkpoint and skips ahead in the data, or gives up."""
    settings, step = state.settings.monitor, state.step
    state.saver.wait()
    is_retry = step <= max(state.rollback_steps, default=0) + RETRY_RESET_STEPS
    earlier_failures = state.rollback_steps if is_retry else []
    retries = len(earlier_failures)
    if retries >= settings.max_rollbacks:
        log.event(step, "give_up", explanation=reason, attempts=retries)
        state.world.fail(_giving_up(state, reason, retries))

    target = state.world.run_on_rank0(lambda: _choose_checkpoint(state, earlier_failures))
    cursor = state.batches.cursor + settings.max_skips * SKIP_AHEAD_GROWTH**retries
    skipped_batches = cursor - (target.data_cursor() if target else 0)
    first_loss = state.validation.first_loss
    state.restore(target, cursor)
    state.validation.first_loss = first_loss
    state.rollback_steps = [*earlier_failures, step]

    # Persist the rollback, so that resuming after a crash does not replay the bad data.
    state.world.run_on_rank0(lambda: _discard_later_checkpoints(state, target))
    log.rewind(state.step)
    if target is None:
        state.save(log, None, {"healthy": True}, in_background=False)
    details = {"to_step": state.step, "batches_passed_over": skipped_batches}
    log.event(step, "rollback", explanation=reason, attempt=retries + 1, **details)
    console.note(
        tr(
            "At step {step:,}, {reason}. Going back to step {to_step:,} and skipping {batches:,} "
            "batches (try {number} of {limit}).",
            step=step,
            reason=reason,
            to_step=state.step,
            batches=skipped_batches,
            number=retries + 1,
            limit=settings.max_rollbacks,
        )
    )


def _choose_checkpoint(state: TrainState, earlier_failures: list[int]) -> Checkpoint | None:
    """The newest healthy checkpoint that is old enough, or else the oldest. None means step 0."""
    healthy = [saved for saved in state.saver.checkpoints.all() if saved.is_healthy()]
    # Only a good step after a checkpoint shows that its weights were sound.
    trusted_before = last_good_step = state.step - (state.guard.skips or RECENT_STEPS)
    failed_again = state.step <= max(earlier_failures, default=0)
    if failed_again:  # The retry got no further, so the restored weights may be damaged too.
        trusted_before = earlier_failures[0] - state.settings.monitor.max_skips - RECENT_STEPS

    # Starting over pays only early in a run, before the first checkpoint has been pruned.
    oldest_step = healthy[0].step if healthy else 0
    if trusted_before <= oldest_step <= state.settings.checkpoint.every:
        return None
    newest_first = [saved for saved in reversed(healthy) if saved.step < last_good_step]
    candidates = (newest_first[1:] if failed_again else newest_first) + healthy
    return next((checkpoint for checkpoint in candidates if not checkpoint.find_damage()), None)


def _discard_later_checkpoints(state: TrainState, target: Checkpoint | None) -> None:
    if target is not None:
        target.update_state(state.values())
    for checkpoint in reversed(state.saver.checkpoints.all()):
        if checkpoint.step > state.step:
            files.remove_folder(checkpoint.path)


def _giving_up(state: TrainState, reason: Message, retries: int) -> GuardError:
    scaler, scale = state.loss_scaler, Message()
    if scaler.enabled and scaler.value > 1 and not scaler.overflow_is_expected:
        scale = Message(
            "  the fp16 loss scale cannot fall below {scale:g}: lower loss_scale.minimum\n",
            scale=scaler.value,
        )
    values = {
        "step": state.step,
        "reason": reason,
        "retries": retries,
        "scale": scale,
        "lr": state.settings.optim.lr,
    }
    if state.guard.batches_per_epoch <= 1:
        return GuardError(
            "The run stops at step {step:,}: {reason}. Each step trains on all the data, so going "
            "back {retries} time(s) found no other batch and led to the same place. Its "
            "checkpoints are intact.\n"
            "{scale}Try an optim.lr under {lr:g}, or a smaller train.batch_size. events.jsonl "
            "names the rows of each skipped step.",
            **values,
        )
    return GuardError(
        "The run stops at step {step:,}: {reason}, and it has already gone back {retries} time(s) "
        "and tried other data. Its checkpoints are intact, and events.jsonl lists each step that "
        "was skipped. The likely causes, in order:\n"
        "{scale}  the learning rate is too high: try an optim.lr under {lr:g}, or a longer "
        "schedule.warmup\n"
        "  much of the data is damaged: read the documents that the skip events name\n"
        "  a device is faulty: resume on others, with a higher --monitor.max_rollbacks",
        **values,
    )

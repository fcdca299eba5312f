"""The rules for a live run. Each is a small, pure function from the record to findings."""

import contextlib

from stoker.doctor.findings import Diagnosis
from stoker.doctor.observe.record import Record
from stoker.doctor.rules.live import (
    attention,
    data,
    evaluation,
    gradients,
    learning_rate,
    loss,
    masks,
    numerics,
    positions,
    preference,
    resume,
    schedule,
    settings,
    signal,
    summary,
    tokens,
    weighting,
    weights,
)
from stoker.doctor.rules.live.run import Run
from stoker.i18n import Message

# Where to send the user if a finding has no place of its own: the first of these that was seen.
DATA = ("batch", "loader", "forward")
TARGETS = ("targets", "loss", "forward")
LOSS = ("loss", "forward")
MODEL = ("model", "forward")
OPTIMIZER = ("optimizer", "step")
SCHEDULE = ("scheduler", "optimizer", "step")

# Causes stand before their symptoms.
RULES = {
    "broken-rows": (data.broken_rows, DATA),
    "token-range": (tokens.token_range, DATA),
    "no-targets": (loss.no_targets, DATA),
    "preference-pairs": (preference.preference_pairs, DATA),
    "reference-model": (preference.reference_model, MODEL),
    "no-gradient": (gradients.no_gradient, ("backward", "step")),
    "initial-loss": (numerics.initial_loss, MODEL),
    "lost-updates": (numerics.lost_updates, ("cast", *MODEL)),
    "position-table": (positions.position_table, MODEL),
    "non-finite": (numerics.non_finite, LOSS),
    "wrong-loss": (loss.wrong_loss, LOSS),
    "advantages": (weighting.advantages, ("backward",)),
    "label-shift": (loss.label_shift, TARGETS),
    "visible-targets": (masks.visible_targets, DATA),
    "causal-leak": (attention.causal_leak, MODEL),
    "document-leak": (attention.document_leak, MODEL),
    "padding-mask": (attention.padding_mask, ("forward",)),
    "residual-path": (signal.residual_path, MODEL),
    "attention": (signal.attention, MODEL),
    "inert-layer": (signal.inert_layer, MODEL),
    "loss-mask": (masks.loss_mask, TARGETS),
    "padding-in-loss": (loss.padding_in_loss, TARGETS),
    "eos-untrained": (tokens.eos_untrained, ("targets", *DATA)),
    "special-tokens": (tokens.special_tokens, DATA),
    "untied-weights": (weights.untied_weights, MODEL),
    "replica-drift": (weights.replica_drift, ("forward",)),
    "stale-gradients": (gradients.stale_gradients, ("zero_grad", "step")),
    "gradient-sum": (gradients.gradient_sum, ("step",)),
    "router": (weights.router, MODEL),
    "untrained-parameters": (weights.untrained_parameters, OPTIMIZER),
    "resume": (resume.resume, ("load", *OPTIMIZER)),
    "ignored-setting": (settings.ignored_setting, OPTIMIZER),
    "schedule": (schedule.schedule, SCHEDULE),
    "learning-rate": (learning_rate.learning_rate, OPTIMIZER),
    "loss-precision": (loss.loss_precision, LOSS),
    "accumulation": (weighting.accumulation, LOSS),
    "eval-mode": (weights.eval_mode, ("forward",)),
    "evaluation": (evaluation.evaluation, MODEL),
    "unsaved-weights": (evaluation.unsaved_weights, ("save",)),
    "duplicate-data": (data.duplicate_data, DATA),
    "unshuffled-data": (data.unshuffled_data, ("loader", *DATA)),
    "truncation": (data.truncation, DATA),
    "padding-waste": (data.padding_waste, DATA),
    "small-batch": (data.small_batch, ("loader", *DATA)),
}
CHECKS = {code: check for code, (check, _) in RULES.items()}
# Without these, "no error" says little.
IMPORTANT = {
    "no-gradient",
    "wrong-loss",
    "label-shift",
    "causal-leak",
    "untrained-parameters",
    "learning-rate",
}


def judge(record: Record) -> Diagnosis:
    run = Run(record)
    if not run.passes and not record.steps and not record.bad_id and not record.saves_untrained:
        unseen = Message("No forward pass from token ids through an embedding was seen.")
        return Diagnosis(context=[unseen])
    diagnosis = Diagnosis.of(CHECKS, run, IMPORTANT)
    for finding in diagnosis.findings:
        finding.where = finding.where or run.places.first_of(*RULES[finding.code][1], "backward")
    for describe in summary.PARTS:
        diagnosis.add_context(lambda: describe(run))  # noqa: B023
    with contextlib.suppress(Exception):  # The checks have already reported such a failure.
        diagnosis.task = run.task
    return diagnosis

"""Evaluation measures the model, and what was trained is saved."""

from collections.abc import Iterator

from stoker.doctor.findings import Finding, Severity, Skipped
from stoker.doctor.observe.record import Evaluation
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.numerics import failed_load
from stoker.doctor.rules.live.run import SUPERVISED, Run, first_names
from stoker.i18n import Message


def evaluation(run: Run) -> Iterator[Finding]:
    replays, seen = run.record.replays, run.record.evaluation
    if place := run.record.right_padded_prompts:
        message = Message(
            "Prompts are padded on the right when the model generates, so the shorter ones are "
            "continued from their padding."
        )
        fix = Message("Pad on the left to generate: tokenizer.padding_side = 'left'.")
        yield Finding("evaluation", "warning", message, fix, {"padding_side": "right"}, place)
    if replays and (effect := replays.random_in_eval_mode or 0) > max(
        limits.RANDOM, 10 * replays.noise
    ):
        message = Message(
            "In eval mode, two calls on the same batch differ by {effect:.2g} of their size. "
            "Dropout or noise stays on, so the model is measured and served worse than it is.",
            effect=effect,
        )
        fix = Message(
            "Pass training=self.training to F.dropout, and dropout_p=0 to "
            "scaled_dot_product_attention outside training."
        )
        place = replays.places.get("random")
        yield Finding("evaluation", "warning", message, fix, {"effect": effect}, place)
    elif seen is None:
        raise Skipped("no evaluation was seen")
    # A policy or a preference run also calls its model without a gradient in order to train it.
    elif run.task not in SUPERVISED:
        raise Skipped("its evaluation cannot be told from the calls that it trains with")
    else:
        for message, fix, evidence, severity in _faults_of(run, seen):
            yield Finding("evaluation", severity, message, fix, evidence, seen.place)


def _faults_of(run: Run, seen: Evaluation) -> Iterator[tuple[Message, Message, dict, Severity]]:
    call_eval = Message("Call model.eval() before evaluating, and model.train() after.")
    if seen.changed_buffers and not seen.in_eval_mode:
        message = Message(
            "Evaluating changes the model's buffers ({names}), so the validation data leaks into "
            "it.",
            names=first_names(seen.changed_buffers),
        )
        yield message, call_eval, {"buffers": seen.changed_buffers[:100]}, "warning"
    elif (seen.randomness or 0) > limits.RANDOM and not seen.in_eval_mode:
        message = Message(
            "The model is evaluated in training mode, and two calls on the same batch differ by "
            "{effect:.2g} of their size. The result is noisy, and worse than the model is.",
            effect=seen.randomness,
        )
        yield message, call_eval, {"effect": seen.randomness}, "warning"
    if run.task == "causal" and seen.shift not in (None, 1) and run.shift == 1:
        message = Message(
            "In evaluation the targets are the token {shift} ahead of their position, and in "
            "training 1. Its loss does not measure what the model learns.",
            shift=seen.shift,
        )
        fix = Message("Use one function for the loss of training and of evaluation.")
        yield message, fix, {"shift": seen.shift}, "warning"
    trains_on_padding = any(row.targets.count(run.pad or 0) > 2 for row in run.rows)
    if (
        (seen.padding_share or 0) > limits.EVALUATED_PADDING
        and run.has_logits
        and not trains_on_padding
    ):
        message = Message(
            "{share:.0%} of the evaluation's targets are padding, which training leaves out. Its "
            "loss does not measure what the model learns.",
            share=seen.padding_share,
        )
        fix = Message("Use one function for the loss of training and of evaluation.")
        yield message, fix, {"padding": seen.padding_share}, "warning"
    evaluated, trained = seen.familiarity or (1, 1)
    if evaluated < limits.UNFAMILIAR * trained and run.task != "masked":
        message = Message(
            "{evaluated:.0%} of the evaluated pairs of neighbouring tokens also occur in training, "
            "against {trained:.0%} in other training rows. The two sets are encoded differently, "
            "or are different kinds of text.",
            evaluated=evaluated,
            trained=trained,
        )
        fix = Message(
            "Use one vocabulary and one format for both. Ignore this if they differ on purpose."
        )
        yield message, fix, {"familiarity": [evaluated, trained]}, "warning"
    if (seen.trained_batches or 0) >= limits.LEAKY_BATCHES:
        message = Message(
            "{share:.0%} of the evaluated rows are also trained on. Their loss falls whether the "
            "model learns or memorises.",
            share=seen.trained_rows,
        )
        fix = Message(
            "Split by document, before any copying or windowing, and evaluate the held-out part. "
            "Ignore this if you measure the training loss on purpose."
        )
        # One last look at some training rows is common, and no validation.
        is_validation = seen.in_eval_mode and seen.batches > 1
        yield message, fix, {"share": seen.trained_rows}, "warning" if is_validation else "note"


def unsaved_weights(run: Run) -> Iterator[Finding]:
    save = run.record.save
    if place := run.record.aliased_state:
        message = Message(
            "A state_dict() is kept while training goes on, and is saved or loaded later. It is no "
            "copy, so by then it holds the latest weights."
        )
        fix = Message("Keep copy.deepcopy(model.state_dict()).")
        yield Finding("unsaved-weights", "warning", message, fix, {"aliased": True}, place)
    for load in (load for load in run.record.failed_loads if load.step):
        yield failed_load("unsaved-weights", load)
        return
    if run.record.ranks > 1 or run.record.is_sharded:
        raise Skipped("a save is checked only in a run of one process")
    if save is None or not save.is_complete:
        raise Skipped("no whole save was seen")
    if save.missing:
        message = Message(
            "Training changes {count} tensor(s) that the save after step {step:,} does not hold: "
            "{names}. The model that is loaded from it is not the one that was trained.",
            count=len(save.missing),
            step=save.step,
            names=first_names(save.missing),
        )
        fix = Message(
            "Save every parameter that has requires_grad (PEFT: modules_to_save), or freeze these."
        )
        # A script may keep only a part on purpose, such as an encoder without its head.
        severity: Severity = "error" if save.were_asked_for else "warning"
        yield Finding("unsaved-weights", severity, message, fix, {"tensors": save.missing[:100]})
    elif save.stale:
        message = Message(
            "The save after step {step:,} holds {count} tensor(s) as they were before training: "
            "{names}.",
            count=len(save.stale),
            step=save.step,
            names=first_names(save.stale),
        )
        fix = Message("Save the model that the optimizer trains, and not an earlier copy of it.")
        # A script that keeps its best weights sees no better accuracy in made-up outputs.
        seen = run.record.evaluation
        may_be_best = seen and not seen.has_loss and not save.follows_state_dict
        severity = "note" if may_be_best else "warning"
        yield Finding("unsaved-weights", severity, message, fix, {"tensors": save.stale[:100]})
    elif save.wrapped_key:
        message = Message(
            "The save names its tensors after a wrapper, as in {key}. The bare model does not "
            "know those names, so a lenient load leaves its weights at random.",
            key=save.wrapped_key,
        )
        fix = Message("Save the model inside the wrapper: model.module, or model._orig_mod.")
        # A script's own loader may expect them. from_pretrained does not.
        severity = "warning" if save.is_safetensors else "note"
        yield Finding("unsaved-weights", severity, message, fix, {"key": save.wrapped_key})

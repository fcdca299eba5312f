"""A loss that starts too high, or stays too high."""

from collections.abc import Iterator

import numpy as np

from stoker.doctor.findings import Finding, Severity, Skipped
from stoker.doctor.rules.logs import measures
from stoker.doctor.rules.logs.measures import MAX_UNIFORM_LOSS, causes
from stoker.i18n import Message
from stoker.runs.logs.curves import Curves, Series

# Wide models at the usual N(0, 0.02) start up to 2.5 above ln(vocabulary).
SUSPECT_EXCESS, WRONG_EXCESS = 3.0, 6.0
MIN_STEPS, STEPS_TO_PASS_UNIGRAM, MAX_EXCUSED_WARMUP = 100, 500, 1000
# A fraction of the uniform loss. The unigram entropy of real text is seldom lower.
UNIGRAM_FRACTION = 0.6
FAR_ABOVE_UNIGRAM = 10.0

_BAD_START = causes(
    Message("the head is tied to an embedding left at N(0, 1): initialise it with std 0.02"),
    Message("the weights were loaded wrongly, or belong to another tokenizer"),
    Message("the logged loss is a sum over tokens or micro-batches, not a mean"),
    then=Message("`stoker doctor SCRIPT.py ARGS` names the tensor."),
)
_NO_LEARNING = causes(
    Message("updates are lost: the learning rate is too low, or the weights are stored in 16 bits"),
    Message("parameters are frozen, or are in no optimizer"),
    Message("the initialisation, the labels or the loss is wrong, as with a softmax applied twice"),
    then=measures.TELL_APART,
)
_NO_CONTEXT = causes(
    Message("the learning rate is too high or the warm-up too short, and attention has collapsed"),
    Message("the labels do not line up with the inputs"),
    Message("the blocks do not train, or their mask or positions are broken"),
    then=measures.TELL_APART,
)


def initial_loss(curves: Curves) -> Iterator[Finding]:
    loss = measures.training_loss(curves, at_least=1)
    if not measures.shows_start(curves):
        raise Skipped("the log begins in the middle of the run")
    first, step = float(loss.values[0]), int(loss.steps[0])
    uniform = curves.baselines.get("uniform_loss")
    excess = first - (uniform or MAX_UNIFORM_LOSS)
    if excess > SUSPECT_EXCESS:
        message = Message(
            "The first loss is {loss:.2f}, at step {step:,}, and {baseline}. The model starts out "
            "confidently wrong, and spends its steps undoing that.",
            loss=first,
            step=step,
            baseline=_uniform(uniform),
        )
        severity: Severity = "error" if excess > WRONG_EXCESS else "warning"
        evidence = {"step": step, "loss": first, "uniform_loss": uniform}
        yield Finding("initial-loss", severity, message, _BAD_START, evidence)


def _uniform(uniform: float | None) -> Message:
    if uniform:
        return Message("uniform guessing gives {loss:.2f}", loss=uniform)
    return Message(
        "uniform guessing gives at most {loss:.1f} with any usual vocabulary", loss=MAX_UNIFORM_LOSS
    )


def plateau(curves: Curves) -> Iterator[Finding]:
    loss = measures.training_loss(curves, at_least=2)
    # Even a few points show a loss that is no better than guessing.
    is_sparse = len(loss) < measures.MIN_POINTS
    if _span(loss) < 0.9 * MIN_STEPS or (is_sparse and not _at_guessing(curves, loss)):
        raise Skipped("the run is too short to tell")
    if (not is_sparse and measures.lasting_rise(curves)) or _is_warming_up(curves):
        return
    if finding := _at_guessing(curves, loss) or _unmoved(curves, loss) or _at_unigram(curves, loss):
        finding.evidence |= {
            "first_loss": float(loss.values[0]),
            "loss": measures.end_level(loss.values),
            "step": int(loss.steps[-1]),
            **curves.baselines,
        }
        yield finding


def _span(loss: Series) -> int:
    return int(loss.steps[-1] - loss.steps[0])


def _is_warming_up(curves: Curves) -> bool:
    lr = measures.finite(curves, "lr")
    if len(lr) < 2 or lr.steps[-1] > MAX_EXCUSED_WARMUP:
        return False
    return bool(lr.values[-1] > lr.values[: -max(len(lr) // 10, 1)].max())


def _at_guessing(curves: Curves, loss: Series) -> Finding | None:
    uniform, end = curves.baselines.get("uniform_loss"), measures.end_level(loss.values)
    end = min(end, float(loss.values[-1]))
    if end < 0.99 * (uniform or MAX_UNIFORM_LOSS):
        return None
    message = Message(
        "After {step:,} steps the loss is {loss:.2f}, and {baseline}. A healthy run passes that "
        "within its first tens of steps: this model predicts nothing yet.",
        step=loss.steps[-1],
        loss=end,
        baseline=_uniform(uniform),
    )
    return Finding("plateau", "error", message, _NO_LEARNING)


def _unmoved(curves: Curves, loss: Series) -> Finding | None:
    values, val = loss.values, measures.finite(curves, "val_loss").values
    if before := curves.baselines.get("val_loss_before_tuning"):
        val = np.append(before, val)
    level, (drop, noise) = float(np.median(values)), measures.fall(values)
    # So much noise could hide a healthy gain.
    if measures.has_fallen(values) or drop + noise > 0.12 * level:
        return None
    if not measures.shows_start(curves) or (len(val) > 1 and val[1:].min() < 0.995 * val[0]):
        return None
    severity: Severity = "warning"
    if level > UNIGRAM_FRACTION * curves.baselines.get("uniform_loss", MAX_UNIFORM_LOSS):
        severity = "error"
    elif loss.steps[0] > 20 or drop > noise / 3:
        severity = "note"  # It may have gained before its first entry, or be gaining slowly.
    message = Message(
        "The loss has stayed near {level:.2f} from step {first_step:,} to {last_step:,}: it "
        "changed by {change:+.3f}, and noise explains ±{noise:.3f}. Unless the model already knew "
        "this data, it is not learning.",
        level=level,
        first_step=loss.steps[0],
        last_step=loss.steps[-1],
        change=-drop,
        noise=noise,
    )
    return Finding("plateau", severity, message, _NO_LEARNING)


def _at_unigram(curves: Curves, loss: Series) -> Finding | None:
    if "val_loss_before_tuning" in curves.baselines and "unigram_entropy" not in curves.baselines:
        return None  # The unigram entropy is no baseline for fine-tuning on answers.
    late, end = loss.values[len(loss) // 2 :], measures.end_level(loss.values)
    is_falling = measures.fall(late)[0] > 0.01 * end and end < FAR_ABOVE_UNIGRAM
    if _span(loss) < 0.9 * STEPS_TO_PASS_UNIGRAM or is_falling:
        return None
    unigram = curves.baselines.get("unigram_entropy")
    uniform = curves.baselines.get("uniform_loss", 10.8)  # ln(50,000), as for GPT-2
    if end < (0.98 * unigram if unigram else UNIGRAM_FRACTION * uniform):
        return None
    message = Message(
        "After {step:,} steps the loss is still {loss:.2f}, and token frequencies alone give "
        "{baseline}. A model that uses context passes that within a few hundred steps.",
        step=loss.steps[-1],
        loss=end,
        baseline=f"{unigram:.2f}" if unigram else Message("about 6 to 8"),
    )
    return Finding("plateau", "error" if unigram else "warning", message, _NO_CONTEXT)

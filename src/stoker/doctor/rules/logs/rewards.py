"""Training on rewards: preference tuning (DPO) and reinforcement learning (GRPO)."""

from collections.abc import Iterator

import numpy as np

from stoker.doctor.findings import Finding, Severity, Skipped
from stoker.doctor.rules.logs import measures
from stoker.doctor.rules.logs.measures import Values, causes
from stoker.i18n import Message
from stoker.runs.logs.curves import Curves

MIN_STEPS, MIN_STEPS_FOR_TREND = 8, 20
MOSTLY_FLAT = 0.9  # the fraction of groups in which every answer has the same reward
COLLAPSED_ENTROPY, COLLAPSED_FRACTION = 0.15, 0.15  # in nats, and of the first entropy
SOLVED = 0.75  # of the way from the first reward to the highest that any answer got
NOTABLE_GROWTH, NOTABLE_TOKENS = 1.5, 5
NOTABLE_NATS, NOTABLE_NLL_RISE = 0.15, 0.15
_LR_TOO_HIGH = Message("the learning rate is too high: try a third of it")


def task_of(curves: Curves) -> str | None:
    """Returns "preference", "policy" or None, which are the names that live checks use too."""
    if "reward_margin" in curves.series:
        return "preference"
    return "policy" if curves.series.keys() >= {"reward", "reward_std"} else None


def _values(curves: Curves, tag: str, at_least: int) -> Values:
    if len(values := measures.finite(curves, tag).values) < at_least:
        raise Skipped("the run is too short to tell")
    return values


def _ends(values: Values) -> tuple[float, float, float]:
    """Returns the first and last level, and how much of their gap noise could explain."""
    count = max(len(values) // 10, 4)
    noise = float(np.diff(values).std()) / np.sqrt(2)
    first, last = float(values[:count].mean()), float(values[-count:].mean())
    return first, last, 3 * noise * np.sqrt(2 / count)


def _has_gained(curves: Curves) -> bool:
    first, last, noise = _ends(_values(curves, "reward", MIN_STEPS))
    return last - first > noise


def _is_solved(curves: Curves) -> bool:
    """Whether most answers now get the best reward. Equal rewards and low entropy are then fine."""
    rewards = _values(curves, "reward", MIN_STEPS)
    top = max(rewards.max(), measures.finite(curves, "reward_max").values.max(initial=-np.inf))
    first, last = float(rewards[0]), _ends(rewards)[1]
    return bool(top > first and last - first >= SOLVED * (top - first))


def no_reward_signal(curves: Curves) -> Iterator[Finding]:
    tag = "flat_groups" if "flat_groups" in curves.series else "reward_std"
    values = _values(curves, tag, MIN_STEPS)
    flat = values if tag == "flat_groups" else (values == 0).astype(float)
    share = float(flat[-max(len(flat) // 4, MIN_STEPS) :].mean())
    if share < MOSTLY_FLAT or _is_solved(curves) or _has_gained(curves):
        return
    reward = _ends(_values(curves, "reward", MIN_STEPS))[1]
    message = Message(
        "In {share:.0%} of the groups every answer gets the same reward, and the mean is "
        "{reward:.3g}. GRPO learns only from differences within a group, so these teach nothing.",
        share=share,
        reward=reward,
    )
    hard = Message(
        "the task is too hard or too easy: fine-tune on worked examples first, reward partial "
        "answers, or choose other prompts"
    )
    blind = Message("the reward cannot read the answers' format")
    cut = Message("the answers are truncated before they end: raise grpo.max_new_tokens")
    is_truncated = measures.finite(curves, "cut_answers").values[-MIN_STEPS:].sum() > MIN_STEPS / 2
    then = Message("Read the samples in the report.")
    fix = causes(*((cut, hard, blind) if is_truncated else (hard, blind)), then=then)
    severity: Severity = "error" if flat.min() == 1 else "warning"
    yield Finding("no-reward-signal", severity, message, fix, {"share": share, "reward": reward})


def entropy_collapse(curves: Curves) -> Iterator[Finding]:
    entropy = _values(curves, "entropy", MIN_STEPS_FOR_TREND)
    first, last = float(entropy[:3].mean()), _ends(entropy)[1]
    if last > min(COLLAPSED_ENTROPY, COLLAPSED_FRACTION * first) or _is_solved(curves):
        return
    rewards = _values(curves, "reward", MIN_STEPS_FOR_TREND)
    gain, noise = measures.fall(-rewards[len(rewards) // 2 :])
    if gain > max(noise, 0):
        return  # It is still improving.
    message = Message(
        "The entropy fell from {first:.2f} to {last:.2g} nats per token, and the reward has "
        "stopped at {reward:.3g}. The model now gives each prompt one answer, and tries no other.",
        first=first,
        last=last,
        reward=_ends(rewards)[1],
    )
    fix = causes(
        _LR_TOO_HIGH,
        Message("nothing keeps the answers varied: raise grpo.temperature, or add grpo.beta 0.04"),
        then=Message("Start again from before the fall."),
    )
    yield Finding("entropy-collapse", "warning", message, fix, {"first": first, "entropy": last})


def length_growth(curves: Curves) -> Iterator[Finding]:
    lengths = _values(curves, "completion_tokens", MIN_STEPS_FOR_TREND)
    first, last, noise = _ends(lengths)
    if last < max(NOTABLE_GROWTH * first, first + NOTABLE_TOKENS, first + noise):
        return
    rewards = _values(curves, "reward", MIN_STEPS_FOR_TREND)
    # Over the steps in which the length rose, and a few before them.
    onset = int(np.argmax(lengths > (3 * first + last) / 4))
    before, after, reward_noise = _ends(rewards[max(onset - 4, 0) :])
    cut = measures.finite(curves, "cut_answers").values
    truncated_share = _ends(cut)[1] if len(cut) > 1 else 0.0
    if after - before > reward_noise and truncated_share < 0.5:
        return  # Longer answers are better ones, and they still end.
    message = Message(
        "Answers grew from {first:.0f} to {last:.0f} tokens, and {truncated:.0%} are now "
        "truncated at the limit; the reward went from {before:.3g} to {after:.3g}. The model is "
        "learning not to stop.",
        first=first,
        last=last,
        truncated=truncated_share,
        before=before,
        after=after,
    )
    fix = causes(
        Message(
            "the reward favours long answers, or is the same for those that never end: penalise "
            "them"
        ),
        _LR_TOO_HIGH,
        then=Message("Read the best samples in the report."),
    )
    evidence = {"first": first, "tokens": last, "cut": truncated_share}
    yield Finding("length-growth", "warning", message, fix, evidence)


def falling_likelihood(curves: Curves) -> Iterator[Finding]:
    """Chosen answers usually get a little less likely, so only a large fall is reported."""
    first, last, noise = _ends(_values(curves, "chosen_nll", MIN_STEPS_FOR_TREND))
    if last - first < max(NOTABLE_NATS, NOTABLE_NLL_RISE * first, noise):
        return
    message = Message(
        "The chosen answers have become less likely: their cross-entropy rose from {first:.2f} to "
        "{last:.2f}. The margin can grow all the same, while the model's own text gets worse.",
        first=first,
        last=last,
    )
    fix = causes(
        _LR_TOO_HIGH,
        Message("nothing holds the chosen answers up: add dpo.sft_weight 0.2, or raise dpo.beta"),
        then=Message("Read the samples of the latest steps."),
    )
    yield Finding("falling-likelihood", "warning", message, fix, {"first": first, "nll": last})


def falling_reward(curves: Curves) -> Iterator[Finding]:
    rewards = _values(curves, "reward", MIN_STEPS_FOR_TREND)
    size = max(len(rewards) // 10, 4)
    levels = measures.blocks(rewards, size).mean(1)
    best, (_, last, noise) = float(levels.max()), _ends(rewards)
    if best - last <= max(2 * noise, (best - min(levels.min(), 0)) / 2):
        return
    step = int(measures.finite(curves, "reward").steps[(int(levels.argmax()) + 1) * size - 1])
    message = Message(
        "The reward was {best:.3g} around step {step:,}, and has fallen to {last:.3g}.",
        best=best,
        step=step,
        last=last,
    )
    then = Message("Go back to before step {step:,}.", step=step)
    kl = Message("nothing holds the model near its start: add grpo.beta 0.04")
    evidence = {"step": step, "best": best, "reward": last}
    yield Finding("divergence", "warning", message, causes(_LR_TOO_HIGH, kl, then=then), evidence)


def gave_up(curves: Curves) -> Iterator[Finding]:
    events = [event for event in curves.events if event.kind in ("start", "give_up")]
    if events and events[-1].kind == "give_up":
        step, why = events[-1].step, events[-1].details.get("explanation", "")
        message = Message("The run stopped after step {step:,}: {why}", step=step, why=why)
        fix = Message("Fix the cause, and the same command resumes.")
        yield Finding("crash", "error", message, fix, {"step": step})


def is_this_normal(curves: Curves) -> Message:
    """Describes the reward's progress, since the loss says little in these tasks."""
    is_policy = task_of(curves) == "policy"
    tag = "reward" if is_policy else "reward_accuracy"
    name = Message("reward") if is_policy else Message("reward accuracy")
    if not len(values := measures.finite(curves, tag).values):
        return Message("The log holds no {name} yet.", name=name)
    first, last = values[0], values[-1] if len(values) < MIN_STEPS else _ends(values)[1]
    trend = Message(
        "Its {name} went from {first:.3g} to {last:.3g}", name=name, first=first, last=last
    )
    if len(val := measures.finite(curves, f"val_{tag}").values):
        trend = Message(
            "{trend}, and is {value:.3g} on the validation set", trend=trend, value=val[-1]
        )
    if is_policy:
        return Message(
            "Is this run learning? {trend}. The loss of a policy stays near 0.", trend=trend
        )
    return Message("Is this run learning? {trend}. Chance gives 0.5.", trend=trend)

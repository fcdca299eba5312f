"""What the script really does, in a dozen measured lines. They show faults that no rule names."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median

from stoker.doctor.observe.record import DecodedRow, OptimizerFacts
from stoker.doctor.observe.rows import rises_for_ever
from stoker.doctor.rules.live.masks import turns_of
from stoker.doctor.rules.live.run import TASK_NAMES, Run
from stoker.doctor.rules.live.schedule import Curve
from stoker.i18n import Message

SHOWN_CHARACTERS = 160  # of each trained or untrained stretch of an example row
_REPEATS = re.compile(r"([<\[][^\s<>\[\]]+[>\]])(?: ?\1){3,}")  # shown as "<pad>×12"
_TRAILING_SPECIALS = re.compile(r"(?: ?[<\[][^\s<>\[\]]+[>\]])+$")
_ENDINGS = {
    "exit": Message("the script ended"),
    "time": Message("the time limit"),
    "steps": Message("the limit on steps"),
    "save": Message("the limit on the size of saves"),
    "stage": Message("another optimizer began, whose training was not examined"),
    "unguarded": Message("a library could have written or uploaded past the sandbox"),
    "outside": Message("the first use of the network or of a program"),
}


def _line(label: Message, *clauses: Message | str | None) -> Message:
    text = Message("; ").join(filter(None, clauses))
    return "  " + Message("{label}: {text}", label=label, text=text)


def _model(run: Run) -> Iterator[Message]:
    yield Message(
        "What your script really does, as measured in {steps} optimizer step(s):",
        steps=len(run.record.steps),
    )
    size = Message(
        "{model}, {size:,} parameters, {trained:,} of them trainable",
        model=run.record.model_name or "?",
        size=sum(param.size for param in run.parameters),
        trained=sum(param.size for param in run.parameters if param.trainable),
    )
    start = None
    if run.is_pretrained:
        start = Message("pretrained")
    elif run.has_logits and run.losses:
        start = Message("no better than a new model at the start")
    yield _line(Message("Model"), size, start, TASK_NAMES[run.task])
    # A classifier's loss need not be a cross-entropy. If it is, its gradient sums to 0.
    if run.losses and (run.has_logits or run.readings[0].imbalance < 0.01):
        first = Message(
            "the first batch has a cross-entropy of {loss:.2f}, and uniform guessing gives "
            "{uniform:.2f}",
            loss=run.losses[0],
            uniform=run.uniform_loss,
        )
        alone = Message("no other term") if run.is_plain_cross_entropy else None
        scale = run.readings[0].logit_scale
        scaled = (
            Message("the logits are multiplied by {scale:.3g}", scale=scale) if scale != 1 else None
        )
        yield _line(Message("Loss"), first, scaled, alone)


def _data(run: Run) -> Iterator[Message]:
    record, clauses = run.record, []
    if record.loader and record.loader.rows:
        clauses.append(Message("{rows:,} rows in the data set", rows=record.loader.rows))
    for change in record.dataset_changes[:3]:
        before, after = change.before, change.after
        clauses.append(Message("{before:,} rows became {after:,}", before=before, after=after))
    if run.fast_forward.rows and not record.time_major:
        rows, distinct = run.fast_forward.rows, run.fast_forward.distinct_rows
        text = Message(
            "the fast-forward saw {rows:,} rows, {distinct:,} of them distinct",
            distinct=distinct,
            rows=rows,
        )
        clauses.append(text)
    if clauses:
        yield _line(Message("Data"), *clauses)
    if not (record.is_described and run.rows and record.steps):
        return
    whole = [p for p in run.passes if p.step < len(record.steps)]
    count = sum(math.prod(p.shape) for p in whole) * record.ranks / len(record.steps)
    tokens, parts = Message("{count:,.0f} tokens", count=count), len(record.steps[-1].backwards)
    split = Message("{count} micro-batches", count=parts) if parts > 1 else None
    ranks = Message("{count} ranks", count=record.ranks) if record.ranks > 1 else None
    real = sum(len(row.real) for row in run.rows)
    padding = 1 - real / sum(len(row.tokens) for row in run.rows)
    padded = Message("{share:.0%} are padding", share=padding) if padding else None
    yield _line(Message("A step"), tokens, padded, split, ranks)
    if run.has_logits and run.readings:
        trained = sum(row.start <= at < row.end for row in run.rows for at in row.trained)
        overall = Message(
            "{share:.0%} of the tokens that are not padding", share=trained / max(real, 1)
        )
        yield _line(Message("Trained"), overall, *_by_role(run))


def _by_role(run: Run) -> Iterator[Message]:
    roles = {"user": Message("the user's turns"), "assistant": Message("the assistant's turns")}
    turns = [turn for row in run.record.decoded for turn in turns_of(run, _without_padding(row))]
    for role, name in roles.items():
        if flags := [flag for its_role, flags in turns if its_role == role for flag in flags]:
            yield Message("{share:.0%} of {role}", share=mean(flags), role=name)


def _without_padding(row: DecodedRow) -> DecodedRow:
    *parts, (is_trained, last) = row.parts
    return DecodedRow([*parts, (is_trained, _TRAILING_SPECIALS.sub("", last))], row.weight)


def _learning_rate(run: Run) -> Iterator[Message]:
    # The fast-forward's losses are made up, and so would be a learning rate that follows them.
    lrs = run.lrs if run.record.lr_follows_loss else run.fast_forward.lrs or run.lrs
    if not lrs:
        return
    if len(set(lrs)) == 1:
        course = Message("{lr:.3g} in all {count:,} steps seen", lr=lrs[0], count=len(lrs))
    else:
        course = Message(
            "{first:.3g} at step 1, at most {peak:.3g} at step {at:,}, {last:.3g} at step "
            "{count:,}",
            first=lrs[0],
            peak=max(lrs),
            at=lrs.index(max(lrs)) + 1,
            last=lrs[-1],
            count=len(lrs),
        )
    planned, plan, schedule = run.planned_steps, None, run.record.schedule
    if planned and planned > len(lrs):
        plan = Message("the run plans {steps:,} steps", steps=planned)
        if (
            schedule
            and not rises_for_ever(schedule.points)
            and len(run.steps) > 2
            and (curve := Curve(schedule.points)).peak > 0
        ):
            plan = Message(
                "{plan}, by when its scheduler gives about {share:.0%} of its peak of {peak:.3g}",
                plan=plan,
                share=curve.fraction_at(planned * run.ticks_per_step),
                peak=curve.peak,
            )
    yield _line(Message("Learning rate"), course, plan)


def _optimizers(run: Run) -> Iterator[Message]:
    for optimizer in run.record.optimizers:
        if optimizer.has_stepped:
            betas = {
                tuple(round(b, 4) for b in group.betas) for group in optimizer.groups if group.betas
            }
            shown = ", ".join(map(str, sorted(betas)))
            moments = Message("betas {betas}", betas=shown) if betas else None
            yield _line(Message("Optimizer"), optimizer.name, moments, *_decays(optimizer))
    steps = [step for step in run.steps if step.backwards]
    if not steps:
        return
    clip = next((clip for step in steps for clip in step.clips), None)
    if clip is None:
        how = Message("no call of clip_grad_norm_ was seen")
    elif clip.by_value:
        how = Message("each value to {limit:g}", limit=clip.limit)
    else:
        how = Message("to a norm of {limit:g}", limit=clip.limit)
    norm = median(step.gradient_norm for step in steps)
    size = Message("the optimizer gets a gradient of norm {norm:.3g}", norm=norm)
    yield _line(Message("Clipping"), how, size)


def _decays(optimizer: OptimizerFacts) -> Iterator[Message]:
    sizes: Counter[float] = Counter()
    for group in optimizer.groups:
        if group.weight_decay is not None:
            sizes[group.weight_decay] += group.size
    for decay, size in sizes.most_common(3):
        yield Message("weight decay {decay:g} on {size:,} parameters", decay=decay, size=size)


def _precision(run: Run) -> Iterator[Message]:
    record = run.record
    dtypes = {
        Message("trained weights"): {p.dtype for p in run.parameters if p.trainable},
        Message("frozen weights"): {p.dtype for p in run.parameters if not p.trainable},
        Message("layers' outputs"): {record.model.compute_dtype} if record.model else set(),
        Message("loss"): {call.dtype for call in record.loss_calls},
        Message("optimizer state"): {d for o in record.optimizers for d in o.state_dtypes},
    }
    parts = [part + " " + "/".join(sorted(names)) for part, names in dtypes.items() if names]
    if parts:
        yield _line(Message("Precision"), *parts)


def _rest_of_the_run(run: Run) -> Iterator[Message]:
    record, evaluation, save = run.record, run.record.evaluation, run.record.save
    unseen = Message("none was seen up to step {step:,}", step=record.steps_taken)
    clauses: list[Message | None] = [unseen]
    if evaluation:
        count = Message(
            "{rows:,} rows seen, the first after step {step:,}",
            rows=evaluation.rows,
            step=evaluation.first_step,
        )
        mode = Message("in eval mode") if evaluation.in_eval_mode else Message("in training mode")
        clauses = [count, mode]
        if evaluation.trained_rows is not None:
            clauses.append(
                Message("{share:.0%} are also trained on", share=evaluation.trained_rows)
            )
    yield _line(Message("Evaluation"), *clauses)
    clauses = [unseen]
    if save:
        held = Message(
            "after step {step:,}, with {count} of the {moved} tensors that training changed",
            step=save.step,
            count=save.moved - len(save.missing) - len(save.stale) - save.converted,
            moved=save.moved,
        )
        state = Message("with the optimizer's state") if save.has_optimizer else None
        other = (
            Message("the others may be merged, averaged or converted") if save.converted else None
        )
        clauses = [
            held,
            other,
            state if state or not save.is_complete else Message("no optimizer state"),
        ]
    if record.ranks == 1 and not record.is_sharded:
        yield _line(Message("First save"), *clauses)


def _time(run: Run) -> Iterator[Message]:
    steps = run.steps[1:]  # The first also holds the start-up.
    phases = {
        "data": Message("data and the rest of the loop"),
        "forward": Message("forward"),
        "backward": Message("backward"),
        "optimizer": Message("optimizer"),
    }
    seconds = [max(median(s.seconds.get(phase, 0) for s in steps), 0) for phase in phases if steps]
    if total := sum(seconds):
        shares = [
            Message("{phase} {share:.0%}", phase=name, share=part / total)
            for name, part in zip(phases.values(), seconds, strict=True)
        ]
        whole = Message("{time:,.0f} ms a step, uncompiled", time=1000 * total)
        yield _line(Message("Time"), whole, *shares)


def _examples(run: Run) -> Iterator[Message]:
    rows = run.record.decoded
    rows = [row for row in rows if any(is_trained for is_trained, _ in row.parts)] or rows
    is_signed = run.task in ("preference", "policy")
    up = next((row for row in rows if row.weight >= 0 or not is_signed), None)
    down = next((row for row in rows if row.weight < 0 and is_signed), None)
    if up is not None and "⟦" in (text := _marked(up.parts)):
        trained, scored = Message("A row, trained on ⟦this part⟧"), Message("A row, scored ⟦here⟧")
        yield _line(trained if run.has_logits else scored, text)
    elif up is not None:
        yield _line(Message("A row"), text)
    if down is not None:
        yield _line(Message("A row that is pushed down"), _marked(down.parts))


def _marked(parts: list[tuple[bool, str]]) -> str:
    shown: list[str] = []
    room = 4 * SHOWN_CHARACTERS
    for at, (is_trained, text) in enumerate(parts):
        if room < 0:
            return "".join(shown) + f"…[+{sum(len(rest) for _, rest in parts[at:]):,}]"
        text = _REPEATS.sub(lambda run: f"{run[1]}×{run[0].count(run[1])}", text)
        if (left_out := len(text) - SHOWN_CHARACTERS) > 20:
            half = SHOWN_CHARACTERS // 2
            text = f"{text[:half]}…[+{left_out:,}]…{text[-half:]}"
        shown.append((f"⟦{text}⟧" if is_trained else text).replace("\n", "\\n"))
        room -= len(text)
    return "".join(shown)


def _reach(run: Run) -> Iterator[Message]:
    if facts := run.record.fast_forward:
        ending = _ENDINGS.get(facts.ended) or Message(
            "an error, which may come from the doctor's stand-in for the model: {error}",
            error=facts.error or "?",
        )
        if facts.ended == "exit" and len(facts.lrs) < 0.9 * (run.planned_steps or 0):
            ending = Message("the script ended early, perhaps at the stand-in's made-up results")
        if facts.place and facts.ended not in ("exit", "time", "steps"):
            ending += f" ({Path(facts.place.file).name}:{facts.place.line})"
        yield Message(
            "Fast-forwarded to step {step:,}, until {ending}.",
            step=run.record.steps_taken,
            ending=ending,
        )
    for problem in run.record.problems:
        yield Message("One observation failed: {cause}", cause=problem.strip().splitlines()[-1])


PARTS = (
    *(_model, _data, _learning_rate, _optimizers, _precision),
    *(_rest_of_the_run, _time, _examples, _reach),
)

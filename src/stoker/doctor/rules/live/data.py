"""How the data is ordered and used."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator

from stoker.doctor.findings import Finding, Inapplicable, Severity, Skipped
from stoker.doctor.observe.record import Loader
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.masks import turns_of
from stoker.doctor.rules.live.run import KNOWN, Run, applies_to, first
from stoker.i18n import Message

# Python's print of a chat, or of a list of texts, at the start of a row or after a short heading.
_PRINTED = re.compile(r"""^.{0,60}?(\[\{'\w+': |\[['"].{2,}?['"], ['"])""", re.DOTALL)


@applies_to(*KNOWN)
def broken_rows(run: Run) -> Iterator[Finding]:
    """A census from the data set to the loss."""
    yield from first([_lost_rows(run), _malformed_rows(run), _too_little(run)])


def _lost_rows(run: Run) -> Iterator[Finding]:
    for change in run.record.dataset_changes:
        evidence = {"before": change.before, "after": change.after}
        is_row_a_batch = (size := change.batch_size) and change.after == -(-change.before // size)
        if is_row_a_batch and change.before >= 2 * change.after + 8:
            message = Message(
                "A batched map turned each batch of examples into one row, so {before:,} rows "
                "became {after:,}.",
                **evidence,
            )
            fix = Message(
                "With batched=True the function gets a list for each column. Return one row for "
                "each example, or map without batched."
            )
            yield Finding("broken-rows", "error", message, fix, evidence, change.place)
        elif not change.batch_size and change.after < (1 - limits.FILTERED_AWAY) * change.before:
            message = Message("A filter kept {after:,} of {before:,} rows.", **evidence)
            fix = Message("Check its condition, unless you mean to train on so few.")
            yield Finding("broken-rows", "note", message, fix, evidence, change.place)


def _malformed_rows(run: Run) -> Iterator[Finding]:
    rows = run.record.decoded
    texts = ["".join(text for _, text in row.parts) for row in rows]
    roles = [{role for role, _ in turns_of(run, row)} for row in rows]
    printed = sum(bool(_PRINTED.search(text)) for text in texts)
    unanswered = sum("user" in seen and "assistant" not in seen for seen in roles)
    if len(rows) >= 4 and printed > limits.MAJORITY * len(rows):
        message = Message(
            "{count} of {total} rows begin with a printed Python list, and not with text.",
            count=printed,
            total=len(rows),
        )
        fix = Message(
            "Format one example at a time, and render a chat with apply_chat_template, not str()."
        )
        yield Finding("broken-rows", "error", message, fix, {"share": printed / len(rows)})
    elif (
        unanswered > max(limits.MAJORITY * len(rows), 3) and run.has_logits and run.task == "causal"
    ):
        full = sum(row.end == len(row.tokens) for row in run.rows)
        if full > limits.MAJORITY * len(run.rows):
            message = Message(
                "{count} of {total} rows open a user's turn, and end before any answer's heading.",
                count=unanswered,
                total=len(rows),
            )
            fix = Message("Raise the length limit, or shorten the prompts and keep the answers.")
            yield Finding("broken-rows", "warning", message, fix, {"share": unanswered / len(rows)})
    elif len(run.rows) >= 16 and max(len(row.real) for row in run.rows) <= 3:
        message = Message(
            "None of {total} rows has more than three tokens, so there is no context to learn "
            "from.",
            total=len(run.rows),
        )
        fix = Message("Check which column is read, and that a text is not iterated by character.")
        yield Finding("broken-rows", "warning", message, fix, {"longest": 3})


def _too_little(run: Run) -> Iterator[Finding]:
    loader = run.record.loader
    labels = Counter(
        label for reading in run.readings if reading.classes > 1 for label in reading.pooled
    )
    if loader and loader.rows and loader.rows < limits.HANDFUL and run.task != "policy":
        message = Message("The data set has only {rows} rows.", rows=loader.rows)
        fix = Message("Unless this is a trial, check what is loaded, and how it is split.")
        yield Finding(
            "broken-rows", "warning", message, fix, {"rows": loader.rows}, run.places.loader
        )
    elif (
        labels.total() >= limits.MIN_LABELS
        and max(labels.values()) > limits.ONE_CLASS * labels.total()
    ):
        ((label, count),) = labels.most_common(1)
        message = Message(
            "{count} of the first {total} rows have the label {label}, so the model learns to give "
            "it whatever it reads.",
            count=count,
            total=labels.total(),
            label=label,
        )
        fix = Message("Check how the labels are made, and shuffle data that is sorted by class.")
        yield Finding("broken-rows", "warning", message, fix, {"label": label})


def duplicate_data(run: Run) -> Iterator[Finding]:
    first_rank, *others = [peer.rows for peer in run.record.peers] or [[]]
    own = set(first_rank)
    common = max((len(own & set(other)) / len(own) for other in others), default=0.0)
    if (
        common > limits.SHARED_BY_RANKS
        and len(own) > len(first_rank) / 4
        and not run.record.is_sharded
    ):
        message = Message(
            "{fraction:.0%} of rank 0's rows are also read by another rank. {count} ranks do the "
            "work of one.",
            fraction=common,
            count=len(others) + 1,
        )
        fix = Message(
            "Use a DistributedSampler, shard an iterable dataset by rank, or add the rank to the "
            "data's seed."
        )
        evidence = {"share": common, "between": "ranks"}
        yield Finding("duplicate-data", "error", message, fix, evidence)

    if run.task == "policy":
        raise Inapplicable("samples may repeat by design")
    batches = [e for e in run.passes if e.tokens]
    if len(batches) < 4:
        raise Skipped("too few batches were seen")
    workers = run.record.loader.workers if run.record.loader else 0
    if workers > 1:
        # Only repeats between the batches of one epoch count. Others may be in the data itself.
        distinct = [{(e.loader, *row) for row in e.tokens} for e in batches]
        total = sum(map(len, distinct))
        fraction = 1 - len(set().union(*distinct)) / total
        if fraction > limits.SHARED_BY_WORKERS and total > 0.9 * sum(
            len(e.tokens) for e in batches
        ):
            message = Message(
                "{fraction:.0%} of the rows are repeats within one epoch: each of the {workers} "
                "loader workers yields the same data.",
                fraction=fraction,
                workers=workers,
            )
            fix = Message(
                "In __iter__, take only this worker's share, using "
                "torch.utils.data.get_worker_info()."
            )
            evidence = {"share": fraction, "between": "workers"}
            yield Finding("duplicate-data", "error", message, fix, evidence)
    elif len({str(e.tokens) for e in batches}) == 1 and len({e.step for e in batches}) > 3:
        message = Message("All {count} batches are the same one.", count=len(batches))
        fix = Message(
            "Unless you are overfitting one batch on purpose, move the seeding or iter(loader) "
            "out of the loop."
        )
        yield Finding("duplicate-data", "warning", message, fix, {"share": 1.0, "between": "steps"})
    elif (repeats := _repeats_in_a_row(run)) >= max(limits.REPEATED_BATCHES * len(batches), 3):
        message = Message(
            "{count} of {total} batches are the same as the batch before.",
            count=repeats,
            total=len(batches),
        )
        fix = Message(
            "Unless you repeat batches on purpose, fetch a new one for each backward pass."
        )
        evidence = {"share": repeats / len(batches), "between": "steps"}
        yield Finding("duplicate-data", "warning", message, fix, evidence)
    else:
        yield from _short_cycle(run)


def _repeats_in_a_row(run: Run) -> int:
    # Two passes in one step may share a batch by design, as under SAM or R-Drop.
    pairs = itertools.pairwise(run.passes)
    return sum(bool(a.tokens) and a.tokens == b.tokens and a.step != b.step for a, b in pairs)


def _short_cycle(run: Run) -> Iterator[Finding]:
    """Finds a stream that keeps returning to a few rows. Several epochs are not a fault."""
    rows, distinct = run.fast_forward.rows, run.fast_forward.distinct_rows
    loader, batch = run.record.loader, len(run.passes[0].tokens)
    epoch_rows = (loader.length or 0) * batch if loader else 0
    if epoch_rows:
        is_short = distinct < min(epoch_rows, rows) / 3
    else:
        is_short = distinct * limits.CYCLE_REPEATS < rows and distinct <= 64 * batch
    if rows and is_short:
        message = Message(
            "Of the next {rows:,} rows only {distinct:,} differ. The run loops over a small part "
            "of its data.",
            rows=rows,
            distinct=distinct,
        )
        fix = Message(
            "Look for a seed or an iterator that is made anew inside the loop, or an index that "
            "is not used. Ignore this if the data is that small."
        )
        evidence = {"share": 1 - distinct / rows, "between": "steps"}
        yield Finding("duplicate-data", "warning", message, fix, evidence)


def unshuffled_data(run: Run) -> Iterator[Finding]:
    run.need(run.record.is_described)
    loader = run.record.loader
    why = Message(
        "Files are usually sorted by source, so the model drifts from one to the next and forgets."
    )
    fix = Message(
        "Pass shuffle=True, or shuffle a stream through a large buffer. Ignore this if the file "
        "is shuffled already."
    )
    if loader is None:
        pairs = list(itertools.pairwise(row for row in run.rows if row.targets))
        joined = sum(a.targets[-1] == b.tokens[0] for a, b in pairs)
        if len(pairs) < 8 or joined < 0.8 * len(pairs) or len({b.tokens[0] for _, b in pairs}) < 4:
            raise Skipped("no DataLoader was seen")
        observation = Message("Each row begins where the last one ended")
        is_certain = False
    elif loader.is_iterable and loader.repeats is None:
        raise Skipped("the iterable dataset could not be restarted")
    elif loader.is_iterable and loader.repeats and not loader.saw_a_shuffle:
        name, is_certain = loader.dataset, False
        observation = Message(
            "The dataset {name} yields the same first rows under any global seed: it reads in a "
            "fixed order, or shuffles with a generator of its own",
            name=name,
        )
    elif loader.in_order:
        # KTO, for one, needs its rows in order.
        name, is_certain = loader.dataset, not loader.saw_a_shuffle and run.task != "policy"
        observation = Message("The sampler reads {name} in index order", name=name)
    else:
        yield from _same_order_each_epoch(run, loader)
        return
    message = Message("{observation}. {harm}", observation=observation, harm=why)
    severity: Severity = "warning" if is_certain else "note"
    yield Finding("unshuffled-data", severity, message, fix, {"dataset": loader and loader.dataset})


def _same_order_each_epoch(run: Run, loader: Loader) -> Iterator[Finding]:
    later, length = run.fast_forward, loader.length or 0
    is_shuffled_once = (
        length >= 8 and later.batches > 1.5 * length and 0 < later.distinct_batches <= length + 1
    )
    if is_shuffled_once and (loader.batch or 0) > 1 and run.task != "policy":
        message = Message(
            "Every epoch has the same {count:,} batches: the data is shuffled once at most.",
            count=length,
        )
        fix = Message("Call sampler.set_epoch(epoch), and do not reset the seed for each epoch.")
        severity: Severity = "warning" if loader.shuffles else "note"
        yield Finding("unshuffled-data", severity, message, fix, {"dataset": loader.dataset})


_PACK = Message("Pack documents into full rows, separated by the end token.")
_GROUP = Message("Pad each batch only to its longest row, and batch rows of like length together.")
_LENGTHEN = Message("Raise the length limit, or drop the long rows.")


@applies_to(*KNOWN)
def padding_waste(run: Run) -> Iterator[Finding]:
    positions = sum(len(row.tokens) for row in run.rows)
    fraction = 1 - sum(len(row.real) for row in run.rows) / max(positions, 1)
    if run.rows and fraction > limits.WASTED[0]:
        message = Message(
            "{fraction:.0%} of the positions in {count} rows are padding, which costs as much to "
            "compute as text.",
            fraction=fraction,
            count=len(run.rows),
        )
        severity: Severity = "warning" if fraction > limits.WASTED[1] else "note"
        fix = _PACK if run.task == "causal" else _GROUP
        yield Finding("padding-waste", severity, message, fix, {"share": fraction})


@applies_to(*KNOWN)
def truncation(run: Run) -> Iterator[Finding]:
    has_prompts = any(row.trained[:1] > [row.start + 1] for row in run.rows) and run.has_logits
    if run.pad is None and not (has_prompts and run.task != "masked" and run.tokenizer.eos):
        raise Inapplicable("no padding or prompt shows where a row should end")
    length, eos = max(len(row.tokens) for row in run.rows), run.tokenizer.eos
    full = [row for row in run.rows if len(row.real) == length]
    cut = [row for row in full if eos not in (row.tokens[-1], (row.targets or row.tokens)[-1])]
    fraction = len(cut) / len(run.rows)
    is_untrained_policy = run.task == "policy" and not run.is_pretrained
    # Padding to the longest row makes one row of each batch full.
    if fraction > limits.WASTED[0] and len(cut) > 1.5 * len(run.passes):
        message = Message(
            "{fraction:.0%} of the rows fill all {length:,} positions without ending, so they "
            "were truncated there. What follows is never trained on.",
            fraction=fraction,
            length=length,
        )
        is_severe = fraction > limits.WASTED[1] and not is_untrained_policy
        fix = _PACK if run.task == "causal" and not has_prompts else _LENGTHEN
        evidence = {"share": fraction, "length": length}
        yield Finding("truncation", "warning" if is_severe else "note", message, fix, evidence)


@applies_to("causal", "masked")
def small_batch(run: Run) -> Iterator[Finding]:
    steps = len(run.record.steps)
    run.need_steps(1)
    size = sum(param.size for param in run.need_parameters() if param.trainable)
    rank_tokens = sum(math.prod(e.shape) for e in run.passes if e.step < steps)
    if run.is_pretrained:
        raise Inapplicable("the model is trained already")
    yield from check_tokens_per_step(rank_tokens * run.record.ranks / steps, size)


def check_tokens_per_step(tokens: float, size: int) -> Iterator[Finding]:
    """Warns if `tokens` per step are too few to pretrain `size` parameters."""
    typical = 4 * math.sqrt(20 * size)  # grows with the root of a budget of 20 tokens a parameter
    if tokens < typical / 64:
        message = Message(
            "A step has {tokens:,.0f} tokens, where about {typical:,.0f} is usual for pretraining "
            "{size:,} parameters. Its gradient is mostly noise.",
            tokens=tokens,
            typical=typical,
            size=size,
        )
        fix = Message("Raise the batch size, or accumulate gradients.")
        is_severe = tokens < typical / 256 or size > 1e8
        evidence = {"tokens": tokens, "usual": typical}
        yield Finding("small-batch", "warning" if is_severe else "note", message, fix, evidence)

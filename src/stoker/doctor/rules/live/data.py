"""How the data is ordered and used."""

import itertools
import math
from collections.abc import Iterator

from stoker.doctor.findings import Finding, Inapplicable, Severity, Skipped
from stoker.doctor.rules.live.run import KNOWN, Run, applies_to
from stoker.i18n import Message

NOTABLE_FRACTION, LARGE_FRACTION = 0.2, 0.5
REPEATS = 8


def duplicate_data(run: Run) -> Iterator[Finding]:
    first_rank, *others = [peer["rows"] for peer in run.record.get("peers", ())] or [[]]
    own = set(first_rank)
    common = max((len(own & set(other)) / len(own) for other in others), default=0.0)
    if common > 0.7 and len(own) > len(first_rank) / 4 and not run.record["sharded"]:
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
    batches = [e for e in run.passes if "tokens" in e]
    if len(batches) < 4:
        raise Skipped("too few batches were seen")
    workers = (run.record.get("loader") or {}).get("workers", 0)
    if workers > 1:
        # Only repeats between the batches of one epoch count. Others may be in the data itself.
        distinct = [{(e["loader"], *row) for row in e["tokens"]} for e in batches]
        total = sum(map(len, distinct))
        fraction = 1 - len(set().union(*distinct)) / total
        if fraction > 0.35 and total > 0.9 * sum(len(e["tokens"]) for e in batches):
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
    elif len({str(e["tokens"]) for e in batches}) == 1 and len({e["step"] for e in batches}) > 3:
        message = Message("All {count} batches are the same one.", count=len(batches))
        fix = Message(
            "Unless you are overfitting one batch on purpose, move the seeding or iter(loader) "
            "out of the loop."
        )
        yield Finding("duplicate-data", "warning", message, fix, {"share": 1.0, "between": "steps"})
    else:
        yield from _short_cycle(run)


def _short_cycle(run: Run) -> Iterator[Finding]:
    """Finds a stream that keeps returning to a few rows. Several epochs are not a fault."""
    rows, distinct = run.fast_forward.get("rows", 0), run.fast_forward.get("distinct_rows", 0)
    loader, batch = run.record.get("loader") or {}, len(run.passes[0]["tokens"])
    epoch_rows = (loader.get("length") or 0) * batch
    if epoch_rows:
        is_short = distinct < min(epoch_rows, rows) / 3
    else:
        is_short = distinct * REPEATS < rows and distinct <= 64 * batch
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
    loader = run.need("loader")
    why = Message(
        "Files are usually sorted by source, so the model drifts from one to the next and forgets."
    )
    fix = Message(
        "Pass shuffle=True, or shuffle a stream through a large buffer. Ignore this if the file "
        "is shuffled already."
    )
    if loader is None:
        pairs = list(itertools.pairwise(row for row in run.rows if row.targets))
        joined = sum((a.targets or [])[-1] == b.tokens[0] for a, b in pairs)
        if len(pairs) < 8 or joined < 0.8 * len(pairs) or len({b.tokens[0] for _, b in pairs}) < 4:
            raise Skipped("the rows come from no DataLoader")
        observation = Message("Each row begins where the last one ended")
        is_certain = False
    elif loader["iterable"] and loader["repeats"] is None:
        raise Skipped("the iterable dataset could not be restarted")
    elif loader["iterable"] and loader["repeats"]:
        name, is_certain = loader["dataset"], False
        observation = Message(
            "The dataset {name} yields the same first rows under any global seed, so it seems to "
            "read in file order",
            name=name,
        )
    elif loader.get("in_order"):
        # KTO, for one, needs its rows in order.
        name, is_certain = loader["dataset"], not loader["saw_a_shuffle"] and run.task != "policy"
        observation = Message("The sampler reads {name} in index order", name=name)
    else:
        return
    message = Message("{observation}. {harm}", observation=observation, harm=why)
    severity: Severity = "warning" if is_certain else "note"
    yield Finding("unshuffled-data", severity, message, fix, loader or {})


_PACK = Message("Pack documents into full rows, separated by the end token.")
_GROUP = Message("Pad each batch only to its longest row, and batch rows of like length together.")
_LENGTHEN = Message("Raise the length limit, or drop the long rows.")


@applies_to(*KNOWN)
def padding_waste(run: Run) -> Iterator[Finding]:
    positions = sum(len(row.tokens) for row in run.rows)
    fraction = 1 - sum(len(row.real) for row in run.rows) / max(positions, 1)
    if run.rows and fraction > NOTABLE_FRACTION:
        message = Message(
            "{fraction:.0%} of the positions in {count} rows are padding, which costs as much to "
            "compute as text.",
            fraction=fraction,
            count=len(run.rows),
        )
        severity: Severity = "warning" if fraction > LARGE_FRACTION else "note"
        fix = _PACK if run.task == "causal" else _GROUP
        yield Finding("padding-waste", severity, message, fix, {"share": fraction})


@applies_to(*KNOWN)
def truncation(run: Run) -> Iterator[Finding]:
    has_prompts = any(row.trained[:1] > [row.start + 1] for row in run.rows) and run.has_logits
    if run.pad is None and not (has_prompts and run.task != "masked" and run.tokenizer.get("eos")):
        raise Inapplicable("the rows are packed, or cut from a stream")
    length, eos = max(len(row.tokens) for row in run.rows), run.tokenizer.get("eos")
    full = [row for row in run.rows if len(row.real) == length]
    cut = [row for row in full if eos not in (row.tokens[-1], (row.targets or row.tokens)[-1])]
    fraction = len(cut) / len(run.rows)
    is_untrained_policy = run.task == "policy" and not run.is_pretrained
    # Padding to the longest row makes one row of each batch full.
    if fraction > NOTABLE_FRACTION and len(cut) > 1.5 * len(run.passes):
        message = Message(
            "{fraction:.0%} of the rows fill all {length:,} positions without ending, so they "
            "were truncated there. What follows is never trained on.",
            fraction=fraction,
            length=length,
        )
        is_severe = fraction > LARGE_FRACTION and not is_untrained_policy
        fix = _PACK if run.task == "causal" and not has_prompts else _LENGTHEN
        evidence = {"share": fraction, "length": length}
        yield Finding("truncation", "warning" if is_severe else "note", message, fix, evidence)


@applies_to("causal", "masked")
def small_batch(run: Run) -> Iterator[Finding]:
    steps = len(run.record["steps"])
    run.need_steps(1)
    size = sum(param["size"] for param in run.need("parameters") if param["trainable"])
    rank_tokens = sum(math.prod(e["shape"]) for e in run.passes if e["step"] < steps)
    if run.is_pretrained:
        raise Inapplicable("the model is trained already")
    yield from check_tokens_per_step(rank_tokens * run.record["ranks"] / steps, size)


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

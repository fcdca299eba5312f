"""What the recorded rows show: which axis is time, and where the padding is. Needs no torch."""

from itertools import pairwise, takewhile

from .record import Pass, Rows

MIN_RUN = 3


def agreement(tokens: Rows, targets: Rows, shift: int) -> float:
    """The fraction of targets that equal the token `shift` positions ahead."""
    matches = [
        target == row[place + shift]
        for row, row_targets in zip(tokens, targets, strict=True)
        for place, target in enumerate(row_targets)
        if target >= 0 and 0 <= place + shift < len(row)
    ]
    return sum(matches) / max(len(matches), 1)


def transposed(rows: Rows) -> Rows:
    return [list(column) for column in zip(*rows, strict=True)]


def is_time_major(passes: list[Pass]) -> bool | None:
    """Whether batches are [time, batch], going by targets or padding. None if nothing tells."""
    for forward in passes:
        tokens, pooled = forward.tokens, forward.classifier.pooled if forward.classifier else []
        if forward.logits and forward.logits.count and (targets := forward.logits.targets):
            down = agreement(transposed(tokens), transposed(targets), 1)
            if max(down, along := agreement(tokens, targets, 1)) > 0.9:
                return down > along
        elif len(tokens) != len(tokens[0]) and len(pooled) in (len(tokens), len(tokens[0])):
            return len(pooled) != len(tokens)
    if any(forward.is_transformers for forward in passes):
        return False
    for is_down in (False, True):
        batches = (transposed(p.tokens) if is_down else p.tokens for p in passes)
        # Across the batch, start tokens and shared prompts form runs too. Pads come last.
        rows = [row for batch in batches for row in batch if len(set(row)) > MIN_RUN]
        if (pad := padding_id(rows)) is not None and any(row[-1] == pad for row in rows):
            return is_down
    return None


def put_batch_first(forward: Pass) -> None:
    """Turns all the tables of a [time, batch] forward pass into [batch, time]."""
    forward.tokens, forward.source = transposed(forward.tokens), transposed(forward.source)
    for reading in filter(None, (forward.logits, forward.classifier)):
        reading.targets, reading.row_weights = transposed(reading.targets), reading.column_weights


def continues(earlier: list[int], row: list[int]) -> bool:
    """Whether `row` is a step of generation: one token, or the earlier row and one more."""
    return len(row) == 1 or row[:-1] in (earlier, earlier[1:])


def run_length(row: list[int], token: int | None) -> int:
    return sum(1 for _ in takewhile(lambda other: other == token, row))


def padding_id(rows: Rows, declared: int | None = None) -> int | None:
    """The id that fills the ends of rows and, unlike a space, never forms a run inside one."""
    runs: dict[int, list[int]] = {}
    for side in (side for row in rows for side in (row, row[::-1])):
        shortest = 2 if side[0] == declared else MIN_RUN
        if (length := run_length(side, side[0])) >= shortest:
            runs.setdefault(side[0], []).append(length)
    if len(runs.get(declared, ())) >= 2:  # type: ignore[arg-type]
        return declared
    for token, lengths in sorted(runs.items(), key=lambda item: -sum(item[1])):
        if set(lengths) == {MIN_RUN}:
            continue  # Every row opens alike, as with "###".
        inside = 0
        for row in rows:
            middle = row[run_length(row, token) : len(row) - run_length(row[::-1], token)]
            inside += any(middle[i : i + MIN_RUN] == [token] * MIN_RUN for i in range(len(middle)))
        if len(lengths) >= max(2, len(rows) // 20) and inside <= len(lengths) // 10:
            return token
    return None


def batch_hash(rows: Rows) -> int:
    """Returns a hash that is the same in every launch of the script."""
    return hash(tuple(map(tuple, rows)))


def first_peak(lrs: list[float]) -> float:
    """The top of a schedule's first hill. Past the end of its run, a formula may climb higher."""
    highest = lrs[0]
    for before, after in pairwise(lrs):
        if lrs[0] < highest > after / 0.9 and after < before:
            break
        highest = max(highest, after)
    return highest


def rises_for_ever(points: list[tuple[int, float]]) -> bool:
    """Whether a schedule is still on its first climb after a million steps."""
    lrs = [lr for _, lr in points]
    return len(lrs) > 1 and points[-1][0] > 1e6 and lrs[-2] < lrs[-1] == first_peak(lrs)

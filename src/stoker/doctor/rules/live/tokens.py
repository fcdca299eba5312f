"""Token ids: their range, and the special ones."""

from collections import Counter
from collections.abc import Iterator

from stoker.doctor.findings import Finding, Severity, Skipped
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.run import KNOWN, NEXT_TOKEN, Run, applies_to, severity_of
from stoker.i18n import Message

UINT16 = 1 << 16


def token_range(run: Run) -> Iterator[Finding]:
    size = run.tokenizer.size
    resize = Message(
        "Size the embedding and the head by len(tokenizer), which counts added tokens "
        "(model.resize_token_embeddings). Keep -100 out of the inputs."
    )
    if bad_id := run.record.bad_id or run.fast_forward.bad_id:
        message = Message(
            "At step {step:,} the {tensor} hold id {id:,}, and the table has ids 0 to {max_id:,}. "
            "The lookup would crash; on a GPU, as a device-side assert.",
            step=bad_id.step,
            tensor=Message("input ids") if bad_id.role == "input" else Message("target ids"),
            id=bad_id.id,
            max_id=bad_id.rows - 1,
        )
        evidence = vars(bad_id) | {"vocab_size": size or None}
        yield Finding("token-range", "error", message, resize, evidence)
        return
    rows = run.need(run.passes)[0].vocab_size
    seen = [token for row in run.rows for token in row.real]
    if size > rows:
        message = Message(
            "The tokenizer has {size:,} tokens and the embedding {rows:,} rows. The run will "
            "crash at the first of the others.",
            size=size,
            rows=rows,
        )
        yield Finding("token-range", "warning", message, resize, {"vocab_size": size, "rows": rows})
    elif (
        size > 1.02 * UINT16
        and len(seen) >= limits.MIN_IDS_SEEN
        and UINT16 / 16 < max(seen) < UINT16
    ):
        message = Message(
            "The tokenizer has {size:,} tokens, yet none of {count:,} ids seen is above 65,535. "
            "They were most likely stored as uint16, which turns each higher id into another "
            "token.",
            size=size,
            count=len(seen),
        )
        fix = Message("Tokenise again, and store the ids as int32.")
        evidence = {"vocab_size": size, "largest_id": max(seen)}
        yield Finding("token-range", "error", message, fix, evidence)


@applies_to(*NEXT_TOKEN)
def eos_untrained(run: Run) -> Iterator[Finding]:
    if (eos := run.tokenizer.eos) is None:
        raise Skipped("no tokenizer with an end token was found")
    run.need_next_tokens()
    targets = Counter(target for row in run.rows for target in row.targets if target >= 0)
    last_targets = Counter(
        next((t for t in reversed(row.targets[: row.end]) if t >= 0), None) for row in run.rows
    )
    commonest_last, count = last_targets.most_common(1)[0]
    # A chat format may end its turns with a special token of its own.
    is_special = commonest_last in (run.tokenizer.special or ()) and commonest_last != run.pad
    if targets[eos] or (is_special and count > len(run.rows) / 2):
        return
    rows = [row for row in run.rows if row.trained]
    in_inputs = sum(eos in row.tokens[max(row.start, row.trained[0]) + 1 :] for row in rows)
    padded = sum(row.end < len(row.tokens) for row in rows)
    tokens_seen = run.fast_forward.tokens + targets.total()
    ends_come_later = padded < 3 and run.fast_forward.end_tokens
    if in_inputs < 3 and (run.task == "policy" or ends_come_later):
        return  # No sample has ended yet; or documents are long, and their ends come later.
    if in_inputs >= 3:
        cause = Message(
            "The end token (id {id}) is in {count} of {total} rows and is never a target",
            id=eos,
            count=in_inputs,
            total=len(run.rows),
        )
        fix = Message(
            "Append the end token, and mask labels by the attention mask and not by id: with "
            "pad_token = eos_token, masking by id hides the real end too."
        )
    elif padded >= 3 or tokens_seen >= limits.TOKENS_THAT_SHOULD_SHOW_AN_END:
        cause = Message(
            "The end token (id {id}) is in none of {count} rows", id=eos, count=len(run.rows)
        )
        fix = Message("Append tokenizer.eos_token_id to each document or answer.")
    else:
        raise Skipped("too little text was seen to expect a document's end")
    message = Message("{cause}, so the model can never learn to stop.", cause=cause)
    severity: Severity = "error" if padded >= 3 or in_inputs >= 3 else "warning"
    yield Finding("eos-untrained", severity, message, fix, {"id": eos, "rows_with_it": in_inputs})


@applies_to(*KNOWN)
def special_tokens(run: Run) -> Iterator[Finding]:
    for check in (_doubled_start, _start_inside, _no_decoder_start, _unknowns, _frozen_rows):
        yield from check(run)


def _doubled_start(run: Run) -> Iterator[Finding]:
    openings = Counter(tuple(row.real[:2]) for row in run.rows if len(row.real) > 2)
    for (first, second), count in openings.most_common(1):
        could_be_start = first in (
            [first] if run.tokenizer.special is None else run.tokenizer.special
        )
        if first == second and could_be_start and count >= max(0.8 * openings.total(), 4):
            message = Message(
                "{count} of {total} rows begin with id {id} twice. Prompts at inference will have "
                "one start token, unlike anything that the model was trained on.",
                count=count,
                total=openings.total(),
                id=first,
            )
            fix = Message(
                "The text already has its start token: tokenise with add_special_tokens=False."
            )
            yield Finding("special-tokens", "warning", message, fix, {"id": first, "rows": count})


def _start_inside(run: Run) -> Iterator[Finding]:
    bos, eos = run.tokenizer.bos, run.tokenizer.eos
    if bos in (None, eos, run.pad) or run.task not in ("causal", "preference"):
        return
    # A start token is fine after an end token, where the next document or turn begins.
    count = sum(
        any(
            row.tokens[at] not in (eos, bos, run.pad) and row.targets[at] == bos
            for at in row.trained[:1]
        )
        for row in run.rows
        if row.targets and row.trained[:1] > [row.start]
    )
    if count > max(len(run.rows) / 2, 3):
        message = Message(
            "In {count} of {total} rows the answer begins with the start token (id {start}), so "
            "the model learns to write it in mid-text.",
            count=count,
            total=len(run.rows),
            start=bos,
        )
        fix = Message("Tokenise the answer with add_special_tokens=False.")
        yield Finding("special-tokens", "warning", message, fix, {"id": bos, "rows": count})


def _unknowns(run: Run) -> Iterator[Finding]:
    unknown = run.tokenizer.unk
    # One token may serve in several roles.
    if unknown in (None, run.pad, run.tokenizer.eos, run.mask_token and run.mask_token[0]):
        return
    real = [token for row in run.rows for token in row.real]
    if real and (fraction := real.count(unknown) / len(real)) > limits.UNKNOWN_TOKENS[0]:
        message = Message(
            "{fraction:.0%} of the tokens are the unknown token (id {unknown}), so that much of "
            "the text never reaches the model.",
            fraction=fraction,
            unknown=unknown,
        )
        fix = Message(
            "Use a tokenizer that covers this language, and check its casing and normalising."
        )
        severity = severity_of(fraction, limits.UNKNOWN_TOKENS)
        yield Finding("special-tokens", severity, message, fix, {"id": unknown, "share": fraction})


def _no_decoder_start(run: Run) -> Iterator[Finding]:
    firsts = Counter(row.tokens[0] for row in run.rows)
    if run.task == "seq2seq" and max(firsts.values(), default=0) < len(run.rows) / 2:
        is_language_tag = set(firsts) <= set(run.tokenizer.special or ())
        if not is_language_tag and run.shift == 1:
            message = Message(
                "The decoder's rows begin with the answer's first token, not with a start token. "
                "That token is never trained, and generation begins from one that was never seen."
            )
            fix = Message(
                "Put the decoder's start token before each answer, or pass only `labels`."
            )
            yield Finding("special-tokens", "warning", message, fix, {"first_tokens": len(firsts)})


def _frozen_rows(run: Run) -> Iterator[Finding]:
    # A rare word may have an odd row too, and does no harm.
    rows = Counter(token for row in run.rows for token in set(row.real))
    common = {token for token, count in rows.items() if count > limits.COMMON_TOKEN * len(run.rows)}
    least, most = limits.TRAINED_ROW
    if odd := [
        i for i, score in run.record.frozen_rows if i in common and not least < score < most
    ]:
        ids, table = ", ".join(map(str, odd[:8])), run.need_model().embedding
        message = Message(
            "The data uses id(s) {ids}, whose rows in {table} look untrained beside the others, "
            "and that table is frozen. The model can never learn what they mean.",
            ids=ids,
            table=table,
        )
        fix = Message(
            "Train the embedding and the head (PEFT: modules_to_save), or use tokens that the "
            "model knows."
        )
        evidence = {"ids": odd[:100], "tensor": table}
        yield Finding("special-tokens", "warning", message, fix, evidence)

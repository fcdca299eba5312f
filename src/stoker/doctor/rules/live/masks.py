"""Which tokens are trained: against the padding, the turns, and the dataset's own labels."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import Any

from stoker.doctor.findings import Finding, Severity, Skipped, sentences
from stoker.doctor.observe.record import DecodedRow
from stoker.doctor.rules.live import limits
from stoker.doctor.rules.live.preference import pairs_of, prompt_of
from stoker.doctor.rules.live.run import LANGUAGE, Row, Run, applies_to, severity_of
from stoker.i18n import Message

_COMMON_HEADERS = {
    "user": r"<\|?user\|?>|<\|im_start\|>user|\[INST\]|###(Instruction|Input|Human|User|Question):?"
    r"|(User|USER|Human|Question|用户|问题?)[:：]",
    "assistant": r"<\|?assistant\|?>|<\|im_start\|>assistant|\[/INST\]"
    r"|###(Response|Assistant|Answer|Reply):?|(Assistant|ASSISTANT|Bot|Answer|助手|回?答)[:：]",
}
_SPECIAL = re.compile(r"<[^<>]*>|\[\w+\]")
_BY_TEMPLATE = Message(
    "Find each answer's tokens in the very ids that are trained on: render the chat up to the "
    "answer with add_generation_prompt=True and add_special_tokens=False, before any padding."
)


def _finding(severity: Severity, message: Message, fix: Message, **evidence: Any) -> Finding:
    return Finding("loss-mask", severity, message, fix, evidence)


@applies_to(*LANGUAGE)
def loss_mask(run: Run) -> Iterator[Finding]:
    if run.task == "masked":
        run.need_readings()
        yield from _too_much_is_hidden(run)
        return
    if run.filler_target is not None:
        message = Message(
            "Nearly every target is id {id}, whatever the text says next. The loss falls on the "
            "ignored positions, where that id was filled in, and the answers get no gradient.",
            id=run.filler_target,
        )
        fix = Message("Invert the mask: keep the positions where the labels are not -100.")
        yield _finding("error", message, fix, id=run.filler_target)
        return
    run.need_next_tokens()
    rows = [row for row in run.rows if row.trained]
    for check in (
        _lost_in_the_collator,
        _one_place_late,
        _wrong_turns,
        _only_the_start,
        _pairs_differ_before_the_mask,
        _in_samples,
        _one_id_is_left_out,
    ):
        if finding := check(run, rows):
            yield finding
            return


def _lost_in_the_collator(run: Run, rows: list[Row]) -> Finding | None:
    lost = []
    for example in run.record.loader.examples if run.record.loader else ():
        ids = example.get("input_ids", ())
        masks = (example.get(key) for key in ("completion_mask", "assistant_masks", "loss_mask"))
        is_labelled = next(filter(None, masks), [label >= 0 for label in example.get("labels", ())])
        row = next((row for row in rows if row.real and row.real == ids[: len(row.real)]), None)
        if row is not None and len(is_labelled) == len(ids):
            # Labels may be shifted already, so a token counts only if masked out either way.
            positions = [at - row.start for at in row.trained if row.start <= at < row.end - 1]
            unlabelled = sum(not (is_labelled[at] or is_labelled[at + 1]) for at in positions)
            lost.append(unlabelled / len(row.trained))
    if len(lost) < 2 or (fraction := median(lost)) < limits.LOST_LABELS[0]:
        return None
    message = Message(
        "{fraction:.0%} of the targets are tokens that the dataset's own labels leave out. Its "
        "mask is lost on the way to the loss, so the prompts are trained on too.",
        fraction=fraction,
    )
    fix = Message(
        "Use a collator that keeps the labels, such as DataCollatorForSeq2Seq, and give the loss "
        "those labels. DataCollatorForLanguageModeling replaces them with the inputs."
    )
    return _finding(severity_of(fraction, limits.LOST_LABELS), message, fix, share=fraction)


def _one_place_late(run: Run, rows: list[Row]) -> Finding | None:
    padded = [row for row in rows if row.end < len(row.tokens) - 2]
    endings = Counter(row.tokens[row.end - 1] for row in padded)
    eos = run.tokenizer.eos
    if eos is not None and eos == run.pad:
        offset = 0  # The first pad is the end token, and is rightly trained.
    elif eos is not None or max(endings.values(), default=0) > limits.MAJORITY * len(padded):
        offset = -1
    else:
        return None
    late = sum(row.trained[-1] == row.end + offset for row in padded)
    if late < 4 or late < limits.MAJORITY * len(padded):
        return None
    has_prompt = sum(row.trained[0] > row.start for row in padded) > len(padded) / 2
    message = Message(
        "In {count} of {total} padded rows, the one pad after the end is trained: the mask lies "
        "one place late.",
        count=late,
        total=len(padded),
    )
    if has_prompt:
        message = sentences(message, Message("So the first token of each answer is never trained."))
    fix = Message("Shift the mask with the labels: mask[:, 1:], not mask[:, :-1].")
    return _finding("error" if has_prompt else "warning", message, fix, rows=late, shift=1)


def turns_of(run: Run, row: DecodedRow) -> Iterator[tuple[str, list[bool]]]:
    """Yields each turn's role, and whether each of its characters (spaces aside) is trained.

    The role "lead" marks the trained end of a masked prompt, just before its answer.
    """
    parts = [(is_trained, "".join(text.split())) for is_trained, text in row.parts]
    text = "".join(part for _, part in parts)
    flags = [is_trained for is_trained, part in parts for _ in part]
    patterns = []
    for role, common_headers in _COMMON_HEADERS.items():
        template_header = "".join(run.tokenizer.headers.get(role, "").split())
        from_template = re.escape(template_header) + "|" if len(template_header) > 2 else ""
        patterns.append(f"(?P<{role}>{from_template}{common_headers})")
    headers = list(re.finditer("|".join(patterns), text))
    prompt_start = 0
    for header, following in zip(headers, [*headers[1:], None], strict=False):
        start, end = header.end(), following.start() if following else len(text)
        if text.startswith("<think></think>", start):  # Some templates write it themselves.
            start += len("<think></think>")
        if start < end:
            yield str(header.lastgroup), flags[start:end]
            lead = list(itertools.takewhile(bool, reversed(flags[prompt_start : header.end()])))
            # A prompt that is trained whole still has padding and a first token that are not.
            masked = _SPECIAL.sub("", text[prompt_start : header.end() - len(lead)])
            if header.lastgroup == "assistant" and flags[start] and len(masked) > len(lead) / 2 + 8:
                yield "lead", lead
        prompt_start = header.end()


def _wrong_turns(run: Run, rows: list[Row]) -> Finding | None:
    turns = [turn for row in run.record.decoded for turn in turns_of(run, row)]
    answers = [flags for role, flags in turns if role == "assistant"]
    if len(answers) < 4 or not any(any(flags) for _, flags in turns):
        return None
    trained = [flags for flags in answers if any(flags)]
    cut = [flags for flags in trained if not flags[0]]
    if len(trained) < limits.TRAINED_ANSWERS * len(answers):
        message = Message(
            "The assistant is trained in {count} of its {total} turns, and the loss falls on "
            "other text. The model learns to write prompts, not answers.",
            count=len(trained),
            total=len(answers),
        )
        return _finding("error", message, _BY_TEMPLATE, turns=len(answers), trained=len(trained))
    if len(cut) > limits.CUT_ANSWERS * len(trained):
        message = Message(
            "In {count} of {total} answers the start is left out of the loss, so the model never "
            "learns how an answer begins.",
            count=len(cut),
            total=len(trained),
        )
        return _finding("error", message, _BY_TEMPLATE, turns=len(trained), cut=len(cut))
    # The header may be trained or not, but it must be the same before every answer.
    leads = Counter(len(flags) for role, flags in turns if role == "lead")
    astray = leads.total() - sum(count for _, count in leads.most_common(2))
    if astray > max(limits.MISALIGNED_MASKS * len(answers), 3):
        message = Message(
            "In {count} of {total} exchanges the mask ends at some other place in the prompt, so "
            "it is out of line with the tokens.",
            count=astray,
            total=len(answers),
        )
        return _finding("warning", message, _BY_TEMPLATE, turns=len(answers), astray=astray)
    return None


def _only_the_start(run: Run, rows: list[Row]) -> Finding | None:
    count = sum(row.trained[0] <= row.start and row.trained[-1] < row.end - 6 for row in rows)
    if count < max(limits.MAJORITY * len(rows), 4) or run.task == "policy":
        return None
    message = Message(
        "In {count} of {total} rows the start is trained and the end is not. If these are prompts "
        "with answers, the mask is inverted.",
        count=count,
        total=len(rows),
    )
    fix = Message("Set the prompt's labels to -100, and keep the answer's.")
    return _finding("error", message, fix, rows=count)


def _pairs_differ_before_the_mask(run: Run, rows: list[Row]) -> Finding | None:
    pairs = pairs_of(run) if run.task == "preference" else []
    prompts = [(prompt_of(chosen), prompt_of(rejected)) for chosen, rejected in pairs]
    count = sum(first != second and first[:-1] == second[:-1] for first, second in prompts)
    if count < max(len(pairs) / 2, 4):
        return None
    message = Message(
        "In {count} of {total} pairs the two answers differ one token before the loss begins. "
        "Each answer's first token is left out.",
        count=count,
        total=len(pairs),
    )
    fix = Message(
        "The log-probabilities are already shifted by one: start at the prompt's length minus 1."
    )
    return _finding("error", message, fix, pairs=count, shift=1)


def _in_samples(run: Run, rows: list[Row]) -> Finding | None:
    """A policy should be trained only on what it generated, up to its first end token."""
    if run.task != "policy":
        return None
    eos, prompts = run.tokenizer.eos, [sample.prompt_length for sample in run.record.samples]
    completions = [[row.targets[place] for place in row.trained] for row in rows]
    overrun = sum(eos in ids[:-1] and ids[ids.index(eos) + 1] != run.pad for ids in completions)
    from_start = sum(row.trained[0] <= row.start for row in rows)
    if min(prompts, default=0) > 2 and from_start > limits.MAJORITY * len(rows):
        where = Message("the prompt, which the policy did not write")
    elif overrun >= 3:
        where = Message("tokens after the sample's end token")
    else:
        return None
    message = Message("The reward also falls on {where}.", where=where)
    fix = Message("Keep only the completion's tokens, up to and with its first end token.")
    return _finding("warning", message, fix, rows=max(overrun, from_start))


def _one_id_is_left_out(run: Run, rows: list[Row]) -> Finding | None:
    holes = Counter(
        row.tokens[place + 1]
        for row in rows
        for place in range(row.trained[0], row.trained[-1])
        if row.targets[place] < 0
    )
    if len(holes) != 1 or holes.total() < limits.MIN_TARGETS:
        return None
    (token,) = holes
    # The start of a document, and its end, have their own rules.
    is_special = token in (run.tokenizer.special or ())
    if is_special or any(token in row.targets for row in rows):
        return None
    message = Message(
        "Id {id} stands {count} times inside the trained text, and is never a target. The model "
        "can never learn to write it.",
        id=token,
        count=holes.total(),
    )
    fix = Message("Ignore targets by the label -100, and not by an id that the text uses.")
    return _finding("warning", message, fix, id=token)


def _too_much_is_hidden(run: Run) -> Iterator[Finding]:
    token = run.mask_token and run.mask_token[0]
    real = [token_id for row in run.rows for token_id in row.real]
    if token is not None and (fraction := real.count(token) / len(real)) > limits.HIDDEN_TOKENS:
        message = Message(
            "{fraction:.0%} of the tokens are masked, which leaves nothing to guess them from.",
            fraction=fraction,
        )
        fix = Message("Mask 15% to 40% of them.")
        yield _finding("error", message, fix, share=fraction)


@applies_to("masked")
def visible_targets(run: Run) -> Iterator[Finding]:
    run.need_readings()
    if run.mask_token and run.mask_token[1]:
        raise Skipped("the targets are shifted")
    if (fraction := run.agreement_by_shift[0]) < limits.VISIBLE_TARGETS[0]:
        return
    message = Message(
        "{fraction:.0%} of the targets stand in the input at their own position. The model learns "
        "to copy them, and the loss falls without its learning the language.",
        fraction=fraction,
    )
    fix = Message(
        "Copy the labels first, then replace about 15% of the inputs with the mask token, and set "
        "every other label to -100."
    )
    severity = severity_of(fraction, limits.VISIBLE_TARGETS)
    yield Finding("visible-targets", severity, message, fix, {"share": fraction})

"""The page's words: each run's summary, its guard events and its samples."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker import console
from stoker.doctor.logs.curves import Curves, Event, Sample
from stoker.report import thinning

ROUTINE = ("start", "baseline", "checkpoint", "finish", "finding")
ENDINGS = {"finish": "finished", "stop": "stopped", "give_up": "gave up"}
MOST_EVENTS, MOST_SAMPLES, MOST_CHARACTERS = 300, 24, 4000
MISSING = "–"


@dataclass(frozen=True)
class EventRow:
    step: int
    kind: str
    label: str
    explanation: str
    details: dict[str, str]
    abandoned: bool


@dataclass(frozen=True)
class Tables:
    name: str
    ending: str | None
    summary: dict[str, str]
    event_counts: Counter[str]
    events: list[EventRow]
    sample_count: int
    samples: list[Sample]
    notes: Sequence[str]

    @classmethod
    def of(cls, run: Curves) -> "Tables":
        notable = [event for event in run.events if _is_notable(event)]
        turns = [event.kind for event in run.events if event.kind in ("start", *ENDINGS)]
        samples = thinning.spread(run.samples, MOST_SAMPLES)
        return cls(
            run.name,
            ENDINGS.get(turns[-1], "not finished") if turns and run.source == "Stoker" else None,
            _summary(run),
            Counter(map(_label, notable)),
            [_row(event) for event in _chosen(notable)],
            len(run.samples),
            [Sample(each.step, _shortened(each.text), each.abandoned) for each in samples[::-1]],
            run.notes,
        )


def _summary(run: Curves) -> dict[str, str]:
    def values(tag: str) -> list[float]:
        return run.series[tag].values.tolist() if tag in run.series else []

    def finite(tag: str) -> list[float]:
        return thinning.finite(run.series[tag]).values.tolist() if tag in run.series else []

    def loss(chosen: list[float]) -> str:
        return MISSING if not chosen else f"{chosen[0]:.4g}".replace("nan", "not finite")

    tokens, speeds = finite("tokens"), finite("tokens_per_s")
    kinds = Counter(event.kind for event in run.events)
    return {
        "Steps": f"{max((series.steps[-1] for series in run.series.values()), default=0):,}",
        "Tokens": console.count(tokens[-1]) if tokens else MISSING,
        "Last loss": loss(values("loss")[-1:]),
        "Best validation": loss(sorted(finite("val_loss"))),
        "Bits per byte": loss(sorted(finite("val_bpb"))),
        "Median tokens/s": console.count(float(np.median(speeds))) if speeds else MISSING,
        "Skips": f"{kinds['skip']:,}",
        "Rollbacks": f"{kinds['rollback']:,}",
    }


def _is_notable(event: Event) -> bool:
    is_resume = event.kind == "start" and event.step > 0
    return event.kind not in ROUTINE or is_resume or event.details.get("healthy") is False


def _label(event: Event) -> str:
    label = {"start": "resume", "checkpoint": "unhealthy checkpoint"}.get(event.kind, event.kind)
    if event.kind == "skip" and "reason" in event.details:
        label = f"skip: {event.details['reason']}"
    return label.replace("non_finite", "non-finite").replace("_", " ")


def _chosen(events: list[Event]) -> list[Event]:
    """The rarest kinds first, so that a thousand overflows never crowd out one rollback."""
    places: dict[str, list[int]] = {}
    for place, event in enumerate(events):
        places.setdefault(_label(event), []).append(place)
    kept: list[int] = []
    for done, alike in enumerate(sorted(places.values(), key=len)):
        kept += thinning.spread(alike, (MOST_EVENTS - len(kept)) // (len(places) - done))
    return [events[place] for place in sorted(kept)]


def _row(event: Event) -> EventRow:
    details = {
        key.replace("_", " "): _shortened(_spelled(value))
        for key, value in event.details.items()
        if key not in ("time", "reason", "healthy", "uniform_loss", "unigram_entropy")
    }
    explanation = details.pop("explanation", "")
    return EventRow(event.step, event.kind, _label(event), explanation, details, event.abandoned)


def _spelled(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_spelled, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shortened(text: str) -> str:
    beyond = len(text) - MOST_CHARACTERS
    return text if beyond <= 0 else f"{text[:MOST_CHARACTERS]}… ({beyond:,} more characters)"

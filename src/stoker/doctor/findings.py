"""What the doctor says, and how a set of checks becomes a diagnosis."""

import linecache
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from stoker.doctor.observe.places import Place
from stoker.i18n import Message

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
Evidence = TypeVar("Evidence")
JSON_VERSION = 1
MAX_SOURCE_CHARACTERS = 160


@dataclass
class Finding:
    code: str
    severity: Severity
    message: Message  # what was measured, what it should be, and why it matters
    fix: Message
    evidence: dict[str, Any] = field(default_factory=dict)
    where: Place | None = None  # in the user's own code


class Skipped(Exception):
    """Raised by a check that lacks what it needs. The check then does not count as passed."""

    def __init__(self, template: str, /, **values: Any) -> None:
        self.reason = Message(template, **values)
        super().__init__(self.reason)


class Inapplicable(Skipped):
    """The run has nothing for this check to judge, so skipping it does not weaken the verdict."""


def sentences(*parts: Message) -> Message:
    """Joins whole sentences. English puts a space between them, and Chinese none."""
    text, *rest = parts
    for part in rest:
        text = Message("{text} {next_sentence}", text=text, next_sentence=part)
    return text


def failure(error: Exception) -> Message:
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    return Message("it failed inside Stoker ({cause})", cause=cause)


SEVERITY_LABELS = {
    "error": Message("error"),
    "warning": Message("warning"),
    "note": Message("note"),
}


@dataclass
class Diagnosis:
    """The findings about one run, and which checks could be made."""

    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    skipped: dict[str, Message] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)  # those of `skipped` that raised
    context: list[Message] = field(default_factory=list)  # the summary above the findings
    gaps: list[str] = field(default_factory=list)  # the important checks among `skipped`
    task: str | None = None  # what a live run trains, such as "causal"
    closing: list[Message] = field(default_factory=list)  # what --prove and --resume have to say
    proof: dict[str, Any] | None = None

    @classmethod
    def of(
        cls,
        checks: Mapping[str, Callable[[Evidence], Iterable[Finding]]],
        evidence: Evidence,
        important: Collection[str] = (),
    ) -> "Diagnosis":
        """Runs `checks`, a table by finding code in which causes come before their symptoms."""
        diagnosis = cls()
        for code, check in checks.items():
            try:
                diagnosis.findings += check(evidence)
                diagnosis.checked.append(code)
            except Skipped as skipped:
                if any(finding.code == code for finding in diagnosis.findings):
                    diagnosis.checked.append(code)  # It yielded a finding before it skipped.
                    continue
                diagnosis.skipped[code] = skipped.reason
                if code in important and not isinstance(skipped, Inapplicable):
                    diagnosis.gaps.append(code)
            except Exception as error:  # One broken check must not cost the others' findings.
                diagnosis.skipped[code] = failure(error)
                diagnosis.failed.append(code)
                if code in important:
                    diagnosis.gaps.append(code)
        diagnosis.findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
        return diagnosis

    def add(self, findings: Iterable[Finding], checked: str) -> None:
        """Adds the findings of a later experiment, except those that are known already."""
        known = [(finding.code, finding.evidence.get("lost")) for finding in self.findings]
        self.findings += [f for f in findings if (f.code, f.evidence.get("lost")) not in known]
        self.findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
        if checked not in self.checked:
            self.checked.append(checked)

    def add_context(self, describe: Callable[[], Iterable[Message]]) -> None:
        try:
            self.context += describe()
        except Exception as error:
            self.context.append(Message("No summary: {why}.", why=failure(error)))

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def verdict(self) -> Message:
        errors, warnings = (sum(f.severity == s for f in self.findings) for s in SEVERITIES[:2])
        if errors:
            return Message(
                "This run is broken: {errors} error(s) and {warnings} warning(s).",
                errors=errors,
                warnings=warnings,
            )
        if not self.checked:
            return Message("Nothing could be examined.")
        if self.gaps:
            return Message(
                "Only partly examined: {gaps} could not be checked. The other {count} check(s) "
                "found no error; {warnings} warning(s).",
                gaps=", ".join(self.gaps),
                count=len(self.checked),
                warnings=warnings,
            )
        return Message(
            "No error in {count} check(s); {warnings} warning(s).",
            count=len(self.checked),
            warnings=warnings,
        )

    def lines(self, lang: str = "en") -> list[tuple[str, str]]:
        """Returns each line with its style: a severity, or verdict, text, code, fix or aside."""
        lines = [("verdict", self.verdict().in_language(lang))]
        lines += [("text", text.in_language(lang)) for text in self.context]
        for finding in self.findings:
            label = SEVERITY_LABELS[finding.severity].in_language(lang)
            fix = Message("Fix: ").in_language(lang) + finding.fix.in_language(lang)
            lines += [("text", ""), (finding.severity, _labelled(label, finding.code, lang))]
            if finding.where is not None:
                lines.append(("code", f"  {_source_line(finding.where)}"))
            lines += [("text", f"  {finding.message.in_language(lang)}"), ("fix", f"  {fix}")]
        if self.skipped:
            lines += [("text", ""), ("aside", Message("Not checked:").in_language(lang))]
        for reason in dict.fromkeys(self.skipped.values()):
            codes = ", ".join(code for code, why in self.skipped.items() if why == reason)
            lines.append(("aside", "  " + _labelled(codes, reason, lang)))
        if self.closing:
            lines += [("text", ""), *(("text", line.in_language(lang)) for line in self.closing)]
        return lines

    def __str__(self) -> str:
        return "\n".join(line for _, line in self.lines())

    def to_json(self, lang: str = "en") -> dict[str, Any]:
        findings = [
            {
                "code": finding.code,
                "severity": finding.severity,
                "message": finding.message.in_language(lang),
                "evidence": _finite(finding.evidence),
                "fix": finding.fix.in_language(lang),
                "where": finding.where and finding.where._asdict(),
            }
            for finding in self.findings
        ]
        return {
            "version": JSON_VERSION,
            "findings": findings,
            "checked": self.checked,
            "skipped": {code: reason.in_language(lang) for code, reason in self.skipped.items()},
            "context": [text.in_language(lang) for text in self.context],
            "task": self.task,
            **({} if self.proof is None else {"proof": _finite(self.proof)}),
        }


def _labelled(label: str, text: str, lang: str) -> str:
    return Message("{label}: {text}", label=label, text=text).in_language(lang)


def _source_line(place: Place) -> str:
    file = place.file.removeprefix(os.getcwd() + os.sep)  # noqa: PTH109
    return f"{file}:{place.line}: {linecache.getline(*place).strip()[:MAX_SOURCE_CHARACTERS]}"


def _finite(value: Any) -> Any:
    """Turns NaN and infinity into strings, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value

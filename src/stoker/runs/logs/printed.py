"""Reading the console output of Megatron, MindFormers, nanoGPT, llm.c and similar loops."""

import functools
import math
import re
import unicodedata

from stoker.runs.logs.curves import DAMAGED_LINES, LOSSES, Collector, tags_of
from stoker.runs.logs.text import LogText

# Repeats are bounded or possessive, so that no line takes more than linear time.
_NUMBER = r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|(?a:nan|inf)\b)"
_COUNT = r"(\d{1,15}+)"
_pattern = functools.partial(re.compile, flags=re.IGNORECASE)

# iteration 10/ 500 | consumed samples: 80 | lm loss: 6.1E+00 |
_MEGATRON = _pattern(rf"iteration\s+{_COUNT}/\s*{_COUNT} \|(?= (?:consumed|elapsed|learning))(.*)")
_MEGATRON_FIELD = _pattern(rf" ([^|:]{{1,80}}+):\s*({_NUMBER})\s*\|")
# validation loss at iteration 100 | lm loss value: 5.9E+00 |
_MEGATRON_VALIDATION = _pattern(
    rf"valid\w{{0,9}} loss at (?:iteration {_COUNT}|the end of training for val)([^|]{{0,80}}+)\|"
    rf"[^|:]{{0,80}}+:\s*({_NUMBER})\s*\|"
)
# Epoch:[ 1/ 2], step:[ 10/ 500], loss: 6.1
_MINDFORMERS = _pattern(
    rf"Epoch:\s*\[\s*{_COUNT}/\s*{_COUNT}\], step:\s*\[\s*{_COUNT}/\s*{_COUNT}\](.*)"
)
# 10 train 6.1
_BUILD_NANOGPT = _pattern(rf"(?:^|[\]:])\s*+{_COUNT} (train|val|hella) ({_NUMBER})?\s*$")
# `step 1,000/5000`, `iter: 10` or `s:10`
_STEP = _pattern(
    r"(?:\b(?:global[_ ])?(?:step|iter|iteration)\s*+[:=]?\s*+\[?\s*+|\bs:)"
    rf"(\d{{1,3}}(?:,\d{{3}}){{1,4}}|\d{{1,15}})(?:\s*+/\s*{_COUNT})?(?![\d.])"
)
# `val loss 5.9`, `lr=3e-4` or `loss: tensor(6.1)`
_FIELD = _pattern(
    r"\b((?:(?:train|training|val|valid|validation|eval|test|lm|grad|learning|loss) )?"
    rf"[a-z][\w/]{{0,80}}+)(?:\s*+[:=]\s*+|\s++)(?:\[|tensor\()?\s*+({_NUMBER})"
)
_LONE_VALIDATION = _pattern(rf"\b((?:val|validation)[ _]loss)[:=]?\s*({_NUMBER})")
_VOCABULARY = _pattern(
    rf"padded vocab \(size: {_COUNT}|"
    rf"""\bvocab[_ ]size['"]?(?: *+[:=|] *| \.+ | of GPT-2 to ){_COUNT}"""
)
_EPOCH = _pattern(rf"epoch\W*{_COUNT}")
_COMPLETE_ENDING = _pattern(r"([|%)\]s]|\.\d{4,}|nan)\s*$")


def read(log: LogText, collector: Collector) -> None:
    reader = _Reader(collector)
    previous_length = 0
    for number, line in log.printed(collector.omissions):
        # The last line of a growing log may end in the middle of a number.
        is_short = not line.endswith("\n") and len(line) < previous_length
        if is_short and not _COMPLETE_ENDING.search(line):
            collector.omissions.add(DAMAGED_LINES, bool(line.strip()), number)
        # NFKC turns a full-width colon into an ASCII one.
        elif reader.read_line(number, unicodedata.normalize("NFKC", line)):
            previous_length = len(line.rstrip())


@functools.lru_cache(maxsize=256)
def _tags(*names: str) -> dict[str, str]:
    return tags_of(names)


def _fields(pattern: re.Pattern[str], text: str) -> dict[str, float]:
    return {name.strip(): float(value) for name, value in pattern.findall(text)}


class _Reader:
    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        self.step = self._line_number = 0
        self._epoch: int | None = None
        self._earlier_steps = 0
        self.line_formats = [
            (_MEGATRON, self._megatron),
            (_MEGATRON_VALIDATION, self._megatron_validation),
            (_MINDFORMERS, self._mindformers),
            (_BUILD_NANOGPT, self._build_nanogpt),
            (_STEP, self._named_fields),
            (_LONE_VALIDATION, self._lone_validation),
            (_VOCABULARY, self._vocabulary),
        ]

    def read_line(self, number: int, line: str) -> bool:
        """Returns whether the line is in a known format."""
        self._line_number = number
        for pattern, parse in self.line_formats:
            if match := pattern.search(line):
                parse(match)
                return True
        return False

    def _add(self, step: int, values: dict[str, float], planned: int | None = None) -> None:
        self.step = step
        self.collector.curves.planned_steps = planned or self.collector.curves.planned_steps
        self.collector.add(step, values)

    def _megatron(self, match: re.Match[str]) -> None:
        self.collector.curves.source = "Megatron"
        step, values = int(match[1]), _fields(_MEGATRON_FIELD, match[3])
        skipped = values.get("number of skipped iterations")
        interval = step - self.step
        if skipped is not None and interval > 0:
            values["skipped_share"] = min(skipped / interval, 1)
        if "loss" not in _tags(*values):
            if "number of nan iterations" not in values:
                self.collector.omissions.add(DAMAGED_LINES, line=self._line_number)
                return
            # Megatron prints no loss if it is NaN, or if fp16 skipped every step of the interval.
            has_updates = not skipped or (self.step > 0 and skipped < interval)
            if values["number of nan iterations"] or has_updates:
                values["lm loss"] = math.nan
        self._add(step, values, int(match[2]))

    def _megatron_validation(self, match: re.Match[str]) -> None:
        if "test" not in match[2]:
            self.collector.add(int(match[1] or self.step), {"val_loss": float(match[3])})

    def _mindformers(self, match: re.Match[str]) -> None:
        self.collector.curves.source = "MindFormers"
        epoch, epochs, step, steps = map(int, match.groups()[:4])
        values = _fields(_FIELD, match[5])
        if overflow := re.search(r"overflow cond: (\w+)", match[5]):
            values["skipped_share"] = float(overflow[1] == "True")
        self._add((epoch - 1) * steps + step, values, epochs * steps)

    def _build_nanogpt(self, match: re.Match[str]) -> None:
        self.collector.curves.source = "build-nanogpt"
        if match[3]:
            self._add(int(match[1]), {match[2]: float(match[3])})
        else:
            self.collector.omissions.add(DAMAGED_LINES, line=self._line_number)

    def _named_fields(self, match: re.Match[str]) -> None:
        values = _fields(_FIELD, f"{match.string[: match.start()]} | {match.string[match.end() :]}")
        if _tags(*values).keys() & LOSSES:
            # Beside an epoch, the total may be that of one epoch.
            planned = int(match[2] or 0) if "epoch" not in _tags(*values) else None
            step = int(match[1].replace(",", ""))
            if match[2] and (epoch := _EPOCH.search(match.string)):
                step, planned = self._global_step(int(epoch[1]), step, int(match[2])), None
            self._add(step, values, planned)
        elif re.search(r"\b(loss|trl|tel)\W*($|[:=])", match.string):
            self.collector.omissions.add(DAMAGED_LINES, line=self._line_number)

    def _global_step(self, epoch: int, step: int, steps: int) -> int:
        """Counts steps across epochs, since many loops start from 1 again in each."""
        if self._epoch is not None and epoch > self._epoch:
            self._earlier_steps += steps if self._earlier_steps + step <= self.step else 0
        self._epoch = epoch
        return self._earlier_steps + step

    def _lone_validation(self, match: re.Match[str]) -> None:
        self.collector.add(self.step, {match[1]: float(match[2])})

    def _vocabulary(self, match: re.Match[str]) -> None:
        if (size := int(match[1] or match[2])) > 1:
            self.collector.curves.baselines["uniform_loss"] = math.log(size)

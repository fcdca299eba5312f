"""ROUGE and BLEU as their libraries score by default, with a token for each Chinese character."""

import re
import statistics
import unicodedata
from collections.abc import Sequence

from stoker.extras import is_usable

_KANA = "\u3041-\u30ff"
_IDEOGRAPHS = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_CJK_PUNCTUATION = "\u3001-\u3040\ufe30-\ufe4f\uff01-\uff65·—‘’“”…"  # and full-width forms
_CJK_LETTER = re.compile(f"[{_KANA}{_IDEOGRAPHS}]")
_CJK_CHARACTER = re.compile(f"([{_KANA}{_IDEOGRAPHS}{_CJK_PUNCTUATION}])")


class Segmenter:
    """As rouge_score's own tokenizer, which would drop every letter outside ASCII."""

    def tokenize(self, text: str) -> list[str]:
        text = text.lower()
        parts = _CJK_CHARACTER.split(text) if _CJK_LETTER.search(text) else [text]
        return [
            token
            for number, part in enumerate(parts)
            for token in ([part] if number % 2 else _words(part))
        ]


def _words(text: str) -> list[str]:
    """Runs of letters and digits, with their marks: `\\w` would split Hindi at its vowels."""
    kept = (char if _is_in_word(char) else " " for char in text)
    return [word for word in "".join(kept).split() if any(map(str.isalnum, word))]


def _is_in_word(char: str) -> bool:
    return char.isalpha() or char.isdecimal() or unicodedata.category(char).startswith("M")


def overlap_scores(predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """From 0 to 1. A score whose library is missing is left out."""
    scores: dict[str, float] = {}
    for library, scorer in SCORERS.items():
        if is_usable(library):
            scores |= scorer(predictions, references)
    return scores


def _rouge(predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """The mean F1 of the rows."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rouge1", "rougeL"], tokenizer=Segmenter())
    rows = [scorer.score(*pair) for pair in zip(references, predictions, strict=True)]
    return {
        "rouge-1": statistics.fmean(row["rouge1"].fmeasure for row in rows),
        "rouge-l": statistics.fmean(row["rougeL"].fmeasure for row in rows),
    }


def _bleu(predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Over all rows at once."""
    from sacrebleu.metrics import BLEU

    tokenizer = "zh" if any(map(_CJK_LETTER.search, references)) else BLEU.TOKENIZER_DEFAULT
    # Its tokenizer for Chinese would leave a run of Japanese kana as one word.
    ours, theirs = (
        [re.sub(f"[{_KANA}]", r" \g<0> ", text) for text in texts]
        for texts in (predictions, references)
    )
    scores = {}
    for order in (1, 4):
        bleu = BLEU(tokenize=tokenizer, max_ngram_order=order, force=True)
        scores[f"bleu-{order}"] = min(bleu.corpus_score(ours, [theirs]).score / 100, 1.0)
    return scores


SCORERS = {"rouge-score": _rouge, "sacrebleu": _bleu}

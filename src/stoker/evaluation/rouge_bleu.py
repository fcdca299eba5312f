"""ROUGE and BLEU, with a token for each Chinese character."""

import re
import statistics
from collections.abc import Sequence

from stoker.extras import is_usable

# Ideographs, kana, and the punctuation and full-width forms that are written among them.
_CJK = (
    "\u3001-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\ufe30-\ufe4f\uff01-\uff65"
    "\U00020000-\U0003134f·—‘’“”…"
)
_TOKEN = re.compile(f"[{_CJK}]|[^\\s{_CJK}]+")


class Segmenter:
    """Other text splits at white space, and keeps its case."""

    def tokenize(self, text: str) -> list[str]:
        return _TOKEN.findall(text)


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

    ours, theirs = (
        [" ".join(Segmenter().tokenize(t)) for t in ts] for ts in (predictions, references)
    )
    scores = {}
    for order in (1, 4):
        bleu = BLEU(tokenize="none", max_ngram_order=order, smooth_method="exp", force=True)
        scores[f"bleu-{order}"] = min(bleu.corpus_score(ours, [theirs]).score / 100, 1.0)
    return scores


SCORERS = {"rouge-score": _rouge, "sacrebleu": _bleu}

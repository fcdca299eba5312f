"""`stoker eval`: the loss on text, and on examples also the scores of the model's own answers.

Multiple-choice questions and lm-eval's tasks are passed on to `benchmarks.py`.
"""

import math
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from stoker import console
from stoker.config.settings import DataSettings, Settings, fill
from stoker.data.batches import Batch, Collator
from stoker.data.cache import Cache
from stoker.data.examples import audit
from stoker.data.examples.building import Example, ExampleBuilder
from stoker.data.examples.encoding import Encoder
from stoker.data.examples.questions import holds_questions
from stoker.data.examples.rows import PreferenceRowsError, has_columns
from stoker.data.examples.sets import Selection
from stoker.data.pretrain.corpus import find_sources, tokenised, whole_stream
from stoker.data.pretrain.windows import EvaluationSequences
from stoker.data.prompt_format import (
    choose_chat_template,
    choose_format,
    encoder_for,
    prefer_chat_template,
    prefer_own_separator,
    set_prompt_format,
)
from stoker.data.sources import find_tables, require_paths, store_prefix
from stoker.data.tokenizer import Tokenizer
from stoker.device import Compute, choose_compute
from stoker.errors import StokerError
from stoker.evaluation import benchmarks, predictions
from stoker.evaluation.predictions import SCORERS, overlap_scores
from stoker.evaluation.request import (
    EvalOptions,
    predictions_file,
    require_seq_len_fits,
    require_writable_files,
    show_result,
    write_predictions,
)
from stoker.extras import note_missing
from stoker.i18n import tr
from stoker.inference.reasoning import has_reasoning_tags
from stoker.models.causal_lm import CausalLM
from stoker.models.loading import SavedModel, model_inputs, open_model
from stoker.objectives.loss import Score, sum_losses
from stoker.objectives.pretrain import text_batches
from stoker.objectives.sft import example_batches
from stoker.outputs import inputs_of
from stoker.recipe.lengths import MAX_DEFAULT_SEQ_LEN

MAX_DEFAULT_TEXT_SEQ_LEN = 1024
MICRO_BATCH_TOKENS = 4096
# Unless the user sets them, these settings are taken from the run that trained the model.
AS_IN_TRAINING = (
    "data.text",
    "data.isolate_documents",
    "data.reset_positions",
    "data.too_long",
    "data.chat_template_kwargs",
)


def evaluate(
    model: str, checkpoint: str, overrides: dict[str, Any], request: EvalOptions
) -> dict[str, Any]:
    """Prints each score as it comes, and returns them all."""
    inputs = inputs_of(overrides) | model_inputs(model) | {"--tasks": request.tasks}
    require_writable_files(request, inputs)
    saved_model = open_model(model, checkpoint, backend=overrides.get("model.backend"))
    if request.include_path and not request.tasks:
        raise StokerError("--include_path is a folder of lm-eval's tasks. Name one with --tasks.")
    if request.tasks:
        return benchmarks.evaluate_tasks(saved_model, overrides, request)
    data = Settings.from_flat(overrides).data
    if request.choices or _holds_questions(data, saved_model):
        return benchmarks.evaluate_questions(saved_model, overrides, request)

    settings = _settings(saved_model, overrides)
    if request.limit:
        raise StokerError("--limit counts questions. For this data, use --eval.tokens.")
    if settings.eval.shots:
        console.note(
            tr("eval.shots is for multiple-choice questions, and is not used on this data.")
        )
    compute = choose_compute(settings.train)
    collate = Collator.for_run(settings, saved_model.tokenizer, compute)
    with tempfile.TemporaryDirectory() as scratch:
        cache = Cache(Path(scratch))
        if settings.data.format == "text":
            return _evaluate_text(saved_model, settings, collate, compute, cache)
        return _evaluate_examples(saved_model, settings, collate, compute, cache, request)


def _holds_questions(data: DataSettings, saved_model: SavedModel) -> bool:
    """Whether the data is multiple choice. It is not if the user or the run names other columns."""
    paths = require_paths(data.path)
    run_data = (saved_model.run_settings or Settings()).data
    with console.muted():
        if data.source or data.format or data.text != DataSettings.text:
            return False
        if any(map(store_prefix, paths)):
            return False
        first_file = find_tables(paths, data, "test").files[0]
    if not holds_questions(first_file, data):
        return False
    if run_data.source and has_columns(first_file, run_data, data):
        console.note(
            tr("The rows are read as the run read them. For accuracy, add --choices text.")
        )
        return False
    return True


def _settings(saved_model: SavedModel, overrides: dict[str, Any]) -> Settings:
    """Resolves the settings, so that the data is formatted as the model saw it in training."""
    run_settings, tokenizer = saved_model.run_settings or Settings(), saved_model.tokenizer
    as_in_training = {name: run_settings.flat()[name] for name in AS_IN_TRAINING}
    as_in_training["data.parse_special_tokens"] = tokenizer.prompting.parse_special_tokens
    settings = Settings.from_flat(as_in_training | overrides)
    if settings.eval.tokens == 0:
        raise StokerError(
            "eval.tokens 0 leaves nothing to score. Leave it out to score everything."
        )
    model, data, train = saved_model.settings, settings.data, settings.train
    choose_chat_template(tokenizer, data)
    trained_format = tokenizer.prompting.format
    data = choose_format(data, usual=replace(run_settings.data, format=trained_format), use="test")
    if "data.format" not in overrides:
        data = prefer_chat_template(data, tokenizer)
        if data.format == "pairs" and trained_format == "chat":
            data = replace(data, format="chat")
    if trained_format == "text":
        data = prefer_own_separator(data, use="test")
    set_prompt_format(tokenizer, data)
    data = fill(data, reset_positions=data.isolate_documents)
    max_seq_len = MAX_DEFAULT_TEXT_SEQ_LEN if data.format == "text" else MAX_DEFAULT_SEQ_LEN
    train = fill(train, seq_len=run_settings.train.seq_len or min(model.context, max_seq_len))
    train = fill(train, micro_batch_size=max(MICRO_BATCH_TOKENS // train.seq_len, 1))
    require_seq_len_fits(train.seq_len, model)
    return replace(settings, data=data, train=train)


def _evaluate_text(
    saved_model: SavedModel, settings: Settings, collate: Collator, compute: Compute, cache: Cache
) -> dict[str, Any]:
    seq_len, max_tokens = settings.train.seq_len, settings.eval.tokens
    sources, _ = find_sources(settings.data.path, settings.data, "test")
    streams = [whole_stream(store) for store in tokenised(sources, saved_model.tokenizer, cache)]
    max_windows = math.ceil(max_tokens / seq_len) if max_tokens else None
    windows = EvaluationSequences(streams, seq_len, max_windows)
    if not len(windows):
        raise StokerError("Too little text: a score needs at least two tokens.")
    batches = text_batches(windows, range(len(windows)), collate)
    model = saved_model.for_inference(compute)
    scores = _loss(model, saved_model.tokenizer, batches, len(windows) * seq_len)
    total = sum(len(stream) - 1 for stream in streams)
    show_result("tokens", tr("{scored:,} of {total:,}", scored=scores["tokens"], total=total))
    return scores


def _evaluate_examples(
    saved_model: SavedModel,
    settings: Settings,
    collate: Collator,
    compute: Compute,
    cache: Cache,
    request: EvalOptions,
) -> dict[str, Any]:
    data, seq_len = settings.data, settings.train.seq_len
    encoder = encoder_for(saved_model.tokenizer, data)
    files = find_tables(require_paths(data.path), data, "test").show("test").files
    if request.max_new_tokens != 0:
        folder = saved_model.checkpoint.run.path if saved_model.checkpoint else Path()
        out = predictions_file(request, folder, files[0])
    builder = ExampleBuilder(files, data, encoder, seq_len)
    all_examples = _encode_examples(builder, cache)
    all_examples.store.account.show()
    audit.show_tables({tr("evaluation"): audit.account(all_examples)})
    console.say()
    subset = all_examples.subsampled(settings.eval.tokens) if settings.eval.tokens else all_examples
    model, batches = saved_model.for_inference(compute), example_batches(subset, settings, collate)
    scores = _loss(model, saved_model.tokenizer, batches, subset.tokens)
    counts = tr("{scored:,} of {total:,}", scored=len(subset), total=len(all_examples))
    show_result(tr("examples"), counts)
    scores |= {"examples": len(subset), "rows": asdict(all_examples.store.tally)}
    if request.max_new_tokens == 0:
        return scores

    note_missing(*SCORERS)
    scored = set(subset.numbers.tolist())
    examples = [example for index, example in enumerate(builder.examples()) if index in scored]
    return scores | _score_answers(model, encoder, examples, settings, request.max_new_tokens, out)


def _score_answers(
    model: CausalLM,
    encoder: Encoder,
    examples: list[Example],
    settings: Settings,
    max_new_tokens: int | None,
    out: Path,
) -> dict[str, Any]:
    """Generates an answer to each example, writes them to `out`, and compares with the targets."""
    seq_len, truncation = settings.train.seq_len, settings.data.too_long
    limit = max_new_tokens or predictions.default_answer_tokens(examples, seq_len)
    # The default limit follows the targets, which say nothing of how long a model reasons.
    reasoning_tokens = 0 if max_new_tokens else seq_len
    rows = predictions.predict(
        model, encoder, examples, seq_len, limit, truncation, reasoning_tokens
    )
    write_predictions(out, map(asdict, rows))

    answers, targets = [row.predicted_answer for row in rows], [row.target_answer for row in rows]
    scores = overlap_scores(answers, targets)
    matches = sum(row.predicted_answer == row.target_answer for row in rows)
    scores["exact_match"] = matches / len(rows)
    for name, score in scores.items():
        show_result(name, f"{score:.4f}")
    stopped = sum(row.stopped for row in rows)
    text = tr(
        "{stopped:,} of {total:,} answers, within {limit:,} tokens",
        stopped=stopped,
        total=len(rows),
        limit=limit,
    )
    if reasoning_tokens and any(has_reasoning_tags(row.prediction) for row in rows):
        text += tr(" and {tokens:,} more for reasoning", tokens=reasoning_tokens)
    show_result(tr("stopped"), text)
    if truncated := sum(row.source_shortened for row in rows):
        text = tr("{prompts:,} prompts, to leave room for the answer", prompts=truncated)
        show_result(tr("truncated"), text)
    show_result(tr("predictions"), str(out))
    return scores | {"stopped": stopped / len(rows), "predictions": str(out)}


def _encode_examples(builder: ExampleBuilder, cache: Cache) -> Selection:
    try:
        return Selection.whole(cache.examples(builder))
    except PreferenceRowsError:  # That error's advice is for fine-tuning, not for eval.
        raise StokerError(
            "The rows are preference pairs, which are scored against the model that DPO starts "
            "from: give them to `stoker dpo --data.eval_path`. For the loss of the chosen "
            "answers alone, name their columns with --data.source and --data.target."
        ) from None


def _loss(
    model: CausalLM, tokenizer: Tokenizer, batches: Iterable[Batch], tokens: int
) -> dict[str, Any]:
    with console.progress_bar(tr("Evaluating"), tokens) as show_progress:
        score = Score.from_sums(sum_losses(model, batches, tokenizer, on_progress=show_progress))
    perplexity = math.exp(min(score.loss, 700))  # A larger exponent would overflow a float.
    uniform = math.log(model.vocab_size)
    show_result("loss", tr("{loss:.4f} (uniform {uniform:.2f})", loss=score.loss, uniform=uniform))
    show_result("perplexity", f"{perplexity:,.2f}")
    if score.bpb is not None:
        show_result("bits per byte", f"{score.bpb:.4f}")
    return {"loss": score.loss, "bpb": score.bpb, "tokens": score.tokens, "perplexity": perplexity}

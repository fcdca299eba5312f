"""`stoker eval`: what kind of data it is given; the loss, and for examples the answers' scores."""

import json
import math
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from stoker import console
from stoker.config.recipe import LONGEST_DEFAULT_SEQUENCE
from stoker.config.settings import DataSettings, Settings, fill
from stoker.data.batches import Batch, Collator
from stoker.data.cache import Cache
from stoker.data.examples import audit
from stoker.data.examples.building import ExampleBuilder
from stoker.data.examples.questions import holds_questions
from stoker.data.examples.rows import has_columns
from stoker.data.examples.sets import Selection
from stoker.data.formats import (
    choose_chat_template,
    choose_format,
    encoder_for,
    prefer_chat_template,
    prefer_own_separator,
    set_prompt_format,
)
from stoker.data.pretrain.corpus import find_sources, tokenised, whole
from stoker.data.pretrain.windows import EvaluationSequences
from stoker.data.sources import find_tables, require_paths, store_prefix
from stoker.data.tokenizer import Tokenizer
from stoker.device import Compute, choose_compute
from stoker.errors import StokerError
from stoker.evaluation import benchmarks, predictions
from stoker.evaluation.request import (
    PREDICTIONS_FILE,
    Request,
    predictions_file,
    require_writable_files,
    show_figure,
)
from stoker.evaluation.rouge_bleu import SCORERS, overlap_scores
from stoker.extras import note_missing
from stoker.inference.reasoning import has_markers
from stoker.model.decoder import Decoder
from stoker.objectives.loss import Score, sum_losses
from stoker.objectives.pretrain import text_batches
from stoker.objectives.sft import example_batches
from stoker.outputs import inputs_of
from stoker.trainer.inputs import model_inputs
from stoker.trainer.trained import Trained, open_trained

LONGEST_DEFAULT_WINDOW = 1024
MICRO_BATCH_TOKENS = 4096
AS_IN_TRAINING = (
    "data.text",
    "data.isolate_documents",
    "data.reset_positions",
    "data.too_long",
    "data.chat_template_kwargs",
)


def evaluate(
    model: str, checkpoint: str, given: dict[str, Any], request: Request
) -> dict[str, Any]:
    """Prints each score as it comes, and returns them all."""
    require_writable_files(
        request, inputs_of(given) | model_inputs(model) | {"--tasks": request.tasks}
    )
    trained = open_trained(model, checkpoint)
    if request.include_path and not request.tasks:
        raise StokerError("--include_path is a folder of lm-eval's tasks. Name one with --tasks.")
    if request.tasks:
        return benchmarks.on_tasks(trained, given, request)
    data = Settings.from_flat(given).data
    if request.choices or _holds_questions(data, trained):
        return benchmarks.on_questions(trained, given, request)

    settings = _settings(trained, given)
    if request.limit:
        raise StokerError("--limit counts questions. For this data, use --eval.tokens.")
    if settings.eval.shots:
        console.note("eval.shots is for multiple-choice questions, and is not used on this data.")
    compute = choose_compute(settings.train)
    collate = Collator.for_run(settings, trained.tokenizer, compute)
    with tempfile.TemporaryDirectory() as scratch:
        cache = Cache(Path(scratch))
        if settings.data.format == "text":
            return _on_text(trained, settings, collate, compute, cache)
        return _on_examples(trained, settings, collate, compute, cache, request)


def _holds_questions(data: DataSettings, trained: Trained) -> bool:
    """Not where the user, or the run that was tuned on such rows, names the model's input."""
    paths, of_run = require_paths(data.path), (trained.run_settings or Settings()).data
    with console.muted():
        if data.source or data.format or data.text != DataSettings.text:
            return False
        if any(map(store_prefix, paths)):
            return False
        first = find_tables(paths, data, "test").files[0]
    if not holds_questions(first, data):
        return False
    if of_run.source and has_columns(first, of_run, data):
        console.note("The rows are read as the run read them. For accuracy, add --choices text.")
        return False
    return True


def _settings(trained: Trained, given: dict[str, Any]) -> Settings:
    of_run = trained.run_settings or Settings()
    as_in_training = {name: of_run.flat()[name] for name in AS_IN_TRAINING}
    as_in_training["data.parse_special_tokens"] = trained.tokenizer.prompting.parse_special_tokens
    settings = Settings.from_flat(as_in_training | given)
    if settings.eval.tokens == 0:
        raise StokerError(
            "eval.tokens 0 leaves nothing to score. Leave it out to score everything."
        )
    model, data, train = trained.settings, settings.data, settings.train
    choose_chat_template(trained.tokenizer, data)
    taught = trained.tokenizer.prompting.format
    data = choose_format(data, usual=replace(of_run.data, format=taught), use="test")
    if "data.format" not in given:
        data = prefer_chat_template(data, trained.tokenizer)
    if data.format == "pairs" and taught == "chat" and "data.format" not in given:
        data = replace(data, format="chat")
    if taught == "text":
        data = prefer_own_separator(data, use="test")
    set_prompt_format(trained.tokenizer, data)
    data = fill(data, reset_positions=data.isolate_documents)
    longest = LONGEST_DEFAULT_WINDOW if data.format == "text" else LONGEST_DEFAULT_SEQUENCE
    train = fill(train, seq_len=of_run.train.seq_len or min(model.context, longest))
    train = fill(train, micro_batch_size=max(MICRO_BATCH_TOKENS // train.seq_len, 1))
    if model.has_position_table and train.seq_len > model.context:
        raise StokerError(
            f"train.seq_len is {train.seq_len}, and the model has {model.context} positions."
        )
    return replace(settings, data=data, train=train)


def _on_text(
    trained: Trained, settings: Settings, collate: Collator, compute: Compute, cache: Cache
) -> dict[str, Any]:
    seq_len, most_tokens = settings.train.seq_len, settings.eval.tokens
    sources, _ = find_sources(settings.data.path, settings.data, "test")
    streams = [whole(store) for store in tokenised(sources, trained.tokenizer, cache)]
    most = math.ceil(most_tokens / seq_len) if most_tokens else None
    windows = EvaluationSequences(streams, seq_len, most)
    if not len(windows):
        raise StokerError("Too little text: a score needs at least two tokens.")
    batches = text_batches(windows, range(len(windows)), collate)
    model = trained.for_inference(compute)
    scores = _loss(model, trained.tokenizer, batches, len(windows) * seq_len)
    show_figure("tokens", f"{scores['tokens']:,} of {sum(len(stream) - 1 for stream in streams):,}")
    return scores


def _on_examples(
    trained: Trained,
    settings: Settings,
    collate: Collator,
    compute: Compute,
    cache: Cache,
    request: Request,
) -> dict[str, Any]:
    data, seq_len = settings.data, settings.train.seq_len
    encoder = encoder_for(trained.tokenizer, data)
    files = find_tables(require_paths(data.path), data, "test").show("test").files
    if request.max_new_tokens != 0:
        folder = trained.checkpoint.path.parents[1] if trained.checkpoint else Path()
        out = predictions_file(request, folder, files[0])
    builder = ExampleBuilder(files, data, encoder, seq_len)
    everything = _checked(builder, cache)
    everything.store.account.show()
    audit.show_tables({"evaluation": audit.account(everything)})
    console.say()
    chosen = everything.thinned(settings.eval.tokens) if settings.eval.tokens else everything
    model, batches = trained.for_inference(compute), example_batches(chosen, settings, collate)
    scores = _loss(model, trained.tokenizer, batches, chosen.tokens)
    show_figure("examples", f"{len(chosen):,} of {len(everything):,}")
    scores |= {"examples": len(chosen), "rows": asdict(everything.store.tally)}
    if request.max_new_tokens == 0:
        return scores

    note_missing(*SCORERS)
    wanted = set(chosen.numbers.tolist())
    examples = [example for at, example in enumerate(builder.examples()) if at in wanted]
    limit = request.max_new_tokens or predictions.default_answer_tokens(examples, seq_len)
    # The default limit follows the targets, which say nothing of how long a model reasons.
    to_reason = 0 if request.max_new_tokens else seq_len
    made = predictions.predict(model, encoder, examples, seq_len, limit, data.too_long, to_reason)
    PREDICTIONS_FILE.write(out, "\n".join(json.dumps(asdict(p), ensure_ascii=False) for p in made))
    answers = [each.predicted_answer for each in made]
    overlap = overlap_scores(answers, [each.target_answer for each in made])
    matches = sum(each.predicted_answer == each.target_answer for each in made)
    overlap["exact_match"] = matches / len(made)
    for name, score in overlap.items():
        show_figure(name, f"{score:.4f}")
    stopped = sum(each.stopped for each in made)
    within = f"within {limit:,} tokens"
    if to_reason and any(has_markers(each.prediction) for each in made):
        within += f" and {to_reason:,} more for reasoning"
    show_figure("stopped", f"{stopped:,} of {len(made):,} answers, {within}")
    if shortened := sum(each.source_shortened for each in made):
        show_figure("shortened", f"{shortened:,} prompts, to leave room for the answer")
    show_figure("predictions", str(out))
    return scores | overlap | {"stopped": stopped / len(made), "predictions": str(out)}


def _checked(builder: ExampleBuilder, cache: Cache) -> Selection:
    try:
        return Selection.whole(cache.examples(builder))
    except StokerError as error:
        if "`stoker dpo`" not in str(error):  # That message advises on fine-tuning.
            raise
        raise StokerError(
            "The rows are preference pairs, which are scored against the model that DPO starts "
            "from: give them to `stoker dpo --data.eval_path`. For the loss of the chosen "
            "answers alone, name their columns with --data.source and --data.target."
        ) from None


def _loss(
    model: Decoder, tokenizer: Tokenizer, batches: Iterable[Batch], tokens: int
) -> dict[str, Any]:
    with console.progress_bar("Evaluating", tokens) as show:
        score = Score.of(sum_losses(model, batches, tokenizer, on_progress=show))
    perplexity = math.exp(min(score.loss, 700))
    show_figure("loss", f"{score.loss:.4f} (uniform {math.log(model.settings.vocab_size):.2f})")
    show_figure("perplexity", f"{perplexity:,.2f}")
    if score.bpb is not None:
        show_figure("bits per byte", f"{score.bpb:.4f}")
    return {"loss": score.loss, "bpb": score.bpb, "tokens": score.tokens, "perplexity": perplexity}

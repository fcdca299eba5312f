"""Tune, resume, export and sample a tiny model of each causal type, against Transformers.

python -m benchmarks.model_types [TYPE...] [--json FILE] [--backend transformers] [--lora]

A type counts if Transformers itself can build, save, reload and train it on a CPU. Its outcome is
ok, refused (a StokerError), crashed (any other exception) or DIFFERENT (a check failed).
"""

import argparse
import io
import json
import signal
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from transformers import PreTrainedModel

import stoker
from benchmarks.tiny_models import (
    CLOSE,
    EOS,
    auto_class,
    byte_tokenizer,
    causal_model_types,
    write_tiny_model,
)
from stoker.convert.export import export

Outcome = Literal["ok", "refused", "crashed", "DIFFERENT", "left out"]

# Of unequal lengths, and all longer than the models' windows.
EXAMPLES = [
    ("Two and two?", "Four."),
    ("Name a gas.", "Neon, which glows red."),
    ("What is the capital of Peru?", "Lima."),
    ("Hi", "Hello to you."),
    ("Count from one to four.", "One, two, three, four."),
]
PROMPTS = ["Hi", "Name a metal.", "What is the capital of Chile?"]
STEPS, NEW_TOKENS = 4, 8
TOLERANCE = 1e-4
TIME_LIMIT_SECONDS = 120
TOWER_NAMES = ("vision", "visual", "audio", "image", "vqmodel", "multi_modal_projector")
TOKENIZER = byte_tokenizer()


@dataclass
class Result:
    model_type: str
    outcome: Outcome
    detail: str = ""
    probe: str = ""
    seconds: float = 0.0


class Different(Exception):
    """Stoker gave a result, and it is not the right one."""


def _prompt_ids(prompt: str) -> list[int]:
    return TOKENIZER.encode(f"<open>user {prompt}<close><open>assistant ")


def _logits(model: PreTrainedModel, ids: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def reference_loss(model: PreTrainedModel) -> torch.Tensor:
    """The mean over the answers' tokens, from one unpadded example at a time."""
    losses = []
    for prompt, answer in EXAMPLES:
        prompt_ids, answer_ids = _prompt_ids(prompt), [*TOKENIZER.encode(answer), CLOSE]
        logits = _logits(model, prompt_ids + answer_ids)[len(prompt_ids) - 1 : -1]
        losses.append(F.cross_entropy(logits, torch.tensor(answer_ids), reduction="none"))
    return torch.cat(losses).mean()


@torch.no_grad()
def reference_answer(model: PreTrainedModel, prompt: str) -> str:
    """Greedy, with no cache, and among the ids that the tokenizer has."""
    prompt_ids, answer_ids = _prompt_ids(prompt), []
    for _ in range(NEW_TOKENS):
        token = int(_logits(model, prompt_ids + answer_ids)[-1, : len(TOKENIZER)].argmax())
        if token in (CLOSE, EOS):
            break
        answer_ids.append(token)
    return TOKENIZER.decode(answer_ids)


def _load_if_trainable(model_type: str, base: Path) -> PreTrainedModel:
    """Raises whatever keeps Transformers itself from training this type."""
    load = auto_class(model_type).from_pretrained
    trial, report = load(base, output_loading_info=True)
    if report["missing_keys"]:
        raise KeyError(f"Reloading loses {min(report['missing_keys'])}.")
    ids = list(range(100, 132))
    loss = F.cross_entropy(_logits(trial.train(), ids)[:-1], torch.tensor(ids[1:]))
    loss.backward()
    gradients = [each.grad for each in trial.parameters() if each.grad is not None]
    # A fresh copy, because a pass in training mode may change buffers.
    model = load(base).eval().requires_grad_(False)
    if not all(each.isfinite().all() for each in [loss, reference_loss(model), *gradients]):
        raise FloatingPointError("The loss or a gradient is not finite.")
    return model


def _tune(base: Path, out: Path, steps: int, backend: str | None, lora: bool) -> list[dict]:
    rows = [
        {
            "messages": [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": answer},
            ]
        }
        for prompt, answer in EXAMPLES
    ]
    run = stoker.finetune(
        out=str(out),
        model={"init_from": str(base)} | ({"backend": backend} if backend else {}),
        lora={"rank": 4 if lora else 0},
        data={"path": rows, "eval_path": rows},
        # Every step sees all the rows, so the first loss is known.
        train={"steps": steps, "batch_size": len(rows), "seq_len": 192}
        | {"precision": "fp32", "device": "cpu"},
        optim={"lr": 3e-3},
        schedule={"name": "constant", "warmup": 0},
        eval={"every": STEPS // 2},
        log={"sample_tokens": 0},
    )
    return run.metrics


def _column(metrics: list[dict], name: str) -> list[float]:
    return [row[name] for row in metrics if name in row]


def _require_close(check: str, ours: float, theirs: float) -> None:
    if not abs(ours - theirs) <= TOLERANCE:  # NaN must fail too.
        raise Different(f"{check}: {ours:.6f} against {theirs:.6f}, off by {ours - theirs:.1e}")


def _tensors(folder: Path) -> dict[str, torch.Tensor]:
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def _require_none(what: str, names: Iterable[str]) -> None:
    if names := sorted(names):
        raise Different(f"export: {len(names)} {what}, such as {names[0]}")


def _load_export(
    model_type: str, folder: Path, base: Path, original: PreTrainedModel
) -> PreTrainedModel:
    """The exported model, if it is the base in all but its trained values."""
    try:
        model, report = auto_class(model_type).from_pretrained(folder, output_loading_info=True)
    except Exception as error:
        raise Different(f"export: Transformers cannot load it. {_describe(error)}") from error
    if type(model) is not type(original):
        raise Different(f"export: a {type(model).__name__}, not a {type(original).__name__}")
    _require_none("missing weights", report["missing_keys"])
    _require_none("unexpected weights", report["unexpected_keys"])
    before, after = _tensors(base), _tensors(folder)
    _require_none("tensors added or lost", before.keys() ^ after.keys())
    retyped = [name for name in before if before[name].dtype != after[name].dtype]
    _require_none("tensors of another dtype", retyped)
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    if not changed:
        raise Different("export: no weight has changed")
    in_tower = [name for name in changed if any(word in name for word in TOWER_NAMES)]
    _require_none("tensors of a tower changed", in_tower)
    return model.eval().requires_grad_(False)


def _compare(
    model_type: str, original: PreTrainedModel, folder: Path, backend: str | None, lora: bool
) -> None:
    base, run, resumed, exported = (folder / name for name in ("base", "run", "resumed", "export"))
    metrics = _tune(base, run, STEPS, backend, lora)
    losses = _column(metrics, "loss")
    _require_close("first loss", losses[0], reference_loss(original).item())

    _tune(base, resumed, STEPS // 2, backend, lora)
    resumed_losses = _column(_tune(base, resumed, STEPS, backend, lora), "loss")
    if resumed_losses != losses:
        raise Different(f"resume: the losses are {resumed_losses}, not {losses}")

    export(str(run), "latest", exported, adapters=False)
    tuned = _load_export(model_type, exported, base, original)
    _require_close("export's loss", _column(metrics, "val_loss")[-1], reference_loss(tuned).item())

    generator = stoker.load(str(run), device="cpu", precision="fp32")
    answers = generator.generate(PROMPTS, temperature=0, max_new_tokens=NEW_TOKENS)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        expected = reference_answer(tuned, prompt)
        if answer.strip() != expected.strip():
            raise Different(f"generation: {answer!r}, not {expected!r}")


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _outcome(model_type: str, folder: Path, backend: str | None, lora: bool) -> tuple[Outcome, str]:
    try:
        original = _load_if_trainable(model_type, write_tiny_model(model_type, folder / "base"))
    except Exception as error:
        return "left out", _describe(error)
    try:
        _compare(model_type, original, folder, backend, lora)
    except Different as error:
        return "DIFFERENT", str(error)
    except stoker.StokerError as error:
        return "refused", str(error).splitlines()[0]
    except Exception as error:
        return "crashed", _describe(error)
    return "ok", ""


def check_model_type(
    model_type: str, folder: Path, backend: str | None = None, lora: bool = False
) -> Result:
    """Runs every check on one type. `folder` is empty, and gets the base, runs and export."""
    started, output = time.perf_counter(), io.StringIO()
    with redirect_stdout(output), redirect_stderr(output), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outcome, detail = _outcome(model_type, folder, backend, lora)
    lines = (line.strip() for line in output.getvalue().splitlines())
    probe = next((line for line in lines if line.startswith("Probe")), "")
    return Result(model_type, outcome, detail, probe, round(time.perf_counter() - started, 1))


@contextmanager
def _time_limit(seconds: int) -> Iterator[None]:
    """One type that hangs must not stop the sweep."""

    def interrupt(*_: object) -> None:
        raise TimeoutError(f"No result after {seconds} s.")

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def _print_totals(results: list[Result]) -> None:
    counts = Counter(result.outcome for result in results)
    total = len(results) - counts["left out"]
    print(f"\nTransformers {transformers.__version__} trains {total} of {len(results)} types.")
    for outcome in ("ok", "refused", "crashed", "DIFFERENT"):
        print(f"  {outcome:10}{counts[outcome]:4}  {counts[outcome] / max(total, 1):6.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", metavar="TYPE", help="the default is all of them")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--backend", choices=["native", "transformers"])
    parser.add_argument("--lora", action="store_true", help="tune adapters, and export them merged")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.types) - set(causal_model_types())):
        parser.error(f"not a causal model type: {', '.join(unknown)}")
    transformers.logging.set_verbosity_error()

    results = []
    for model_type in arguments.types or causal_model_types():
        with tempfile.TemporaryDirectory() as folder, _time_limit(TIME_LIMIT_SECONDS):
            result = check_model_type(model_type, Path(folder), arguments.backend, arguments.lora)
        results.append(result)
        notes = "  ".join(filter(None, [result.detail, result.probe]))
        print(f"{model_type:26}{result.outcome:10}{result.seconds:5.1f} s  {notes}", flush=True)
        if arguments.json:  # After each type, so that a sweep that is cut short leaves its results.
            arguments.json.write_text(json.dumps([asdict(each) for each in results], indent=1))
    _print_totals(results)


if __name__ == "__main__":
    main()

"""What is not a training step: preparing, starting, resuming, generating, and asking for help."""

import itertools
import json
import subprocess
import sys
import time

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks import ROOT
from benchmarks.contest import spread
from stoker import console
from stoker.config.settings import DataSettings, TrainSettings
from stoker.data.pretrain import indexed
from stoker.data.pretrain.documents import Documents
from stoker.data.tokenizer import open_tokenizer
from stoker.device import choose_compute
from stoker.inference.generate import generate
from stoker.inference.sampling import Sampling
from stoker.models.loading import open_model
from stoker.runs.checkpoints import Checkpoints

SAMPLE_CHARS = 3_000_000
NEW_TOKENS = 48


def _command(*words):
    return [sys.executable, "-m", "stoker", *map(str, words)]


def _run(*words, status=0):
    """Seconds, and peak memory."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.peak", *map(str, words)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"Failed: {command}\n{done.stderr}")
    return time.perf_counter() - began, int(done.stdout.split()[-1])


def _sample(arguments, copies):
    """Some documents of the first corpus, and a file that holds them so many times."""
    with console.muted():
        texts = [text for text, _ in Documents(arguments.corpora[:1], DataSettings()).read("")]
    texts = texts[:: max(sum(map(len, texts)) // SAMPLE_CHARS, 1)] * copies
    path = arguments.scratch / f"sample-{copies}.jsonl"
    path.write_text(
        "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts), "utf-8"
    )
    return texts, path


def _tokenizer(arguments):
    prefix = arguments.scratch / "first"
    if not (folder := prefix.with_suffix(".tokenizer")).exists():
        _run("prepare", "--data.path", _sample(arguments, 1)[1], "--out", prefix)
    return folder


def prepare(arguments):
    folder, (_, small), (texts, large) = (
        _tokenizer(arguments),
        *(_sample(arguments, n) for n in (1, 10)),
    )
    backend, shares, times, peaks = open_tokenizer(folder).backend, [], [], []
    for _ in range(arguments.repeats):
        words = "prepare", "--tokenizer.path", folder, "--out", arguments.scratch / "store"
        once, tenfold = (_run(*words, "--data.path", path) for path in (small, large))
        began = time.perf_counter()
        for start in range(0, len(texts), 1000):
            backend.encode_batch_fast(texts[start : start + 1000])
        shares.append((time.perf_counter() - began) / tenfold[0])
        times.append(tenfold[0] / once[0])
        peaks.append(tenfold[1] / once[1])
    print(
        f"prepare, {console.size(large.stat().st_size)}: {spread(shares)} of the "
        "tokenizer's batch speed"
    )
    print(f"  against a tenth of that text: {spread(times)}x the time, {spread(peaks)}x the memory")


def _seconds_to_step(step, *words):
    began = time.perf_counter()
    with subprocess.Popen(
        _command(*words), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        if not any(line.startswith(f"step {step:,}/") for line in process.stdout):
            sys.exit(f"Failed: {process.args}")
        seconds = time.perf_counter() - began
        process.kill()
    return seconds


def start(arguments):
    prefix, table = arguments.scratch / "huge", arguments.scratch / "lengths"
    row = np.dtype([("length", "<i4")])
    np.full(20_000_000, 500, "<i4").tofile(table)
    indexed.write_index(prefix.with_suffix(".idx"), np.dtype("<u2"), table, row)
    with prefix.with_suffix(".bin").open("wb") as tokens:
        tokens.truncate(2 * 10**10)
    words = ["train", "--data.path", prefix, "--tokenizer.path", _tokenizer(arguments)]
    words += ["--train.batch_size", 8]
    first = [
        _seconds_to_step(1, *words, "--out", arguments.scratch / f"new-{n}")
        for n in range(arguments.repeats)
    ]
    print(f"First step on 10 billion tokens in 20 million documents: {spread(first, '.1f')} s")

    # A real checkpoint, with its counters moved on and a log of that length.
    run, step = arguments.scratch / "old", 1_000_000
    _run(*words, "--train.steps", 1, "--eval.tokens", 0, "--out", run)
    checkpoints = Checkpoints(run / "checkpoints")
    checkpoints.latest().update_state({"step": step, "updates": step, "data": {"cursor": step}})
    checkpoints.latest().path.rename(checkpoints.path_of(step))
    logged = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    with (run / "metrics.jsonl").open("w") as log:
        log.writelines(json.dumps(logged | {"step": n + 1}) + "\n" for n in range(step))
    words += ["--train.steps", 2 * step, "--out", run]
    resumed = [_seconds_to_step(step + 1, *words) for _ in range(arguments.repeats)]
    print(f"Resuming at step one million: {spread(resumed, '.1f')} s")


def generation(arguments):
    """One prompt, and 16 of unequal length, against Transformers in each of its precisions."""
    lengths = np.random.default_rng(0).integers(8, 200, 16)
    batches = [
        [list(range(100, 116))],
        [list(range(100 * n, 100 * n + size)) for n, size in enumerate(lengths, 1)],
    ]
    for name in arguments.models:
        compute = choose_compute(TrainSettings(cpu_bf16=True))
        ours = open_model(name).for_inference(compute)
        load = transformers.AutoModelForCausalLM.from_pretrained
        peers = [load(name, dtype=d).to(compute.device) for d in {torch.float32, compute.dtype}]
        for prompts, temperature in itertools.product(batches, (0.0, 0.8)):
            turns = range(arguments.repeats + 1)  # The first is a warm-up.
            seconds = np.array(
                [_generate_in_turn(ours, peers, prompts, temperature) for _ in turns]
            )[1:]
            line = f"generate, {name}, {compute.precision}, {len(prompts)} prompt(s), "
            line += f"temperature {temperature}: "
            line += f"{spread(len(prompts) * NEW_TOKENS / seconds[:, 0], '.0f')} tokens/s"
            for peer, theirs in zip(peers, seconds.T[1:], strict=True):
                line += f"; {spread(theirs / seconds[:, 0])}x Transformers in {peer.dtype}"
            print(line)


def _generate_in_turn(ours, peers, prompts, temperature):
    tokens = pad_sequence(list(map(torch.tensor, prompts)), batch_first=True, padding_side="left")
    times = [time.perf_counter()]
    with torch.inference_mode():  # as `stoker generate` does
        list(generate(ours, prompts, NEW_TOKENS, Sampling(temperature)))
    times.append(time.perf_counter())
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    if temperature:
        options |= {"do_sample": True, "temperature": temperature, "top_p": 0.95, "top_k": 0}
    for peer in peers:
        on_device = tokens.to(peer.device)
        peer.generate(on_device, attention_mask=(on_device > 0).long(), **options).tolist()
        times.append(time.perf_counter())
    return np.diff(times)


def cli(arguments):
    for words, status in (["--help"], 0), (["train", "--optim.lrr", "1"], 2):
        seconds = [_run(*words, status=status)[0] for _ in range(arguments.repeats)]
        print(f"stoker {' '.join(words)}: {spread(seconds)} s")

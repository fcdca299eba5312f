"""The real llama.cpp and Ollama as oracles, from the folders in STOKER_LLAMA_CPP or from PATH."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request

import numpy as np
import pytest
import torch

ON_ONE_CORE = ("-t", 1, "-ngl", 0)


def program(name):
    path = shutil.which(name, path=os.environ.get("STOKER_LLAMA_CPP", "")) or shutil.which(name)
    return path or pytest.skip(f"{name} is neither in STOKER_LLAMA_CPP nor on PATH")


def call(name, *words, env=None):
    done = subprocess.run(
        [program(name), *map(str, words)], capture_output=True, errors="replace", env=env
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def _text_file(model, text):
    path = model.with_suffix(".txt")
    path.write_bytes(text.encode())
    return path


def token_ids(model, text):
    words = "-f", _text_file(model, text), "--ids", "--no-escape", "--no-parse-special"
    return json.loads(call("llama-tokenize", "-m", model, *words).stdout)


def last_logits(model, text):
    words = "-f", _text_file(model, text), "--save-logits", "--logits-output-dir", model.parent
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    call("llama-debug", "-m", model, *words, *exact, "-c", 256, *ON_ONE_CORE)
    return torch.from_numpy(np.fromfile(model.parent / f"llamacpp-{model.stem}.bin", np.float32))


def perplexity(model, text, context, chunks):
    sizes = "-c", context, "-b", context, "--chunks", chunks
    words = "-f", _text_file(model, text), "--no-escape", "--no-warmup", *sizes, *ON_ONE_CORE
    done = call("llama-perplexity", "-m", model, *words)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])


@torch.no_grad()
def our_perplexity(model, tokenizer, text, context, chunks):
    """Over llama-perplexity's targets: the second half of each chunk."""
    rows = torch.tensor(tokenizer.encode_prompt(text)[: context * chunks]).view(chunks, context)
    if tokenizer.add_start:
        rows[:, 0] = tokenizer.start_id
    logits, targets = model(rows)[:, context // 2 : -1], rows[:, context // 2 + 1 :]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).exp().item()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _serving(words, port, ready, env=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **body):
        data = json.dumps(body).encode() if body else None
        with opener.open(f"http://127.0.0.1:{port}{path}", data, timeout=300) as response:
            return json.load(response)

    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(list(map(str, words)), env=env, **quiet) as process:
        try:
            while True:
                assert process.poll() is None, f"{words[0]} ended"
                with contextlib.suppress(OSError):
                    ask(ready)
                    break
                time.sleep(0.05)
            yield ask
        finally:
            process.terminate()


def llama_server(model):
    port = _free_port()
    words = program("llama-server"), "-m", model, "--port", port, "-c", 256, "-np", 1, "--jinja"
    return _serving([*words, *ON_ONE_CORE], port, "/health")


@contextlib.contextmanager
def ollama(modelfile):
    """A server of its own that has the model under the name `ours`."""
    port, home = _free_port(), modelfile.parent / "ollama"
    env = os.environ | {"HOME": str(home), "OLLAMA_MODELS": str(home), "OLLAMA_NO_CLOUD": "1"}
    env["OLLAMA_HOST"] = f"127.0.0.1:{port}"
    with _serving([program("ollama"), "serve"], port, "/api/version", env) as ask:
        call("ollama", "create", "ours", "-f", modelfile, env=env)
        yield ask

PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
LLAMA_CPP := $(CURDIR)/.venv/llama.cpp
OLLAMA := $(CURDIR)/.venv/ollama
OLDEST := $(CURDIR)/.venv/oldest
NEWEST := $(CURDIR)/.venv/newest

# `make setup KEEP_TORCH=1` uses the packages of $(PYTHON), PyTorch among them, and adds the rest.
# The constraint makes pip refuse a PyTorch outside our range, where it would download another.
TORCH_PIN := from importlib.metadata import version; print("torch==" + version("torch"))
TORCH_HOME := import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])
OWN_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
LOWER_BOUNDS := import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print("\n".join(project["dependencies"]).replace(">=", "=="))
CONDA_ENV := micromamba create -q -y -c conda-forge
# From the checkout. Runs are also passed to and from the interpreter of .venv.
TEST_VERBS := PYTHONPATH=$(CURDIR)/src STOKER_OTHER_PYTHON=$(CURDIR)/$(BIN)/python

.PHONY: setup demo test test-cuda test-oldest test-newest test-all gpu-check lint lock

setup: $(READY)

$(READY): requirements.lock pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
ifdef KEEP_TORCH
	$(PYTHON) -c '$(TORCH_HOME)' > "$$($(BIN)/python -c '$(OWN_PACKAGES)')/kept-torch.pth"
	$(PYTHON) -c '$(TORCH_PIN)' > .venv/kept-torch.txt
	$(BIN)/python -m pip install --quiet --constraint .venv/kept-torch.txt -e '.[dev]'
else
	$(BIN)/python -m pip install --quiet -r requirements.lock
endif
	$(BIN)/python -m pip install --quiet --no-deps -e .
	touch $@

demo: $(READY)
	$(BIN)/stoker demo

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow"

# The stand-in changes PyTorch for good, so each card has a process of its own.
CUDA_TESTS ?= not slow
test-cuda: $(READY)
	$(MAKE) -j 2 --output-sync test-cuda-bf16 test-cuda-fp16
test-cuda-%:
	STOKER_STANDIN=$* $(BIN)/python -m pytest tests/standin -m "$(CUDA_TESTS)"

# Python and every dependency at their lower bounds.
$(OLDEST)/.ready: pyproject.toml | $(READY)
	rm -rf $(@D)
	$(CONDA_ENV) -p $(@D) python=3.11 pip 'pytorch=2.8.0=cpu*'
	$(BIN)/python -c '$(LOWER_BOUNDS)' > $(@D)/lower-bounds.txt
	$(@D)/bin/python -m pip install --quiet -r $(@D)/lower-bounds.txt pytest
	touch $@

# The newest of the few packages that Stoker cannot do without, and no others.
$(NEWEST)/.ready: pyproject.toml | $(READY)
	rm -rf $(@D)
	$(CONDA_ENV) -p $(@D) python pip 'pytorch>=2.14=cpu*'
	$(@D)/bin/python -m pip install --quiet transformers numpy pyyaml rich jinja2 pytest
	touch $@

test-oldest: $(OLDEST)/.ready
test-newest: $(NEWEST)/.ready
test-oldest test-newest:
	$(TEST_VERBS) $(<D)/bin/python -m pytest tests/test_versions.py

# The GGUF tests run llama.cpp and Ollama, and skip where those are missing. Each of the two
# brings its own libggml, so they cannot share an environment.
test-all: $(READY)
	$(MAKE) test-cuda CUDA_TESTS=
	@if command -v micromamba >/dev/null; then $(MAKE) test-oldest test-newest; \
	else echo "Without micromamba, the oldest and newest versions are not tested."; fi
	@if [ -z "$$STOKER_LLAMA_CPP" ] && ! command -v llama-perplexity >/dev/null \
		&& [ ! -x "$(OLLAMA)/bin/ollama" ] && command -v micromamba >/dev/null; then \
		$(CONDA_ENV) -p "$(LLAMA_CPP)" 'llama.cpp=*=cpu*' && $(CONDA_ENV) -p "$(OLLAMA)" 'ollama=*=cpu*'; \
	fi
	STOKER_LLAMA_CPP="$${STOKER_LLAMA_CPP:-$(OLLAMA)/bin:$(LLAMA_CPP)/bin}" \
		$(BIN)/pytest -n 2 --dist loadgroup

# `make gpu-check REHEARSE=1` runs a tiny version on any device.
# It needs no install: without .venv it uses $(PYTHON).
gpu-check:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu $(if $(REHEARSE),--rehearse)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# Versions only: no index, no build tag, and none of the CUDA packages that torch picks by platform.
lock:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' \
		| grep -viE '^(nvidia|cuda|triton)' > requirements.lock

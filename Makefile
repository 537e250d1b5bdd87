# Each target sets up what it needs. Python 3.11 or later must be installed, and for the cluster tests micromamba.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
LOWEST := .venv/lowest

.PHONY: demo check test test-card test-gpu test-lowest test-system test-vllm test-vllm-full

demo: $(READY)
	$(BIN)/tuner run configs/l40s-qwen3-14b.yaml --simulate

check: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests often wait on scripted servers, so more workers than cores pay off. That leaves no core for
# NumPy's own threads.
test test-system test-lowest: export OPENBLAS_NUM_THREADS = 1

test: $(READY)
	$(BIN)/pytest -q -n 3 --dist worksteal

test-system: $(READY)
	$(BIN)/pytest -q -n 3 --dist worksteal -m "system and not cluster"
	$(BIN)/pytest -q -m "system and cluster"

# Old releases use what their own dependencies have since deprecated, which users never see.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -q -n 3 --dist worksteal -W ignore::DeprecationWarning

test-vllm: $(READY)
	$(BIN)/python -m tests.rigs.install
	$(BIN)/pytest -q -m "vllm and not vllm_full"

test-vllm-full: $(READY)
	$(BIN)/python -m tests.rigs.install
	$(BIN)/pytest -q -m "vllm or vllm_full"

# On an idle NVIDIA GPU, with no vLLM.
test-card: $(READY)
	$(BIN)/pytest -q -m card tests/gpu

# Against your own vLLM and GPU. See docs/testing.md.
VLLM ?= vllm
MODEL ?= Qwen/Qwen3-0.6B
test-gpu: $(READY)
	$(BIN)/python -m tests.gpu --vllm="$(VLLM)" --model="$(MODEL)" --flags="$(FLAGS)"

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(LOWEST)/.installed: pyproject.toml constraints.txt tests/lowest.py
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) tests/lowest.py > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --quiet --requirement $(LOWEST)/requirements.txt --editable .
	touch $@

# Every target sets up what it needs in $(VENV). FLAGS go to the command: make serve FLAGS="--port 8001"
PYTHON ?= python3
VENV ?= .venv
FLAGS ?=

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
TORCH := $(shell grep '^torch==' constraints.txt)

.PHONY: serve demo vllm test pytest test-gpu quick lint install constraints

serve: $(VENV)/.server
	$(BIN)/warmloop serve --prewarm-inference $(FLAGS)

demo: $(VENV)/.server
	$(BIN)/warmloop demo $(FLAGS)

# vLLM pins another torch and FastAPI than constraints.txt does, so it gets an environment of its own.
# The server looks for its command beside `warmloop`.
vllm: | $(BIN)/python
	$(PYTHON) -m venv $(VENV)/vllm
	$(VENV)/vllm/bin/python -m pip install --disable-pip-version-check 'vllm>=0.32'
	ln -sf ../vllm/bin/vllm $(BIN)/vllm

test: lint pytest

# tests/conftest.py orders the files. xdist would go by their number of tests, which leaves the longest until last.
pytest: install
	$(PYTEST) --no-loadscope-reorder $(FLAGS)

# Only the files with such tests are collected, so this needs neither Ray nor a browser.
test-gpu: install
	TEST_GPU=1 $(BIN)/python -m pytest -m gpu --numprocesses 4 --dist loadgroup $$(grep -rl --include='test_*.py' 'mark\.gpu' tests) $(FLAGS)

quick: lint
	$(PYTEST) -m "smoke or not slow" $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

install: $(VENV)/.dev

# Pins what is installed now. torch's own CUDA libraries follow its build, so they are left out.
constraints: install
	$(BIN)/python -m pip freeze --exclude-editable | grep -Eiv '^(nvidia-|cuda-|uv=)' | sed 's/+.*//' > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "warmloop needs Python 3.11 or newer: pass PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# The default torch for Linux is several GB of CUDA, for recent drivers only. So without a GPU, take a CPU build if pip
# knows one; otherwise uv picks a build by the driver. Where neither can, the next step installs the default.
$(VENV)/.torch: constraints.txt | $(BIN)/python
	@echo "Installing the torch that suits this machine"
	-@{ ! command -v nvidia-smi && $(PIP) '$(TORCH)+cpu'; } 2> /dev/null \
		|| { $(PIP) uv && $(BIN)/uv pip install --python $(BIN)/python --torch-backend auto '$(TORCH)'; }
	@touch $@

$(VENV)/.server: pyproject.toml $(VENV)/.torch
	$(PIP) --editable .
	@touch $@

# The tests only read the chat templates in TRL's wheel, so its dependencies are left out.
$(VENV)/.dev: $(VENV)/.server
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps trl
	@touch $@

PYTHON ?= python3
BIN := .venv/bin
# NVIDIA's GPUs are reached through cuda-bindings, which other machines can do without.
EXTRAS := test$(shell command -v nvidia-smi >/dev/null && echo ,cuda)

.PHONY: demo test test-slow lint format docs

demo: .venv/installed
	mkdir -p build/demo
	cd build/demo && ../../$(BIN)/python ../../examples/client/demo.py

test: .venv/installed
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 -m "not slow" $(PYTEST_FLAGS)

test-slow: .venv/installed
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 -m slow $(PYTEST_FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff format

docs: .venv/installed-dev
	$(BIN)/pdoc --docformat google --output-directory build/reference rocroller rocroller.emulator \
	  $$($(BIN)/python -c "import torch; print('rocroller.nn')" 2>/dev/null)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev,$(EXTRAS)]"
	touch $@

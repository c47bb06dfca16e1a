PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint format docs

demo: .venv/installed
	mkdir -p build/demo
	cd build/demo && ../../$(BIN)/rocroller gemm --M=512 --N=768 --K=512 \
	  --mac_m=128 --mac_n=256 --mac_k=16 --alpha=2.0 --beta=0.5 \
	  --workgroup_size_x=256 --workgroup_size_y=1 \
	  --type_A=half --type_B=half --type_C=half --type_D=half --type_acc=float \
	  --num_warmup=2 --num_outer=10 --num_inner=1 --trans_A=N --trans_B=T \
	  --loadLDS_A=True --loadLDS_B=True --storeLDS_D=False --scheduler=Priority \
	  --visualize=True --match_memory_access=False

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
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev,test]"
	touch $@

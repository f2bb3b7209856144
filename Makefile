PYTHON ?= python3
BIN := .venv/bin
# The release of torch that the tests and benchmarks are run with.
TORCH := torch==2.13.0
CPU_WHEELS := https://download.pytorch.org/whl/cpu

.PHONY: install demo test format

install: .venv/installed

.venv/installed: pyproject.toml Makefile
	$(PYTHON) -m venv .venv
# Without an NVIDIA GPU, try PyTorch's CPU builds first: on Linux, PyPI's bring several GB of CUDA.
	nvidia-smi >/dev/null 2>&1 || $(BIN)/pip install -q --no-deps --retries 0 --timeout 15 --index-url $(CPU_WHEELS) $(TORCH) \
		|| echo "No CPU build of torch at $(CPU_WHEELS); using pip's own sources."
	$(BIN)/pip install -q $(TORCH) -e ".[test]"
# Its own pins conflict with Stable-Baselines3.
	$(BIN)/pip install -q --no-deps safety-gymnasium==1.0.0
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

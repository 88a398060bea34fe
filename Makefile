PYTHON ?= python3
MODEL ?= syncnet
BIN := .venv/bin
# One rank a GPU, or two on the CPU.
RANKS ?= $(shell $(BIN)/python -c "import torch; print(torch.cuda.device_count() or 2)")

.PHONY: setup demo test test-quick soak dry-run gpu-check

setup: .venv/installed

.venv/installed: requirements.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements-dev.txt
	touch $@

demo: setup
	$(BIN)/python -m tools.demo_data $(MODEL)
	$(BIN)/torchrun --standalone --nproc_per_node $(RANKS) train_$(MODEL).py --config_path configs/$(MODEL)/demo.yaml

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadgroup

test-quick: setup
	$(BIN)/pytest -n 2 tests/unit

soak: setup
	$(BIN)/pytest -m soak --durations=0

dry-run: setup
	@$(BIN)/python -m tools.dry_run

gpu-check: setup
	@$(BIN)/python -m tools.gpu_check

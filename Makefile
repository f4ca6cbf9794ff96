PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

# The oldest release that the package declares, and whichever is the newest.
TORCHES ?= torch==2.9.0 torch

.PHONY: run test lint matrix test-torches

run: $(READY)
	$(BIN)/undivided bench $(ARGS)

# Each worker makes its own CUDA context, so their number is capped.
test: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

test-torches: $(READY)
	for torch in $(TORCHES); do \
		$(BIN)/python tools/environments.py $$torch -m pytest -m "not gpu" --numprocesses auto --maxprocesses 8 $(ARGS) \
			|| exit; \
	done

matrix: $(READY)
	$(BIN)/python tools/matrix.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(READY): requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --requirement requirements.txt
	$(BIN)/pip install --no-deps --no-build-isolation --editable .
	touch $@

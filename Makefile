PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: run test lint

run: $(READY)
	$(BIN)/undivided bench $(ARGS)

# Each worker makes its own CUDA context, so their number is capped.
test: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 $(ARGS)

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

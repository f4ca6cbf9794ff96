PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

# The oldest release that the package declares, and whichever is the newest.
TORCHES ?= torch==2.9.0 torch

.PHONY: run test lint matrix test-torches test-older-cards test-vllm sanitize sweep-models

run: $(READY)
	$(BIN)/undivided bench $(ARGS)

# Each worker makes its own CUDA context, so their number is capped.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

test: $(READY)
	$(PYTEST) $(ARGS)

test-older-cards: $(READY)
	for card in sm_80 sm_86 sm_89; do $(PYTEST) -m gpu -k cuda-triton --triton-arch $$card $(ARGS) || exit; done

# Without PyTorch's allocator each tensor has bounds of its own. Only memcheck looks at the kernels that Triton wrote.
SANITIZER := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1
SANITIZED = $(PYTEST) tests/backends/test_few_ctas.py $(ARGS)
sanitize: $(READY)
	$(SANITIZER) --tool memcheck $(SANITIZED)
	$(SANITIZER) --tool synccheck --kernel-name kns=undivided $(SANITIZED) -k hopper
	$(SANITIZER) --tool racecheck --kernel-name kns=undivided $(SANITIZED) -k hopper --racecheck

test-torches: $(READY)
	for torch in $(TORCHES); do \
		$(BIN)/python tools/environments.py $$torch -m pytest -m "not gpu" --numprocesses auto --maxprocesses 8 $(ARGS) \
			|| exit; \
	done

# vLLM's wheel asks for gigabytes of CUDA packages and for another torch, none of which the CPU needs.
test-vllm: $(READY)
	$(BIN)/python tools/environments.py "--no-deps -r tests/engines/vllm.txt" -m pytest tests/engines $(ARGS)

matrix: $(READY)
	$(BIN)/python tools/matrix.py $(ARGS)

sweep-models: $(READY)
	$(BIN)/python tools/sweep_models.py $(ARGS)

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

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
READY := .venv/.ready
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')

.PHONY: serve test unit lint bench setup

serve: $(READY)
	$(BIN)/baton serve $(MODEL) $(ARGS)

test: $(READY)
	$(BIN)/pytest $(ARGS)

# The core, the protocol and the API, in under a minute. It loads no model.
UNIT := tests/workers/core tests/workers/protocol tests/kvtransfer/test_protocol.py tests/sim \
	tests/cluster/api tests/cluster/config tests/cluster/ingress tests/cluster/routing
unit: $(READY)
	BATON_SIM_SEEDS=100 $(BIN)/pytest $(UNIT) --ignore tests/cluster/api/served -m 'not slow' $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.serving $(ARGS)

setup: $(READY)

$(READY): pyproject.toml Makefile
	$(PYTHON) -m venv .venv
ifneq ($(HAS_GPU),)
	$(BIN)/pip install torch==2.13.0 -e '.[cuda,dev]'
else
	$(BIN)/pip install torch==2.13.0 -e '.[dev]'
	@# Only FlashInfer's Python and Triton, which the emulated GPU runs.
	$(BIN)/pip install --no-deps flashinfer-python==0.7.8 triton==3.7.1 \
		apache-tvm-ffi einops ninja nvidia-ml-py tabulate
endif
	touch $@

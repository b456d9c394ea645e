# The tested Python where it runs, else the nearest.
PYTHON ?= $(shell for each in python3.11 python3.12 python3.13 python3; do $$each -c '' 2>/dev/null && break; done; echo $$each)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt
PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder

.PHONY: install demo test-tools test test-quick test-full lint format benchmark gpu-check gpu-kit deployment-check fuzz

install: .venv/installed
	@scripts/install-redis.sh .venv

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "Tuneyard needs Python 3.11 or newer: make PYTHON=/path/to/python3.11")'
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip
	$(PIP) --editable '.[all]' --group dev --group bench
	touch $@

demo: install
	$(BIN)/python examples/demo/demo.py

test-tools: install
	@scripts/install-s3-server.sh .venv
	@scripts/install-llama-cpp.sh .venv
	@scripts/install-chromium.sh .venv
	@scripts/install-triton.sh .venv

# One worker more than there are cores, since the tests of faults spend half their time waiting.
test: test-tools
	$(PYTEST) --numprocesses 3

test-quick: install
	$(PYTEST) --numprocesses 2 -m "not slow and not full"

test-full: test-tools
	$(PYTEST) --numprocesses 3 -m ""

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

benchmark: install
	@if command -v nvidia-smi >/dev/null; then $(PIP) --group bench-gpu; fi
	$(BIN)/python -m benchmarks.speed $(BENCHMARK)

fuzz: install
	FUZZ_EXAMPLES=300 FUZZ_SEED=$$(date +%s) $(BIN)/pytest -rP tests/service/routes/test_fuzzing.py

deployment-check: install
	@scripts/install-deployment-tools.sh .tools
	$(BIN)/pytest -ra tests/deployment/check_*.py

gpu-check: install
	$(BIN)/pytest --numprocesses 4 -m gpu tests/trainer/jobs/test_gpu.py tests/core/test_machine.py
	$(MAKE) benchmark BENCHMARK='--cases full auto fp8 --profile runs/profile'

gpu-kit: install
	$(BIN)/python -m scripts.make_gpu_kit $(if $(CHATS),--chats "$(CHATS)")

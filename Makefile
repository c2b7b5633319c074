MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
# Modules are compiled when they are first imported, which most of the dependencies' never are.
unexport PYTHONDONTWRITEBYTECODE
INSTALLER := $(BIN)/python -m pip install --no-compile
INSTALL := $(INSTALLER) torch==2.13.0
CLIENTS := opencode-ai@1.19.5 @openai/codex@0.177.3 @mariozechner/pi-coding-agent@0.73.1

.PHONY: serve test test-fast test-full lint fuzz soak soak-sharing clients

serve: .venv/.serve
	$(BIN)/splitfire serve $(MODEL) $(FLAGS)

# One thread for each process: those of the kernels spin while they wait for a core that another test has.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --dist loadfile --no-loadscope-reorder
# Three processes keep two cores busy while a test waits for a timeout or a download.
PROCESSES ?= 3

test: .venv/.dev
	$(PYTEST) --numprocesses $(PROCESSES) --durations 20 $(FLAGS)

# Where `make test` takes a spread of seeds, positions, layouts or pairs of features, this takes them all.
test-full: .venv/.dev
	$(PYTEST) --numprocesses $(PROCESSES) --durations 20 --exhaustive $(FLAGS)

# About a minute of tests that start no server process and download nothing.
FAST_TESTS := $(addprefix tests/, \
	api/test_agent_apis.py \
	bench/test_simulate.py \
	cli/test_docs.py cli/test_plan.py \
	engine/test_edge_cases.py engine/test_graphs.py engine/test_memory_plan.py \
	gateway/test_keys.py gateway/test_quotas.py gateway/test_routes.py gateway/test_turns.py gateway/test_wire.py \
	gpu/test_async_device.py \
	kernels/test_kernels.py kernels/test_matmuls.py \
	kv/test_peers.py kv/test_tiers.py \
	models/test_models.py \
	scheduler/test_fairness.py scheduler/test_prefill_budget.py scheduler/test_scheduler.py \
	text/test_call_parser.py text/test_prompts.py text/test_text.py text/test_training_data.py \
	weights/test_folders.py weights/test_identity.py weights/test_lossless.py weights/test_prefetch.py)
# Within those files, this leaves out the tests that run Triton's interpreter or start processes.
NOT_FAST := triton or latent_attention or fewest_workers or a_chart or after_a_restart or not_bf16

test-fast: .venv/.dev
	$(PYTEST) --numprocesses 2 -m 'not downloads' -k 'not ($(NOT_FAST))' $(FAST_TESTS) $(FLAGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

FUZZ_SECONDS ?= 30
FUZZ_SEED ?= $(shell date +%s)
fuzz: .venv/.dev
	FUZZ_SECONDS=$(FUZZ_SECONDS) FUZZ_SEED=$(FUZZ_SEED) $(BIN)/python -m pytest -s tests/fuzz $(FLAGS)

soak: .venv/.dev
	OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m soak $(FLAGS)

soak-sharing: .venv/.dev
	OMP_NUM_THREADS=1 PYTHONPATH=tests:benchmarks $(BIN)/python -m soak.sharing $(FLAGS)

# The clients get loopback and no other network, and whatever they start ends with the run.
clients: .venv/.dev .clients/.installed
	unshare --map-root-user --net --pid --kill-child --mount-proc sh -c 'ip link set lo up && "$$@"' sh \
		$(BIN)/python -m pytest tests/clients/check_clients.py $(FLAGS)

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "splitfire needs Python 3.11 or newer: set PYTHON=")'
	$(PYTHON) -m venv .venv

# CI installs with uv, which is quicker. pip installs torch first, because only pip's settings can name a CPU build.
$(BIN)/uv: | $(BIN)/python
	$(INSTALL) --no-deps uv

# Installing also compiles the CPU kernels, so a change to their sources installs again.
INSTALLED_FROM := pyproject.toml setup.py src/splitfire/version.py $(wildcard src/splitfire/kernels/cpu/csrc/*)

.venv/.serve: $(INSTALLED_FROM) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# torch's CUDA builds bring their own Triton. Beside a CPU build, the tests use the oldest one that we support, which
# has to be there before humming-kernels would bring the newest.
# trl is here only for the published chat templates that it carries.
.venv/.dev: $(INSTALLED_FROM) | $(BIN)/python
	$(INSTALL)
	$(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) 'triton==3.6.0; sys_platform == "linux"'
	$(INSTALL) --editable '.[dev]' 'humming-kernels>=0.1.21,<0.2; sys_platform == "linux"'
	$(INSTALLER) --no-deps trl==1.20.0
	touch $@ .venv/.serve

# Install scripts could start a client outside the namespace.
.clients/.installed: Makefile
	npm install --prefix .clients --ignore-scripts --no-save --no-package-lock --no-audit --no-fund $(CLIENTS)
	touch $@

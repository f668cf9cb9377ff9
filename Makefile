# Every target installs what it needs: system packages through apt, and Python's through uv.
export PATH := $(PATH):$(CURDIR)/.tools/bin
# Through env, since make looks for a plain command on the PATH that it started with.
RUN := env uv run --no-sync
RUNTIME_PACKAGES := redis-server pocl-opencl-icd ocl-icd-libopencl1
TEST_PACKAGES := $(RUNTIME_PACKAGES) faketime git iproute2 nftables oclgrind
# Fragments add their slow targets here.
FULL :=

.DEFAULT_GOAL := help
.NOTPARALLEL:
include $(wildcard make/*.mk)
.PHONY: help uv environment demo lint check test test-full bench

help:
	@sed -n 's/^\([a-z-]*\):.* ## /\1\t/p' $(MAKEFILE_LIST) | sort | expand -t 16

uv:
	@command -v uv >/dev/null || { \
	    scripts/require-packages python3 python3-venv ca-certificates && \
	    python3 -m venv .tools && .tools/bin/pip install --quiet uv; }

environment: uv ## Install everything that the tests and benchmarks need
	@scripts/require-packages $(TEST_PACKAGES)
	@env uv sync --frozen --quiet
	@$(RUN) python -m compileall -q edgepool ops scheduler worker

demo: uv ## Sort sentences by topic on a private pool of two workers
	@scripts/require-packages $(RUNTIME_PACKAGES)
	@env uv sync --frozen --quiet --inexact --no-dev --extra hub --extra text
	@$(RUN) python examples/demo/sort_by_topic.py

lint: environment ## Run ruff, mypy and the import contract
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy --strict -p edgepool
	$(RUN) lint-imports

check: lint ## Lint, and run the tests that need no cluster, kernel sweep or download
	$(RUN) pytest -n auto -m 'not (slow or arm or cluster or sweep or download)'

# Tests on a cluster depend on leases and time limits, so they have the machine to themselves.
test: lint ## Lint, and run the tests
	$(RUN) pytest -n auto -m 'not (slow or arm or cluster)'
	$(RUN) pytest -m 'cluster and not (slow or arm)'

test-full: test test-arm $(FULL) ## All tests, with the slow sweeps
	$(RUN) pytest -m slow

bench: environment ## Time models and workloads on the CPU beside their own runtimes
	$(RUN) python -m benchmarks.cpu_models
	$(RUN) python -m benchmarks.cpu_workloads
	$(RUN) python -m benchmarks.shapes
	$(RUN) python -m benchmarks.startup first
	$(RUN) python -m benchmarks.startup images
	$(if $(EDGEPOOL_TEST_DATA),$(RUN) python -m benchmarks.startup texts)
	$(if $(EDGEPOOL_TEST_DATA),$(RUN) python -m benchmarks.startup texts --rows 3000 --rounds 3)
	$(if $(EDGEPOOL_TEST_DATA),$(RUN) python -m benchmarks.corpus)
	$(if $(EDGEPOOL_TEST_DATA),$(RUN) python -m benchmarks.families)

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests and benchmarks start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow lint bench proto

run: $(VENV)/.installed
	$(BIN)/brigand run

test: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist loadgroup -m 'not slow'

# The rest: containers, browsers, clusters, web servers and long runs.
test-slow: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist loadgroup -m slow

lint: $(VENV)/.test $(VENV)/.ray $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy deploy/compose.py deploy/health.py
	$(BIN)/lint-imports --no-cache

# SCENARIOS=FOLDER adds the regret tables for the arms tables in that folder.
bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(if $(SCENARIOS),--scenarios $(SCENARIOS))

# Generated code demands a runtime as new as its generator, so the generator is no newer than pyproject.toml allows.
proto: .venv-proto/bin/protoc-gen-mypy
	PATH="$(CURDIR)/.venv-proto/bin:$$PATH" python -m grpc_tools.protoc -Isrc \
		--python_out=src --mypy_out=quiet:src src/brigand/proto/*.proto

.venv-proto/bin/protoc-gen-mypy:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet grpcio-tools==1.70.0 mypy-protobuf==3.6.0

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

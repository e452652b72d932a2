PYTHON ?= python3
BIN := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
VENV := .venv/$(BIN)
STUBS ?= clients/python

.PHONY: run test lint protos

# Serve a model: `make run`, or `make run ARGS="org/name --port 9000"`.
run: .venv/installed
	$(VENV)/tokenport serve $(ARGS)

test: .venv/installed-dev
	$(VENV)/python -m pytest $(ARGS)

lint: .venv/installed-dev
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	$(VENV)/lint-imports

protos: .tools/protoc/installed
	.tools/protoc/$(BIN)/python -m grpc_tools.protoc -I protos --python_out=$(STUBS) --pyi_out=$(STUBS) \
		--grpc_python_out=$(STUBS) protos/tokenport/v1/inference.proto

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(VENV)/python -m pip install --quiet "pip>=25.1"
	$(VENV)/python -m pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(VENV)/python -m pip install --quiet --constraint constraints.txt --group test --group lint
	touch $@

# Generated code refuses a runtime older than its generator, so this is the oldest that pyproject.toml allows.
.tools/protoc/installed:
	$(PYTHON) -m venv .tools/protoc
	.tools/protoc/$(BIN)/python -m pip install --quiet grpcio-tools==1.71.0
	touch $@

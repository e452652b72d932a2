PYTHON ?= python3
BIN := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
VENV := .venv/$(BIN)
PIP ?= $(VENV)/python -m pip
BUF ?= npx --yes @bufbuild/buf@1.76.0
STUBS := clients/python/tokenport/v1 clients/go/tokenportv1 clients/typescript/src/tokenport

.PHONY: run test test-slow test-clients lint bench gpu gpu-packages protos check-protos protos-baseline constraints

# Serve a model: `make run`, or `make run ARGS="org/name --port 9000"`.
run: .venv/installed
	$(VENV)/tokenport serve $(ARGS)

# Each worker takes whole files, since a file's tests share their servers. WORKERS=0 runs all in one process.
WORKERS ?= 2
PYTEST := $(VENV)/python -m pytest --numprocesses $(WORKERS) --dist loadfile

test: .venv/installed-dev
	$(PYTEST) $(ARGS)

test-slow: .venv/installed-slow
	$(PYTEST) -m slow $(ARGS)

# Needs Go, Node.js, Maven and HAProxy.
test-clients: .venv/installed-dev
	$(VENV)/python -m pytest -m clients $(ARGS)

# `make bench ARGS="--peer 'NAME=COMMAND --port {port}'"`; see docs/performance.md.
bench: .venv/installed-bench
	$(VENV)/python benchmarks/compare.py $(ARGS)

# The GPU's tests and benchmarks. They install nothing: without a .venv, they use $(PYTHON) and $(GPU_PACKAGES).
GPU_PACKAGES ?= .gpu-packages
GPU_PATH := cli clients/python gateway model_server telemetry $(if $(wildcard $(VENV)/python),,$(GPU_PACKAGES))
gpu:
	PYTHONPATH=$(subst $() ,:,$(strip $(abspath $(GPU_PATH))))$${PYTHONPATH:+:$$PYTHONPATH} \
		$(firstword $(wildcard $(VENV)/python) $(PYTHON)) benchmarks/gpu.py $(ARGS)

# What `make gpu` needs and an image made for PyTorch often lacks, in a folder to take to a machine with no network.
GPU_PYTHON_VERSION ?= 3.12
gpu-packages:
	$(PYTHON) -m pip install --quiet --upgrade --no-deps --no-compile --only-binary :all: --constraint constraints.txt \
		--python-version $(GPU_PYTHON_VERSION) --target $(GPU_PACKAGES) gguf llguidance msgspec platformdirs \
		googleapis-common-protos grpcio grpcio-health-checking grpcio-reflection grpcio-status protobuf \
		httptools starlette uvicorn

lint: .venv/installed-dev
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	$(VENV)/lint-imports

# Needs Go, Node.js and Maven. Java's stubs are not committed: every Maven build generates them.
protos: .tools/protoc/installed
	.tools/protoc/$(BIN)/python -m grpc_tools.protoc -I protos --python_out=clients/python \
		--pyi_out=clients/python --grpc_python_out=clients/python protos/tokenport/v1/inference.proto
	npm ci --prefix clients/typescript --ignore-scripts --silent
	$(BUF) generate protos --template clients/typescript/buf.gen.yaml
	$(BUF) generate protos --template clients/go/buf.gen.yaml
	mvn --batch-mode --quiet "-Dmaven.repo.local=$(CURDIR)/.tools/maven" --file clients/java generate-sources

check-protos: protos
	$(BUF) lint protos
	$(BUF) breaking protos --against protos/baseline.binpb
	@! git status --porcelain -- $(STUBS) | grep . || { echo "These stubs were stale. Commit them."; exit 1; }

# Run it at a release: from then on, `make check-protos` refuses a change that breaks that release's callers.
protos-baseline:
	$(BUF) build protos --exclude-source-info --output protos/baseline.binpb

# Brings the pins in line with pyproject.toml. Needs uv; ARGS=--upgrade takes the newest versions.
constraints:
	uv pip compile pyproject.toml --all-extras --group test --group lint --group slow --universal --python-version 3.11 \
		--quiet --no-annotate --custom-compile-command "make constraints" --output-file constraints.txt $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) install --quiet "pip>=25.1"
	$(PIP) install --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) install --quiet --constraint constraints.txt --group test --group lint
	touch $@

.venv/installed-bench: .venv/installed
	$(PIP) install --quiet --constraint constraints.txt --group bench
	touch $@

.venv/installed-slow: .venv/installed-dev
	$(PIP) install --quiet --constraint constraints.txt --group slow
	touch $@

# Generated code refuses a runtime older than its generator, so this is the oldest that pyproject.toml allows.
.tools/protoc/installed:
	$(PYTHON) -m venv .tools/protoc
	.tools/protoc/$(BIN)/python -m pip install --quiet grpcio-tools==1.71.0
	touch $@

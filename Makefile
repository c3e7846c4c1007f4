# Each target but gpu-check installs what it needs into .venv. ARGS goes to pytest or to the benchmark.
PYTHON ?= python3
BIN := .venv/bin
PYTORCH := .venv/pytorch/bin/python
ESTIMATORS := .venv/estimators/bin/python
LIBRARIES := .venv/libraries/bin/python
SYSTEM := $(wildcard src/stolon/system/*.py)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

ON_ARM := tests/platforms/python arm -m pytest -n auto -m "not slow"
ON_WINDOWS := tests/platforms/python windows -m pytest -n auto -m "not slow"
OLDER_ARM := neoverse-n1 cortex-a72
PORTABLE_TESTS := $(addprefix tests/,frontend/operators codegen cache loading/test_compile_cache.py memory runtime system)
GUEST_CACHE := $(CURDIR)/.venv/guest-cache
RDMA_TESTS := $(addprefix tests/,distributed/test_edges.py distributed/test_rdma.py stress/test_rdma_pairs.py)
# ONNX Runtime, which is the tests' reference, crashes on half floats on a Cortex-A72.
INTEGER_TESTS := $(addprefix tests/codegen/,test_byte_products.py test_packed_weights.py) -k 'not half_floats'

export HF_HUB_DISABLE_TELEMETRY := 1
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo bytecode test test-slow test-arm test-windows test-platforms test-rdma lint bench bench-training classical conformance docs site drop-ins gpu-check

demo: .venv/.base
	$(BIN)/stolon demo

# Tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile the source again.
bytecode: .venv/.dev
	$(BIN)/python -m compileall -q src

test: bytecode
	$(BIN)/pytest -n auto -m "not slow" $(ARGS)

test-slow: bytecode
	$(BIN)/pytest -n auto -m slow $(ARGS)

test-arm: .venv/.pytorch
	$(ON_ARM) $(PORTABLE_TESTS) $(ARGS)
	for cpu in $(OLDER_ARM); do QEMU_CPU=$$cpu $(ON_ARM) $(INTEGER_TESTS) $(ARGS) || exit; done
	for cpu in '' $(OLDER_ARM); do QEMU_CPU=$$cpu $(PYTORCH) -m benchmarks platforms arm || exit; done

test-windows: .venv/.pytorch
	$(ON_WINDOWS) $(PORTABLE_TESTS) $(ARGS)
	$(PYTORCH) -m benchmarks platforms windows

# The guest is slow and can write nothing here, so the models are compiled for it first.
test-rdma: bytecode
	for tests in distributed.test_rdma stress.test_rdma_pairs; do \
		PYTHONPATH=tests/platforms/oldest_x86 STOLON_CACHE_DIR=$(GUEST_CACHE) $(BIN)/python -m tests.$$tests || exit; done
	tests/platforms/softrdma env STOLON_REQUIRE_RDMA=1 STOLON_FILLED_CACHE=$(GUEST_CACHE) \
		$(BIN)/pytest -p no:cacheprovider -p no:hypothesispytest -k rdma $(RDMA_TESTS) $(ARGS)

test-platforms:
	$(ON_ARM) tests/codegen/test_byte_products.py tests/system/test_cores.py
	$(ON_WINDOWS) tests/cache tests/system tests/memory/test_pool.py tests/runtime/test_streams.py

lint: .venv/.dev site
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin $(SYSTEM)
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 $(SYSTEM)
	$(BIN)/lint-imports

bench: .venv/.peers
	$(BIN)/python -m benchmarks inference $(ARGS)

bench-training: .venv/.pytorch
	$(PYTORCH) -m benchmarks gradients
	$(PYTORCH) -m benchmarks fresh_models
	$(PYTORCH) -m benchmarks fine_tuning
	$(PYTORCH) -m benchmarks training_speed $(ARGS)

# It installs nothing and needs no network. PYTHON must have the `cuda` extra, pytest, PyTorch and onnxscript.
gpu-check: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	STOLON_REQUIRE_CUDA=1 $(PYTHON) -m pytest -k cuda
	$(PYTHON) -m benchmarks gpu_speed $(ARGS)

conformance: .venv/.dev
	$(BIN)/python -m benchmarks conformance $(ARGS)

classical: .venv/.estimators
	$(ESTIMATORS) -m benchmarks classical $(ARGS)

drop-ins: .venv/.libraries
	$(LIBRARIES) -m benchmarks drop_ins $(ARGS)

# MkDocs will not build inside the folder that holds the pages.
site: export DISABLE_MKDOCS_2_WARNING := true
site: .venv/.dev
	built=$$(mktemp -d) && $(BIN)/mkdocs build --site-dir $$built && rm -rf site && mv $$built site

docs: .venv/.base
	$(BIN)/python -m tests.helpers.operator_page > docs/operators.md

# The target is pip, since a failed attempt leaves a `python` behind.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("Stolon needs Python 3.11 or newer: add PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $@

# OpenVINO's dependencies are NumPy, which is there already, and a telemetry package.
.venv/.peers: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[bench]'
	$(INSTALL) --no-deps openvino
	@touch $@

# PyTorch is large, so it gets an environment of its own.
.venv/.pytorch: pyproject.toml | $(BIN)/pip
	$(PYTHON) -m venv .venv/pytorch
	$(PYTORCH) -m pip install --quiet --editable . torch==2.13.0 transformers==5.27.1 onnxscript onnxruntime \
		peft onnxruntime-genai
	@touch $@

# So do the libraries of classical models. XGBoost's usual package would bring CUDA with it.
.venv/.estimators: pyproject.toml | $(BIN)/pip
	$(PYTHON) -m venv .venv/estimators
	$(ESTIMATORS) -m pip install --quiet --editable '.[bench]' scikit-learn==1.9.1 skl2onnx==1.20.0 pandas \
		lightgbm==4.7.0 xgboost-cpu==3.2.0 onnxmltools==1.16.0
	@touch $@

# And the libraries that are built on onnxruntime, since Optimum holds Transformers back.
.venv/.libraries: pyproject.toml | $(BIN)/pip
	$(PYTHON) -m venv .venv/libraries
	$(LIBRARIES) -m pip install --quiet --editable '.[bench]' torch==2.13.0 optimum-onnx==0.1.0 \
		sentence-transformers==5.7.0 onnx-asr==0.12.0 magika==1.0.3 rapidocr==3.10.0 piper-tts==1.8.0 \
		fastembed==0.10.1 chromadb==1.5.9 silero-vad==6.3 rembg==2.0.86
	@touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TEST_EXTRAS := dev
# TensorRT-RTX builds engines without a GPU. Of full TensorRT the tests need only the small bindings.
ifeq ($(shell uname -sm),Linux x86_64)
TEST_EXTRAS := dev,rtx
ON_LINUX := .upstream/tensorrt-10.3.0 .upstream/tensorrt-10.16.1.11 .upstream/tensorrt-11.4.0.106 .upstream/triton .upstream/nvrtc12
endif

ifneq ($(shell command -v npm),)
WITH_NODE := examples/javascript/node_modules/.package-lock.json
endif

TEST_NEEDS := $(VENV)/installed-dev .upstream/installed .upstream/opencv4 .upstream/onnxruntime-1.23 $(ON_LINUX) $(WITH_NODE)
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-all lint gpu

demo: $(VENV)/installed
	$(BIN)/detbake demo -o demo-output

test: $(TEST_NEEDS)
	$(PYTEST) -m "not slow" $(PYTEST_FLAGS)

test-slow: $(TEST_NEEDS)
	$(PYTEST) -m "slow and not exhaustive" $(PYTEST_FLAGS)

test-all: $(TEST_NEEDS)
	$(PYTEST) $(PYTEST_FLAGS)

# Installs nothing, so that it also works in a container or on a Jetson that has its own torch and TensorRT.
gpu:
	$(PYTHON) -m pytest -m gpu $(PYTEST_FLAGS)
	PYTHONPATH=.:.upstream $(PYTHON) scripts/benchmark_gpu.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$(TEST_EXTRAS)]"
	touch $@ $(VENV)/installed

.upstream/installed: tests/upstream.txt | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --upgrade --target .upstream --requirement $<
	touch $@

examples/javascript/node_modules/.package-lock.json: examples/javascript/package-lock.json
	cd examples/javascript && npm ci --silent --ignore-scripts --no-audit --no-fund

# OpenCV 5 has no Darknet importer.
.upstream/opencv4: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ "opencv-python-headless>=4.11,<5"

# The last for Python 3.10. It has faults that our sessions work around.
.upstream/onnxruntime-1.23: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ onnxruntime==1.23.2

# A real Triton server. Its Python backend needs NumPy 1, which goes on the server's path alone.
.upstream/triton: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ nvidia-pytriton==0.7.0 "numpy<2"

# What a CUDA 12 driver needs, beside the NVRTC 13 that torch brings.
.upstream/nvrtc12: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ nvidia-cuda-nvrtc-cu12

.upstream/tensorrt-%: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ tensorrt-cu12-bindings==$*

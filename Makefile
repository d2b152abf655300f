PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# TensorRT-RTX builds engines without a GPU, but has wheels only for x86-64.
TEST_EXTRAS := dev$(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(shell echo ,)rtx)

.PHONY: demo test lint

demo: $(VENV)/installed
	$(BIN)/detbake demo -o demo-output

test: $(VENV)/installed-dev .upstream/installed
	$(BIN)/pytest $(PYTEST_FLAGS)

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

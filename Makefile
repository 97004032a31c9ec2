PYTHON ?= python$(shell cat .python-version)
EXTRAS ?= dev
BIN := .venv/bin
# tests/conftest.py orders the files, so xdist must not.
PYTEST := $(BIN)/pytest --numprocesses auto --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-system bytecode lint

demo: .venv/has-train
	$(BIN)/edge-rgbd demo --overwrite

test: bytecode
	$(PYTEST) -m "not system"

test-system: bytecode
	$(PYTEST) -m system

# Many tests start a Python process, which would otherwise compile the source each time under PYTHONDONTWRITEBYTECODE.
bytecode: .venv/has-$(EXTRAS)
	$(BIN)/python -m compileall -q src

lint: .venv/has-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[$*]"
	touch $@

PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/python cli.py fit --model xlnet_smf

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -rs -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# torch goes first, so that no other package chooses its version.
.venv/installed: pyproject.toml constraints.txt .python-version
	$(BIN)/python --version 2>/dev/null | grep -qF " $$(cat .python-version)." || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,serve,postgres]"
	touch $@

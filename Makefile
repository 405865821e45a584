PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/local.installed
	$(BIN)/medprompt demo

test: $(VENV)/dev.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	@# The release that our figures were made with, where it has a wheel. Otherwise the next line takes any.
	-$(BIN)/pip install --quiet --only-binary torch --requirement constraints.txt
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# Each target sets up what it needs in .venv, at the versions in requirements/pins.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements/pins.txt

.PHONY: demo test lint benchmark

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m tools.benchmark $(ARGS)

# torch goes first and alone, so that a build that pip has been pointed to, such as the CPU one, is the one used.
$(VENV)/.package: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test $(VENV)/.benchmark: $(VENV)/.%: requirements/%.txt $(VENV)/.package
	$(INSTALL) --requirement $<
	touch $@

# Each target sets up what it needs in .venv, at the versions in requirements/.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements/pins.txt
PEERS := $(patsubst requirements/peers/%.txt,peer-%,$(wildcard requirements/peers/*.txt))

.PHONY: demo test test-slow lint peers gpu benchmark
.SECONDARY:

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m slow $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

peers: $(PEERS)

peer-%: .cache/peers/%/.installed
	PYTHONPATH=$(CURDIR)/.cache/peers/$* $(BIN)/python -m pytest tests/peers/$* $(ARGS)

gpu: $(VENV)/.test
	SHARDFMT_GPU_TESTS=1 $(BIN)/python -m pytest tests/training/device/test_cuda.py
	$(BIN)/python -m tools.benchmark --only gpu $(ARGS)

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

# Each group of peers has a folder of its own, since they patch torch and each other when they are imported.
# Their lists are complete, and their own requirements would bring CUDA kernels.
.cache/peers/%/.installed: requirements/peers/%.txt | $(VENV)/.test
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) --requirement $<
	touch $@

PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python
# What the torch-facing tests need beside another release of torch.
BARE := pytest hypothesis psutil cffi matplotlib jinja2

# Without cached bytecode, every process that the tests start would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab test lint benchmark

demo: $(VENV)/has-core
	$(BIN)/pgworld demo $(TEXT)

lab: $(VENV)/has-notebook
	$(BIN)/jupyter lab notebooks $$([ "$$(id -u)" = 0 ] && echo --allow-root)

test: $(VENV)/has-dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

# For example: make test-torch-2.16 PYTHON_FOR_2.16=python3.15
test-torch-%: $(VENV)/has-core
	$(BIN)/uv venv --quiet --clear --python $(or $(PYTHON_FOR_$*),$(BIN)/python) $(VENV)-$*
	$(INSTALL) $(VENV)-$* "torch==$*.*" $(BARE) -e .
	$(VENV)-$*/bin/python -m pytest -q -m torch_facing -p no:cacheprovider $$(grep -rl --include 'test_*.py' torch_facing tests) $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/has-dev
	$(BIN)/python -m benchmarks $(SUITES)

$(VENV)/has-core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv torch==$(TORCH)
	$(INSTALL) $(VENV) -e .
	touch $@

$(VENV)/has-notebook $(VENV)/has-dev: $(VENV)/has-%: $(VENV)/has-core
	$(INSTALL) $(VENV) -e ".[$*]"
	touch $@

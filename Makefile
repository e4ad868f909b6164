# Each target sets up what it needs in VENV, at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CORPUS ?= corpus
DICTIONARIES ?= $(CORPUS)/dictionaries

.PHONY: demo test lint docs bench constraints

demo: $(VENV)/has-core
	$(BIN)/isogloss demo

# Idle threads of OpenBLAS and torch would otherwise spin, and starve the other workers.
test: $(VENV)/has-test
	OPENBLAS_THREAD_TIMEOUT=4 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	$(BIN)/zensical build --clean --strict

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(CORPUS) $(DICTIONARIES) $(ONLY)

# Needs uv. torch's GPU libraries are left for torch itself to pin.
constraints:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.14 --no-header --no-annotate --quiet \
		--upgrade --output-file constraints.txt
	grep -vE '^(nvidia-|cuda-|triton)' constraints.txt > constraints.new && mv constraints.new constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.$(if $(filter core,$*),,[$*])'
	touch $@

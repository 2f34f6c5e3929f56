PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/demo

.PHONY: demo test test-all lint

demo: .venv/all.installed
	rm -rf $(DEMO)
	$(BIN)/hybrid run sat examples/random-3sat.cnf --lanes gradient,guided --timeout 60 --exit-zero --out $(DEMO)/sat
	$(BIN)/hybrid run rl InvertedPendulum-v5 --out $(DEMO)/rl
	$(BIN)/hybrid eval $(DEMO)/rl
	$(BIN)/hybrid run fold examples/fold/proteins.fasta --db examples/fold/synthetic_database.fasta --out $(DEMO)/fold
	$(BIN)/hybrid run examples/primes.py:primes --out $(DEMO)/primes

test: .venv/dev.installed
	$(BIN)/pytest

test-all: .venv/dev.installed
	$(BIN)/pytest -m ""

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hybrid needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# The stem names an extra.
.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/demo

# Public instances, structures and robots: docs/benchmarks.md gives the layout.
DATA ?= $(HYBRID_TEST_DATA)
BENCHMARKS := engine scale batch_jobs elastic chaos plan sat rl fold draft
COLABFOLD := .venv/colabfold
UNILAB := .venv/unilab
# The far end of the pins from constraints.txt. Current JAX needs Python 3.12.
ENDS := .venv/ends
ENDS_PYTHON ?= python3.12

.PHONY: demo format test test-long test-all test-ends lint bench data $(BENCHMARKS:%=bench-%)
# Timed runs must have the machine to themselves.
.NOTPARALLEL:

demo: .venv/all.installed
	extra=$$($(BIN)/python -m hybrid.accelerators.gpus) && { test -z "$$extra" || $(MAKE) .venv/$$extra.installed; }
	rm -rf $(DEMO)
	$(BIN)/hybrid run sat examples/random-3sat.cnf --lanes gradient,guided --timeout 60 --exit-zero --out $(DEMO)/sat
	$(BIN)/hybrid run rl InvertedPendulum-v5 --out $(DEMO)/rl
	$(BIN)/hybrid eval $(DEMO)/rl
	$(BIN)/hybrid run fold examples/fold/proteins.fasta --db examples/fold/synthetic_database.fasta --out $(DEMO)/fold
	$(BIN)/hybrid run examples/primes.py:primes --out $(DEMO)/primes

test: .venv/dev.installed
	$(BIN)/pytest

test-long: .venv/xla-cuda.installed .venv/ray-oldest.installed
	$(BIN)/pytest -m long

test-all: test test-long

test-ends: $(ENDS).installed
	$(ENDS)/bin/pytest -m "" tests/fold tests/rl tests/sat tests/stored tests/gpu

format: .venv/dev.installed
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: data $(BENCHMARKS:%=bench-%)

bench-engine bench-scale bench-elastic bench-chaos: bench-%: .venv/bench.installed
	$(BIN)/python benchmarks/$*.py

bench-batch_jobs: .venv/bench.installed
	$(BIN)/python benchmarks/batch_jobs.py runs/bench-batch-jobs

bench-plan: data .venv/bench.installed
	$(BIN)/python benchmarks/plan.py --data "$(DATA)/fold"

bench-sat: data .venv/bench.installed
	$(BIN)/python benchmarks/sat.py "$(DATA)/sat" "$(DATA)/sat-hard" --keep runs/bench-sat
	$(BIN)/python benchmarks/sat_easy.py
	$(BIN)/python benchmarks/sat_parallel.py "$(DATA)"/sat-hard/assoc* "$(DATA)"/sat-hard/sha3* "$(DATA)"/sat/eq.atree* \
		$(addprefix runs/bench-sat/,waerden-3-11-114.cnf factor-34359738337.cnf)
	$(BIN)/python benchmarks/sat_parallel.py --workers 4 --modes guided,random \
		$(addprefix runs/bench-sat/,uniform-k3-v2000-r4.0-s1.cnf uniform-k5-v250-r19-s1.cnf factor-524278087121.cnf) \
		"$(DATA)"/sat/vmpc* "$(DATA)"/sat-hard/md5* "$(DATA)"/sat-hard/38bits*
	PJRT_NPROC=1 $(BIN)/python benchmarks/sat_kernels.py

bench-rl: data .venv/bench.installed $(UNILAB)/bin/train
	$(BIN)/python benchmarks/rl.py envs training overlap sac peer unilab learning presets --robots "$(DATA)/robots" \
		--unilab $(UNILAB)/bin/python
	$(BIN)/python benchmarks/rl_atari.py emulators training discrete pong
	$(BIN)/python benchmarks/rl_robots.py runs/bench-robots --robots "$(DATA)/robots" --walk "$(DATA)/robots/unitree_go1/scene.xml"

bench-fold: data .venv/bench.installed $(COLABFOLD)/bin/colabfold_batch
	$(BIN)/python benchmarks/fold.py runs/bench-fold --colabfold $(COLABFOLD)/bin/colabfold_batch \
		--data "$(DATA)/fold" --sample 4 --proteins 72
	$(BIN)/python benchmarks/fold_search.py runs/bench-fold-search
	$(BIN)/python benchmarks/fold_colabfold_search.py runs/bench-fold-colabfold --colabfold $(COLABFOLD)/bin

bench-draft: data .venv/bench.installed
	$(BIN)/python benchmarks/draft.py "$(DATA)/fold" --db "$(DATA)/fold/databases/pfam_homologs.fasta.gz"

data:
	@test -d "$(DATA)" || { echo "this needs DATA=FOLDER: see docs/benchmarks.md" >&2; exit 2; }

# XLA's compiler for NVIDIA's cards goes where only tests/gpu, which needs no card, finds it.
.venv/xla-cuda.installed: .venv/dev.installed
	rm -rf .venv/xla-cuda
	test "$$(uname -s)" != Linux || { jaxlib=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
		$(BIN)/python -m pip install --quiet --no-deps --target .venv/xla-cuda jax-cuda13-pjrt==$$jaxlib \
		jax-cuda13-plugin==$$jaxlib nvidia-cuda-nvcc==13.5.37 nvidia-nvvm==13.5.79 nvidia-cuda-runtime==13.5.76; }
	touch $@

# The oldest Ray that pyproject.toml allows goes where only its test finds it.
.venv/ray-oldest.installed: .venv/dev.installed
	rm -rf .venv/ray-oldest
	$(BIN)/python -m pip install --quiet --no-deps --target .venv/ray-oldest ray==2.58.0
	touch $@

$(ENDS).installed: pyproject.toml | $(BIN)/python
	$(ENDS_PYTHON) -m venv $(ENDS)
	$(ENDS)/bin/pip install --quiet --upgrade --editable ".[all]" jax "torch==2.11.*" "openmm==8.3.*" \
		dratify hypothesis pytest pytest-timeout tmtools transformers
	touch $@

# Each peer has an environment of its own.
$(UNILAB)/bin/train: | $(BIN)/python
	$(PYTHON) -m venv $(UNILAB)
	$(UNILAB)/bin/pip install --quiet "unilab[mujoco]==1.5.2" "rsl-rl-lib<6" torch==2.13.0

$(COLABFOLD)/bin/colabfold_batch: | $(BIN)/python
	$(PYTHON) -m venv $(COLABFOLD)
	$(COLABFOLD)/bin/pip install --quiet "colabfold[alphafold-minus-jax]==1.6.3" jax==0.10.2

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hybrid needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# The stem names an extra.
.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

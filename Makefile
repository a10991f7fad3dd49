PYTHON ?= python3
BIN := .venv/bin
LEROBOT := .venv-lerobot/bin
SIMS := .venv-sims/bin

.PHONY: demo docs test test-ecosystem test-lerobot test-sims test-newest test-lowest lint bytecode install

demo: install
	$(BIN)/acot demo

test: bytecode
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-ecosystem: bytecode
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/ecosystem

test-lerobot: .venv-lerobot/installed
	OMP_NUM_THREADS=1 $(LEROBOT)/python -m pytest tests/ecosystem/test_lerobot*.py

test-sims: .venv-sims/installed
	$(SIMS)/pytest tests/simulators

test-newest test-lowest: test-%:
	PYTHON=$(PYTHON) .ci/test-wheel $*

docs: install
	$(BIN)/python docs/generate_reference.py
	$(BIN)/mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Under PYTHONDONTWRITEBYTECODE, every child process would compile the sources again.
bytecode: install
	$(BIN)/python -m compileall -q acot acot_cli

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# The simulators need an older MuJoCo than constraints.txt has.
.venv-sims/installed: pyproject.toml constraints-sims.txt
	$(PYTHON) -m venv .venv-sims
	$(SIMS)/pip install --quiet --constraint constraints-sims.txt torch
	$(SIMS)/pip install --quiet --constraint constraints-sims.txt --editable ".[libero,metaworld]" pytest
	touch $@

# LeRobot needs Python 3.12 and OpenCV 4. conda-forge has torch and torchvision without CUDA.
.venv-lerobot/installed: pyproject.toml constraints.txt
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-lerobot --channel conda-forge python=3.12 pip 'pytorch=2.13.0=cpu*' 'torchvision=*=cpu*'
	grep -v '^opencv' constraints.txt >.venv-lerobot/constraints.txt
	$(LEROBOT)/pip install --quiet --constraint .venv-lerobot/constraints.txt --editable ".[lerobot]" pytest python-can
	touch $@

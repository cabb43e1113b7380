PYTHON ?= python$(file < .python-version)
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export DO_NOT_TRACK := 1
export DVC_NO_ANALYTICS := 1
# Without bytecode, every stage would compile its libraries anew.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin

.PHONY: run test lint drills lock

run: .venv/installed
	$(BIN)/dvc repro
	@echo "Open reports/index.html and reports/data-quality/index.html."

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy fibinet benchmarks examples

drills: .venv/installed
	$(BIN)/pytest -m drill --capture=no

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

# pip chooses the build of torch, and its libraries, for this machine. The lock has all the rest.
.venv/installed: .venv/pyvenv.cfg requirements.lock pyproject.toml
	$(BIN)/pip install --quiet torch==2.16.0 uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.lock
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --editable .
	touch $@

lock:
	echo torch | $(BIN)/uv pip compile pyproject.toml --extra dev --excludes - --universal \
		--upgrade --no-header --no-annotate --quiet --output-file requirements.lock

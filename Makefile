PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-simulated lint docs bench

demo: .venv/installed
	$(BIN)/python examples/digits.py demo

test: .venv/installed
	$(PYTEST)

test-simulated: .venv/installed
	$(PYTEST) --device simulated -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	rm -rf site docs/api/generated
	$(BIN)/sphinx-build --quiet --fail-on-warning --jobs auto docs site

bench: .venv/installed
	$(BIN)/pip install -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.survey
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.probe

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e ".[test,lint,docs]"
	touch $@

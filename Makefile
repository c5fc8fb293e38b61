PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-simulated test-oldest lint docs bench bench-avx2

demo: .venv/installed
	$(BIN)/python examples/digits.py demo

test: .venv/installed
	$(PYTEST)

test-simulated: .venv/installed
	$(PYTEST) --device simulated -m "not slow" $(TESTS)

# On this Python, torch 2.9 has no torch.compile.
test-oldest: .venv-oldest/installed
	$(PYTEST:$(BIN)/%=.venv-oldest/bin/%) -W ignore::DeprecationWarning -W "ignore:Please use the new API" \
		-k "not compiles_to_one_graph and not a_compiled_model"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	rm -rf site docs/api/generated
	$(BIN)/sphinx-build --quiet --fail-on-warning --jobs auto docs site

# One of sktime's requirements, which its Hidalgo does not use, would hold back pandas and scikit-learn.
bench: .venv/installed
	$(BIN)/pip install -c constraints.txt -e ".[bench]"
	$(BIN)/pip install -c constraints.txt --no-deps sktime
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.survey
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.command
	$(BIN)/python -m benchmarks.probe

# Every library held to AVX2, on a CPU that has more. Numba needs both of its variables.
bench-avx2:
	ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 OPENBLAS_CORETYPE=Haswell \
	FAISS_SIMD_LEVEL=AVX2 NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR" \
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES= $(MAKE) bench

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e ".[test,lint,docs]"
	touch $@

# Every library at the lower bound that pyproject.toml declares.
.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	sed -nE '/^dependencies/,/^]/s/.*"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > .venv-oldest/bounds.txt
	.venv-oldest/bin/pip install -c .venv-oldest/bounds.txt -e ".[test]"
	touch $@

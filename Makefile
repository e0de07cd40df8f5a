PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench docs

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	@# Only its Kimi-K3 serializer is used, by the tests.
	$(BIN)/pip install --quiet -c constraints.txt --no-deps mlx-vlm
	touch $@

demo: .venv/installed
	$(BIN)/python examples/demo.py $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n auto $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

docs: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[docs]'
	$(BIN)/mkdocs build

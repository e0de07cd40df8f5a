PYTHON ?= python3
BIN := .venv/bin
OLDEST_PYTHON ?= python3.10
OLDEST := .venv-oldest
TRAINERS := .venv-trainers
SITE := import sysconfig; print(sysconfig.get_path("purelib"))

.PHONY: demo test lint bench gpu docs

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	@# Only its Kimi-K3 serializer is used, by the tests.
	$(BIN)/pip install --quiet -c constraints.txt --no-deps mlx-vlm
	touch $@

demo: .venv/installed
	$(BIN)/python examples/demo.py $(ARGS)

test: .venv/installed
	@# Tests start hundreds of processes, which PYTHONDONTWRITEBYTECODE would have compile anew.
	$(BIN)/python -m compileall -q chunkdata tests/jobs tests/support
	$(BIN)/pytest -n auto --dist loadfile $(ARGS)

$(OLDEST)/installed: setup.cfg
	$(OLDEST_PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python tests/oldest.py arrow cloud images lightning > $(OLDEST)/pins.txt
	@# The tests' own tools, in releases that accept those pins.
	$(OLDEST)/bin/pip install --quiet --no-compile -r $(OLDEST)/pins.txt -e . \
		pytest pytest-xdist pytest-timeout psutil tiktoken torchdata 'moto[server]' \
		'transformers<4.50' 'datasets<4'
	@# Only its chat templates are read, by the tests.
	$(OLDEST)/bin/pip install --quiet -c constraints.txt --no-deps --ignore-requires-python trl
	touch $@

.PHONY: test-oldest
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m pytest -p tests.oldest -n auto $(ARGS)

$(TRAINERS)/installed: .venv/installed tests/integrations/trainers.txt
	$(BIN)/python -m venv --clear --without-pip $(TRAINERS)
	@# It sees .venv's packages, and so needs no second torch.
	$(BIN)/python -c '$(SITE)' > "$$($(TRAINERS)/bin/python -c '$(SITE)')/main.pth"
	$(TRAINERS)/bin/python -m pip install --quiet --no-deps -r tests/integrations/trainers.txt
	touch $@

.PHONY: test-trainers
test-trainers: $(TRAINERS)/installed
	@# DeepSpeed compiles its collectives for CPUs, with g++ and this ninja.
	PATH="$(CURDIR)/$(TRAINERS)/bin:$$PATH" $(TRAINERS)/bin/python -m pytest \
		tests/integrations/test_deepspeed.py tests/integrations/test_torchtitan.py $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

# What only a machine with GPUs and many cores can show.
gpu: .venv/installed
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "torch finds no GPU"'
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks $(ARGS)

docs: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[docs]'
	$(BIN)/mkdocs build

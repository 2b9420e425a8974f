# `make test-hooked` repeats the tests on TransformerLens 3.9, in a virtualenv of its own.
PYTHON ?= python3

.PHONY: demo test test-hooked test-devices test-install gpu lint notebooks api

demo: .venv/usable
	.venv/bin/circuits patch --model gpt2 --task professions --positions last --metric nie --out out/demo --overwrite

test: .venv/installed
	.venv/bin/pytest -q $(ARGS)

test-hooked: .venv-hooked/installed
	.venv-hooked/bin/pytest -q $(ARGS)

test-devices: .venv/installed
	CIRCUITS_EMULATE=1 .venv/bin/pytest -q -m gpu tests/gpu $(ARGS)

test-install:
	PYTHON=$(PYTHON) tests/install.sh

gpu: .venv/installed
	.venv/bin/pytest -q -m gpu tests/gpu
	.venv/bin/python -m benchmarks.gpu $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache
	.venv/bin/mypy

notebooks: .venv/installed
	.venv/bin/python -m tests.support.notebooks $(ARGS)

api: .venv/installed
	.venv/bin/python docs/build_api.py

# The demo needs none of the tools for development. Python compiles the few modules that it imports by itself.
.venv/usable: pyproject.toml constraints/common.txt constraints/bridge.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile $(addprefix -c ,$(filter %.txt,$^)) -e .
	touch $@

.venv/installed: pyproject.toml constraints/common.txt constraints/bridge.txt
.venv-hooked/installed: pyproject.toml constraints/common.txt constraints/hooked.txt
.venv/installed .venv-hooked/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(addprefix -c ,$(filter %.txt,$^)) -e '.[dev]'
	touch $@ $(@D)/usable

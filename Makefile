# `make test-hooked` repeats the tests on TransformerLens 3.9, in a virtualenv of its own.
PYTHON ?= python3

# The toys gain nothing from a second thread, so each core gets a process. A later -m in ARGS replaces an earlier one.
PYTEST = OMP_NUM_THREADS=1 $(1)/bin/pytest -q -n logical --maxprocesses 4 --dist worksteal
OFFLINE = not real and not manual and not browser and not gpu

# The installation compiles no modules, so without this every new process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-hooked test-devices test-oldest test-newest test-install gpu lint notebooks docs

demo: .venv/usable
	.venv/bin/circuits patch --model gpt2 --task professions --positions last --metric nie --out out/demo --overwrite $(ARGS)

test: .venv/installed
	$(call PYTEST,.venv) -m '$(OFFLINE) and not slow' $(ARGS)

test-all: .venv/installed
	$(call PYTEST,.venv) -m '$(OFFLINE)' $(ARGS)

test-hooked: .venv-hooked/installed
	$(call PYTEST,.venv-hooked) -m '$(OFFLINE) and not slow' $(ARGS)

test-devices: .venv/installed
	CIRCUITS_EMULATE=1 $(call PYTEST,.venv) -m gpu tests/gpu $(ARGS)

# These two ignore the pins, and make their virtualenv afresh each time.
test-oldest:
	$(call unpinned,.venv-oldest,'torch==2.6.*',--resolution lowest-direct -e '.[hooked$(comma)adapters$(comma)chat$(comma)images]')

test-newest:
	$(call unpinned,.venv-newest,torch,-e .)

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

docs: .venv/installed
	.venv/bin/zensical build --clean --strict

# uv installs several times faster than pip, but does not read pip's settings. So pip fetches torch, whose build those
# choose, and does the rest too if uv cannot reach its index. Python compiles the few modules that it imports by itself.
PINS = $(addprefix -c ,$(filter %.txt,$^))
define install
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile --no-deps $(PINS) uv torch
	$(@D)/bin/uv pip install --system-certs --python $(@D) $(PINS) -e $(1) || $(@D)/bin/pip install --no-compile $(PINS) -e $(1)
	touch $(@D)/usable $@
endef

comma = ,
define unpinned
	$(PYTHON) -m venv --clear $(1)
	$(1)/bin/pip install --no-compile --no-deps uv $(2)
	$(1)/bin/uv pip install --system-certs --python $(1) $(3)
	$(1)/bin/uv pip install --system-certs --python $(1) -e '.[dev]'
	$(call PYTEST,$(1)) $(ARGS)
endef

# The demo needs none of the tools for development.
.venv/usable: pyproject.toml constraints/common.txt constraints/bridge.txt
	$(call install,.)

.venv/installed: pyproject.toml constraints/common.txt constraints/bridge.txt
.venv-hooked/installed: pyproject.toml constraints/common.txt constraints/hooked.txt
.venv/installed .venv-hooked/installed:
	$(call install,'.[dev]')

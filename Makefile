PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# Tests start many interpreters, and each would otherwise compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test demo bench unit lists lint format cases driver
.PHONY: test-intel test-arm test-windows test-oldest

test: unit lists

demo: $(INSTALLED)
	$(BIN)/tflrun test_models/demo/digits.tflite --input test_models/demo/seven.png --top 3

bench: $(INSTALLED)
	$(BIN)/python -m tests.bench

unit: $(INSTALLED) driver
	$(BIN)/pytest -n auto --dist worksteal

lists: list-reference list-cpu list-acl_cl

RUN_LIST = $(BIN)/tflrun test test_models/cases --list test_models/lists/$*.txt --backend $* --exact

list-%: $(INSTALLED)
	$(RUN_LIST)

list-acl_cl: list-%: $(INSTALLED) driver
	@if $(HAS_OPENCL); then set -x; $(RUN_LIST); \
	else echo "*** SKIPPED the acl_cl list: there is no OpenCL driver ***"; test -z "$$CI"; fi

# Other drivers, processors and systems, on an x86-64 Linux host: see docs/platforms.md.
CASES ?= test_models/cases
SHARD ?= 1/1
ON = HOST_PYTHON=$(abspath $(BIN)/python) .ci/platforms/$(1)
# Runs the cases on the platform $(1), with the backend $(2). An unlisted fallback is a failure.
CASES_ON = $(ON) -m tflrun test $(CASES) --list test_models/lists/$(2).txt --backend $(2) --exact \
	--shard $(SHARD) $(OPTIONS)
TRANSFORMERS_ON = $(ON) -m tflrun test test_models/transformers --backend cpu --strict $(OPTIONS)
AS_GPU = --plugin tests/backends/acl_cl/as_gpu.py

test-intel: $(INSTALLED)
	$(call CASES_ON,intel,acl_cl) $(AS_GPU)
	CL_CONFIG_CPU_FORCE_MAX_MEM_ALLOC_SIZE=32MB $(call CASES_ON,intel,acl_cl) $(AS_GPU)

test-arm: $(INSTALLED)
	$(call ON,arm) -m tflrun devices
	$(call CASES_ON,arm,cpu)
	$(call TRANSFORMERS_ON,arm)

test-windows: $(INSTALLED)
	$(call CASES_ON,wine,cpu)
	$(call TRANSFORMERS_ON,wine)
	$(call ON,wine) -m tests.every_command

test-oldest: $(INSTALLED) driver
	$(call CASES_ON,oldest,cpu)
	$(call CASES_ON,oldest,acl_cl)
	$(call ON,oldest) -m tests.every_command
	$(call ON,oldest) -m pytest tests/io

# For 3.10, mypy takes `x[(*a, b)]` for newer syntax, and NumPy's last stubs are too narrow.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@if $(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then set -x; $(BIN)/mypy; \
	else echo "*** SKIPPED mypy: it needs Python 3.11 ***"; fi

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

cases: $(INSTALLED)
	rm -rf test_models/cases
	$(BIN)/python -m test_models.opcases --core --seed 1 --out test_models/cases

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --disable-pip-version-check --editable '.[dev]'
	touch $@

HAS_OPENCL = $(BIN)/python -c 'import pyopencl as cl; \
	assert any(platform.get_devices() for platform in cl.get_platforms())' 2>/dev/null

# Any driver will do. PoCL runs OpenCL on the CPU, so every machine can have one.
driver: $(INSTALLED)
	@$(HAS_OPENCL) || bash .ci/apt-install pocl-opencl-icd || \
	echo "*** There is no OpenCL driver, so the OpenCL tests will be skipped ***"

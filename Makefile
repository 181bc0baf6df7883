# Each target first sets up what it needs in $(VENV). Only Python 3.11+ has to be installed.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= auto
BUDGET ?= 60
SEED ?= 0

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install
# Triton and fbgemm have wheels only for Linux. Elsewhere they are left out, and their tests skip.
LINUX := $(filter Linux,$(shell uname))

# These releases belong together: torch fixes Triton's and fbgemm's, and fbgemm fixes torchrec's.
TORCH := torch==2.13.0 $(if $(LINUX),triton==3.7.1)
TORCHREC := torchrec==1.8.0
# torchrec asks for the CUDA fbgemm, which fails to import without a GPU, so its dependencies are named here.
FBGEMM := $(shell nvidia-smi -L >/dev/null 2>&1 && echo fbgemm-gpu || echo fbgemm-gpu-cpu)==1.8.0
TORCHREC_NEEDS := $(FBGEMM) tensordict torchmetrics==1.0.3 tqdm pyre-extensions

# The tests also compile the kernels with the oldest and newest Triton releases that each family supports.
OTHER_TRITONS := $(if $(LINUX),$(addprefix $(VENV)/tritons/,3.4.0 3.6.0 3.9.0))

.PHONY: demo test fuzz lint format

demo: $(VENV)/.package
	$(BIN)/python -m hstu_ops

test: $(VENV)/.tools $(OTHER_TRITONS)
	$(if $(OTHER_TRITONS),HSTU_OPS_TEST_TRITONS=$(VENV)/tritons) $(BIN)/python -m pytest ut -n $(JOBS) --maxprocesses 8

fuzz: $(VENV)/.tools
	$(BIN)/python -m ut.fuzz --seconds $(BUDGET) --seed $(SEED)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.tools
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(VENV)/.package: pyproject.toml Makefile
	$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11+ is needed: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(TORCH) numpy -e .
	touch $@

$(VENV)/.tools: $(VENV)/.package
	$(INSTALL) $(TORCH) $(if $(LINUX),$(TORCHREC_NEEDS)) -e '.[test,lint]'
	$(if $(LINUX),$(INSTALL) --no-deps $(TORCHREC))
	touch $@

$(VENV)/tritons/%: | $(VENV)/.package
	$(INSTALL) --no-deps --no-compile --target $@ triton==$*

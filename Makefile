PYTHON ?= python3
# fastai 1 needs spaCy 2 and numpy 1.23, which have wheels up to Python 3.11.
PYTHON_V1 ?= $(shell for p in $(PYTHON) python3.11 python3.10; do \
	$$p -c 'import sys; sys.exit(sys.version_info >= (3, 12))' 2>/dev/null && echo $$p && break; done)
BIN := $(CURDIR)/.venv/bin
V1 := $(CURDIR)/.venv-v1/bin
# Used as constraints, so that each environment takes only what it needs. `make lock` writes it.
LOCK := requirements-lock.txt
NEWEST_PYTHON ?= 3.14
FLOOR_TESTS := tests/test_whole_job.py tests/common tests/read tests/store tests/training tests/classifying \
	tests/pretrained tests/step/test_layers.py tests/step/test_kernels.py
DEVICE_TESTS := tests/step

.PHONY: demo test test-slow lint export check-export test-notebooks test-fastai2 test-fastai27 test-floors test-newest test-fastai1 test-stand-ins test-as-windows test-windows test-gpu bench docs lock

demo: .venv/.base
	$(BIN)/lmfast train

# The other checks run beside the main tests, one at a time, so that neither core idles.
test: export PYTHONPATH = $(CURDIR)/tests
test: .venv/.dev .venv-27/.ready .venv-v1/.ready
	$(MAKE) -j 2 $(if $(filter output-sync,$(.FEATURES)),--output-sync) test-fastai2 lint check-export test-notebooks test-fastai1 test-fastai27 test-stand-ins test-as-windows

# What takes long: the tutorials, Ray, and the tests that train large models or start many processes.
test-slow: .venv/.dev
	$(BIN)/nbdev-test nbs/tutorials --flags slow --n-workers 1
	$(BIN)/pytest -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

export: .venv/.dev
	$(BIN)/nbdev-export

check-export: .venv/.dev
	@copy=$$(mktemp -d) && trap 'rm -rf $$copy' EXIT && cp -R nbs fastai_lmfast pyproject.toml setup.cfg $$copy && \
	find $$copy/fastai_lmfast -name '*.py' ! -name __init__.py ! -name _moved.py -delete && (cd $$copy && $(BIN)/nbdev-export) && \
	diff -r -x __pycache__ fastai_lmfast $$copy/fastai_lmfast || { echo 'The package differs from nbs/: run make export'; exit 1; }

test-notebooks: .venv/.dev
	@cache=$$(mktemp -d) && trap 'rm -rf $$cache' EXIT && \
	LMFAST_CACHE_DIR=$$cache OMP_NUM_THREADS=1 $(BIN)/nbdev-test

test-fastai2: .venv/.dev
	$(BIN)/pytest -n 3 --dist worksteal -m 'not slow'

# fastai 2.7 and its fastcore go in front of the main environment, which saves installing a second torch.
test-fastai27: .venv-27/.ready
	PYTHONPATH=$(CURDIR)/.venv-27 EXPECTED_FASTAI=2.7 $(BIN)/pytest tests/test_whole_job.py

# The lowest versions that setup.cfg allows, in an environment with a torch of its own.
test-floors: .venv-floors/.ready
	EXPECTED_FASTAI=2.7 .venv-floors/bin/pytest -m 'not slow' $(FLOOR_TESTS)

# The newest Python, and the newest versions that setup.cfg allows. It starts afresh, to meet new releases.
test-newest: export PYTHONPATH = $(CURDIR)/tests
test-newest: .venv/.uv
	$(BIN)/uv venv -q --clear --python $(NEWEST_PYTHON) .venv-newest
	$(BIN)/uv pip install -q --compile-bytecode --python .venv-newest -e '.[dev]'
	.venv-newest/bin/pytest -n 3 --dist worksteal -m 'not slow'

# Windows' rules for open files, simulated.
test-as-windows: .venv/.dev
	$(BIN)/pytest --as-windows -m 'not slow' tests/store/test_cache.py tests/resume/test_runs.py

# WINDOWS_PYTHON runs Windows' own Python, with the package's dependencies and pytest. Under Wine its output must be a pipe.
test-windows: SHELL = bash -o pipefail
test-windows:
	$(WINDOWS_PYTHON) -m pytest -o addopts=-ra --disable-warnings tests/test_windows.py </dev/null 2>&1 | cat

# The variable is for fastai 1's own `load` and `load_learner`.
test-fastai1: .venv-v1/.ready
	TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 $(V1)/pytest -o addopts=-ra --disable-warnings tests/v1

# The GPU's tests, as far as a stand-in device and Triton's interpreter can run them.
test-stand-ins: .venv/.dev
	$(BIN)/pytest --stand-ins $(DEVICE_TESTS)

# Uses the checkout's environment if there is one, and otherwise PYTHON's own packages, as on a machine without a network.
GPU_PYTHON = $(if $(wildcard .venv/.dev),$(BIN)/python,$(PYTHON))
test-gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no CUDA device")'
	$(GPU_PYTHON) -m pytest -m gpu $(DEVICE_TESTS)

bench: .venv/.bench .venv-v1/.ready
	$(BIN)/python -m benchmarks $(ONLY)

# Needs Quarto on the PATH. The README's links are made to point at the notebooks, so that they work in a clone.
docs: .venv/.dev
	PATH="$(BIN):$$PATH" nbdev-docs
	PATH="$(BIN):$$PATH" nbdev-readme
	$(BIN)/python -c "import re, pathlib; p = pathlib.Path('README.md'); \
	p.write_text(re.sub(r'\]\((?:\./)?(?!nbs/|http)([\w/]+\.(?:ipynb|md))', r'](nbs/\1', p.read_text()))"

# It keeps the versions that the lock has, where setup.cfg allows them. UPGRADE=--upgrade takes the newest.
lock: .venv/.uv
	$(BIN)/uv pip compile -q setup.cfg --extra dev --universal --python-version 3.10 --no-annotate $(UPGRADE) \
		--custom-compile-command 'make lock' -o $(LOCK)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.uv: | .venv/pyvenv.cfg
	$(BIN)/pip install -q -c $(LOCK) uv
	@touch $@

.venv/.base: setup.cfg $(LOCK) | .venv/pyvenv.cfg
	$(BIN)/pip install -q -c $(LOCK) -e .
	@touch $@

.venv/.dev: setup.cfg $(LOCK) | .venv/pyvenv.cfg
	$(BIN)/pip install -q -c $(LOCK) -e '.[dev]'
	@touch .venv/.base $@

.venv/.bench: .venv/.dev
	$(BIN)/pip install -q -e '.[dev,bench]'
	@touch $@

.venv-27/.ready: .venv/.dev
	$(BIN)/pip install -q --upgrade --no-deps --target .venv-27 fastai==2.7.19 'fastcore<1.8' fastprogress==1.0.3
	@touch $@

# uv takes the floor of each of our own requirements. fastai 2.7 needs an older fastprogress and pandas than it declares.
.venv-floors/.ready: setup.cfg | .venv/.uv
	$(BIN)/uv venv -q --clear --python $(PYTHON) .venv-floors
	$(BIN)/uv pip install -q --compile-bytecode --python .venv-floors --resolution lowest-direct -r setup.cfg -e . \
		fastai==2.7.19 fastprogress==1.0.3 'pandas>=2,<3' 'pyarrow>=15' gigatoken==0.10.0 peft==0.18.0 \
		'aiohttp>=3.9' 'hypothesis>=6.179' 'ipython>=8.20' 'pytest>=9' 'sentencepiece>=0.2'
	@touch $@

# First an environment such as a user of fastai 1 has, then the tutorial's three commands, which must not change it.
.venv-v1/.ready: requirements-fastai1.txt
	@test -n "$(PYTHON_V1)" || { echo 'fastai 1 needs Python 3.10 or 3.11: give one with PYTHON_V1=/path/to/python'; exit 1; }
	$(PYTHON_V1) -m venv .venv-v1
	$(V1)/pip install -q --only-binary :all: torch==2.13.0 numpy==1.23.5 spacy==2.3.9 'setuptools<81' fastprogress==1.0.3 \
		pandas scipy matplotlib beautifulsoup4 pyyaml requests pillow packaging ipython pytest hypothesis sentencepiece
	$(V1)/pip install -q --no-deps fastai==1.0.61
	$(V1)/pip list --format=freeze | grep -iE '^(fastai|torch|numpy|spacy)==' > .venv-v1/keep.txt
	$(V1)/pip install -q -c .venv-v1/keep.txt -r requirements-fastai1.txt
	$(V1)/pip install -q --no-deps -e .
	$(V1)/pip list --format=freeze | grep -iE '^(fastai|torch|numpy|spacy)==' | diff .venv-v1/keep.txt -
	@touch $@

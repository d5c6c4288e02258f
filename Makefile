PYTHON ?= python3
BIN := .venv/bin

.PHONY: test slow demo lint package browser oracle operators tiles trainers libraries gpu gpu-sweeps gpu-benchmark emulated pretrained

# PyTorch is installed without bytecode, and takes three times as long to import until it is cached.
unexport PYTHONDONTWRITEBYTECODE

# PyTorch's threads spin while they wait, which crawls beside other test processes.
# Files go in their own order, since that starts the few long tests of tests/codegen early.
SUITE = OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder
test: lint
	$(SUITE) -m "not slow"

# The tests that take ten seconds or so each.
slow: .venv/ready
	$(SUITE) -m slow

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Records real MXNet's answers anew, and compares. Installing it needs Linux on x86-64 and Python 3.11.
oracle: .venv/ready .venv/mxnet/ready .venv/mxnet2/ready
	.venv/mxnet/bin/python oracle/record.py
	.venv/mxnet2/bin/python oracle/arrays.py
	.venv/mxnet2/bin/python oracle/record.py
	ORACLE2_PYTHON=$(CURDIR)/.venv/mxnet2/bin/python $(BIN)/pytest -q tests/mx/test_*_answers.py oracle

.venv/mxnet/ready:
	$(PYTHON) -m venv .venv/mxnet
	.venv/mxnet/bin/pip install --quiet mxnet==1.9.1 numpy==1.23.5
	touch $@

.venv/mxnet2/ready:
	$(PYTHON) -m venv .venv/mxnet2
	.venv/mxnet2/bin/pip install --quiet mxnet==2.0.0b1 numpy==1.23.5
	touch $@

# PyTorch's own database of operators, at its samples, at edge values and at its errors.
operators: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 sweeps/test_operators.py

# Random networks, whole and in tiles.
tiles: .venv/ready
	REFOLD_VERIFY=1 $(BIN)/python tests/random_pictures.py 0 200

# Other libraries' trainers on prepared models. They get an environment of their own.
trainers: .venv/trainers/ready
	.venv/trainers/bin/pytest -q trainers

.venv/trainers/ready: pyproject.toml
	$(PYTHON) -m venv .venv/trainers
	.venv/trainers/bin/pip install --quiet --no-compile --editable ".[dev]" \
		"trl~=1.21" lightning sentence-transformers bitsandbytes torchao
	touch $@

# GluonTS, Sockeye, GluonNLP and d2l, beside real MXNet. They ask for MXNet and old pins, so they
# are installed without their dependencies. GluonNLP needs a C compiler.
LIBRARIES = gluonts==0.17.0 sockeye==2.3.24 gluonnlp==0.10.0 d2l==1.0.3
libraries: .venv/libraries/ready
	PYTHONPATH=$(CURDIR)/.venv/libraries/packages MXNET_PYTHON=$(CURDIR)/.venv/mxnet/bin/python \
		.venv/libraries/bin/pytest -q libraries

# The C file that GluonNLP ships is too old for this Python, so Cython writes it again.
.venv/libraries/ready: pyproject.toml libraries/requirements.txt .venv/mxnet/ready
	$(PYTHON) -m venv .venv/libraries
	.venv/mxnet/bin/pip install --quiet numpy==1.23.5 -r libraries/requirements.txt
	.venv/libraries/bin/pip install --quiet --no-compile --editable ".[image]" \
		pytest cython setuptools wheel -r libraries/requirements.txt
	CYTHON_FORCE_REGEN=1 .venv/libraries/bin/pip install --quiet --no-deps --no-build-isolation \
		--upgrade --target .venv/libraries/packages $(LIBRARIES)
	touch $@

# The tests that need a GPU, those that matter most first. Every group runs, and each is cut off so
# that all end within ten minutes. RUN=python3 takes an environment that is there already, and needs
# no network. The report is printed last, and kept in $(OUT).
RUN ?= $(BIN)/python
OUT ?= build/gpu
CHOSEN ?= -m gpu
ON_GPU = PYTHONPATH=$(CURDIR)/src OMP_NUM_THREADS=1
FIRST_ON_GPU = tests/runtime/gpu tests/torch/test_on_a_gpu.py
gpu_group = $(ON_GPU) timeout -s INT -k 10 $(2) $(RUN) -m pytest -q $(CHOSEN) -n auto --maxprocesses 12 \
	-p no:cacheprovider -p no:benchmark --tb=short --junitxml=$(OUT)/$(1).xml $(3); echo $$? > $(OUT)/$(1).status
gpu: $(if $(filter $(BIN)/%,$(RUN)),.venv/ready)
	$(ON_GPU) $(RUN) -c "from refold import mx; mx.nd.zeros(1, mx.gpu())"
	mkdir -p $(OUT) && rm -f $(OUT)/[1-3]-*.xml $(OUT)/[1-3]-*.status
	$(call gpu_group,1-runtime,190,$(FIRST_ON_GPU))
	$(call gpu_group,2-models,170,sweeps/gpu)
	$(call gpu_group,3-primitives,190,tests $(addprefix --ignore=,$(FIRST_ON_GPU)))
	$(RUN) sweeps/gpu/report.py $(OUT)

# What can be checked of the GPU runtime without a GPU, but takes too long for `make test`.
gpu-sweeps: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 -m "not gpu" sweeps/gpu

# Time and peak beside PyTorch, of every workload or of those in WORKLOAD.
gpu-benchmark: $(if $(filter $(BIN)/%,$(RUN)),.venv/ready)
	PYTHONPATH=$(CURDIR)/src $(RUN) benchmarks/on_gpu.py $(WORKLOAD)

# The kernel tests on AArch64, and on an x86-64 without AVX. Needs qemu-user and micromamba.
emulated: .venv/ready
	.ci/emulated aarch64
	.ci/emulated nehalem

# Trains published models beside eager PyTorch. Downloads about 2 GB of weights.
pretrained: .venv/ready
	$(BIN)/python benchmarks/pretrained.py
	$(BIN)/python benchmarks/pretrained.py --half

# Builds the wheel, installs it outside the checkout, and uses it.
package:
	PYTHON=$(PYTHON) .ci/package

# Tests the report in a browser. Needs chromium on the PATH, or named by CHROMIUM.
browser: .venv/ready
	$(BIN)/pytest -q browser

demo: .venv/ready
	$(BIN)/refold demo

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@

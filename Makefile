PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
NEWEST_TRITON ?= 3.9.0
BIN := $(VENV)/bin

# For test-versions: each release of torch with the Python to test it on, oldest first.
VERSIONS ?= 2.7.1/3.10 2.10.0/3.12 2.11.0/3.12 2.12.1/3.11 2.16.0/3.13
# It has a folder for each release. A venv or a conda environment that is already there is used.
ENVS ?= .venv-versions

# Tests start many processes. Each would otherwise compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

# Inductor looks for a conda build's headers and libraries under CONDA_PREFIX. Its vector code
# needs SLEEF, which PyPI's builds contain. Without it, that code does not load.
CONDA := $(if $(wildcard $(VENV)/conda-meta),CONDA_PREFIX=$(abspath $(VENV)) \
	LD_PRELOAD=$(abspath $(wildcard $(VENV)/lib/libsleef.so)))
# Test processes share the cores, so Inductor needs no workers.
# Nor need each of them start another Python to probe for vector instructions, or collect after each graph.
QUICKER := OMP_WAIT_POLICY=passive TORCHINDUCTOR_COMPILE_THREADS=1 TORCHINDUCTOR_VEC_ISA_OK=1 \
	TORCH_DYNAMO_RUN_GC_AFTER_COMPILE=0
PYTEST := $(CONDA) $(QUICKER) $(BIN)/python -m pytest -q -n 2 --dist worksteal
with_version = TORCH=torch==$${version%/*} PYTHON=python$${version\#*/} VENV=$(ENVS)/$${version%/*}

.PHONY: test test-fast test-slow downloads suite quick test-versions test-oldest lint bench finetune triton triton-newest triton-ascend gpu third-party test-large-scale

# Lint takes one core, and the downloads next to none.
test: $(VENV)/.has-everything
	$(MAKE) -j 2 lint downloads
	$(MAKE) suite

# Every optimizer, format and guard on the cpu target, without the other compilers and the frameworks.
test-fast: $(VENV)/.has-test
	$(PYTEST) tests/checkpoints tests/step/test_refusals.py tests/step/test_guards_and_watching.py \
		tests/optim/test_staged_optimizers.py tests/storage/test_int8_state.py -k "not inductor and not torch_compile"

# The suite with the cases that repeat others on more models and sizes.
test-slow: $(VENV)/.has-everything $(VENV)/.has-trl
	COMPILED_OPTIM_TEST_SLOW=1 $(MAKE) downloads suite triton-newest

downloads: triton
	-$(BIN)/python -m tests.ascend.fetch_torchair
	-$(BIN)/python -m tests.distributed.frameworks.install deepspeed

suite: $(VENV)/.has-test $(VENV)/.has-bench $(VENV)/.has-finetune $(VENV)/.has-frameworks triton
	$(PYTEST) --durations=30 $(ARGS)

# In .triton/, where only the tests of that target look.
triton: | $(BIN)/python
	test "$$(uname)" != Linux || $(BIN)/python -m tests.targets.triton.install

# Lowers the kernels for Ascend with Huawei's compilers, which it installs in .triton/.
triton-ascend: $(VENV)/.has-test
	$(BIN)/python -m tests.targets.triton.lower_for_ascend

# The triton target's tests with the newest Triton, which they install in .triton/.
triton-newest: $(VENV)/.has-test
	COMPILED_OPTIM_TEST_TRITON=$(NEWEST_TRITON) $(PYTEST) tests/targets/triton $(ARGS)

# With the machine's own Python and packages. The limits add up to under 10 minutes.
# One interrupt has pytest report its failures. If it hangs and is killed, -v has already named them.
STOP_AFTER := timeout --foreground --signal INT --kill-after 15
GPU_TESTS ?= tests/targets/test_cuda_features.py tests/targets/test_cuda.py
TEST_SECONDS ?= 360
BENCH_SECONDS ?= 200
gpu:
	$(STOP_AFTER) $(TEST_SECONDS) $(PYTHON) -m pytest -v $(GPU_TESTS); tests=$$?; \
	$(STOP_AFTER) $(BENCH_SECONDS) $(PYTHON) -m bench.gpu $(ARGS) && exit $$tests

# Every optimizer of timm, pytorch-optimizer and schedulefree, or those in ARGS, beside its eager self.
third-party: $(VENV)/.has-test
	$(CONDA) $(QUICKER) $(BIN)/python -m tests.third_party.sweep $(ARGS)

# What differs between releases of torch, and then a Llama and DDP as one graph through that release's torchair.
quick: $(VENV)/.has-test $(VENV)/.has-finetune
	$(PYTEST) -n 0 tests/versions $(ARGS)
	$(CONDA) $(QUICKER) $(BIN)/python -m tests.ascend.run -q --disable-warnings \
		tests/ascend/cases/test_real_models.py tests/ascend/cases/test_ladder.py tests/ascend/cases/test_ranks.py \
		-k "the_example or checkpointing or dropout_is_kept or python_state or different_rungs or group_of_eight"

test-versions:
	@for version in $(VERSIONS); do $(MAKE) suite $(with_version) || failed="$$failed $$version"; done; \
	test -z "$$failed" || { echo "Failed on:$$failed"; exit 1; }

test-oldest:
	@version=$(firstword $(VERSIONS)); $(MAKE) quick $(with_version)

# Megatron, DeepSpeed and torchtitan, which it installs in .frameworks/. Each test takes two processes.
test-large-scale: $(VENV)/.has-test $(VENV)/.has-frameworks
	$(PYTEST) -n 0 tests/distributed/frameworks $(ARGS)

lint: $(VENV)/.has-dev $(VENV)/.has-bench $(VENV)/.has-finetune
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m bench $(ARGS)

finetune: $(VENV)/.has-finetune
	$(BIN)/python -m bench.finetune $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One call to pip is quicker than one for each extra.
$(VENV)/.has-everything: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile "$(TORCH)" --editable ".[dev,bench,finetune,frameworks]"
	cd $(VENV) && touch .has-everything .has-dev .has-test .has-bench .has-finetune .has-frameworks

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile "$(TORCH)" --editable ".[$*]"
	touch $@

# Every target does its own set-up. PYTHON names the interpreter that the environments are made from.
PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
# DeepSpeed looks for ninja, and the tests for torchrun, on the PATH.
IN_VENV := PATH="$(BIN):$$PATH"
CONFIGURE := cmake -S . -G Ninja --log-level=WARNING
CTEST := ctest --output-on-failure --no-tests=error -j $(JOBS) --test-dir
PYTEST := pytest -n $(JOBS) --dist worksteal
# For `make check`: tests of each area that take a few seconds of CPU at most.
QUICK_TESTS := casts cli cli_check cli_inspect config dcp_format deepspeed_write hf_folders load_optimizers manager \
	native_spec neuron omissions open optim_interface paddle_files plans released released_saves \
	safetensors_format save_load table_training torch_format
MOVES := live_names megatron trainer_moves verl

.PHONY: all venv demo check test test-buckets test-hosts test-frameworks test-gpu test-install test-moves lint format bench fuzz soak wheel clean
.PHONY: programs sanitized frameworks packaging servers
.NOTPARALLEL:

all:
	@scripts/install-packages build
	@$(CONFIGURE) -B build
	@cmake --build build -j $(JOBS) --target optstate optstate_static optstate_shared

venv: all
	@scripts/install-packages python
	@scripts/make-venv $(PYTHON) .venv requirements/dev.txt
	@$(CONFIGURE) -B build -DOPTSTATE_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python
	@cmake --build build -j $(JOBS) --target _native
	@echo $(CURDIR)/python > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/optstate.pth"
	@ln -sf ../../build/optstate $(BIN)/optstate

demo: venv
	$(IN_VENV) python examples/demo.py

programs: venv
	@scripts/install-packages test
	@$(CONFIGURE) -B build -DOPTSTATE_TESTS=ON
	@cmake --build build -j $(JOBS)

check: programs
	@scripts/install-packages lint
	$(IN_VENV) scripts/lint --changed
	$(CTEST) build --label-exclude slow
	$(IN_VENV) $(PYTEST) -q $(QUICK_TESTS:%=tests/python/test_%.py)

sanitized: programs
	@$(CONFIGURE) -B build/asan -DOPTSTATE_TESTS=ON -DOPTSTATE_WERROR=ON -DOPTSTATE_SANITIZE=address,undefined
	@cmake --build build/asan -j $(JOBS) --target c_tests

test: sanitized
	$(CTEST) build
	$(CTEST) build/asan
	@$(CONFIGURE) -B build/tsan -DOPTSTATE_TESTS=ON -DOPTSTATE_SANITIZE=thread
	@cmake --build build/tsan -j $(JOBS) --target c_tests
	$(CTEST) build/tsan
	scripts/test-neon
	$(IN_VENV) CUDA_VISIBLE_DEVICES= $(PYTEST) tests/python
	$(IN_VENV) CUDA_VISIBLE_DEVICES= OPTSTATE_STAND_IN=1 $(PYTEST) tests/gpu

# This and `bench BENCH=gpu` use the PyTorch that PYTHON has, and need no network after scripts/pack-for-gpu.
test-gpu:
	@scripts/on-gpu $(PYTHON) test

frameworks: programs
	@scripts/install-packages frameworks
	@scripts/make-venv $(PYTHON) .venv requirements/frameworks.txt
	@scripts/make-venv $(PYTHON) .venv-paddle requirements/paddle.txt
	@scripts/make-overlay .venv-paddle/bin/python .venv-paddleformers requirements/paddleformers.txt
	@scripts/make-overlay $(BIN)/python .venv-torchrec requirements/torchrec.txt
	@scripts/make-overlay $(BIN)/python .venv-transformers4 requirements/transformers4.txt
	@scripts/make-overlay $(BIN)/python .venv-trl requirements/trl.txt
	@scripts/make-overlay $(BIN)/python .venv-arctic requirements/arctic.txt
	@scripts/make-overlay $(BIN)/python .venv-neuron requirements/neuron.txt
	@scripts/make-overlay $(BIN)/python .venv-megatron requirements/megatron.txt
	@scripts/make-overlay $(BIN)/python .venv-verl requirements/verl.txt
	@scripts/make-overlay $(BIN)/python .venv-torchtitan requirements/torchtitan.txt

# Two files at a time on any machine, since most of them start several ranks.
test-frameworks: frameworks sanitized
	OPTSTATE_TEST_FULL=1 $(CTEST) build/asan -R 'faults|native|power_loss'
	$(IN_VENV) pytest -n 2 --dist loadfile tests/frameworks

servers: frameworks
	@scripts/install-packages servers
	@scripts/install-servers
	@scripts/make-overlay $(BIN)/python .venv-s3-peers requirements/s3-peers.txt

# SERVER=seaweedfs asks the second judge.
test-buckets: servers
	$(IN_VENV) OPTSTATE_TEST_SERVER=$(SERVER) scripts/offline pytest -n 2 --dist worksteal tests/buckets

test-hosts: programs
	@scripts/install-packages servers
	$(IN_VENV) scripts/offline pytest tests/hosts

# The moves between trainers and layouts that are too slow for CI.
test-moves: frameworks
	$(IN_VENV) OPTSTATE_TEST_FULL=1 pytest -n 2 --dist loadfile $(MOVES:%=tests/frameworks/test_%.py)

packaging: venv
	@scripts/install-packages install
	@scripts/make-venv $(PYTHON) .venv requirements/install.txt

wheel: packaging
	$(IN_VENV) scripts/build-wheel dist

test-install: packaging
	@scripts/install-packages servers
	@scripts/install-servers
	$(IN_VENV) pytest tests/install

lint: programs
	@scripts/install-packages lint
	$(IN_VENV) scripts/lint

format: venv
	@scripts/install-packages lint
	$(IN_VENV) scripts/lint --format

ifeq ($(BENCH),gpu)
bench:
	@scripts/on-gpu $(PYTHON) bench
else
bench: servers
	@scripts/make-overlay $(BIN)/python .venv-zipnn requirements/zipnn.txt
	$(IN_VENV) python bench/run.py $(BENCH)
endif

fuzz: all
	@scripts/install-packages fuzz
	scripts/fuzz

soak: frameworks
	$(IN_VENV) python tests/soak/run.py $(RESTARTS)
	$(IN_VENV) OPTSTATE_TEST_FULL=1 $(PYTEST) -q tests/python/test_manager_model.py tests/python/test_local_hosts.py
	$(IN_VENV) python scripts/make_architectures.py .venv-transformers4 | diff - src/formats/hf/architecture_table.c

clean:
	rm -rf build python/optstate/*.so

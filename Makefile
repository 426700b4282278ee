# Each target installs what it needs: system packages with apt, and Python packages into .venv.
#
#   make demo       build the command, and load a generated model
#   make test       the C++ and Python tests, and the installs; those that need a GPU may skip
#   make test-gpu   the hardware suites, also under compute-sanitizer; fails without a GPU
#   make test-vllm  the plug-in against vLLM, which takes an environment of 10 GB
#   make test-file-systems  the store and commit suites on XFS, btrfs, overlay and FUSE; needs root
#   make test-node  the doctor and those suites on a server that QEMU emulates
#   make test-cuda12  the C++ tests, built with CUDA 12.0, which micromamba fetches
#   make test-arm   the C++ tests, cross-compiled for Arm, under emulation
#   make sanitize   the C++ tests under ASan with UBSan, and under TSan
#   make fuzz       every parser under libFuzzer and ASan, for ten minutes each
#   make wheel      a wheel in dist/ that holds the libraries it needs
#   make lint       clang-format, clang-tidy, ruff and mypy
#   make format     rewrite the sources as the formatters want them
#   make bench      the tables of docs/performance.md

PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
SOURCES = $(shell find benchmarks cli dropin examples include python src tests -name '*.[ch]pp' -o -name '*.cu')
LIBRARIES := liburing-dev libisal-dev libfmt-dev nlohmann-json3-dev libcli11-dev libhwloc-dev \
  libcurl4-openssl-dev libpugixml-dev libssl-dev libzstd-dev liblz4-dev libhwy-dev

export CXX
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
export CMAKE_CUDA_COMPILER_LAUNCHER := ccache
# Every build lies in build/NAME, so they share what they compile, also with copies of the checkout.
export CCACHE_BASEDIR := $(CURDIR)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export HEADRACE_AWS_BUILD ?= $(CURDIR)/build/aws
export SKBUILD_CMAKE_DEFINE := HEADRACE_WERROR=ON
CONFIGURE := cmake -S . -G Ninja --log-level=WARNING
STRICT := -DHEADRACE_TESTS=ON -DHEADRACE_WERROR=ON
SANITIZED := -DHEADRACE_CUDA=OFF -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG='-O1 -g1'

.PHONY: build demo test test-gpu test-vllm sanitize fuzz wheel lint format bench packages test-packages \
  test-file-systems test-node test-cuda12 test-arm file-system-packages test-build test-installs package servers
.NOTPARALLEL:

build: packages
	$(CONFIGURE) -B build/release
	cmake --build build/release --target headrace_cli

demo: build
	build/release/headrace demo

test: test-build package servers file-system-packages
	scripts/fetch-program $(BIN) promtool promtool prometheus
	ctest --test-dir build/release --output-on-failure --verbose
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile
	$(MAKE) test-installs

test-installs: .venv/wheel
	tests/installed/python $(BIN)/python

wheel: .venv/wheel
	scripts/build-wheel $(BIN)/python dist

test-gpu: test-build package servers
	scripts/test-gpu build/release/tests/headrace_tests $(BIN)/python

test-file-systems: test-build package servers file-system-packages
	$(BIN)/python tests/systems/file_systems.py build/release/tests/headrace_tests

test-node: test-build package file-system-packages
	@scripts/install-packages qemu-system-x86 busybox-static kmod iproute2 dmsetup xz-utils \
	  libtirpc3 libsqlite3-0
	$(BIN)/python tests/systems/virtual_node.py build/release build/node
	NODE_FACTS=build/node/out $(BIN)/python -m pytest tests/python/test_doctor_node.py

CUDA12 := $(CURDIR)/build/cuda12/toolkit
FROM_CONDA := --yes --quiet --prefix $(CUDA12) --override-channels -c conda-forge
test-cuda12: test-packages
	micromamba create $(FROM_CONDA) cuda-version=12.0 cuda-nvcc-impl cuda-cudart-static
	micromamba install $(FROM_CONDA) --no-deps cuda-nvtx-dev=12
	$(CONFIGURE) -B build/cuda12 $(STRICT) -DHEADRACE_CUDA=ON -DCUDAToolkit_ROOT=$(CUDA12)/targets/x86_64-linux \
	  -DCMAKE_CUDA_COMPILER=$(CUDA12)/bin/nvcc
	cmake --build build/cuda12
	ctest --test-dir build/cuda12 --output-on-failure

test-arm: test-packages
	@scripts/install-packages g++-aarch64-linux-gnu qemu-system-arm busybox-static kmod xz-utils e2fsprogs
	tests/builds/arm build/arm $(LIBRARIES) libgtest-dev libgmock-dev

# vLLM pins its own PyTorch.
test-vllm: test-packages
	test -x build/vllm/bin/python || $(PYTHON) -m venv build/vllm
	build/vllm/bin/python -m pip install --quiet 'pip>=25.1'
	build/vllm/bin/python -m pip install --quiet --group vllm .
	build/vllm/bin/python -m pytest -c /dev/null --rootdir tests/vllm tests/vllm

# These two also show that the library builds and works with no CUDA toolkit.
sanitize: test-packages
	$(call sanitized,asan,address$(comma)undefined)
	cmake --build build/asan --target headrace_fuzz
	build/asan/tests/fuzz/headrace_fuzz --gtest_brief=1
	$(call sanitized,tsan,thread)

FUZZ_SECONDS ?= 600
CLANG ?= clang++-19
fuzz: test-packages
	@command -v $(CLANG) >/dev/null || scripts/install-packages clang-19 libclang-rt-19-dev
	$(CONFIGURE) -B build/fuzz -DHEADRACE_TESTS=ON -DHEADRACE_FUZZ=ON -DCMAKE_CXX_COMPILER=$(CLANG) \
	  -DHEADRACE_SANITIZE=address,undefined $(SANITIZED)
	cmake --build build/fuzz --target headrace_fuzz
	ls tests/fuzz/inputs | xargs -P $(JOBS) -n 1 tests/fuzz/run build/fuzz $(FUZZ_SECONDS)

comma := ,
define sanitized
$(CONFIGURE) -B build/$(1) $(STRICT) -DHEADRACE_SANITIZE=$(2) $(SANITIZED)
cmake --build build/$(1) --target headrace_tests
seq 0 $$(($(JOBS) - 1)) | xargs -P $(JOBS) -I {} env GTEST_TOTAL_SHARDS=$(JOBS) \
  GTEST_SHARD_INDEX={} build/$(1)/tests/headrace_tests --gtest_brief=1
endef

lint: .venv/test .venv/lint
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(CONFIGURE) -B build/lint $(STRICT) -DHEADRACE_PYTHON=ON -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python
	$(BIN)/python scripts/tidy.py $(BIN)/clang-tidy build/lint $(JOBS)

format: .venv/lint
	$(BIN)/clang-format -i $(SOURCES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

bench: test-build package servers file-system-packages
	$(PIP) --group bench
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.unmodified
	$(BIN)/python -m benchmarks.files
	$(BIN)/python -m benchmarks.saving
	$(BIN)/python -m benchmarks.remote
	$(BIN)/python -m benchmarks.packing
	$(BIN)/python -m benchmarks.gpu_codec
	$(BIN)/python -m benchmarks.feeding
	$(BIN)/python -m benchmarks.rows
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.arrays
	$(BIN)/python -m benchmarks.arrays --layout striped
	@scripts/install-packages fio
	$(BIN)/python -m benchmarks.tools

packages:
	@scripts/install-packages g++ cmake ninja-build ccache python3-pip $(LIBRARIES)

test-packages: packages
	@scripts/install-packages libgtest-dev libgmock-dev python3-dev python3-venv ca-certificates \
	  openssl

file-system-packages:
	@scripts/install-packages e2fsprogs xfsprogs btrfs-progs bindfs

test-build: test-packages
	$(CONFIGURE) -B build/release $(STRICT)
	cmake --build build/release

package: .venv/test
	SKBUILD_BUILD_DIR=build/package $(PIP) .

# The tests start and stop them, on loopback.
servers: .venv/test
	scripts/fetch-program $(BIN) nginx nginx nginx-light
	scripts/fetch-program $(BIN) minio --conda-forge minio-server

# A stamp for each dependency group of pyproject.toml.
.venv/test .venv/lint .venv/wheel: pyproject.toml | test-packages
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	$(PIP) --group $(@F)
	touch $@

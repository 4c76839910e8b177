MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Write a Python class Stack with the methods push, pop, peek and is_empty.
SECONDS ?= 60
JOBS ?= $(shell nproc)

.PHONY: all arm run test test-build test-train test-install test-sanitized test-arm test-gpu-sanitized fuzz lint format clean
.NOTPARALLEL:

# Many tests start Python, and importing PyTorch takes three times as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

TRAIN_TESTS = tests/python/test_train.py tests/python/test_trained_acceptance.py
INSTALL_TESTS = tests/python/library/test_install.py
PYTHON_MODULE = -DFORERUN_PYTHON=ON -DPython_EXECUTABLE=$(CURDIR)/.venv/bin/python
# With Clang, the sanitized build takes under half as long.
QUICK = $(if $(shell command -v clang++-22),-DCMAKE_CXX_COMPILER=clang++-22 -DFORERUN_QUICK=ON)

all: build/build.ninja
	cmake --build build -j $(JOBS) --target forerun forerun_library

run: build-packages all
	build/forerun run $(MODEL) "$(PROMPT)" --max-tokens 256 </dev/null

test: test-build
	ctest --test-dir build -j $(JOBS) --verbose
	.venv/bin/pytest -n $(JOBS) --dist worksteal $(addprefix --ignore=,$(TRAIN_TESTS) $(INSTALL_TESTS))

test-train: test-build
	.venv/bin/pytest -n $(JOBS) $(TRAIN_TESTS)

test-install: test-build
	.venv/bin/pytest $(INSTALL_TESTS)

# The models download during the build. If that fails, the tests that need them try again and report why.
test-build: test-packages .venv/installed
	cmake -B build -G Ninja -DFORERUN_TESTS=ON $(PYTHON_MODULE)
	.venv/bin/python tests/python/hub_models.py >/dev/null 2>&1 & cmake --build build -j $(JOBS)

test-sanitized: test-packages .venv/installed build/build.ninja
	cmake --build build -j $(JOBS) --target xgrammar
	cmake -B build-sanitized -G Ninja -DFORERUN_TESTS=ON -DFORERUN_SANITIZE=ON \
	  -DFORERUN_XGRAMMAR_LIBRARY=$(CURDIR)/build/libxgrammar.a $(QUICK)
	cmake --build build-sanitized -j $(JOBS)
	ctest --test-dir build-sanitized -j $(JOBS) --output-on-failure
	FORERUN_BUILD=build-sanitized .venv/bin/pytest -n $(JOBS) -m "not full_size"

# On an Arm machine, `make test` covers NEON.
ifeq ($(shell uname -m),x86_64)
test-arm: arm
	ctest --test-dir build-arm -j $(JOBS) --verbose

arm: arm-packages
	cmake -B build-arm -G Ninja -DFORERUN_TESTS=ON -DFORERUN_BACKEND_ONLY=ON --toolchain cmake/aarch64.cmake
	cmake --build build-arm -j $(JOBS)
endif

# Needs a GPU, and the build of `make test`.
test-gpu-sanitized:
	scripts/gpu-sanitize.sh build

fuzz:
	@scripts/install-packages.sh build fuzz
	scripts/fuzz.sh $(SECONDS)

lint: lint-packages .venv/installed
	cmake -B build-lint -G Ninja -DFORERUN_TESTS=ON -DCMAKE_UNITY_BUILD=ON $(PYTHON_MODULE)
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy examples scripts python
	.venv/bin/python scripts/lint_cpp.py

format: lint-packages .venv/installed
	.venv/bin/ruff format
	.venv/bin/python scripts/lint_cpp.py --format

clean:
	rm -rf build build-*

.PHONY: build-packages test-packages arm-packages lint-packages
build-packages:
	@scripts/install-packages.sh build
test-packages:
	@scripts/install-packages.sh build test
arm-packages:
	@scripts/install-packages.sh build test arm
lint-packages:
	@scripts/install-packages.sh build test lint

build/build.ninja:
	cmake -B build -G Ninja

.venv/installed: requirements-test.txt requirements-oracle.txt
	python3 -m venv .venv
	.venv/bin/pip install --quiet uv==0.14.0
	.venv/bin/uv pip install --quiet --python .venv --requirement requirements-test.txt
	.venv/bin/uv pip install --quiet --python .venv --no-deps --requirement requirements-oracle.txt
	touch $@

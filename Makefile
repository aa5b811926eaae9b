# Every target sets up what it needs. `make test` and `make lint` are what CI runs.

JOBS ?= $(shell nproc)
ANYNPU_FUZZ_SCALE ?= 30
ENV := $(CURDIR)/.conda
ENV_READY := $(ENV)/.ready
PYTHON := $(ENV)/bin/python
# A symlinked .conda is resolved, so that checkouts that share one also share compiler caches.
TOOLS = $(realpath $(ENV))

export PATH := $(ENV)/bin:$(PATH)
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1

CONFIGURE = cmake -G Ninja -S . -DANYNPU_TOOLCHAIN="$(TOOLS)" \
	-DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DPython_EXECUTABLE="$(TOOLS)/bin/python" \
	-DANYNPU_TESTS=ON
CPP_FILES = $(shell git ls-files -co --exclude-standard '*.cpp' '*.h' '*.c')

.PHONY: build demo test test-cpp test-python test-sanitizers fuzz opinfo soak lint format bench \
	wheel clean
.NOTPARALLEL:

# The .pth file puts the built package on the environment's path.
$(ENV_READY): environment.yml
	scripts/create-env.sh "$(ENV)"
	echo ../../../../build/python > "$$($(PYTHON) -c 'import site; print(site.getsitepackages()[0])')/anynpu.pth"
	touch "$@"

build/build.ninja: | $(ENV_READY)
	$(CONFIGURE) -B build

# The metadata carries the entry points.
build/python/.metadata: pyproject.toml | build/build.ninja
	rm -rf build/python/*.dist-info
	$(PYTHON) -c 'import scikit_build_core.build as b; b.prepare_metadata_for_build_wheel("build/python")'
	touch $@

build: $(ENV_READY) build/python/.metadata
	cmake --build build -j $(JOBS) $(if $(TARGETS),--target $(TARGETS))

# Only what the demo loads. A prerequisite would leave `make demo test` half built.
demo:
	$(MAKE) build TARGETS="_C anynpu_cpu"
	OMP_NUM_THREADS=1 $(PYTHON) -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
		--nproc-per-node 2 examples/demo.py

test: test-cpp test-sanitizers test-python

test-cpp: build
	ctest --test-dir build --output-on-failure

test-python: build
	$(PYTHON) -m pytest

fuzz: build
	ANYNPU_FUZZ_SCALE=$(ANYNPU_FUZZ_SCALE) $(PYTHON) -m pytest tests/python/test_differential_*.py

opinfo: build
	OMP_NUM_THREADS=1 $(PYTHON) tests/python/opinfo.py

test-sanitizers: test-sanitizer-address test-sanitizer-thread

test-sanitizer-%: $(ENV_READY)
	$(CONFIGURE) -B build/$* -DANYNPU_TORCH=OFF -DANYNPU_SANITIZE=$(subst address,address$(COMMA)undefined,$*)
	cmake --build build/$* -j $(JOBS) --target sanitized
	ctest --test-dir build/$* --output-on-failure -L sanitized
COMMA := ,

lint: $(ENV_READY)
	clang-format --dry-run --Werror $(CPP_FILES)
	ruff format --check .
	ruff check .
	mypy
	$(CONFIGURE) -B build/lint -DANYNPU_UNITY=OFF
	scripts/clang-tidy.sh $(JOBS) $(filter %.cpp,$(CPP_FILES))

format: $(ENV_READY)
	clang-format -i $(CPP_FILES)
	ruff check --fix-only -q .
	ruff format .

soak: build
	$(PYTHON) tests/python/soak.py

bench: build
	$(PYTHON) benchmarks/run_all.py

wheel: $(ENV_READY)
	ANYNPU_TOOLCHAIN="$(TOOLS)" CMAKE_CXX_COMPILER_LAUNCHER=ccache $(PYTHON) -m pip wheel . \
		--no-build-isolation --no-deps --wheel-dir dist -C build-dir=build/wheel

clean:
	rm -rf build dist

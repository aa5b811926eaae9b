# Every target sets up what it needs. `make test` and `make lint` are what CI runs.

JOBS ?= $(shell nproc)
ENV := $(CURDIR)/.conda
ENV_READY := $(ENV)/.ready
PYTHON := $(ENV)/bin/python
# A symlinked .conda is resolved, so that checkouts that share one also share compiler caches.
TOOLS = $(realpath $(ENV))

export PATH := $(ENV)/bin:$(PATH)
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1

CONFIGURE = cmake -G Ninja -S . -DCMAKE_PREFIX_PATH="$(TOOLS)" \
	-DCMAKE_C_COMPILER="$(TOOLS)/bin/gcc" -DCMAKE_CXX_COMPILER="$(TOOLS)/bin/g++" \
	-DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DPython_EXECUTABLE="$(TOOLS)/bin/python" \
	-DANYNPU_TESTS=ON
CPP_FILES = $(shell git ls-files -co --exclude-standard '*.cpp' '*.h' '*.c')

.PHONY: build demo test test-cpp test-python test-sanitizers lint format bench clean
.NOTPARALLEL:

$(ENV_READY): environment.yml
	scripts/create-env.sh "$(ENV)"
	touch "$@"

build/build.ninja: | $(ENV_READY)
	$(CONFIGURE) -B build

# The metadata carries the entry points; the .pth file puts the package on Python's path.
build/python/.metadata: pyproject.toml $(ENV_READY) | build/build.ninja
	rm -rf build/python/*.dist-info
	$(PYTHON) -c 'import scikit_build_core.build as b; b.prepare_metadata_for_build_wheel("build/python")'
	echo ../../../../build/python > "$$($(PYTHON) -c 'import site; print(site.getsitepackages()[0])')/anynpu.pth"
	touch $@

build: build/python/.metadata
	cmake --build build -j $(JOBS) $(if $(TARGETS),--target $(TARGETS))

demo: build
	OMP_NUM_THREADS=1 $(PYTHON) -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
		--nproc-per-node 2 examples/demo.py

test: test-cpp test-sanitizers test-python

test-cpp: build
	ctest --test-dir build --output-on-failure

test-python: build
	$(PYTHON) -m pytest

test-sanitizers: test-sanitizer-address test-sanitizer-thread

test-sanitizer-%: $(ENV_READY)
	$(CONFIGURE) -B build/$* -DANYNPU_TORCH=OFF -DANYNPU_SANITIZE=$(subst address,address$(COMMA)undefined,$*)
	cmake --build build/$* -j $(JOBS) --target sanitized
	ctest --test-dir build/$* --output-on-failure -L sanitized
COMMA := ,

lint: build/build.ninja
	clang-format --dry-run --Werror $(CPP_FILES)
	ruff format --check .
	ruff check .
	mypy
	cmake build
	scripts/clang-tidy.sh $(JOBS) $(filter %.cpp,$(CPP_FILES))

format: $(ENV_READY)
	clang-format -i $(CPP_FILES)
	ruff check --fix-only -q .
	ruff format .

bench: build
	$(PYTHON) benchmarks/run_all.py

clean:
	rm -rf build

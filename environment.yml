name: anynpu
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch-cpu=2.14.1
  - numpy
  # Build
  - cxx-compiler
  - c-compiler
  - cmake
  - ninja
  - ccache
  - patchelf
  - scikit-build-core
  - pybind11
  - libboost-devel
  - yaml-cpp
  - onednn * omp*
  - libhwy
  - nlohmann_json
  # Test and lint
  - gtest
  - gmock
  - pytest
  - hypothesis
  - ml_dtypes
  - ruff
  - mypy
  - clang-tools=22
  - clang-22  # the built-in headers that clang-tidy needs
  # Benchmarks and examples
  - openmpi
  - mpi4py
  - transformers
  - safetensors
  - matplotlib-base
  - pip
  - pip:
      - expecttest

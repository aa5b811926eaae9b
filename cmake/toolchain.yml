# What `pip install` builds with: the part of environment.yml that is neither Python nor tests.
channels:
  - conda-forge
dependencies:
  - c-compiler
  - cxx-compiler
  - patchelf
  - libboost-devel
  - yaml-cpp
  - onednn * omp*
  - libhwy
  - nlohmann_json

#!/usr/bin/env bash
# Installs the committed tree in each supported way, outside the checkout, and runs the main job.
# Usage: check-install.sh [wheel] [git] [core] [aarch64]   (default: all)
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
make -C "$root" "$root/.conda/.ready"
env=$(realpath "$root/.conda")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

run_main_job() {
  "$1" -m anynpu doctor
  "$1" -m anynpu conformance
  OMP_NUM_THREADS=1 "$1" -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
    --nproc-per-node 2 "$root/examples/demo.py"
}

# A wheel built here, in a new environment that has conda-forge's PyTorch and none of our libraries.
check_wheel() {
  rm -rf "$root/dist"
  make -C "$root" wheel
  python3 -m pip install --quiet --target tools py-rattler pyyaml
  {
    echo "channels: [conda-forge]"
    echo "dependencies:"
    grep -E '^  - (python=|pytorch-cpu|numpy|safetensors|pip$)' "$root/environment.yml"
  } >torch.yml
  PYTHONPATH=tools python3 "$root/scripts/create_env_with_rattler.py" torch.yml "$work/wheel"
  wheel/bin/python -m pip install --no-deps "$root"/dist/anynpu-*.whl
  run_main_job wheel/bin/python
}

# pip builds from a git URL against the newest PyTorch on PyPI, with the system's Python.
check_git() {
  python3 -m venv git
  git/bin/python -m pip install "git+file://$root"
  run_main_job git/bin/python
}

# Core and the plugins without torch, used through find_package(anynpu).
check_core() {
  local cmake=("$env/bin/cmake" -G Ninja -DCMAKE_MAKE_PROGRAM="$env/bin/ninja")
  "${cmake[@]}" -S "$root" -B core -DANYNPU_TORCH=OFF -DANYNPU_TOOLCHAIN="$env"
  "$env/bin/cmake" --build core --parallel "$(nproc)"
  "$env/bin/cmake" --install core --prefix "$work/prefix"
  cat >CMakeLists.txt <<CMAKE
cmake_minimum_required(VERSION 3.26)
project(program CXX)
find_package(anynpu REQUIRED)
add_subdirectory("$root/examples" examples)
CMAKE
  "${cmake[@]}" -S . -B program -DCMAKE_CXX_COMPILER="$env/bin/g++" \
    -DCMAKE_PREFIX_PATH="$work/prefix"
  "$env/bin/cmake" --build program
  program/examples/init_all
}

check_aarch64() {
  "$root/scripts/check-aarch64.sh"
}

[[ $# -gt 0 ]] || set -- wheel git core aarch64
for check in "$@"; do
  echo "== $check"
  "check_$check"
done
echo "Passed: $*"

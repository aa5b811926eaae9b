#!/usr/bin/env bash
# Cross-compiles core and the cpu plugin for aarch64 and runs their tests under qemu-user.
# Usage: check-aarch64.sh   Needs .conda (make build), micromamba and Debian's googletest package.
#
# oneDNN is replaced by a library whose every function declines, so core's tests that multiply
# matrices are left out.
set -euo pipefail
cd "$(dirname "$0")/.."
env=$(realpath .conda)
work=$PWD/build/aarch64
triple=aarch64-conda-linux-gnu
export PATH=$work/tools/bin:$env/bin:$PATH
export CMAKE_BUILD_PARALLEL_LEVEL=${JOBS:-$(nproc)}

create() {
  [[ -d $work/$1/conda-meta ]] ||
    micromamba create --yes --quiet --prefix "$work/$1" --channel conda-forge "${@:2}"
}
create tools gxx_impl_linux-aarch64=15 sysroot_linux-aarch64=2.34 qemu-execve-aarch64
create libraries --platform linux-aarch64 libhwy yaml-cpp
libraries=$work/libraries

# Headers that are the same on every architecture come from the build's own environment.
for folder in boost nlohmann oneapi; do ln -sfn "$env/include/$folder" "$libraries/include/$folder"; done
mkdir -p "$libraries/lib/cmake/dnnl"
"$triple-nm" --dynamic --defined-only "$env/lib/libdnnl.so" |
  awk '$3 ~ /^dnnl_/ { print "int " $3 "(void) { return 3; /* dnnl_unimplemented */ }" }' |
  "$triple-gcc" -shared -fPIC -x c - -o "$libraries/lib/libdnnl.so"
cat > "$libraries/lib/cmake/dnnl/dnnl-config.cmake" <<CMAKE
add_library(DNNL::dnnl SHARED IMPORTED)
set_property(TARGET DNNL::dnnl PROPERTY IMPORTED_LOCATION "$libraries/lib/libdnnl.so")
CMAKE
mkdir -p "$libraries/lib/cmake/Boost" "$libraries/share/cmake"
cp -r "$env/share/cmake/nlohmann_json" "$libraries/share/cmake"
cp "$env"/lib/cmake/Boost-*/BoostConfigVersion.cmake "$libraries/lib/cmake/Boost"
echo 'add_library(Boost::headers INTERFACE IMPORTED)' > "$libraries/lib/cmake/Boost/BoostConfig.cmake"

configure() {
  cmake -G Ninja --log-level WARNING -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER="$triple-gcc" -DCMAKE_CXX_COMPILER="$triple-g++" \
    -DCMAKE_CXX_FLAGS="-isystem $libraries/include" -DCMAKE_PREFIX_PATH="$libraries" "$@"
}
configure -S /usr/src/googletest -B "$work/googletest" -DCMAKE_INSTALL_PREFIX="$libraries"
cmake --build "$work/googletest" --target install > /dev/null

# With QEMU_EXECVE, programs that the tests start are emulated too.
QEMU_LD_PREFIX=$("$triple-gcc" -print-sysroot)
export QEMU_LD_PREFIX QEMU_EXECVE=$work/tools/bin/qemu-execve-aarch64
export QEMU_SET_ENV=LD_LIBRARY_PATH=$libraries/lib
export GTEST_FILTER='-Ops.*Matmul*:Ops.*Graph*'
configure -S . -B "$work/anynpu" -DANYNPU_TORCH=OFF -DANYNPU_TESTS=ON \
  -DCMAKE_CROSSCOMPILING_EMULATOR="$QEMU_EXECVE"
tests=(core_test cpu_transport_test cpu_kernels_test)
cmake --build "$work/anynpu" --target "${tests[@]}"
ctest --test-dir "$work/anynpu" --output-on-failure -R "^($(IFS='|' && echo "${tests[*]}"))$"

#!/usr/bin/env bash
# Usage: clang-tidy.sh JOBS FILE.cpp...   Needs build/lint, which `make lint` configures with a
# compile command for each file.
set -euo pipefail
jobs=$1
shift
tools=$(dirname "$(dirname "$(realpath "$(command -v g++)")")")
# clang must parse the headers of the compiler that builds the project.
printf '%s\0' "$@" | xargs -0 -n 1 -P "$jobs" clang-tidy -p build/lint --quiet \
  --extra-arg=--gcc-install-dir="$(dirname "$(g++ -print-libgcc-file-name)")" \
  --extra-arg=--sysroot="$(g++ -print-sysroot)" \
  --extra-arg=-isystem"$tools/include" \
  --extra-arg=-Wno-unknown-warning-option --extra-arg=-Wno-missing-designated-field-initializers

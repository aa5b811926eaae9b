#!/usr/bin/env bash
# Usage: create-env.sh PREFIX   Creates the environment of environment.yml, or brings it up to date.
set -euo pipefail
prefix=$1
cd "$(dirname "$0")/.."

for tool in micromamba mamba conda; do
  command -v "$tool" >/dev/null || continue
  # An interrupted creation leaves a folder that the tools refuse to use.
  [[ -e $prefix/.ready ]] || rm -rf "$prefix"
  if [[ $tool == micromamba ]]; then
    verb=$([[ -e $prefix ]] && echo install || echo create)
    exec micromamba "$verb" --yes --prefix "$prefix" --file environment.yml
  fi
  verb=$([[ -e $prefix ]] && echo update || echo create)
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true exec "$tool" env "$verb" --prefix "$prefix" --file environment.yml
done

tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
python3 -m pip install --quiet --target "$tools" py-rattler pyyaml
PYTHONPATH=$tools python3 scripts/create_env_with_rattler.py environment.yml "$prefix"

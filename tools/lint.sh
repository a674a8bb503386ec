#!/usr/bin/env bash
# Runs every linter. Requires a built tree; invoke it as ./run lint.
set -euo pipefail
cd "$(dirname "$0")/.."

# run_on_files COMMAND PATHSPEC...
run_on_files() {
  git ls-files -z --cached --others --exclude-standard -- "${@:2}" | xargs -0 -r bash -c "$1 \"\$@\"" --
}

run_on_files 'clang-format --dry-run --Werror' '*.h' '*.cc' '*.cu' '*.cuh'
run_on_files 'shellcheck -x' run .ci/run '*.sh'
buf lint proto
buf format --diff --exit-code proto
ruff check --quiet
ruff format --check --quiet
mypy --strict tools
mypy --config-file client/python/pyproject.toml client/python/src
mypy --strict --ignore-missing-imports bench/gpu
mypy --strict --ignore-missing-imports bench/harness.py bench/peers bench/checkpoints bench/solver
MYPYPATH=bench:client/python/src mypy --config-file client/python/pyproject.toml bench/transport
MYPYPATH=bench:client/python/src mypy --config-file client/python/pyproject.toml \
  --ignore-missing-imports bench/calibration bench/model examples
python tools/tidy.py build

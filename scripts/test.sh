#!/usr/bin/env bash
# Installs everything that the tests need, then lints, checks types and tests.
set -euo pipefail
cd "$(dirname "$0")/.."
export VENV=${VENV:-$PWD/.venv}

scripts/install.sh --editable '.[test,cuda]'
# Oracles whose own pins would replace torch or OpenCV.
"$VENV/bin/python" -m pip install --quiet --no-deps facenet-pytorch==2.6.0 insightface==2.1

"$VENV/bin/ruff" check .
"$VENV/bin/ruff" format --check .
"$VENV/bin/mypy"
"$VENV/bin/lint-imports" --no-cache
OMP_NUM_THREADS=1 "$VENV/bin/pytest" --ignore tests/blender --numprocesses 2 --dist loadfile
GSWAP_PYTHON=$VENV/bin/python scripts/test_blender.sh

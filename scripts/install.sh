#!/usr/bin/env bash
# Installs GaussianSwap into .venv (or $VENV). Arguments go to pip in place of the plain install.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}

if [ ! -d "$venv" ]; then
  python=${PYTHON:-$(scripts/find_python.sh "$(<.python-version)")}
  "$python" -m venv "$venv"
fi
"$venv/bin/python" -m pip install --quiet "${@:-.}"

#!/usr/bin/env bash
# Prints the path of a Python of the given version, such as 3.14. If this machine has none, uv downloads one.
set -euo pipefail
version=$1

# A pyenv shim can be on PATH without working, so each one is tried.
for python in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version"*/bin/python; do
  "$python" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null && exit
done
if ! command -v uv >/dev/null; then
  tools=$(mktemp -d)
  trap 'rm -r "$tools"' EXIT
  python3 -m pip install --quiet --target "$tools" uv >&2
  PATH=$tools/bin:$PATH
fi
uv python install --no-bin "$version" >&2
uv python find --no-project --managed-python "$version"

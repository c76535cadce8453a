#!/usr/bin/env bash
# Tests the built extension on the bpy wheels of Blender 5.3 and 5.2. Arguments go to pytest.
# GSWAP_PYTHON is the core's interpreter. The wheels' environments are cached in BPY_VENVS.
set -euo pipefail
cd "$(dirname "$0")/.."
export GSWAP_PYTHON=${GSWAP_PYTHON:-$PWD/.venv/bin/python}
venvs=${BPY_VENVS:-$PWD/.venv-bpy}

# The wheel links against X11. Without a GPU, EEVEE and the compositor render with Mesa.
libraries=(libx11-6 libxrender1 libxfixes3 libxi6 libxkbcommon0 libxext6 libsm6 libice6 libgl1 libegl1 libegl-mesa0
  libgl1-mesa-dri procps)
if command -v apt-get >/dev/null && ! dpkg -s "${libraries[@]}" >/dev/null 2>&1; then
  sudo_prefix=$([ "$(id -u)" = 0 ] || echo sudo)
  $sudo_prefix apt-get update -qq
  $sudo_prefix apt-get install -y -qq "${libraries[@]}"
fi

# Usage: run_tests BPY_VERSION MARKER_EXPRESSION [PYTEST_ARGUMENT...]
run_tests() {
  local venv=$venvs/$1
  { [ -x "$venv/bin/python" ] || "$python" -m venv "$venv"; } &&
    "$venv/bin/python" -m pip install --quiet "bpy==$1" pytest &&
    "$venv/bin/python" -m pytest tests/blender -p no:cacheprovider -m "$2" "${@:3}"
}

[ -x "$venvs/5.3.1/bin/python" ] && [ -x "$venvs/5.2.6/bin/python" ] || python=$(scripts/find_python.sh 3.13)

# Run both versions in parallel, on one thread each. The 5.2 report is buffered and printed last.
export OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1
report=$(mktemp) status=0
trap 'rm -f "$report"' EXIT
run_tests 5.2.6 "not slow and not core" "$@" >"$report" 2>&1 &
lts_pid=$!
run_tests 5.3.1 "not slow and not core_on_lts" "$@" || status=1
wait $lts_pid || status=1
cat "$report"
exit $status

"""Entry point for the core's interpreter. Runs the installed `gswap_core`, or else the extension's bundled copy."""

import importlib.util
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    if not importlib.util.find_spec("gswap_core"):
        sys.path.append(str(Path(__file__).parents[1] / "core"))
    runpy.run_module("gswap_core", run_name="__main__", alter_sys=True)

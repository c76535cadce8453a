"""Tests of the location and the invalidation of compiled kernels, on a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gswap_core

KERNEL_SOURCE = """
from gswap_core.probe_constants import OFFSET
from gswap_core.simd.jit import jit_kernel

@jit_kernel
def add_offset(value):
    return value + OFFSET
"""
SCRIPT = """
import numba
from gswap_core.probe_kernel import add_offset
print(add_offset(1), sum(add_offset.stats.cache_hits.values()), repr(numba.config.CACHE_DIR))
"""


@pytest.fixture
def package_directory(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "tflite")
    directory = shutil.copytree(Path(gswap_core.__file__).parent, tmp_path / "site" / "gswap_core", ignore=ignored)
    (directory / "probe_kernel.py").write_text(KERNEL_SOURCE)
    (directory / "probe_constants.py").write_text("from gswap_core.probe_base import OFFSET")
    (directory / "probe_base.py").write_text("OFFSET = 1")
    return directory


def run_kernel(package_directory, cache_directory):
    """Return the kernel's result, its cache hit count and numba's `CACHE_DIR` from a new process."""
    environment = os.environ | {"GSWAP_CACHE": str(cache_directory), "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, "-B", "-c", SCRIPT]
    return subprocess.check_output(command, cwd=package_directory.parent, env=environment, text=True).split()


def test_kernel_is_cached_outside_package_until_imported_source_changes(package_directory, tmp_path):
    assert run_kernel(package_directory, tmp_path / "cache") == ["2", "0", "''"]
    (package_directory / "presets.py").write_text("# Not imported by the kernel.")
    assert run_kernel(package_directory, tmp_path / "cache") == ["2", "1", "''"]
    (package_directory / "probe_base.py").write_text("OFFSET = 5")
    assert run_kernel(package_directory, tmp_path / "cache") == ["6", "0", "''"]
    assert not list(package_directory.rglob("*.nb[ic]"))


def test_kernel_runs_uncached_if_cache_directory_is_not_writable(package_directory, tmp_path):
    (tmp_path / "cache").write_text("not a directory")
    assert run_kernel(package_directory, tmp_path / "cache") == ["2", "0", "''"]
    assert not list(package_directory.rglob("*.nb[ic]"))

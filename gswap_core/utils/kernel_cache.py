"""Storage of compiled numba kernels in the user's cache directory.

By default, numba writes them into the installed package, where pip does not remove them, and checks only the kernel's
own source file, although a kernel also contains the functions and constants that it imports.
"""

from __future__ import annotations

import hashlib
import re
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

from gswap_core.utils.cache import get_cache_directory

_IMPORT_PATTERN = re.compile(r"^from (gswap_core[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_SOURCE_ROOT = Path(__file__).parents[2]


def make_kernel_decorator(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a `numba.njit` decorator with `options` that releases the GIL and caches the compiled kernel."""

    def compile_kernel(function: Callable[..., Any]) -> Any:
        kernel_directory = _prepare_kernel_directory(function.__module__)
        # numba reads `CACHE_DIR` when a function is decorated, so restoring it leaves other libraries unaffected.
        config: Any = numba.config
        previous_directory, config.CACHE_DIR = config.CACHE_DIR, str(kernel_directory or "")
        try:
            return numba.njit(cache=kernel_directory is not None, nogil=True, **options)(function)
        finally:
            config.CACHE_DIR = previous_directory

    return compile_kernel


@cache
def _prepare_kernel_directory(module_name: str) -> Path | None:
    """Create and return the directory for the kernels of `module_name`, or return None if it is not writable."""
    directory = get_cache_directory() / "kernels" / _hash_imported_sources(module_name)[:16]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return None
    return directory


def _hash_imported_sources(module_name: str) -> str:
    """Return a hash of the source of `module_name` and of the package's modules that it imports, transitively."""
    sources: dict[str, str] = {}
    pending_names = [module_name]
    while pending_names:
        name = pending_names.pop()
        path = _SOURCE_ROOT.joinpath(*name.split("."))
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        if name in sources or not path.is_file():
            continue
        sources[name] = path.read_text("utf-8")
        for imported_module, imported_names in _IMPORT_PATTERN.findall(sources[name]):
            # An imported name may be a submodule. Names that are not have no file, and are skipped.
            pending_names += [
                imported_module,
                *(f"{imported_module}.{item}" for item in re.findall(r"\w+", imported_names)),
            ]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()

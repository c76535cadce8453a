"""Back end selection: numba kernels for CPU tensors, and Triton kernels for GPU tensors."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from gswap_core import progress
from gswap_core.errors import format_install_hint


def get_backend(tensor: Tensor) -> ModuleType:
    """Return the kernel package for the device of `tensor`."""
    return import_module(".cpu" if tensor.is_cpu else ".gpu", __package__)


def select_device() -> torch.device:
    """Return the device for Gaussians: CUDA if the Triton kernels pass their self-test, otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() and _is_triton_usable() else "cpu")


@cache
def _is_triton_usable() -> bool:
    """Return whether the Triton kernels pass their self-test, and log the cause if they fail.

    A successful import of Triton is not sufficient, because kernels compile on first use.
    """
    try:
        _run_self_test(torch.device("cuda"))
    except ModuleNotFoundError as error:
        progress.log_message(f"Rasterizing on the CPU: {error}. To use the GPU, {format_install_hint('cuda')}.")
    except Exception as error:  # A missing compiler or an old GPU raises many exception types.
        cause = "".join(str(error).splitlines()[:1])[:120]
        progress.log_message(
            f"Rasterizing on the CPU: the GPU self-test failed ({cause}). Triton requires a C compiler, the Python "
            "headers, and a GPU of compute capability 8.0 or higher."
        )
    else:
        return True
    return False


def _run_self_test(device: torch.device) -> None:
    from gswap_core.splat.self_test import verify_backend

    # The first caller may be a render, which runs with gradients disabled.
    with torch.inference_mode(False), torch.enable_grad():
        verify_backend(import_module(".gpu", __package__), device)

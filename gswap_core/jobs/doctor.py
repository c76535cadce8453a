"""Installation diagnostics: a functional check of each component."""

from __future__ import annotations

import platform
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from gswap_core import __version__
from gswap_core.messages import format_message


@dataclass(frozen=True)
class CheckResult:
    component: str
    passed: bool
    detail: str


def run_diagnostics() -> Iterator[CheckResult]:
    """Run each check, and yield its result.

    Each check imports its own dependencies, so that one broken package does not prevent the other checks.
    """
    checks: dict[str, Callable[[], str]] = {
        "GaussianSwap": lambda: f"{__version__} on Python {platform.python_version()}, {platform.platform()}",
        "Video": _check_video_codec,
        "Head and landmarks": _check_head_and_landmarker,
        "Rasterizer": _check_rasterizer,
        "Models": _check_networks,
    }
    for component, run_check in checks.items():
        try:
            yield CheckResult(component, True, run_check())
        except Exception as error:  # Report any exception as a failed check.
            yield CheckResult(component, False, f"{type(error).__name__}: {error}")


def _check_video_codec() -> str:
    import av
    import numpy as np

    from gswap_core.plate import open_plate, write_video

    with tempfile.TemporaryDirectory() as directory:
        write_video(Path(directory, "test.mp4"), [np.zeros((64, 64, 3), np.uint8)], Fraction(24))
        list(open_plate(Path(directory, "test.mp4")).read_frames())
    return f"PyAV {av.__version__} writes and reads H.264"


def _check_head_and_landmarker() -> str:
    from gswap_core.head.builtin import load_builtin_head
    from gswap_core.networks.landmarker import Landmarker
    from gswap_core.utils.cache import get_cache_directory

    with Landmarker():
        return f"{len(load_builtin_head().template)} vertices, cached in {get_cache_directory()}"


def _check_rasterizer() -> str:
    import numba
    import torch

    from gswap_core.geometry.cameras import Cameras
    from gswap_core.splat import rasterize_splats, select_device

    device = select_device()
    means, quats, scales, opacities, colors = torch.ones(1, 14, device=device).split([3, 4, 3, 1, 3], 1)
    if not rasterize_splats(
        means, quats, scales, opacities[0], colors, Cameras.from_intrinsics(torch.eye(4), 1.0, 4, 4, (0.0, 0.0))
    ).any():
        raise ValueError("the render of a test Gaussian is empty")
    return "Triton on CUDA" if device.type == "cuda" else f"numba on {numba.get_num_threads()} CPU threads"


def _check_networks() -> str:
    import numpy as np
    import torch

    from gswap_core.networks.encoders import load_encoders, select_encoder_device
    from gswap_core.networks.matting import load_matting_model
    from gswap_core.networks.store import find_networks

    networks = find_networks(download=False)
    load_encoders(networks, select_encoder_device())
    with load_matting_model(networks.rvm) as matting_model:
        matting_model(np.zeros((256, 256, 3), np.uint8))
    return format_message("torch {} on {}. {}", torch.__version__, select_encoder_device(), networks.format_summary())

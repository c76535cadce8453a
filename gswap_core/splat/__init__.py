"""Differentiable Gaussian splatting: mesh binding, rasterization and losses. All tensors are float32."""

from gswap_core.splat.backend import select_device
from gswap_core.splat.binding import Splats, bind_splats, compute_triangle_frames
from gswap_core.splat.losses import binding_penalty, photometric_loss
from gswap_core.splat.rasterizer import rasterize_splats

__all__ = [
    "Splats",
    "bind_splats",
    "binding_penalty",
    "compute_triangle_frames",
    "photometric_loss",
    "rasterize_splats",
    "select_device",
]

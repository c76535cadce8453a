"""The numba back end. Each kernel has a PyTorch reference implementation in `gswap_core.splat.reference`."""

from gswap_core.splat.cpu.binding import Bind
from gswap_core.splat.cpu.photometric import PhotometricLoss
from gswap_core.splat.cpu.rasterizer import Rasterize
from gswap_core.splat.cpu.regularization import BindingPenalty

__all__ = ["Bind", "BindingPenalty", "PhotometricLoss", "Rasterize"]

"""The Triton back end. No kernel synchronizes with the host, and buffer sizes depend only on input shapes."""

from gswap_core.splat.gpu.binding import Bind
from gswap_core.splat.gpu.photometric import PhotometricLoss
from gswap_core.splat.gpu.rasterizer import Rasterize
from gswap_core.splat.gpu.regularization import BindingPenalty

__all__ = ["Bind", "BindingPenalty", "PhotometricLoss", "Rasterize"]

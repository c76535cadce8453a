"""The rasterizer's entry point, which dispatches to the back end for the tensors' device."""

from __future__ import annotations

from torch import Tensor

from gswap_core.geometry.cameras import Cameras
from gswap_core.splat.backend import get_backend
from gswap_core.splat.constants import MAX_CHANNEL_COUNT
from gswap_core.splat.validation import validate_shapes


def rasterize_splats(
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor,
    camera: Cameras,
    means2d_offsets: Tensor | None = None,
) -> Tensor:
    """Rasterize Gaussians to an image [H, W, C + 1] of premultiplied color and alpha, with no background.

    The inputs are `means` [N, 3], wxyz `quats` [N, 4] of any norm, `scales` [N, 3], `opacities` [N] and `colors` [N, C]
    with C from 1 to 8. All five are differentiable, and the single `camera` is not. `means2d_offsets` [N, 2] is a leaf
    tensor of zeros whose `grad` receives the gradient of each projected mean, in pixels.
    """
    gaussian_count, channel_count = len(means), colors.shape[-1]
    validate_shapes(
        means=(means, (gaussian_count, 3)),
        quats=(quats, (gaussian_count, 4)),
        scales=(scales, (gaussian_count, 3)),
        opacities=(opacities, (gaussian_count,)),
        colors=(colors, (gaussian_count, channel_count)),
        camera_from_world=(camera.camera_from_world, (4, 4)),
        means2d_offsets=(means2d_offsets, (gaussian_count, 2)),
    )
    if not 1 <= channel_count <= MAX_CHANNEL_COUNT:
        raise ValueError(f"colors has {channel_count} channels; expected 1 to {MAX_CHANNEL_COUNT}")
    if min(camera.width, camera.height) < 1:
        raise ValueError(f"camera has an image size of {camera.width} x {camera.height}; expected at least 1 x 1")
    return get_backend(means).Rasterize.apply(camera, means2d_offsets, means, quats, scales, opacities, colors)

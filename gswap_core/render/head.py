"""Supersampled rendering of a complete avatar into a camera's image."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from gswap_core.avatar.data import Gaussians
from gswap_core.avatar.drawing import PosedMesh, transform_gaussians
from gswap_core.geometry.cameras import Cameras
from gswap_core.splat import rasterize_splats
from gswap_core.utils.tensors import to_device

# The rasterizer dilates Gaussians with a radius below this many pixels, which blurs and enlarges the head.
_MIN_RADIUS_PX = 0.7
_MAX_SUPERSAMPLING = 4
_MIN_DEPTH = 0.02


def render_head(gaussians: Gaussians, mesh: PosedMesh, camera: Cameras) -> Tensor:
    """Render `gaussians` to a premultiplied RGBA image [H, W, 4] on the CPU.

    Only the head's bounding box is rasterized. It is supersampled if the median projected radius is below
    `_MIN_RADIUS_PX`.
    """
    image = torch.zeros(camera.height, camera.width, 4)
    splats = transform_gaussians(gaussians, mesh, camera)
    projected = to_device(camera, splats.means.device).project_points(splats.means)
    radii = splats.scales.amax(1, keepdim=True) * camera.focal_px / projected[:, 2:]
    visible_splats = torch.cat([projected[:, :2], radii], 1)[projected[:, 2] > _MIN_DEPTH]
    if not len(visible_splats):
        return image
    centers, radii = visible_splats.split([2, 1], 1)
    corners = (centers - 3 * radii - 2).amin(0).clamp(min=0), (centers + 3 * radii + 3).amax(0)
    required_factor = (_MIN_RADIUS_PX / radii.median(0).values).ceil().clamp(1, _MAX_SUPERSAMPLING)
    left, top, right, bottom, factor = torch.cat([*corners, required_factor]).clamp(max=2**30).long().tolist()
    right, bottom = min(right, camera.width), min(bottom, camera.height)
    if left < right and top < bottom:
        crop_camera = camera.crop_viewport(left, top, factor, (right - left) * factor, (bottom - top) * factor)
        supersampled = rasterize_splats(*splats, crop_camera)
        # Clamp color to alpha, because a low-opacity Gaussian with a color above 1 would cause a bright fringe.
        supersampled = supersampled.minimum(supersampled[..., 3:])
        image[top:bottom, left:right] = avg_pool2d(supersampled.permute(2, 0, 1), factor).permute(1, 2, 0)
    return image

"""PyTorch reference implementations of the kernels, for any floating-point dtype.

The tests use them as oracles. `compute_triangle_frames` is also the implementation for GPU tensors.
"""

from __future__ import annotations

import roma
import torch
from torch import Tensor
from torch.nn import functional

from gswap_core.geometry.cameras import Cameras
from gswap_core.image.color import linear_to_srgb, srgb_to_linear
from gswap_core.simd.math import MIN_NORM
from gswap_core.splat import constants

_TILE_SIZE = 16


def _normalize_vectors(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, dim=-1, eps=MIN_NORM)


def _wxyz_to_unit_xyzw(quats: Tensor) -> Tensor:
    return _normalize_vectors(quats).roll(-1, -1)


def project_gaussians(means: Tensor, quats: Tensor, scales: Tensor, camera: Cameras) -> tuple[Tensor, Tensor]:
    """Return the 2D means [N, 2] and low-pass filtered covariances [N, 2, 2] in pixels, for positive depths."""
    means2d, depths = camera.project_points(means).split([2, 1], -1)
    image_size, margin = means.new_tensor([camera.width, camera.height]), constants.JACOBIAN_MARGIN
    clamped_means2d = means2d.clamp(-margin * image_size, (1 + margin) * image_size)
    clamped_tangents = (clamped_means2d - camera.principal_point.to(means)) / camera.focal_px
    view_rotation = camera.camera_from_world[:3, :3]
    pixels_per_meter = camera.focal_px / depths[..., None]
    jacobians = (view_rotation[:2] - clamped_tangents[..., None] * view_rotation[2]) * pixels_per_meter
    covariance_factors = jacobians @ roma.unitquat_to_rotmat(_wxyz_to_unit_xyzw(quats)) * scales[:, None]
    return means2d, covariance_factors @ covariance_factors.mT + constants.EPS2D * torch.eye(2).to(means)


def _blend_pixels(pixels: Tensor, means2d: Tensor, conics: Tensor, opacities: Tensor, colors: Tensor) -> Tensor:
    """Alpha-blend depth-sorted Gaussians at the pixel centers `pixels` [..., 2]."""
    dx, dy = (pixels[..., None, :] - means2d).unbind(-1)
    sigma = (conics[:, 0, 0] * dx * dx + conics[:, 1, 1] * dy * dy) / 2 + conics[:, 0, 1] * dx * dy
    alpha = (opacities * torch.exp(-sigma)).clamp(max=constants.MAX_ALPHA)
    alpha = alpha * (alpha >= constants.MIN_ALPHA)
    transmittance = (1 - alpha).cumprod(-1)
    weights = alpha * transmittance / (1 - alpha) * (transmittance > constants.MIN_TRANSMITTANCE)
    return weights @ functional.pad(colors, (0, 1), value=1)


def rasterize_splats(
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor,
    camera: Cameras,
    means2d_offsets: Tensor | None = None,
) -> Tensor:
    """Rasterize Gaussians tile by tile to a premultiplied image [H, W, C + 1]."""
    depths = camera.project_points(means)[:, 2]
    depth_order = depths.argsort(stable=True)
    depth_order = depth_order[depths[depth_order] > constants.NEAR_PLANE]
    means2d, covars2d = project_gaussians(means[depth_order], quats[depth_order], scales[depth_order], camera)
    if means2d_offsets is not None:
        means2d = means2d + means2d_offsets[depth_order]
    splats2d = means2d, covars2d.inverse(), opacities[depth_order], colors[depth_order]
    # Beyond 3.33 standard deviations, alpha is below `MIN_ALPHA` even at opacity 1.
    radii = 3.33 * covars2d.diagonal(dim1=1, dim2=2).sqrt()
    box_min, box_max = (means2d - radii).detach(), (means2d + radii).detach()

    def render_tile(pixels: Tensor) -> Tensor:
        gaussian_ids = ((box_max >= pixels[0, 0]) & (box_min <= pixels[-1, -1])).all(-1).nonzero()[:, 0]
        return _blend_pixels(pixels, *(tensor[gaussian_ids] for tensor in splats2d))

    axes = torch.meshgrid(torch.arange(camera.width), torch.arange(camera.height), indexing="xy")
    pixel_centers = torch.stack(axes, -1).to(means) + 0.5
    return torch.cat(
        [
            torch.cat([render_tile(pixels) for pixels in tile_row.split(_TILE_SIZE, 1)], 1)
            for tile_row in pixel_centers.split(_TILE_SIZE)
        ]
    )


def _axes_to_quats(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    """Convert orthonormal axes to wxyz quaternions by Shepperd's method.

    roma's conversion is not used because it synchronizes with the device.
    """
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = x.unbind(-1), y.unbind(-1), z.unbind(-1)
    rows = [
        [1 + xx + yy + zz, yz - zy, zx - xz, xy - yx],
        [yz - zy, 1 + xx - yy - zz, xy + yx, zx + xz],
        [zx - xz, xy + yx, 1 - xx + yy - zz, yz + zy],
        [xy - yx, zx + xz, yz + zy, 1 - xx - yy + zz],
    ]
    candidates = torch.stack([torch.stack(row, -1) for row in rows], -2)
    best_indices = candidates.diagonal(dim1=1, dim2=2).argmax(-1)
    return _normalize_vectors(candidates.take_along_dim(best_indices[:, None, None], 1)[:, 0])


def compute_triangle_frames(vertices: Tensor, faces: Tensor) -> Tensor:
    corners = vertices[faces]
    first_edge, second_edge = corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]
    x = _normalize_vectors(first_edge)
    normal = torch.linalg.cross(x, second_edge)
    z = _normalize_vectors(normal)
    height = normal.norm(dim=-1, keepdim=True)
    has_area = height > (constants.MIN_SINE * second_edge.norm(dim=-1, keepdim=True)).clamp(min=MIN_NORM)
    identity = torch.eye(1, 4, dtype=vertices.dtype, device=vertices.device)
    quats = torch.where(has_area, _axes_to_quats(x, torch.linalg.cross(z, x), z), identity)
    return torch.cat([corners.mean(1), quats, (first_edge.norm(dim=-1, keepdim=True) + has_area * height) / 2], -1)


def bind_splats(
    frames: Tensor,
    triangles: Tensor,
    means: Tensor,
    quats: Tensor,
    log_scales: Tensor,
    opacity_logits: Tensor,
    sh: Tensor,
    eye_in_head: Tensor,
    head_from_world: Tensor,
) -> tuple[Tensor, ...]:
    origins, frame_quats, sizes = frames[triangles].split([3, 4, 1], -1)
    frame_rotations = _wxyz_to_unit_xyzw(frame_quats)
    world_means = origins + sizes * roma.quat_action(frame_rotations, means, is_normalized=True)
    world_quats = roma.quat_product(frame_rotations, _wxyz_to_unit_xyzw(quats)).roll(1, -1)
    view_directions = world_means @ head_from_world[:, :3].T + head_from_world[:, 3] - eye_in_head
    x, y, z = _normalize_vectors(view_directions.detach()).split(1, -1)
    srgb = 0.5 + constants.SH_C0 * sh[:, 0] + constants.SH_C1 * (z * sh[:, 2] - y * sh[:, 1] - x * sh[:, 3])
    return (
        world_means,
        world_quats,
        sizes * log_scales.exp(),
        opacity_logits.sigmoid(),
        srgb_to_linear(srgb.clamp(min=0)),
    )


def compute_ssim_map(image_a: Tensor, image_b: Tensor) -> Tensor:
    """Compute the per-pixel SSIM of two images [H, W, C] with a data range of 1, using zero padding."""
    quantities = [image_a, image_b, image_a * image_a + image_b * image_b, image_a * image_b]
    planes = torch.cat(quantities, -1).permute(2, 0, 1)[None]
    plane_count, radius = planes.shape[1], constants.SSIM_RADIUS
    window = image_a.new_tensor(constants.SSIM_WINDOW).repeat(plane_count, 1, 1, 1)
    planes = functional.conv2d(planes, window, padding=(0, radius), groups=plane_count)
    planes = functional.conv2d(planes, window.mT, padding=(radius, 0), groups=plane_count)
    mean_a, mean_b, squares, products = planes[0].permute(1, 2, 0).chunk(4, -1)
    mean_squares, mean_product = mean_a * mean_a + mean_b * mean_b, mean_a * mean_b
    luminance = (2 * mean_product + constants.SSIM_C1) / (mean_squares + constants.SSIM_C1)
    return (
        luminance * (2 * (products - mean_product) + constants.SSIM_C2) / (squares - mean_squares + constants.SSIM_C2)
    )


def photometric_loss(
    rendered: Tensor, target: Tensor, background: Tensor, weights: Tensor, ssim_weight: float
) -> Tensor:
    image_a, image_b = (
        linear_to_srgb(image[..., :3] + (1 - image[..., 3:]) * background) for image in (rendered, target)
    )
    errors = (1 - ssim_weight) * (image_a - image_b).abs() + ssim_weight * (1 - compute_ssim_map(image_a, image_b))
    return (weights[..., None] * errors).mean()


def binding_penalty(means: Tensor, log_scales: Tensor, position_limits: Tensor, scale_limits: Tensor) -> Tensor:
    position_excess = (means.norm(dim=-1) - position_limits).relu()
    scale_excess = (log_scales.exp() - scale_limits[:, None]).relu().norm(dim=-1)
    penalties = constants.POSITION_WEIGHT * position_excess + constants.SCALE_WEIGHT * scale_excess
    return penalties.sum() / max(1, len(means))

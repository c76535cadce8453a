"""Binding of Gaussians to the triangles of a mesh."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from gswap_core.splat import reference
from gswap_core.splat.backend import get_backend
from gswap_core.splat.cpu.triangle_frames import TriangleFrames
from gswap_core.splat.validation import validate_shapes


class Splats(NamedTuple):
    """World-space Gaussians, with fields in the argument order of `rasterize_splats`."""

    means: Tensor
    """Centers in world space, shape [N, 3]."""
    quats: Tensor
    """Rotations as wxyz quaternions, shape [N, 4]."""
    scales: Tensor
    """Standard deviations along the local axes, shape [N, 3]."""
    opacities: Tensor
    """Opacities from 0 to 1, shape [N]."""
    colors: Tensor
    """Linear colors, shape [N, C]."""


def compute_triangle_frames(vertices: Tensor, faces: Tensor) -> Tensor:
    """Compute the GaussianAvatars coordinate frames [F, 8] of `faces` [F, 3] on `vertices` [V, 3].

    Each row holds the origin, a wxyz quaternion and the size. The origin is the centroid, the x axis is the first edge,
    and the z axis is the normal. The size is the mean of the first edge's length and the triangle's height over that
    edge. A degenerate triangle has the identity rotation.
    """
    validate_shapes(vertices=(vertices, (len(vertices), 3)), faces=(faces, (len(faces), 3)))
    return (TriangleFrames.apply if vertices.is_cpu else reference.compute_triangle_frames)(vertices, faces)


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
) -> Splats:
    """Transform each Gaussian from its triangle's frame to world space (equation 1), and evaluate its color.

    `sh` [N, 4, 3] holds degree-1 spherical harmonics of sRGB color, in the basis and order of 3DGS. They are evaluated
    in head space (`head_from_world` is [3, 4]), and no gradient flows through the view direction.
    """
    gaussian_count = len(triangles)
    validate_shapes(
        frames=(frames, (len(frames), 8)),
        triangles=(triangles, (gaussian_count,)),
        means=(means, (gaussian_count, 3)),
        quats=(quats, (gaussian_count, 4)),
        log_scales=(log_scales, (gaussian_count, 3)),
        opacity_logits=(opacity_logits, (gaussian_count,)),
        sh=(sh, (gaussian_count, 4, 3)),
        eye_in_head=(eye_in_head, (3,)),
        head_from_world=(head_from_world, (3, 4)),
    )
    arguments = frames, triangles, means, quats, log_scales, opacity_logits, sh, eye_in_head, head_from_world
    return Splats(*get_backend(means).Bind.apply(*arguments))

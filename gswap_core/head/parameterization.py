"""A 2D parameterization of a head's skin, used for landmark-bounded regions and for procedural textures."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gswap_core.head.model import LEFT_EYE, RIGHT_EYE, HeadModel

# Offset from the midpoint of the eyes to the projection center, from which the face projects without fold-overs.
_PROJECTION_CENTER_OFFSET = torch.tensor([0.0, -0.035, -0.075])


def project_to_uv(head: HeadModel, points: Tensor) -> Tensor:
    """Map `points` [P, 3] on the template to UVs [P, 2] in [0, 1] by an azimuthal equidistant projection.

    The nose maps to the center, u increases toward the head's left, and v increases downward.
    """
    eye_midpoint = (head.joint_regressor[[LEFT_EYE, RIGHT_EYE]] @ head.template).mean(0)
    projection_center = eye_midpoint + _PROJECTION_CENTER_OFFSET
    x, y, z = normalize(points - projection_center, dim=1).unbind(1)
    polar_angle = torch.atan2(torch.hypot(x, y), z)[:, None]
    return 0.5 + normalize(torch.stack([x, -y], 1), dim=1) * polar_angle / math.tau


def compute_signed_distance(head: HeadModel, contour: list[int], points: Tensor) -> Tensor:
    """Return the signed distance in meters from `points` [P, 3] on the template to a closed landmark `contour`.

    The distance is positive inside the contour and negative outside.
    """
    corners = head.interpolate_landmarks(head.template)[contour]
    point_uvs, corner_uvs = project_to_uv(head, points), project_to_uv(head, corners)
    distance, winding_angle = torch.full((len(points),), math.inf), torch.zeros(len(points))
    for index, corner in enumerate(corners):
        edge = corners[index - 1] - corner
        edge_fraction = ((points - corner) @ edge / edge.square().sum().clamp(min=1e-12)).clamp(0, 1)
        distance = distance.minimum((points - corner - edge_fraction[:, None] * edge).norm(dim=1))
        a, b = corner_uvs[index] - point_uvs, corner_uvs[index - 1] - point_uvs
        winding_angle += torch.atan2(a[:, 0] * b[:, 1] - a[:, 1] * b[:, 0], (a * b).sum(1))
    return torch.where(winding_angle.abs() > math.pi, distance, -distance)

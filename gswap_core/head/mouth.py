"""Construction of a mouth interior for a head mesh that has an open boundary at the lips."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from gswap_core.geometry import landmarks
from gswap_core.geometry.topology import find_boundary_loops
from gswap_core.head.model import JAW, LEFT_EYE, NECK, HeadModel, HeadPart

# Offset of the mouth cavity's first ring from the lip boundary, in meters: horizontal, vertical and backward.
_FIRST_RING_OFFSET = (0.002, 0.007, 0.007)
# Half width, half height and depth behind the mouth corners of each further ring. The last ring closes the cavity.
_INNER_RING_DIMENSIONS = ((0.030, 0.018, 0.012), (0.028, 0.018, 0.045), (0.001, 0.001, 0.055))
# Fraction of the lips' blendshape displacement that is applied to each ring.
_RING_MOTION_WEIGHTS = (0.4, 0.15, 0.0, 0.0)
_CHIN_LANDMARKS = landmarks.OVAL[15:22]


def find_mouth_boundary(head: HeadModel, lip_indices: Tensor | None) -> Tensor | None:
    """Return the vertex indices of the mouth's boundary loop, or None if the mesh has no such loop.

    The loop is identified by the lip vertices `lip_indices` if they are given, otherwise by its position.
    """
    eye_center = head.joint_regressor[LEFT_EYE] @ head.template

    def is_mouth_loop(loop: Tensor) -> bool:
        if lip_indices is not None:
            return bool(torch.isin(loop, lip_indices).any())
        x, y, z = head.template[loop].mean(0)
        return bool(x.abs() < 0.01 and -0.1 < y - eye_center[1] < -0.04 and z > eye_center[2] - 0.02)

    skin_loops = [loop for loop in find_boundary_loops(head.faces) if (head.parts[loop] == HeadPart.SKIN).all()]
    return max(filter(is_mouth_loop, skin_loops), key=len, default=None)


def add_mouth_cavity(head: HeadModel, boundary: Tensor) -> HeadModel:
    """Attach a closed cavity mesh to the lip `boundary`, so that the background is not visible through the mouth."""
    boundary = boundary.roll(-int(head.template[boundary, 0].argmax()))
    points, ring_size = head.template[boundary], len(boundary)
    opposite_corner_index = int(points[:, 0].argmin())
    angle = torch.cat(
        [
            torch.arange(opposite_corner_index) / opposite_corner_index,
            1 + torch.arange(ring_size - opposite_corner_index) / (ring_size - opposite_corner_index),
        ]
    )
    jaw_weights = head.skin_weights[boundary, JAW]
    starts_on_upper_lip = jaw_weights[:opposite_corner_index].mean() < jaw_weights[opposite_corner_index:].mean()
    angle = angle * (math.pi if starts_on_upper_lip else -math.pi)
    ring_directions = torch.stack([angle.cos(), angle.sin(), -torch.ones(ring_size)], 1)

    mouth_center = torch.cat([points[:, :2].mean(0), points[:, 2].amin(0, keepdim=True)])
    rings = [
        points + ring_directions * torch.tensor(_FIRST_RING_OFFSET),
        *(mouth_center + ring_directions * torch.tensor(dimensions) for dimensions in _INNER_RING_DIMENSIONS),
    ]
    index_grid = torch.cat([boundary, len(head.template) + torch.arange(len(rings) * ring_size)]).reshape(-1, ring_size)
    outer_rings, inner_rings = index_grid[:-1], index_grid[1:]
    wall_triangles = [
        (outer_rings.roll(-1, 1), outer_rings, inner_rings),
        (outer_rings.roll(-1, 1), inner_rings, inner_rings.roll(-1, 1)),
    ]
    cap_faces = torch.stack([index_grid[-1, :1].expand(ring_size - 2), index_grid[-1, 2:], index_grid[-1, 1:-1]], 1)

    source_indices = boundary.repeat(len(rings))
    motion_weights = torch.tensor(_RING_MOTION_WEIGHTS).repeat_interleave(ring_size)[:, None, None]
    skin_weights = head.skin_weights[source_indices]
    # Give the last ring (the throat) uniform skinning weights, so that it does not open with the jaw.
    skin_weights[-ring_size:] = skin_weights[-ring_size:].mean(0)
    return _append_geometry(
        head,
        template=torch.cat(rings),
        faces=torch.cat([*(torch.stack(corners, 2).flatten(0, 1) for corners in wall_triangles), cap_faces]),
        parts=torch.full((len(source_indices),), HeadPart.MOUTH_CAVITY),
        identity_basis=head.identity_basis[source_indices],
        expression_basis=head.expression_basis[source_indices] * motion_weights,
        pose_basis=head.pose_basis[source_indices] * motion_weights,
        skin_weights=skin_weights,
    )


def add_teeth(head: HeadModel, reference_head: HeadModel) -> HeadModel:
    """Copy the teeth and tongue of `reference_head` to `head`, keeping their offset behind the lips.

    Both heads must have landmarks.
    """
    copy_mask = (reference_head.parts == HeadPart.TEETH) | (reference_head.parts == HeadPart.TONGUE)
    head_landmarks, reference_landmarks = (
        model.interpolate_landmarks(model.template) for model in (head, reference_head)
    )
    scale = head_landmarks[landmarks.OVAL, 0].std() / reference_landmarks[landmarks.OVAL, 0].std()
    lip_center_indices = [
        landmarks.UPPER_LIP_EDGE[4],
        landmarks.LOWER_LIP_EDGE[4],
        landmarks.OUTER_LIPS[5],
        landmarks.OUTER_LIPS[15],
    ]
    template = (
        head_landmarks[lip_center_indices].mean(0)
        + (reference_head.template[copy_mask] - reference_landmarks[lip_center_indices].mean(0)) * scale
    )

    jaw_mask = (reference_head.skin_weights[copy_mask, JAW] > 0.5).float()
    skin_weights = torch.zeros(len(template), 5)
    skin_weights[:, JAW], skin_weights[:, NECK] = jaw_mask, 1 - jaw_mask
    index_map = len(head.template) + copy_mask.cumsum(0) - 1
    lip_identity_basis = head.interpolate_landmarks(head.identity_basis)[lip_center_indices].mean(0)
    chin_expression_basis = head.interpolate_landmarks(head.expression_basis)[_CHIN_LANDMARKS].mean(0)
    return _append_geometry(
        head,
        template=template,
        faces=index_map[reference_head.faces[copy_mask[reference_head.faces].all(1)]],
        parts=reference_head.parts[copy_mask],
        identity_basis=lip_identity_basis.expand(len(template), -1, -1),
        # FLAME's expression blendshapes include jaw motion; the lower teeth take the chin's mean displacement.
        expression_basis=chin_expression_basis * jaw_mask[:, None, None],
        pose_basis=torch.zeros(len(template), 3, 36),
        skin_weights=skin_weights,
    )


def _append_geometry(head: HeadModel, **new_attributes: Tensor) -> HeadModel:
    new_attributes["uvs"] = torch.zeros(len(new_attributes["faces"]), 3, 2)
    concatenated: dict = {name: torch.cat([getattr(head, name), values]) for name, values in new_attributes.items()}
    return replace(
        head,
        **concatenated,
        joint_regressor=torch.nn.functional.pad(head.joint_regressor, (0, len(new_attributes["parts"]))),
    )

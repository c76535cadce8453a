"""Deformation of the performer's face toward the source's shape, with the top of the head and the neck base fixed."""

from __future__ import annotations

from collections.abc import Sequence

import roma
import torch
from torch import Tensor

from gswap_core.geometry import landmarks
from gswap_core.geometry.surface import diffuse_vertex_values
from gswap_core.head.deformation_basis import compute_lip_gaps
from gswap_core.head.model import HeadModel
from gswap_core.head.regions import FaceRegions
from gswap_core.image.ramps import smoothstep
from gswap_core.track.tracks import FittedSource, HeadCrops, HeadTrack
from gswap_core.utils.frame_range import sample_indices

# The limit, in standard deviations of each coefficient, up to which a constant expression is treated as face shape.
_RESTING_EXPRESSION_LIMIT = 1.0
# The fraction of a shot's frames, those with the smallest lip gap, that defines the performer's resting expression.
_RESTING_FRAME_FRACTION = 0.25


def transfer_shape(
    head: HeadModel, regions: FaceRegions, footage: HeadCrops, track: HeadTrack, sources: Sequence[FittedSource]
) -> Tensor:
    """Return neutral vertices, shape [V, 3], that give the performer's resting face the source's shape.

    The source's face is first aligned to the performer's by a similarity transform.
    """
    frame_indices = torch.tensor(sample_indices(len(footage), 200))
    lip_gaps = compute_lip_gaps(
        head,
        head.pose_vertices(track.neutral_vertices, track.performance[frame_indices].remove_head_motion()).transpose(
            0, 1
        ),
    )
    resting_indices = frame_indices[
        lip_gaps[..., 1].mean(0).argsort()[: max(1, round(_RESTING_FRAME_FRACTION * len(frame_indices)))]
    ]
    resting_offsets = _estimate_resting_expression(head, track.performance.expression[resting_indices])
    source_vertices = sources[0].neutral_vertices + _estimate_resting_expression(
        head, torch.cat([source.performance.expression for source in sources])
    )
    performer_vertices = track.neutral_vertices + resting_offsets

    rotation, translation, scale = roma.rigid_points_registration(
        head.interpolate_landmarks(source_vertices),
        head.interpolate_landmarks(performer_vertices),
        compute_scaling=True,
    )
    return track.neutral_vertices + constrain_apertures(
        head,
        extrapolate_offsets(head, regions, scale * source_vertices @ rotation.T + translation - performer_vertices),
    )


def extrapolate_offsets(head: HeadModel, regions: FaceRegions, offsets: Tensor) -> Tensor:
    """Extrapolate the face's `offsets`, shape [V, 3], to the ears and temples; the crown and neck base are fixed."""
    landmark_heights, height = head.interpolate_landmarks(head.template)[:, 1], head.template[:, 1]
    face_weights = smoothstep(regions.face_sdf, -0.008, 0.0).maximum(1 - regions.skin)
    fixed_weights = smoothstep(height - landmark_heights[landmarks.FOREHEAD], 0.025, 0.045) + smoothstep(
        height - landmark_heights[landmarks.CHIN], -0.02, -0.04
    )
    fixed_weights = (fixed_weights + smoothstep(regions.face_sdf, -0.08, -0.11)).clamp(max=1) * (face_weights == 0)
    diffused_offsets = diffuse_vertex_values(
        head.template, head.faces, offsets * (face_weights > 0)[:, None], face_weights + fixed_weights, radius=0.002
    )
    # Only the x offsets extend to the ears, which keep their y and z coordinates.
    diffused_offsets[:, 1:] *= smoothstep(regions.face_sdf, -0.04, 0.0)[:, None]
    return (diffused_offsets * (1 - fixed_weights[:, None])).lerp(offsets, face_weights[:, None])


def constrain_apertures(head: HeadModel, offsets: Tensor, include_eyelids: bool = False) -> Tensor:
    """Add to `offsets`, shape [V, 3, ...], the minimum-norm expression that preserves the gap between the lips.

    If `include_eyelids`, the gaps between the eyelids are preserved too.
    """

    def measure_apertures(vertices: Tensor) -> Tensor:
        eyelid_gaps = [
            head.interpolate_landmarks(vertices)[[contour[4], contour[12]]].diff(dim=0)
            for contour in (landmarks.LEFT_EYE, landmarks.RIGHT_EYE)
            if include_eyelids
        ]
        return torch.cat([compute_lip_gaps(head, vertices), *eyelid_gaps])[:, 1]

    basis = head.expression_basis * head.expression_std
    aperture_jacobian = measure_apertures(basis)
    multipliers = torch.linalg.solve(
        aperture_jacobian @ aperture_jacobian.T + 1e-8 * torch.eye(len(aperture_jacobian)), measure_apertures(offsets)
    )
    return offsets - basis @ (aperture_jacobian.T @ multipliers)


def rescale_blink_basis(
    head: HeadModel, regions: FaceRegions, performer_vertices: Tensor, neutral_vertices: Tensor
) -> Tensor:
    """Return the expression basis with vertical eyelid motion scaled so that a blink closes the reshaped eyes."""
    basis = head.expression_basis.clone()
    for contour, side in ((landmarks.LEFT_EYE, 1), (landmarks.RIGHT_EYE, -1)):
        heights = torch.stack(
            [head.interpolate_landmarks(vertices)[contour, 1] for vertices in (performer_vertices, neutral_vertices)]
        )
        performer_aperture, swapped_aperture = (heights[:, 3:6] - heights[:, 11:14]).mean(1).clamp(min=0.002)
        eyelid_weights = regions.eyes * regions.skin * (head.template[:, 0] * side > 0)
        basis[:, 1] *= (1 + eyelid_weights * (swapped_aperture / performer_aperture - 1))[:, None]
    return basis


def _estimate_resting_expression(head: HeadModel, expressions: Tensor) -> Tensor:
    """Return the vertex offsets, shape [V, 3], of the soft-clamped median of `expressions`, shape [T, E]."""
    limit = _RESTING_EXPRESSION_LIMIT * head.expression_std + 1e-9
    return head.expression_basis @ (limit * (expressions.median(0).values / limit).tanh())

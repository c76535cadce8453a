"""A smooth deformation basis for face shapes that the identity basis cannot represent."""

from __future__ import annotations

import torch
from torch import Tensor

from gswap_core.geometry import landmarks
from gswap_core.head.model import LEFT_EYE, RIGHT_EYE, HeadModel


def compute_smooth_basis(head: HeadModel, length_scale: float, mode_count: int) -> Tensor:
    """Return `mode_count` smooth scalar basis functions over the face, shape [V, mode_count].

    They vary over about `length_scale` meters and decay outside the face. With unit-variance coefficients they form a
    Gaussian process with a variance near 1. They are constant on each eyeball.
    """
    anchors = head.interpolate_landmarks(head.template).double()

    def evaluate_rbf_kernel(points: Tensor) -> Tensor:
        return torch.exp(-0.5 * (torch.cdist(points.double(), anchors) / length_scale).square())

    # Weight by inverse landmark density; otherwise the modes would concentrate at the eyes and lips.
    anchor_kernel = evaluate_rbf_kernel(anchors)
    density_weights = anchor_kernel.sum(1).rsqrt()
    eigenvalues, eigenvectors = torch.linalg.eigh(density_weights[:, None] * anchor_kernel * density_weights)
    modes = eigenvectors[:, -mode_count:] / eigenvalues[-mode_count:].sqrt()
    basis = (evaluate_rbf_kernel(head.template) * density_weights @ modes).float()
    for eye_joint in (LEFT_EYE, RIGHT_EYE):
        eyeball_mask = head.skin_weights[:, eye_joint] > 0.5
        front_mask = eyeball_mask & (head.template[:, 2] > head.template[eyeball_mask, 2].quantile(0.7))
        basis[eyeball_mask] = basis[front_mask].mean(0)
    return basis


def compute_lip_gaps(head: HeadModel, vertex_values: Tensor) -> Tensor:
    """Return upper minus lower lip edge of `vertex_values` [V, ...] at 9 landmark pairs, shape [9, ...]."""
    landmark_values = head.interpolate_landmarks(vertex_values)
    return landmark_values[landmarks.UPPER_LIP_EDGE] - landmark_values[landmarks.LOWER_LIP_EDGE]

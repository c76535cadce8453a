"""Named animation controls, defined as weighted sums of ARKit blendshapes."""

from __future__ import annotations

import torch
from torch import Tensor

from gswap_core.geometry import landmarks
from gswap_core.head.model import HeadModel

# Landmark error, in meters, that has the same cost in the fit as one standard deviation of an expression coefficient.
_LANDMARK_ERROR_STD = 0.002
# A blendshape name without a side suffix applies to both sides. A control value of 1 gives a strong but natural
# expression.
CONTROLS: dict[str, dict[str, float]] = {
    "smile": {"mouthSmile": 0.9, "cheekSquint": 0.4, "eyeSquint": 0.2},
    "frown": {"mouthFrown": 1.0, "mouthShrugLower": 0.3},
    "brows_up": {"browInnerUp": 1.0, "browOuterUp": 1.0},
    "brows_down": {"browDown": 1.0},
    "pucker": {"mouthPucker": 1.0},
    "mouth_wide": {"mouthStretch": 0.7, "mouthDimple": 0.3},
    "lips_apart": {"mouthUpperUp": 0.6, "mouthLowerDown": 0.6},
    "sneer": {"noseSneer": 1.0, "mouthUpperUp": 0.3},
    "squint": {"eyeSquint": 1.0, "cheekSquint": 0.5},
    "eyes_wide": {"eyeWide": 1.0},
    "blink_left": {"eyeBlinkLeft": 1.0},
    "blink_right": {"eyeBlinkRight": 1.0},
}


def build_mixing_matrix(mixes: dict[str, dict[str, float]], blendshape_names: tuple[str, ...]) -> Tensor:
    """Return the weight of each ARKit blendshape in each mix, shape [len(mixes), len(blendshape_names)]."""
    return torch.tensor(
        [[mix.get(name, mix.get(strip_side_suffix(name), 0.0)) for name in blendshape_names] for mix in mixes.values()]
    )


def strip_side_suffix(blendshape_name: str) -> str:
    return blendshape_name.removesuffix("Left").removesuffix("Right")


def retarget_blendshapes(head: HeadModel, reference_head: HeadModel) -> Tensor:
    """Fit expression coefficients of `head` to the landmark displacements of each `reference_head` blendshape.

    The result has shape [U, E] for U reference blendshapes. A blendshape that has the same name in both heads is mapped
    directly.
    """
    landmark_weights = torch.ones(landmarks.COUNT, 1, 1)
    landmark_weights[landmarks.OUTER_LIPS + landmarks.INNER_LIPS + landmarks.EYES] = 3
    head_basis, reference_basis = (
        (model.interpolate_landmarks(model.expression_basis) * landmark_weights).flatten(0, 1).double()
        for model in (head, reference_head)
    )
    prior_precision = (_LANDMARK_ERROR_STD / head.expression_std.double()).square().diag()
    normal_matrix = head_basis.T @ head_basis + prior_precision
    coefficients = torch.linalg.solve(normal_matrix, head_basis.T @ reference_basis).T.float()
    for index, blendshape_name in enumerate(reference_head.expression_names):
        if blendshape_name in head.expression_names:
            coefficients[index] = torch.eye(len(head.expression_names))[head.expression_names.index(blendshape_name)]
    return coefficients

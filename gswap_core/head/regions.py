"""Facial regions derived from a head model's landmarks, each as a per-vertex weight or signed distance."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gswap_core.geometry import landmarks
from gswap_core.head.model import HeadModel, HeadPart
from gswap_core.head.parameterization import compute_signed_distance
from gswap_core.image.ramps import smoothstep


@dataclass(frozen=True)
class FaceRegions:
    """Per-vertex region masks in [0, 1] and the signed distance to the face contour, each of shape [V]."""

    face_sdf: Tensor
    """Signed distance to the face contour, in meters: positive inside, negative outside."""
    eyes: Tensor
    """Mask of the eyeballs, eyelids and eyelashes."""
    brows: Tensor
    lips: Tensor
    skin: Tensor
    """Mask of the outer surface, which excludes the eyeballs, eye sockets and mouth interior."""
    mouth: Tensor
    """Mask of the mouth interior."""
    beard: Tensor
    """Mask of the region that a beard can cover."""

    @property
    def featureless_skin(self) -> Tensor:
        """Return the skin mask with the eyes, brows and lips excluded."""
        return self.skin * (1 - self.eyes) * (1 - self.brows) * (1 - self.lips)


def compute_face_regions(head: HeadModel) -> FaceRegions:
    """Compute the facial regions of `head` from its landmark contours."""

    def compute_contour_mask(margin: float, *contours: list[int]) -> Tensor:
        signed_distances = torch.stack([compute_signed_distance(head, contour, head.template) for contour in contours])
        return smoothstep(signed_distances.amax(0), -2 * margin, -margin)

    landmark_positions = head.interpolate_landmarks(head.template)
    x, y, _ = head.template.unbind(1)
    # The upper boundary of the beard region rises from the nose base to the front of the ears.
    beard_top_y = landmark_positions[landmarks.NOSE_BASE, 1] + 0.4 * (x.abs() - 0.04).clamp(min=0)
    return FaceRegions(
        face_sdf=compute_signed_distance(head, landmarks.OVAL, head.template),
        eyes=compute_contour_mask(0.003, landmarks.LEFT_EYE, landmarks.RIGHT_EYE),
        brows=compute_contour_mask(0.003, landmarks.LEFT_BROW, landmarks.RIGHT_BROW),
        lips=compute_contour_mask(0.0015, landmarks.OUTER_LIPS),
        skin=(head.parts == HeadPart.SKIN).float(),
        mouth=(head.parts >= HeadPart.TEETH).float(),
        beard=smoothstep(y - beard_top_y, 0.01, 0.0),
    )

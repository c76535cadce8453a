"""Parameters of the two synthetic subjects."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gswap_core.head.model import HeadModel
from gswap_core.head.procedural_texture import Color, SkinAppearance


@dataclass(frozen=True)
class Hairstyle:
    """Parameters of the procedural hair. Lengths are in meters."""

    top_length: float
    side_length: float
    volume: float
    """Distance from the scalp to the outermost hair."""
    parting_offset: float
    """Offset of the parting from the midline, positive toward the head's left."""
    backward_fraction: float
    """Blend factor of the comb direction, from sideways (0) to backward (1)."""
    gravity_weight: float
    """Blend factor of the strand direction, from the comb direction (0) to gravity (1)."""


@dataclass(frozen=True)
class Subject:
    """The shape, appearance, hairstyle and clothing parameters of a synthetic subject."""

    leading_identity: tuple[float, ...]
    """The leading identity coefficients. The remaining ones are sampled using the seed of `appearance`."""
    appearance: SkinAppearance
    hairstyle: Hairstyle
    sweater_color: Color

    def compute_neutral_vertices(self, head: HeadModel) -> Tensor:
        generator = torch.Generator().manual_seed(self.appearance.seed)
        identity = 0.6 * torch.randn(head.identity_basis.shape[2], generator=generator)
        identity[: len(self.leading_identity)] = torch.tensor(self.leading_identity)
        return head.compute_neutral_vertices(identity)


PERFORMER = Subject(
    leading_identity=(-1.2, 0.8, 0.2, 0.3),
    appearance=SkinAppearance(
        skin_color=(0.47, 0.27, 0.18),
        lip_color=(0.33, 0.13, 0.1),
        iris_color=(0.09, 0.04, 0.015),
        hair_color=(0.035, 0.022, 0.015),
        brow_hair_count=600,
        stubble_opacity=0.75,
        seed=3,
    ),
    hairstyle=Hairstyle(
        top_length=0.075,
        side_length=0.03,
        volume=0.018,
        parting_offset=0.04,
        backward_fraction=0.6,
        gravity_weight=0.05,
    ),
    sweater_color=(0.12, 0.025, 0.025),
)
SOURCE = Subject(
    leading_identity=(1.3, -0.5, 0.3, -0.4),
    appearance=SkinAppearance(
        skin_color=(0.62, 0.37, 0.25),
        lip_color=(0.46, 0.13, 0.12),
        iris_color=(0.12, 0.2, 0.17),
        hair_color=(0.11, 0.035, 0.014),
        brow_hair_count=220,
        freckle_count=260,
        seed=8,
    ),
    hairstyle=Hairstyle(
        top_length=0.24,
        side_length=0.13,
        volume=0.016,
        parting_offset=-0.015,
        backward_fraction=0.3,
        gravity_weight=0.8,
    ),
    sweater_color=(0.05, 0.13, 0.08),
)

"""The compound identity loss (equation 6)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gswap_core.networks.alignment import downscale_face, extract_chips
from gswap_core.networks.encoders import IdentityEncoder
from gswap_core.track.tracks import FittedSource


class IdentityLoss:
    """The weighted sum, over the encoders, of the cosine distance to the source's embedding."""

    def __init__(
        self,
        encoders: Sequence[IdentityEncoder],
        weights: Mapping[str, float],
        sources: Sequence[FittedSource],
        centered: bool,
    ) -> None:
        """Precompute the target embeddings of `sources`. If `centered`, subtract each encoder's mean embedding."""
        self.encoders, self._weights, self._centered = encoders, weights, centered
        downscaled_faces = [downscale_face(source.image[..., :3], source.landmarks) for source in sources]

        @torch.no_grad()
        def compute_target_embedding(encoder: IdentityEncoder, mirrored: bool) -> Tensor:
            embeddings = [
                self._compute_embeddings(encoder, image, encoder.estimate_alignment(landmark_positions), mirrored)
                for image, landmark_positions in downscaled_faces
            ]
            return normalize(torch.stack(embeddings).sum(0))

        self._targets = [
            (compute_target_embedding(encoder, False), compute_target_embedding(encoder, True)) for encoder in encoders
        ]

    def __call__(self, images: Tensor, alignments: Sequence[Tensor], mirrored: bool = False) -> Tensor:
        """Compute the loss of sRGB `images`, shape [B, 3, H, W].

        `alignments` contains each encoder's chip-from-image affine transforms, shape [B, 2, 3].
        """
        total_loss = images.new_zeros(())
        for encoder, alignment, targets in zip(self.encoders, alignments, self._targets, strict=True):
            cosine_similarity = (
                (self._compute_embeddings(encoder, images, alignment, mirrored) * targets[mirrored]).sum(1).mean()
            )
            total_loss = total_loss + self._weights[encoder.name] * (1 - cosine_similarity.to(total_loss.device))
        return total_loss

    def _compute_embeddings(
        self, encoder: IdentityEncoder, images: Tensor, alignment: Tensor, mirrored: bool
    ) -> Tensor:
        chips = extract_chips(images, alignment, encoder.size)
        return normalize(encoder(chips.flip(-1) if mirrored else chips) - encoder.embedding_mean * self._centered)

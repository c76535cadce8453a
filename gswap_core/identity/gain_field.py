"""Smooth brightness and contrast gains: the only color parameters that the identity loss optimizes.

The gains scale existing detail, so they cannot introduce new features.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gswap_core.geometry.surface import SurfacePoints
from gswap_core.identity.atlas import ATLAS_SIZE, TEXELS_PER_METER, Atlas
from gswap_core.identity.face_surfels import FaceSurfels
from gswap_core.image.color import LUMINANCE_WEIGHTS
from gswap_core.image.filters import apply_gaussian_blur, inpaint_normalized, resize_image, sample_image
from gswap_core.image.ramps import smoothstep
from gswap_core.utils.tensors import get_constant_tensor, to_device

_FIELD_RESOLUTION, _BLUR_SIGMA_METERS = ATLAS_SIZE // 4, 0.005
# The blur sigmas, in meters, that bound two frequency bands of skin detail. The encoders do not resolve finer detail.
_BAND_SIGMAS = (0.0012, 0.004, 0.01)
# Each tuple has one value for brightness, then one for the contrast of each band.
_PARAMETER_SCALES, _PRIOR_WEIGHTS = (1.0, 3.0, 3.0), (2.0, 0.35, 0.35)


class GainField:
    """A trainable, low-resolution field of brightness and contrast gains over the atlas."""

    def __init__(self, atlas: Atlas, colors: Tensor, device: torch.device) -> None:
        """Initialize unit gains for the skin `colors` at `atlas.points`, shape [P, 3]."""
        self._atlas, valid_mask = atlas, atlas.rasterize_vertex_values(torch.ones(len(atlas.head.template)))
        log_luminance = (
            (atlas.scatter_to_image(colors) @ torch.tensor(LUMINANCE_WEIGHTS)[:, None]).clamp(min=1e-4).log()
        )
        bands = -torch.cat(
            [inpaint_normalized(log_luminance, valid_mask, sigma * TEXELS_PER_METER) for sigma in _BAND_SIGMAS], 2
        ).diff(dim=2)
        self._frequency_bands = torch.cat([torch.ones_like(log_luminance), bands.clamp(-0.7, 0.5)], 2)
        interior_mask = inpaint_normalized(
            atlas.rasterize_vertex_values(smoothstep(atlas.regions.face_sdf, -0.002, 0.015)), valid_mask, 1.0
        )
        interior_mask *= smoothstep(atlas.height_above_brows, 0.028, 0.012)
        self._interior_mask = resize_image(interior_mask, _FIELD_RESOLUTION, _FIELD_RESOLUTION).to(device)
        self.parameters = torch.zeros(
            _FIELD_RESOLUTION, _FIELD_RESOLUTION, len(_BAND_SIGMAS), device=device, requires_grad=True
        )

    def compute_log_gains(self) -> Tensor:
        """Compute the current log gain fields: one channel for brightness and one for each frequency band."""
        blurred = apply_gaussian_blur(
            self.parameters, _BLUR_SIGMA_METERS * TEXELS_PER_METER * _FIELD_RESOLUTION / ATLAS_SIZE
        )
        return (blurred * get_constant_tensor(_PARAMETER_SCALES, blurred.device)).tanh() * self._interior_mask

    def make_gain_sampler(self, points: SurfacePoints) -> Callable[[Tensor], Tensor]:
        """Return a function that maps the result of `compute_log_gains` to the gains at `points`, shape [P, 1]."""
        host_tensors = (
            self._atlas.compute_texel_coordinates(points) * _FIELD_RESOLUTION / ATLAS_SIZE,
            self._atlas.sample_at_points(self._frequency_bands, points),
        )
        texels, band_values = to_device(host_tensors, self.parameters.device)
        return lambda log_gains: (sample_image(log_gains, texels) * band_values).sum(1, keepdim=True).exp()

    def apply_gains(self, surfels: FaceSurfels) -> FaceSurfels:
        """Return `surfels` with their colors multiplied by the current gains."""
        return replace(
            surfels,
            colors=surfels.colors * self.make_gain_sampler(surfels.points)(self.compute_log_gains()).detach().cpu(),
        )

    def compute_penalty(self, log_gains: Tensor) -> Tensor:
        """Compute the weighted L2 penalty on `log_gains`, normalized by the area of the face interior."""
        return (
            log_gains.square() * get_constant_tensor(_PRIOR_WEIGHTS, log_gains.device)
        ).sum() / self._interior_mask.sum()

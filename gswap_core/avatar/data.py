"""The data types of an avatar and of its animation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from gswap_core.geometry.cameras import Cameras
from gswap_core.head.model import HeadModel, Performance
from gswap_core.track.tracks import HeadTrack
from gswap_core.utils.stored_keys import Key
from gswap_core.utils.tensors import map_tensors


@dataclass(frozen=True)
class Gaussians:
    """Gaussians defined in the local frames of their triangles, in units of the triangle's size (equation 1)."""

    triangles: Annotated[Tensor, Key("triangles")]
    """The index of each Gaussian's triangle, int64, shape [N]."""
    means: Annotated[Tensor, Key("means")]
    """Centers in the triangle's frame, shape [N, 3]."""
    quats: Annotated[Tensor, Key("quats")]
    """Rotations in the triangle's frame as unnormalized wxyz quaternions, shape [N, 4]."""
    log_scales: Annotated[Tensor, Key("log_scales")]
    """Natural logarithms of the standard deviations along each axis, shape [N, 3]."""
    opacity_logits: Annotated[Tensor, Key("opacity_logits")]
    """Opacities before the sigmoid, shape [N]."""
    sh: Annotated[Tensor, Key("sh")]
    """Degree-1 spherical harmonic coefficients of sRGB color in head space, shape [N, 4, 3]."""

    def __len__(self) -> int:
        return len(self.triangles)

    def __getitem__(self, index: Tensor) -> Gaussians:
        return map_tensors(lambda values: values[index], self)

    def __add__(self, other: Gaussians) -> Gaussians:
        return Gaussians(**{name: torch.cat([values, getattr(other, name)]) for name, values in vars(self).items()})

    def to(self, device: torch.device | str) -> Gaussians:
        """Return these Gaussians detached from the autograd graph and moved to `device`."""
        return map_tensors(lambda values: values.detach().to(device), self)


@dataclass(frozen=True)
class Avatar:
    """Gaussians together with the neutral shape and the expression basis of the mesh that they are bound to."""

    gaussians: Annotated[Gaussians, Key("gaussians")]
    face_weights: Annotated[Tensor, Key("face")]
    """Each Gaussian's weight in the replaced face region, shape [N]. Rendering it gives the face matte."""
    neutral_vertices: Annotated[Tensor, Key("neutral")]
    """The vertices of the mesh at rest, shape [V, 3]."""
    expression_basis: Annotated[Tensor, Key("expression_basis")]
    """The head model's expression basis, adjusted so that this shape's eyelids and lips close, shape [V, 3, E]."""
    consent: Annotated[str, Key("consent")] = ""
    """The user's reference to the signed releases. Empty before identity transfer."""
    consent_id: Annotated[str, Key("consent_id")] = ""
    """The identifier that replaces the `consent` text in output metadata."""

    def rig(self, head: HeadModel) -> HeadModel:
        """Return a copy of `head` with this avatar's `neutral_vertices` and `expression_basis` as its shape."""
        return replace(head, template=self.neutral_vertices, expression_basis=self.expression_basis)


@dataclass(frozen=True)
class Animation:
    """A performance and a camera for each of T frames, in the track's world coordinates and in plate pixels."""

    frame_numbers: Tensor
    """The frame number of each entry, int64, shape [T]."""
    performance: Performance
    cameras: Cameras
    """A batch of T cameras."""

    @classmethod
    def from_static_camera(cls, frame_numbers: Tensor, performance: Performance, camera: Cameras) -> Animation:
        """Create an animation of `performance` that uses the single `camera` in every frame."""
        return cls(frame_numbers, performance, camera.broadcast_to(len(frame_numbers)))

    @classmethod
    def tracked(cls, track: HeadTrack) -> Animation:
        """Create an animation from the frame numbers, performance and static camera of `track`."""
        return cls.from_static_camera(track.frame_numbers, track.performance, track.camera)

    def __len__(self) -> int:
        return len(self.frame_numbers)

    def __getitem__(self, index: Tensor | slice) -> Animation:
        return Animation(self.frame_numbers[index], self.performance[index], self.cameras[index])

    def replace_extrinsics(self, camera_from_world: Tensor) -> Animation:
        """Return this animation with the world-to-camera transforms `camera_from_world` [T, 4, 4]."""
        return replace(self, cameras=replace(self.cameras, camera_from_world=camera_from_world))

"""Frame-by-frame rendering of an animated avatar, optionally composited over the performer's body."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gswap_core.avatar.data import Animation, Avatar
from gswap_core.avatar.drawing import PosedMeshCache, pose_mesh
from gswap_core.head.model import HeadModel
from gswap_core.image.alpha import composite_over
from gswap_core.networks.matting import MattingModel
from gswap_core.plate import Frame
from gswap_core.render.body import extract_body, reproject_body
from gswap_core.render.head import render_head
from gswap_core.track.tracks import HeadTrack


class AvatarRenderer:
    """A renderer of premultiplied RGBA images [H, W, 4] at the plate's size.

    A frame number that is not in `animation` gives a fully transparent image.
    """

    def __init__(
        self, head: HeadModel, avatar: Avatar, track: HeadTrack, animation: Animation, device: torch.device
    ) -> None:
        self._shaped_head, self._gaussians = avatar.rig(head), avatar.gaussians.to(device)
        self._meshes = PosedMeshCache(self._shaped_head, animation.performance, device)
        self._track, self._animation = track, animation
        self._frame_indices = {
            frame_number: frame_index for frame_index, frame_number in enumerate(animation.frame_numbers.tolist())
        }

    def render_heads(self, frame_numbers: Iterable[int]) -> Iterator[Tensor]:
        """Yield a render of the head alone for each of `frame_numbers`."""
        return map(self._render_frame, frame_numbers)

    def render_heads_with_bodies(self, frames: Iterable[Frame], matting_model: MattingModel) -> Iterator[Tensor]:
        """Yield a render of the head for each of the plate's `frames`, composited over the body extracted from it."""
        track = self._track
        tracked_indices = {
            frame_number: frame_index for frame_index, frame_number in enumerate(self._track.frame_numbers.tolist())
        }
        for frame in frames:
            image = self._render_frame(frame.frame_number)
            if frame.frame_number in self._frame_indices and frame.frame_number in tracked_indices:
                frame_index = self._frame_indices[frame.frame_number]
                tracked_mesh = pose_mesh(self._shaped_head, track.performance[[tracked_indices[frame.frame_number]]])
                animated_mesh = pose_mesh(self._shaped_head, self._animation.performance[[frame_index]])
                camera = self._animation.cameras[frame_index]
                body = extract_body(frame, matting_model, self._shaped_head, tracked_mesh, track.camera)
                body = reproject_body(body, self._shaped_head, tracked_mesh, track.camera, animated_mesh, camera)
                image = composite_over(image, body)
            yield image

    def _render_frame(self, frame_number: int) -> Tensor:
        if (frame_index := self._frame_indices.get(frame_number)) is None:
            return torch.zeros(self._track.camera.height, self._track.camera.width, 4)
        return render_head(self._gaussians, self._meshes[frame_index], self._animation.cameras[frame_index])

"""The pinhole camera model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gswap_core.utils.stored_keys import Key


@dataclass(frozen=True)
class Cameras:
    """One pinhole camera, or a batch of T that share an image size. `...` in a shape is empty or T.

    The axes are OpenCV's: x right, y down, z forward. The center of the top-left pixel is at (0.5, 0.5). The
    intrinsics are tensors, so a captured CUDA graph can take a camera as its input. They are float32 or float64.
    """

    camera_from_world: Annotated[Tensor, Key("camera_from_world")]
    """Rigid world-to-camera transforms in meters, float32, shape [..., 4, 4]."""
    focal_px: Annotated[Tensor, Key("focal_px")]
    """Focal lengths in pixels, shape [...]."""
    principal_point: Annotated[Tensor, Key("centre_px")]
    """Principal points (x, y) in pixels, shape [..., 2]."""
    width: Annotated[int, Key("width")]
    height: Annotated[int, Key("height")]

    @classmethod
    def from_intrinsics(
        cls,
        camera_from_world: Tensor,
        focal_px: float,
        width: int,
        height: int,
        principal_point: tuple[float, float] | None = None,
    ) -> Cameras:
        """Create one camera with float64 intrinsics. `principal_point` defaults to the image center."""
        intrinsics = torch.tensor([focal_px, *(principal_point or (width / 2, height / 2))], dtype=torch.float64)
        return cls(camera_from_world, intrinsics[0], intrinsics[1:], width, height)

    def __getitem__(self, index: Any) -> Cameras:
        """Index the batch. An integer `index` selects one camera."""
        return Cameras(
            self.camera_from_world[index], self.focal_px[index], self.principal_point[index], self.width, self.height
        )

    def broadcast_to(self, camera_count: int) -> Cameras:
        """Return a batch of `camera_count` copies of one camera, in float32 like the cameras of an animation file."""
        # The tensors are cloned, because torch's median reads out of bounds along an expanded dimension.
        return replace(
            self,
            camera_from_world=self.camera_from_world.expand(camera_count, 4, 4).clone(),
            focal_px=self.focal_px.float().expand(camera_count).clone(),
            principal_point=self.principal_point.float().expand(camera_count, 2).clone(),
        )

    def crop_viewport(self, left: float, top: float, scale: float, width: int, height: int) -> Cameras:
        """Return the cameras of a `width` x `height` crop whose top-left corner is at pixel (`left`, `top`).

        `scale` is the number of crop pixels per original pixel. The result has float64 intrinsics.
        """
        focal_px, principal_point = self.focal_px.double(), self.principal_point.double()
        principal_point = principal_point - principal_point.new_tensor([left, top])
        return Cameras(self.camera_from_world, focal_px * scale, principal_point * scale, width, height)

    @property
    def position(self) -> Tensor:
        """The camera centers in world coordinates, shape [..., 3]."""
        return (-self.camera_from_world[..., None, :3, 3] @ self.camera_from_world[..., :3, :3])[..., 0, :]

    @property
    def intrinsics(self) -> Tensor:
        """The calibration matrices, in the dtype of `camera_from_world`, shape [..., 3, 3]."""
        diagonal = torch.stack([self.focal_px, self.focal_px, torch.ones_like(self.focal_px)], -1)
        matrices = diagonal.diag_embed() + pad(self.principal_point[..., None], (2, 0, 0, 1))
        return matrices.to(self.camera_from_world.dtype)

    @property
    def pixel_from_world(self) -> Tensor:
        """The matrices that map a world point to (pixel x * depth, pixel y * depth, depth), shape [..., 3, 4]."""
        return self.intrinsics @ self.camera_from_world[..., :3, :]

    def project_points(self, points: Tensor) -> Tensor:
        """Project world-space `points` to pixel x, pixel y and depth in meters, in a tensor of the same shape.

        One camera takes `points` of any shape [..., 3]. A batch takes P points per camera, shape [T, P, 3].
        """
        cameras = self[:, None] if self.focal_px.ndim else self
        camera_points = points @ self.camera_from_world[..., :3, :3].mT + cameras.camera_from_world[..., :3, 3]
        x, y, depth = camera_points.unbind(-1)
        pixels_per_meter = depth.reciprocal() * cameras.focal_px.to(depth.dtype)
        center_x, center_y = cameras.principal_point.to(depth.dtype).unbind(-1)
        return torch.stack([x * pixels_per_meter + center_x, y * pixels_per_meter + center_y, depth], -1)

    def project_to_pixels(self, points: Tensor) -> Tensor:
        """Project world-space `points` [..., P, 3] to pixel coordinates [..., P, 2] with the rasterizer's matrix."""
        matrices = self.pixel_from_world
        homogeneous_xy, depth = (points @ matrices[..., :3].mT + matrices[..., None, :, 3]).split([2, 1], -1)
        return homogeneous_xy / depth

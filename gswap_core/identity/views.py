"""Low-resolution composites of the swapped face, used as input to the identity encoders and the landmarker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import roma
import torch
from torch import Tensor

from gswap_core.avatar.data import Gaussians
from gswap_core.avatar.drawing import draw, pose_mesh, transform_gaussians
from gswap_core.composite.warp import PlateWarp
from gswap_core.geometry.cameras import Cameras
from gswap_core.head.model import HeadModel, Performance
from gswap_core.head.shading import create_look_at_camera
from gswap_core.image.filters import apply_gaussian_blur, make_pixel_grid, sample_image
from gswap_core.splat import rasterize_splats
from gswap_core.track.tracks import FittedSource, HeadCrops, HeadTrack

# The central fraction of a head crop that contains the face chips, and the size in pixels at which it is rendered.
_CROP_FRACTION, _VIEW_SIZE = 0.66, 192
# Novel views: the camera distance and view extent in meters, the maximum yaw in radians, and the linear background
# value.
_CAMERA_DISTANCE, _VIEW_EXTENT, _MAX_YAW, _BACKGROUND_GRAY = 1.2, 0.26, 0.4, 0.2


@dataclass(frozen=True)
class IdentityView:
    """A pose, camera and background with which the swapped face is rendered."""

    performance: Performance
    camera: Cameras
    plate: Tensor
    """The unmodified image in linear RGB, shape [S, S, 3]: the plate, or the rendered performer in a novel view."""
    background: Tensor
    """The image behind the swapped face: `plate`, warped to the swapped face's shape in a shot view."""

    def render_composite(
        self, rig: HeadModel, face_gaussians: Gaussians, gains: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Render `face_gaussians` over the background, with their colors multiplied by `gains`.

        Return the linear image, shape [S, S, 3], and its landmarks in pixels, shape [478, 2].
        """
        mesh = pose_mesh(rig, self.performance)
        splats = transform_gaussians(face_gaussians, mesh, self.camera)
        rendered = rasterize_splats(*splats._replace(colors=splats.colors * gains), self.camera)
        landmark_positions = self.camera.project_to_pixels(rig.interpolate_landmarks(mesh.vertices))
        return rendered[..., :3] + (1 - rendered[..., 3:]) * self.background, landmark_positions


def make_shot_view(warp: PlateWarp, rig: HeadModel, footage: HeadCrops, track: HeadTrack, index: int) -> IdentityView:
    """Create a view of the center of head crop `index`, with the background warped to the shape of `rig`."""
    performance, crop_camera = track.performance[[index]], footage.get_crop_camera(track.camera, index)
    corner, scale = footage.size * (1 - _CROP_FRACTION) / 2, _VIEW_SIZE / (_CROP_FRACTION * footage.size)
    camera = crop_camera.crop_viewport(corner, corner, scale, _VIEW_SIZE, _VIEW_SIZE)
    crop = apply_gaussian_blur(footage.get_crop(index), 0.3 / scale)
    pixels = make_pixel_grid(_VIEW_SIZE, _VIEW_SIZE)
    plate, person_matte = sample_image(crop, pixels / scale + corner).split([3, 1], 2)
    performer_vertices = warp.head.pose_vertices(track.neutral_vertices, performance)[0]
    swapped_vertices = rig.pose_vertices(rig.template, performance)[0]
    warped_pixels = pixels + warp.compute_displacement_field(
        performer_vertices, camera, swapped_vertices, camera, person_matte
    )
    return IdentityView(performance, camera, plate, sample_image(crop[..., :3], warped_pixels / scale + corner))


def make_novel_view(
    rig: HeadModel, performer_gaussians: Gaussians, frame_performance: Performance, direction: Tensor
) -> IdentityView:
    """Create a view of `frame_performance` from `direction`, without head motion.

    The background is a render of `performer_gaussians`, which supplies the hair and the neck.
    """
    performance = frame_performance.remove_head_motion()
    mesh = pose_mesh(rig, performance)
    camera = create_look_at_camera(
        rig.interpolate_landmarks(rig.template).mean(0), direction, _CAMERA_DISTANCE, _VIEW_EXTENT, _VIEW_SIZE
    )
    color, alpha = draw(performer_gaussians, mesh, camera).split([3, 1], 2)
    background = color + (1 - alpha) * _BACKGROUND_GRAY
    return IdentityView(performance, camera, background, background)


def compute_novel_view_directions(head: HeadModel, sources: Sequence[FittedSource], view_count: int) -> Tensor:
    """Return camera directions in head space, shape [view_count, 3].

    They cycle through the camera directions of `sources`, with yaw offsets from `-_MAX_YAW` to `_MAX_YAW`.
    """
    directions = []
    for index, yaw in enumerate(torch.linspace(-_MAX_YAW, _MAX_YAW, view_count).tolist()):
        source = sources[index % len(sources)]
        rotation, origin = head.compute_world_from_head(source.neutral_vertices, source.performance)[0].split([3, 1], 1)
        direction = (source.camera.position - origin[:, 0]) @ rotation - head.interpolate_landmarks(
            source.neutral_vertices
        ).mean(0)
        directions.append(roma.rotvec_to_rotmat(torch.tensor([0, yaw, 0])) @ direction)
    return torch.stack(directions)

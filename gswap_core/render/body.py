"""Extraction of the performer's body from the plate, and its reprojection as a planar billboard behind the avatar."""

from __future__ import annotations

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from gswap_core.avatar.drawing import PosedMesh
from gswap_core.geometry import landmarks
from gswap_core.geometry.cameras import Cameras
from gswap_core.head.model import HeadModel
from gswap_core.image.alpha import estimate_foreground
from gswap_core.image.filters import make_pixel_grid, resize_image
from gswap_core.image.ramps import smoothstep
from gswap_core.networks.matting import MattingModel
from gswap_core.plate import Frame

_MATTE_SIZE = 1280
_MASK_CELL_SIZE = 4


def extract_body(
    frame: Frame, matting_model: MattingModel, shaped_head: HeadModel, tracked_mesh: PosedMesh, camera: Cameras
) -> Tensor:
    """Return the person in `frame` without the head, as premultiplied RGBA [H, W, 4] in the plate's `camera`."""
    proxy_matte = torch.from_numpy(matting_model(frame.make_proxy(_MATTE_SIZE)))
    matte = resize_image(proxy_matte[..., None], camera.height, camera.width)
    person = estimate_foreground(torch.from_numpy(frame.read_region(0, 0, camera.width, camera.height)), matte)
    return person * _compute_body_mask(shaped_head, tracked_mesh, camera)


def reproject_body(
    body: Tensor,
    shaped_head: HeadModel,
    tracked_mesh: PosedMesh,
    plate_camera: Cameras,
    animated_mesh: PosedMesh,
    camera: Cameras,
) -> Tensor:
    """Warp `body` from `plate_camera` to `camera` as a planar billboard.

    The billboard faces `plate_camera` and is translated by the displacement of the neck base from `tracked_mesh` to
    `animated_mesh`.
    """
    neck_base = _compute_neck_base(shaped_head, tracked_mesh)
    depth = plate_camera.project_points(neck_base)[2]
    rotation = plate_camera.camera_from_world[:3, :3]
    corners = torch.tensor([[0, 0], [1, 0], [1, 1], [0, 1]]) * torch.tensor([plate_camera.width, plate_camera.height])
    corner_rays = pad((corners - plate_camera.principal_point.float()) / plate_camera.focal_px, (0, 1), value=1)
    world_corners = corner_rays * depth @ rotation + plate_camera.position
    animated_neck_base = _compute_neck_base(shaped_head, animated_mesh)
    projected_corners = camera.project_points(world_corners + animated_neck_base - neck_base)
    # OpenCV puts pixel centers at integer coordinates, hence the offset of 0.5.
    homography = cv2.getPerspectiveTransform((corners - 0.5).numpy(), (projected_corners[:, :2] - 0.5).numpy())
    # Border replication extends a body that is cropped by the plate's edge to the edge of the output.
    size, border_mode = (camera.width, camera.height), cv2.BORDER_REPLICATE
    return torch.from_numpy(cv2.warpPerspective(np.ascontiguousarray(body), homography, size, borderMode=border_mode))


def _compute_neck_base(shaped_head: HeadModel, mesh: PosedMesh) -> Tensor:
    heights = shaped_head.template[:, 1]
    return mesh.vertices[heights < heights.min() + 0.03].mean(0)


def _compute_body_mask(shaped_head: HeadModel, mesh: PosedMesh, camera: Cameras) -> Tensor:
    """Return a mask [H, W, 1] that is 0 over the head and hair and 1 over the body.

    The body region extends slightly upward, behind the avatar's neck.
    """
    landmark_positions = shaped_head.interpolate_landmarks(mesh.vertices)
    forehead = camera.project_points(landmark_positions[landmarks.FOREHEAD])
    chin = camera.project_points(landmark_positions[landmarks.CHIN])
    neck_base = camera.project_points(_compute_neck_base(shaped_head, mesh))
    down_direction = normalize(neck_base[:2] - forehead[:2], dim=0)
    pixels = make_pixel_grid(camera.height // _MASK_CELL_SIZE + 1, camera.width // _MASK_CELL_SIZE + 1)
    pixels *= torch.tensor([camera.width / pixels.shape[1], camera.height / len(pixels)])
    offsets_meters = (pixels - chin[:2]) * neck_base[2] / camera.focal_px
    vertical_offsets = offsets_meters @ down_direction
    lateral_distances = (offsets_meters @ torch.stack([down_direction[1], -down_direction[0]])).abs()
    shoulder_mask = smoothstep(vertical_offsets + 0.03 * smoothstep(lateral_distances, 0.05, 0.09), 0.0, 0.015)
    body_mask = shoulder_mask.maximum(smoothstep(lateral_distances, 0.2, 0.24))
    return resize_image(body_mask[..., None], camera.height, camera.width)

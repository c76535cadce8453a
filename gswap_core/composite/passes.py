"""Auxiliary render passes for compositing: mattes, depth, normals, motion vectors and the unswapped avatar."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from gswap_core.avatar.data import Avatar
from gswap_core.avatar.drawing import draw, pose_mesh
from gswap_core.composite.blending import HoldoutMatte
from gswap_core.composite.patch import Patch
from gswap_core.geometry.cameras import Cameras
from gswap_core.geometry.mesh_rasterizer import rasterize_mesh
from gswap_core.geometry.surface import compute_vertex_normals
from gswap_core.head.model import HeadModel, Performance
from gswap_core.head.regions import compute_face_regions
from gswap_core.image.roi import Roi
from gswap_core.plate import Passes
from gswap_core.track.tracks import HeadTrack

REGIONS = ("skin", "lips", "eyes", "brows", "mouth")
# A single-frame performance and the camera of the full plate.
View = tuple[Performance, Cameras]

# Margin for hair around the projected mesh, as a fraction of the longer side of its bounding box.
_HAIR_MARGIN = 0.2


class PassRenderer:
    """Renders the auxiliary passes of each frame."""

    def __init__(self, head: HeadModel, track: HeadTrack, performer_avatar: Avatar, swapped_avatar: Avatar) -> None:
        self._track, self._performer_avatar = track, performer_avatar
        self._performer_head, self._swapped_head = performer_avatar.rig(head), swapped_avatar.rig(head)
        face_regions = compute_face_regions(head)
        lips = face_regions.lips * face_regions.skin
        self._regions = torch.stack(
            [face_regions.featureless_skin, lips, face_regions.eyes, face_regions.brows, face_regions.mouth], 1
        )

    def render_passes(
        self, patch: Patch, holdout_matte: HoldoutMatte, frame_index: int, views: Sequence[View]
    ) -> Passes:
        """Render the passes of track frame `frame_index`. `views` holds the previous, current and next frames."""
        meshes = [
            self._swapped_head.pose_vertices(self._swapped_head.template, performance)[0] for performance, _ in views
        ]
        previous_points, current_points, next_points = (
            camera.project_points(mesh)[:, :2] for mesh, (_, camera) in zip(meshes, views, strict=True)
        )
        vertices, plate_camera = meshes[1], views[1][1]
        roi = _compute_pass_roi(current_points, patch, plate_camera)

        camera = plate_camera.crop_viewport(*roi.origin, 1, *roi.size)
        fragments = rasterize_mesh(vertices, self._swapped_head.faces, camera)
        normals = compute_vertex_normals(vertices, self._swapped_head.faces) @ camera.camera_from_world[:3, :3].T
        attributes = torch.cat(
            [
                normals * torch.tensor([1, -1, -1]),
                previous_points - current_points,
                next_points - current_points,
                self._regions,
            ],
            1,
        )
        normals, motion, regions = fragments.scatter_to_image(
            fragments.surface_points.interpolate_attributes(self._swapped_head.faces, attributes)
        ).split([3, 4, len(REGIONS)], 2)

        holdout = holdout_matte.read_region(roi)
        matte = np.zeros_like(holdout)
        if patch.face:
            matte[patch.face.roi.to_local(roi)] = patch.face.matte
        # The mesh has no hair, so its skin region is limited to the face matte to exclude the plate's hair.
        regions[..., REGIONS.index("skin")] *= torch.from_numpy(matte)
        tracked_mesh = pose_mesh(self._performer_head, self._track.performance[[frame_index]])
        unswapped = draw(
            self._performer_avatar.gaussians, tracked_mesh, self._track.camera.crop_viewport(*roi.origin, 1, *roi.size)
        )
        return Passes(
            *roi.origin,
            matte * (1 - holdout),
            holdout,
            fragments.depth.nan_to_num(posinf=0).numpy(),
            normalize(normals, dim=2).numpy(),
            motion.unflatten(2, (2, 2)).numpy(),
            unswapped.numpy(),
            {name: regions[..., region_index].numpy() * (1 - holdout) for region_index, name in enumerate(REGIONS)},
        )


def _compute_pass_roi(points: Tensor, patch: Patch, camera: Cameras) -> Roi:
    """Return the ROI that contains both the head and the patch."""
    low, high = points.aminmax(dim=0)
    margin = _HAIR_MARGIN * (high - low).max()
    low = (low - margin).clamp(min=0).minimum(torch.tensor(patch.roi.origin)).long()
    high = (high + margin).minimum(torch.tensor([camera.width, camera.height])).long()
    return Roi.from_union([Roi.from_corners(*low.tolist(), *high.tolist()), patch.roi])

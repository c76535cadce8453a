"""Mesh-driven warp of the plate, which aligns the hair, ears and neck with a face of a different shape or pose."""

from __future__ import annotations

import numpy as np
import scipy.ndimage
import torch
from torch import Tensor

from gswap_core.geometry import landmarks
from gswap_core.geometry.cameras import Cameras
from gswap_core.geometry.mesh_rasterizer import rasterize_projected_mesh
from gswap_core.geometry.surface import compute_vertex_normals
from gswap_core.head.model import HeadModel
from gswap_core.head.regions import FaceRegions
from gswap_core.image.filters import resize_image
from gswap_core.image.planar import (
    blur_planes,
    compute_cell_centers,
    inpaint_planes,
    sample_planes,
    to_interleaved,
    to_planar,
)
from gswap_core.image.ramps import smoothstep
from gswap_core.image.roi import Roi

_GRID_SIZE = 192
# The tracked jaw is offset along its normals by this many meters, so that no edge of it or of a beard remains visible.
_JAW_NORMAL_OFFSET = 0.003
# The warp's falloff radius around the head is the larger of this distance, in meters, and this multiple of the maximum
# displacement of the face oval.
_MIN_FALLOFF_RADIUS, _FALLOFF_PER_DISPLACEMENT = 0.03, 3.0


class PlateWarp:
    """Computes the displacement field that warps the plate from the tracked mesh to the swapped mesh."""

    def __init__(self, head: HeadModel, regions: FaceRegions) -> None:
        self.head = head
        nose_base_height = head.interpolate_landmarks(head.template)[landmarks.NOSE_BASE, 1]
        self._face_weights = smoothstep(regions.face_sdf, -0.012, -0.004).maximum(1 - regions.skin)[:, None]
        self._normal_offsets = (
            _JAW_NORMAL_OFFSET * regions.beard * regions.skin * smoothstep(regions.face_sdf, 0.03, 0.015)
        )
        self._offset_faces = head.faces[(self._normal_offsets[head.faces] > 0).any(1)]
        self._oval_landmarks = head.landmarks[torch.tensor(landmarks.OVAL)]
        # The neck is not anchored, so it stretches. A fixed neck would expose the original chin below a higher one.
        above_neck = smoothstep(head.template[:, 1] - nose_base_height, -0.025, -0.005)
        self.anchor_weights = regions.skin * self._face_weights[:, 0].maximum(above_neck)
        """Weight with which each vertex constrains the warp, shape [V]."""

    def compute_displacement_field(
        self,
        tracked_vertices: Tensor,
        tracked_camera: Cameras,
        swapped_vertices: Tensor,
        camera: Cameras,
        person_matte: Tensor,
    ) -> Tensor:
        """Compute the offset from each pixel of `camera` to the same point in the plate, shape [H, W, 2].

        It is 0 far from the head. `person_matte` [h, w, 1] is the plate's matte over the same view, at any resolution.
        """
        grid_camera = make_grid_camera(camera)
        field = self.compute_coarse_field(
            tracked_vertices,
            tracked_camera,
            swapped_vertices,
            camera,
            to_planar(resize_image(person_matte, grid_camera.height, grid_camera.width).numpy()),
        )
        return resize_image(torch.from_numpy(to_interleaved(field)), camera.height, camera.width)

    def compute_coarse_field(
        self,
        tracked_vertices: Tensor,
        tracked_camera: Cameras,
        swapped_vertices: Tensor,
        camera: Cameras,
        person_matte: np.ndarray,
    ) -> np.ndarray:
        """Compute the displacement field on the grid of `make_grid_camera(camera)`, shape [2, h, w].

        The offsets are in pixels of `camera`. `person_matte` [1, h, w] is on the same grid.
        """
        faces, grid_camera = self.head.faces, make_grid_camera(camera)
        tracked_vertices = (
            tracked_vertices
            + compute_vertex_normals(tracked_vertices, self._offset_faces) * self._normal_offsets[:, None]
        )
        scale = float(grid_camera.focal_px) / float(camera.focal_px)
        tracked_points = tracked_camera.crop_viewport(
            0, 0, scale, grid_camera.width, grid_camera.height
        ).project_points(tracked_vertices)
        swapped_points = grid_camera.project_points(swapped_vertices)
        tracked_fragments, swapped_fragments = (
            rasterize_projected_mesh(points, faces, grid_camera.width, grid_camera.height, draw_backfaces=False)
            for points in (tracked_points, swapped_points)
        )
        vertex_displacements = (tracked_points - swapped_points)[:, :2]
        pixels_per_meter = float(grid_camera.focal_px) / float(swapped_points[:, 2].mean())
        displacement, (anchor_mask, face_mask) = np.split(
            swapped_fragments.interpolate_attributes(
                faces, torch.cat([vertex_displacements, self.anchor_weights[:, None], self._face_weights], 1)
            ),
            2,
        )
        falloff_radius = self.compute_falloff_radius(vertex_displacements, pixels_per_meter)
        pixel_centers = compute_cell_centers(
            Roi.from_size(0, 0, grid_camera.width, grid_camera.height), grid_camera.height, grid_camera.width
        )
        displacement = inpaint_planes(displacement, anchor_mask, 1.0)

        # After a head rotation, pixels just outside the swapped face can map into the original face. Move their source
        # coordinates outside it, so that it is not visible beside the swapped face.
        exterior_offsets = blur_planes(
            _compute_nearest_exterior_offsets(
                tracked_fragments.interpolate_attributes(faces, self._face_weights)[0] > 0.5
            ),
            1.0,
        )
        face_proximity = blur_planes(face_mask, falloff_radius / 3)
        correction = inpaint_planes(
            sample_planes(exterior_offsets, pixel_centers + displacement),
            (1 - face_mask) * blur_planes(face_mask, 1.5),
            3.0,
        )
        correction *= (
            smoothstep(face_proximity, 0.01, 0.36)
            * smoothstep(face_proximity, 0.9, 0.6)
            * smoothstep(_compute_magnitudes(correction), 0.7, 1.5)
        )
        displacement = displacement * smoothstep(blur_planes(anchor_mask, falloff_radius / 2), 0.01, 0.36) + correction

        # The background is displaced only along the matte's normal, to fill the area that the person no longer covers.
        outward_normals = -np.stack(np.gradient(blur_planes(person_matte[0], falloff_radius / 4))[::-1])
        outward_normals /= _compute_magnitudes(outward_normals).clip(min=0.02 / falloff_radius)
        background_displacement = outward_normals * (displacement * outward_normals).sum(0).clip(min=0)
        warped_matte = np.maximum(
            sample_planes(person_matte, pixel_centers + displacement),
            sample_planes(person_matte, pixel_centers + background_displacement),
        )[0]
        person_weight = smoothstep(
            blur_planes(np.maximum(warped_matte, anchor_mask), 0.0012 * pixels_per_meter), 0.05, 0.5
        )
        return (background_displacement + person_weight * (displacement - background_displacement)) / scale

    def compute_falloff_radius(self, vertex_displacements: Tensor, pixels_per_meter: float) -> float:
        """Return the warp's falloff radius, in pixels, for `vertex_displacements` [V, 2]."""
        max_displacement = float(
            self._oval_landmarks.interpolate_attributes(self.head.faces, vertex_displacements).norm(dim=1).max()
        )
        return max(_MIN_FALLOFF_RADIUS * pixels_per_meter, _FALLOFF_PER_DISPLACEMENT * max_displacement)


def make_grid_camera(camera: Cameras) -> Cameras:
    """Return the camera of the coarse grid on which the displacement field is computed."""
    scale = _GRID_SIZE / max(camera.width, camera.height)
    return camera.crop_viewport(0, 0, scale, max(2, round(camera.width * scale)), max(2, round(camera.height * scale)))


def _compute_nearest_exterior_offsets(mask: np.ndarray) -> np.ndarray:
    """Compute the x and y offsets from each pixel to the nearest pixel outside `mask` [H, W], shape [2, H, W]."""
    offsets = np.zeros((2, *mask.shape), np.float32)
    if mask.any():
        roi = Roi.from_mask(mask, 1)
        nearest_indices = scipy.ndimage.distance_transform_edt(mask[roi], return_distances=False, return_indices=True)
        offsets[:, *roi] = (nearest_indices - np.indices(nearest_indices.shape[1:], np.int32))[::-1]
    return offsets


def _compute_magnitudes(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(vectors).sum(0))

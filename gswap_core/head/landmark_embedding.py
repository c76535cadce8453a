"""Computation of a head model's landmark embedding by running the landmarker on renders of the head.

This cancels the landmarker's systematic bias and requires no embedding file.
"""

from __future__ import annotations

from dataclasses import replace

import scipy.spatial
import torch
from torch import Tensor

from gswap_core.geometry import landmarks
from gswap_core.geometry.cameras import Cameras
from gswap_core.geometry.mesh_rasterizer import rasterize_mesh
from gswap_core.geometry.surface import (
    SurfacePoints,
    compute_area_vectors,
    compute_vertex_normals,
    sample_triangle_points,
)
from gswap_core.geometry.topology import get_directed_edges, label_components
from gswap_core.head.model import JAW, LEFT_EYE, RIGHT_EYE, HeadModel, HeadPart
from gswap_core.head.procedural_texture import SkinAppearance, generate_skin_texture
from gswap_core.head.shading import compute_irradiance, create_look_at_camera, render_head, sample_sphere_directions
from gswap_core.image.color import linear_to_srgb8
from gswap_core.networks.landmarker import Landmarker

# Camera direction of each view, and the weight of that view in the nearest-neighbor search.
_VIEWS = (((0, 0, 1), 2.0), ((0.3, 0, 1), 0.5), ((-0.3, 0, 1), 0.5), ((0, 0.2, 1), 0.5), ((0, -0.2, 1), 0.5))
# The jaw is opened slightly, so that the upper and lower lip-edge landmarks are assigned to the correct lip.
_JAW_OPEN_ANGLE = 0.07
_CANDIDATES_PER_SQUARE_METER = 2e6


def label_cavities(head: HeadModel) -> HeadModel:
    """Label the mouth cavity and the eye sockets, which are connected to the skin, by their near-zero irradiance."""
    is_occluded = compute_irradiance(head.template, head.faces, sample_sphere_directions(96)).mean(1) < 0.012
    is_occluded &= (head.parts == HeadPart.SKIN) | (head.parts == HeadPart.MOUTH_CAVITY)
    eye_offsets = head.template[:, None] - head.joint_regressor[[LEFT_EYE, RIGHT_EYE]] @ head.template
    distance, nearest_eye = eye_offsets.norm(dim=2).min(1)
    radial_normal_dot = (
        eye_offsets[torch.arange(len(is_occluded)), nearest_eye] * compute_vertex_normals(head.template, head.faces)
    ).sum(1)
    parts = head.parts.clone()
    parts[is_occluded & (distance < 0.025) & (radial_normal_dot < -0.3 * distance)] = HeadPart.EYE_SOCKET

    edges = get_directed_edges(head.faces)
    component_labels = label_components(edges[is_occluded[edges].all(1)], len(is_occluded))
    jaw_labels = component_labels[is_occluded & (head.skin_weights[:, JAW] > 0.5)]
    if len(jaw_labels):
        parts[component_labels == jaw_labels.mode().values] = HeadPart.MOUTH_CAVITY
    return replace(head, parts=parts)


def embed_landmarks(head: HeadModel) -> HeadModel:
    """Return `head` with a landmark embedding, computed in two passes."""
    appearance = SkinAppearance()
    # Texturing the brows and lips requires landmarks, so the first pass uses a uniform skin color.
    uniform_texture = torch.tensor(appearance.skin_color).expand(2, 2, 3)
    initial_head = _fit_landmark_embedding(head, uniform_texture, torch.tensor(appearance.iris_color))
    return refine_landmark_embedding(initial_head)


def refine_landmark_embedding(head: HeadModel) -> HeadModel:
    """Recompute the landmark embedding of `head` with a texture generated from its current landmarks."""
    appearance = SkinAppearance()
    return _fit_landmark_embedding(head, generate_skin_texture(head, appearance), torch.tensor(appearance.iris_color))


def _fit_landmark_embedding(head: HeadModel, texture: Tensor, iris_color: Tensor) -> HeadModel:
    performance = head.create_rest_performance()
    performance.pose[0, JAW, 0] = _JAW_OPEN_ANGLE
    vertices = head.pose_vertices(head.template, performance)[0]
    nose_tip = head.template[head.template[:, 2].argmax()]
    cameras = [
        create_look_at_camera(nose_tip, torch.tensor(direction).float(), 1.0, 0.36, 400) for direction, _ in _VIEWS
    ]
    detections = [_detect_rendered_landmarks(head, vertices, camera, texture, iris_color) for camera in cameras]

    counts = (compute_area_vectors(vertices, head.faces).norm(dim=1) * _CANDIDATES_PER_SQUARE_METER).ceil().long()
    candidates = sample_triangle_points(vertices, head.faces, counts)
    positions = candidates.interpolate_attributes(head.faces, vertices)
    supersampled_cameras = [camera.crop_viewport(0, 0, 3, 1200, 1200) for camera in cameras[:3]]
    visible = torch.stack(
        [
            rasterize_mesh(vertices, head.faces, camera).compute_visibility(camera.project_points(positions), 0.001)
            for camera in supersampled_cameras
        ]
    ).any(0)

    def concatenate_views(pixels: list[Tensor]) -> Tensor:
        return torch.cat(
            [view_pixels[:, :2] * weight for view_pixels, (_, weight) in zip(pixels, _VIEWS, strict=True)], 1
        )

    selected_indices = torch.zeros(landmarks.COUNT, dtype=torch.int64)
    for part, group in ((HeadPart.SKIN, slice(None)), (HeadPart.EYEBALL, landmarks.IRISES)):
        part_mask = candidates.interpolate_attributes(head.faces, (head.parts == part).float()) > 0.5
        eligible_indices = (visible & part_mask).nonzero()[:, 0]
        tree = scipy.spatial.KDTree(
            concatenate_views([camera.project_points(positions[eligible_indices]) for camera in cameras])
        )
        selected_indices[group] = eligible_indices[tree.query(concatenate_views(detections)[group])[1]]

    embedding: SurfacePoints = candidates[selected_indices]
    depth = cameras[0].project_points(positions[selected_indices])[:, 2]
    bias = detections[0][:, 2] * depth.mean() / cameras[0].focal_px - depth
    return replace(head, landmarks=embedding, landmark_depth_bias=bias - bias.mean())


def _detect_rendered_landmarks(
    head: HeadModel, vertices: Tensor, camera: Cameras, texture: Tensor, iris_color: Tensor
) -> Tensor:
    rendered = render_head(head, vertices, camera, texture, iris_color, key_direction=torch.tensor([0.0, 0.5, 1.0]))
    image = linear_to_srgb8((rendered[..., :3] + 0.2 * (1 - rendered[..., 3:])).numpy())
    with Landmarker() as landmarker:
        detected = landmarker.refine_landmarks(image)
    if detected is None:
        raise ValueError("no face was detected in a render of the mesh")
    return torch.from_numpy(detected)

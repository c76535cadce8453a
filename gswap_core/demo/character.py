"""Renderer for a synthetic character (head, hair and sweater) under three-point lighting."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from gswap_core.demo.hair import generate_hair, render_hair
from gswap_core.demo.subjects import Subject
from gswap_core.demo.sweater import compute_depth_below_collar, compute_rib_brightness, generate_sweater
from gswap_core.geometry.cameras import Cameras
from gswap_core.geometry.mesh_rasterizer import rasterize_mesh
from gswap_core.geometry.surface import compute_vertex_normals
from gswap_core.head import shading
from gswap_core.head.model import (
    JAW,
    NECK,
    HeadModel,
    HeadPart,
    Performance,
    blend_joint_transforms,
    compute_joint_transforms,
    transform_points,
)
from gswap_core.head.procedural_texture import generate_skin_texture
from gswap_core.image.ramps import smoothstep

_LIGHT_DIRECTIONS = shading.sample_sphere_directions(72)
_KEY_DIRECTION = normalize(torch.tensor([-0.8, 0.55, 1.0]), dim=0)
# Direction, lobe sharpness and color of the key, fill and rim lights.
_LIGHTS = (
    (_KEY_DIRECTION.tolist(), 14, (1.1, 1.05, 0.97)),
    ((0.8, 0.0, 1.0), 3, (0.26, 0.28, 0.33)),
    ((1.0, 0.5, -0.7), 14, (0.6, 0.75, 0.95)),
)
_AMBIENT_INTENSITY = 0.3
# Shadows are baked with the jaw open by this angle in radians, so that the teeth are not fully occluded.
_BAKED_JAW_ANGLE = 0.09


class Character:
    """A synthetic character shaded with precomputed radiance transfer.

    Visibility is baked once per light direction in head space. Each frame only reweights those directions.
    """

    def __init__(self, head: HeadModel, subject: Subject) -> None:
        self.neutral_vertices = subject.compute_neutral_vertices(head)
        self._head, self._subject = head, subject
        self._texture = generate_skin_texture(head, subject.appearance)
        self._sweater = generate_sweater(head, self.neutral_vertices)
        self._hair = generate_hair(head, self.neutral_vertices, subject.hairstyle, subject.appearance.seed)
        self._trimmed_head = replace(
            head, faces=head.faces[compute_depth_below_collar(self.neutral_vertices)[head.faces].amin(1) < 0.004]
        )
        self._faces = torch.cat([self._trimmed_head.faces, self._sweater.faces + len(self.neutral_vertices)])

        open_jaw_pose = head.create_rest_performance()
        open_jaw_pose.pose[0, JAW, 0] = _BAKED_JAW_ANGLE
        body_vertices = torch.cat([head.pose_vertices(self.neutral_vertices, open_jaw_pose)[0], self._sweater.vertices])
        ribbon_vertices, ribbon_faces = self._hair.build_shadow_ribbons()
        points = torch.cat([body_vertices, self._hair.guide_curves.flatten(0, 1)])
        normals = torch.cat([compute_vertex_normals(body_vertices, self._faces), self._hair.normals.flatten(0, 1)])
        occluder = (
            torch.cat([body_vertices, ribbon_vertices]),
            torch.cat([self._faces, ribbon_faces + len(body_vertices)]),
        )
        visibility = shading.compute_light_visibility(
            points + shading.SHADOW_BIAS * normals, *occluder, _LIGHT_DIRECTIONS, extent=0.8
        )
        cosines = normals @ _LIGHT_DIRECTIONS.T
        self._radiance_transfer = visibility * cosines.relu()
        # Approximate the indirect light inside the mouth on the front teeth.
        teeth_indices = (head.parts == HeadPart.TEETH).nonzero()[:, 0]
        front_weight = smoothstep(
            body_vertices[teeth_indices, 2:] - body_vertices[teeth_indices, 2].max(), -0.016, -0.002
        )
        self._radiance_transfer[teeth_indices] += 0.25 * front_weight * cosines[teeth_indices].relu()
        # Approximate transmission through the hair and scattering around its fibers with wrap lighting.
        wrapped_transfer = (0.25 + 0.75 * visibility) * (0.7 * cosines + 0.3).relu()
        self._radiance_transfer[len(body_vertices) :] = wrapped_transfer[len(body_vertices) :]

    def render_frame(self, performance: Performance, camera: Cameras) -> Tensor:
        """Render a one-frame `performance` as premultiplied linear RGBA, shape [H, W, 4]."""
        head, sweater, appearance = self._trimmed_head, self._sweater, self._subject.appearance
        joints = compute_joint_transforms(
            head.joint_regressor @ self.neutral_vertices, performance.pose[0], performance.translation[0]
        )
        skull_transform = joints[NECK]
        vertices = head.pose_vertices(self.neutral_vertices, performance)[0]
        body_vertices = torch.cat(
            [vertices, transform_points(blend_joint_transforms(sweater.skin_weights, joints), sweater.vertices)]
        )
        irradiance = self._radiance_transfer @ _compute_radiance(_LIGHT_DIRECTIONS @ skull_transform[:, :3].T)
        skin_irradiance, _, hair_irradiance = irradiance.tensor_split([len(vertices), len(body_vertices)])
        sweater_irradiance = (
            self._radiance_transfer[len(vertices) : len(body_vertices)] @ _compute_radiance(_LIGHT_DIRECTIONS)[:, :3]
        )

        fragments = rasterize_mesh(
            body_vertices, self._faces, camera.crop_viewport(0, 0, 2, 2 * camera.width, 2 * camera.height)
        )
        is_skin = fragments.surface_points.triangles < len(head.faces)
        skin_points, sweater_points = fragments.surface_points[is_skin], fragments.surface_points[~is_skin]
        albedo = shading.compute_albedo(head, skin_points, self._texture, torch.tensor(appearance.iris_color))
        lighting = shading.VertexLighting(skin_irradiance[:, :3], skin_irradiance[:, 3:], _KEY_DIRECTION)
        sweater_attributes = pad(torch.cat([sweater_irradiance, sweater.rib_attributes], 1), (0, 0, len(vertices), 0))
        sweater_attributes = sweater_points.interpolate_attributes(self._faces, sweater_attributes)
        colors = torch.ones(len(is_skin), 4)
        colors[is_skin, :3] = shading.shade_points(head, skin_points, vertices, camera.position, albedo, lighting)
        colors[~is_skin, :3] = (
            sweater_attributes[:, :3]
            * compute_rib_brightness(sweater_attributes[:, 3:])
            * torch.tensor(self._subject.sweater_color)
        )

        head_space_camera = replace(
            camera, camera_from_world=camera.camera_from_world @ torch.cat([skull_transform, torch.eye(4)[3:]])
        )
        guide_irradiance = hair_irradiance[:, :3].view(self._hair.guide_curves.shape)
        full_hair_rgba, front_hair_rgba = render_hair(
            self._hair,
            torch.tensor(appearance.hair_color),
            guide_irradiance,
            _KEY_DIRECTION @ skull_transform[:, :3],
            head_space_camera,
            fragments,
        )
        body_rgba = shading.downsample_by_two(fragments.scatter_to_image(colors))
        return full_hair_rgba.lerp(front_hair_rgba, body_rgba[..., 3:]) + (1 - front_hair_rgba[..., 3:]) * body_rgba


def _compute_radiance(directions: Tensor) -> Tensor:
    """Return the RGB radiance and the key light's weight for each of the world-space `directions`, shape [D, 4]."""
    lobes = [
        (sharpness * directions @ normalize(torch.tensor(direction), dim=0)).softmax(0)
        for direction, sharpness, _ in _LIGHTS
    ]
    light_colors = torch.tensor([color for *_, color in _LIGHTS])
    radiance = torch.stack(lobes, 1) @ light_colors + _AMBIENT_INTENSITY / len(directions)
    return torch.cat([radiance, lobes[0][:, None]], 1)

"""A simple shaded renderer for head models, used for landmark embedding and for synthetic shots."""

from __future__ import annotations

import math
from dataclasses import dataclass

import roma
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize, pad

from gswap_core.geometry.cameras import Cameras
from gswap_core.geometry.mesh_rasterizer import rasterize_mesh
from gswap_core.geometry.surface import SurfacePoints, compute_vertex_normals
from gswap_core.head.model import LEFT_EYE, RIGHT_EYE, HeadModel, HeadPart
from gswap_core.head.parameterization import project_to_uv
from gswap_core.image.filters import sample_image
from gswap_core.image.ramps import smoothstep

IRIS_RADIUS = 0.0059
# Offset of shadow queries along the surface normal, in meters, which prevents self-shadowing artifacts.
SHADOW_BIAS = 0.0015
_INTERIOR_COLORS = {
    HeadPart.EYE_SOCKET: (0.5, 0.2, 0.18),
    HeadPart.TEETH: (0.85, 0.8, 0.68),
    HeadPart.TONGUE: (0.45, 0.1, 0.1),
    HeadPart.MOUTH_CAVITY: (0.32, 0.07, 0.07),
}


def create_look_at_camera(target: Tensor, direction: Tensor, distance: float, extent: float, size: int) -> Cameras:
    """Create an upright square camera aimed at `target` from `distance` meters along `direction`.

    The image is `size` pixels wide and covers `extent` meters at the target.
    """
    forward = -normalize(direction, dim=0)
    right = normalize(torch.linalg.cross(forward, torch.tensor([0.0, 1.0, 1e-6])), dim=0)
    rotation = torch.stack([right, torch.linalg.cross(forward, right), forward])
    camera_from_world = roma.Rigid(rotation, -rotation @ (target - forward * distance)).to_homogeneous()
    return Cameras.from_intrinsics(camera_from_world, size * distance / extent, size, size)


def sample_sphere_directions(count: int) -> Tensor:
    """Return `count` evenly distributed unit vectors on a Fibonacci sphere, shape [count, 3]."""
    height = 1 - (2 * torch.arange(count) + 1) / count
    azimuth = torch.arange(count) * math.pi * (3 - math.sqrt(5))
    radius = (1 - height.square()).sqrt()
    return torch.stack([radius * azimuth.cos(), height, radius * azimuth.sin()], 1)


def compute_light_visibility(
    points: Tensor, vertices: Tensor, faces: Tensor, directions: Tensor, extent: float = 0.42
) -> Tensor:
    """Return a boolean mask [P, D] that is true where the mesh does not shadow a point from a directional light.

    `points` must lie within a region that is `extent` meters across.
    """
    center, shadow_map_size = points.mean(0), round(extent / 0.0015)
    visibility = []
    for direction in directions:
        camera = create_look_at_camera(center, direction, distance=5.0, extent=extent, size=shadow_map_size)
        shadow_map = rasterize_mesh(vertices, faces, camera)
        visibility.append(shadow_map.compute_visibility(camera.project_points(points), 0.001))
    return torch.stack(visibility, 1)


def compute_irradiance(vertices: Tensor, faces: Tensor, directions: Tensor) -> Tensor:
    """Return the shadowed irradiance at each vertex from D directional lights of unit intensity, shape [V, D]."""
    normals = compute_vertex_normals(vertices, faces)
    visibility = compute_light_visibility(vertices + SHADOW_BIAS * normals, vertices, faces, directions)
    return visibility * (normals @ directions.T).relu()


def compute_albedo(head: HeadModel, points: SurfacePoints, skin_texture: Tensor, iris_color: Tensor) -> Tensor:
    """Return the linear RGB albedo [P, 3] at `points`. `skin_texture` [S, S, 3] is indexed by `project_to_uv`."""
    rest_positions = points.interpolate_attributes(head.faces, head.template)
    part_weights = points.interpolate_attributes(head.faces, torch.eye(len(HeadPart))[head.parts])
    texture_pixels = project_to_uv(head, rest_positions) * len(skin_texture)
    colors = part_weights[:, HeadPart.SKIN, None] * sample_image(skin_texture, texture_pixels)
    colors += part_weights[:, list(_INTERIOR_COLORS)] @ torch.tensor(list(_INTERIOR_COLORS.values()))

    eyeball_mask = part_weights[:, HeadPart.EYEBALL] > 0.5
    eye_centers = head.joint_regressor[[LEFT_EYE, RIGHT_EYE]] @ head.template
    x, y, _ = (rest_positions[eyeball_mask] - eye_centers[(rest_positions[eyeball_mask, 0] < 0).long()]).unbind(1)
    radius, angle = torch.hypot(x, y)[:, None] / IRIS_RADIUS, torch.atan2(y, x)[:, None]
    fiber_gain = 1 + 0.2 * (23 * angle).sin() + 0.15 * (37 * angle + 5 * radius).sin()
    iris_albedo = iris_color * fiber_gain * smoothstep(radius, 0.3, 0.4) * smoothstep(radius, 1.15, 0.7)
    colors[eyeball_mask] = iris_albedo.lerp(torch.tensor([0.72, 0.66, 0.62]), smoothstep(radius, 0.95, 1.08))
    return colors


@dataclass(frozen=True)
class VertexLighting:
    """The incident light at each of V vertices."""

    diffuse: Tensor
    """Total diffuse RGB irradiance, shape [V, 3]."""
    key_irradiance: Tensor
    """Fraction of the key light that reaches each vertex, used for specular highlights, shape [V, 1]."""
    key_direction: Tensor


def shade_points(
    head: HeadModel,
    points: SurfacePoints,
    vertices: Tensor,
    camera_position: Tensor,
    albedo_colors: Tensor,
    lighting: VertexLighting,
) -> Tensor:
    """Return the radiance [P, 3] that `points` with `albedo_colors` reflect toward `camera_position`."""
    wetness = (head.parts != HeadPart.SKIN).float()[:, None]
    # Approximate subsurface scattering: per-channel exponents redden and soften the shadows.
    subsurface = lighting.diffuse ** torch.tensor([0.88, 0.97, 1.0])
    half_vector = normalize(
        normalize(camera_position - vertices, dim=1) + normalize(lighting.key_direction, dim=0), dim=1
    )
    vertex_attributes = torch.cat(
        [subsurface, half_vector, compute_vertex_normals(vertices, head.faces), lighting.key_irradiance, wetness], 1
    )
    point_attributes = points.interpolate_attributes(head.faces, vertex_attributes)
    subsurface, half_vector, normal, key_irradiance, wetness = point_attributes.split([3, 3, 3, 1, 1], 1)
    # Clamp `n_dot_h`, because powers of smaller values would be denormal floats, which are slow.
    n_dot_h = (normalize(normal, dim=1) * half_vector).sum(1, keepdim=True).clamp(min=0.83)
    specular = (0.3 * albedo_colors.mean(1, keepdim=True).clamp(max=0.2) * n_dot_h**30).lerp(n_dot_h**400, wetness)
    return albedo_colors * subsurface + specular * key_irradiance


def render_head(
    head: HeadModel, vertices: Tensor, camera: Cameras, skin_texture: Tensor, iris_color: Tensor, key_direction: Tensor
) -> Tensor:
    """Render premultiplied linear RGBA [H, W, 4], lit by a uniform sky and a soft key light from `key_direction`."""
    sky_directions = sample_sphere_directions(28)
    key_directions = normalize(normalize(key_direction, dim=0) + 0.3 * sample_sphere_directions(8), dim=1)
    irradiance = compute_irradiance(vertices, head.faces, torch.cat([sky_directions, key_directions]))
    sky_irradiance = irradiance[:, : len(sky_directions)].mean(1, keepdim=True)
    key_irradiance = irradiance[:, len(sky_directions) :].mean(1, keepdim=True)
    diffuse = (1.9 * sky_irradiance + 0.7 * key_irradiance).expand(-1, 3)
    lighting = VertexLighting(diffuse, key_irradiance, key_direction)

    fragments = rasterize_mesh(vertices, head.faces, camera.crop_viewport(0, 0, 2, 2 * camera.width, 2 * camera.height))
    albedo = compute_albedo(head, fragments.surface_points, skin_texture, iris_color)
    colors = shade_points(head, fragments.surface_points, vertices, camera.position, albedo, lighting)
    return downsample_by_two(fragments.scatter_to_image(pad(colors, (0, 1), value=1)))


def downsample_by_two(image: Tensor) -> Tensor:
    """Downsample `image` from [2H, 2W, C] to [H, W, C] by average pooling."""
    return avg_pool2d(image.permute(2, 0, 1)[None], 2)[0].permute(1, 2, 0)

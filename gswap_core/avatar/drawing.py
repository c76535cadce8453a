"""Posing of a head mesh, and rendering of the Gaussians that are bound to it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from gswap_core.avatar.data import Gaussians
from gswap_core.geometry.cameras import Cameras
from gswap_core.head.model import HeadModel, Performance, transform_points
from gswap_core.splat import Splats, bind_splats, compute_triangle_frames, rasterize_splats
from gswap_core.utils.tensors import to_device

_BATCH_SIZE = 32


@dataclass(frozen=True)
class PosedMesh:
    vertices: Tensor
    """Vertex positions in world coordinates, shape [V, 3]."""
    triangle_frames: Tensor
    """The local frame of each triangle (origin, wxyz quaternion and size), shape [F, 8]."""
    head_from_world: Tensor
    """The rigid world-to-head transform, shape [3, 4]."""


def pose_meshes(shaped_head: HeadModel, performance: Performance) -> list[PosedMesh]:
    """Pose the template of `shaped_head` for all frames of `performance` in one batch."""
    vertices, world_from_head = shaped_head.pose_vertices_and_skull(shaped_head.template, performance)
    rotations, origins = world_from_head.detach().split([3, 1], 2)
    head_from_world = torch.cat([rotations.mT, -rotations.mT @ origins], 2)
    vertex_offsets = torch.arange(len(vertices), device=vertices.device)[:, None, None] * len(shaped_head.template)
    local_frames = compute_triangle_frames(vertices.flatten(0, 1), (shaped_head.faces + vertex_offsets).flatten(0, 1))
    frame_tensors = zip(vertices, local_frames.unflatten(0, (len(vertices), -1)), head_from_world, strict=True)
    return [PosedMesh(*tensors) for tensors in frame_tensors]


def pose_mesh(shaped_head: HeadModel, performance: Performance) -> PosedMesh:
    """Pose the template of `shaped_head` for a single-frame `performance`."""
    return pose_meshes(shaped_head, performance)[0]


class PosedMeshCache:
    """The posed mesh of each frame of a performance, computed in batches on `device`.

    Only the most recent batch is cached, so access the frames in order.
    """

    def __init__(self, shaped_head: HeadModel, performance: Performance, device: torch.device) -> None:
        shaped_head, performance = to_device((shaped_head, performance), device)
        # Batches start at multiples of `_BATCH_SIZE`, so rounding does not depend on which frames are requested.
        self._get_batch = lru_cache(1)(
            lambda start_index: pose_meshes(shaped_head, performance[start_index : start_index + _BATCH_SIZE])
        )

    def __getitem__(self, frame_index: int) -> PosedMesh:
        return self._get_batch(frame_index - frame_index % _BATCH_SIZE)[frame_index % _BATCH_SIZE]


def transform_gaussians(
    gaussians: Gaussians, mesh: PosedMesh, camera: Cameras, eye_in_head: Tensor | None = None
) -> Splats:
    """Transform `gaussians` to world-space splats on their current device.

    View-dependent colors are evaluated from the head-space position `eye_in_head` [3], which defaults to the position
    of `camera`.
    """
    device = gaussians.means.device
    local_frames, head_from_world = mesh.triangle_frames.to(device), mesh.head_from_world.to(device)
    if eye_in_head is None:
        eye_in_head = transform_points(head_from_world, camera.position.to(device))
    return bind_splats(
        local_frames, **vars(gaussians), eye_in_head=eye_in_head.to(device), head_from_world=head_from_world
    )


def draw(gaussians: Gaussians, mesh: PosedMesh, camera: Cameras, labels: Tensor | None = None) -> Tensor:
    """Render `gaussians` on `mesh` to a premultiplied image, shape [H, W, 3 + L + 1].

    The channels are linear RGB, the optional per-Gaussian `labels` [N, L], and alpha.
    """
    splats = transform_gaussians(gaussians, mesh, camera)
    if labels is not None:
        splats = splats._replace(colors=torch.cat([splats.colors, labels], 1))
    return rasterize_splats(*splats, camera)

"""Per-frame export of head meshes as OBJ and of splats as PLY."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping

import numpy as np
import plyfile
import torch
from numpy.lib.recfunctions import unstructured_to_structured
from torch.nn.functional import normalize, pad

from gswap_core.avatar.data import Avatar
from gswap_core.avatar.drawing import pose_mesh, transform_gaussians
from gswap_core.geometry.cameras import Cameras
from gswap_core.geometry.mesh_io import format_obj_surface, format_obj_vertices
from gswap_core.head.model import HeadModel, Performance
from gswap_core.head.performance import iterate_posed_vertices

# Viewers expect spherical harmonic coefficients for degrees 1 to 3. An avatar populates only degree 1.
_SH_REST_COUNT = 15
_PLY_FIELDS = [
    *("x", "y", "z", "nx", "ny", "nz", "f_dc_0", "f_dc_1", "f_dc_2"),
    *(f"f_rest_{index}" for index in range(3 * _SH_REST_COUNT)),
    *("opacity", "scale_0", "scale_1", "scale_2", "rot_0", "rot_1", "rot_2", "rot_3"),
]
# Each row expresses one degree-1 spherical harmonic basis function in terms of a direction's x, y and z.
_SH_DEGREE1_AXES = torch.tensor([[0.0, -1.0, 0.0], [0.0, 0.0, 1.0], [-1.0, 0.0, 0.0]])


def encode_obj_frames(head: HeadModel, performance: Performance, tags: Mapping[str, str]) -> Iterator[bytes]:
    """Yield the OBJ file contents for each frame of `performance`.

    Only the model file's vertices and triangles are written. An appended mouth interior is omitted.
    """
    is_source_face = (head.faces < head.source_vertex_count).all(1)
    comments = "".join(f"# {line}\n" for line in _format_tags(tags))
    topology_text = format_obj_surface(head.faces[is_source_face], head.uvs[is_source_face])
    for vertices in iterate_posed_vertices(head, head.template, performance):
        yield (comments + format_obj_vertices(vertices[: head.source_vertex_count]) + topology_text).encode()


def encode_ply_frames(
    head: HeadModel, avatar: Avatar, performance: Performance, camera: Cameras, tags: Mapping[str, str]
) -> Iterator[bytes]:
    """Yield the PLY file contents for each frame, in world space and in the 3D Gaussian Splatting layout."""
    shaped_head, gaussians = avatar.rig(head), avatar.gaussians
    for frame_index in range(len(performance)):
        mesh = pose_mesh(shaped_head, performance[[frame_index]])
        splats = transform_gaussians(gaussians, mesh, camera)
        rotated_sh = _SH_DEGREE1_AXES @ mesh.head_from_world[:, :3].T @ _SH_DEGREE1_AXES.T @ gaussians.sh[:, 1:]
        columns = [
            pad(splats.means, (0, 3)),
            gaussians.sh[:, 0],
            pad(rotated_sh.mT, (0, _SH_REST_COUNT - 3)).flatten(1),
            gaussians.opacity_logits[:, None],
            splats.scales.clamp(min=1e-12).log(),
            normalize(splats.quats, dim=1),
        ]
        record_dtype = np.dtype([(field_name, "<f4") for field_name in _PLY_FIELDS])
        records = unstructured_to_structured(torch.cat(columns, 1).numpy(), record_dtype)
        element = plyfile.PlyElement.describe(records, "vertex")
        buffer = io.BytesIO()
        plyfile.PlyData([element], byte_order="<", comments=_format_tags(tags)).write(buffer)
        yield buffer.getvalue()


def _format_tags(tags: Mapping[str, str]) -> list[str]:
    return [f"{key}: {value}" for key, value in tags.items()]

"""OBJ and PLY mesh input and output that preserves the file's vertex order."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import plyfile
import torch
from torch import Tensor

from gswap_core.errors import UserError
from gswap_core.utils.array_reader import ArrayReader, wrap_read_errors


def read_vertices(path: Path) -> Tensor:
    """Read the vertex positions of the OBJ or PLY file at `path`, shape [V, 3]."""
    with wrap_read_errors(path):
        with path.open("rb") as file:
            is_ply = file.read(3) == b"ply"
        if is_ply:
            rows = plyfile.PlyData.read(path)["vertex"]
            vertices = np.stack([rows[axis] for axis in "xyz"], 1)
        else:
            vertices = np.array([fields[:3] for fields in _read_obj_rows(path, b"v")], np.float32)
    if not len(vertices):
        raise UserError(f"{path}: contains no vertices")
    return ArrayReader(path, {"vertices": vertices}).read_floats("vertices", -1, 3)


def read_obj_uvs(path: Path, faces: Tensor) -> Tensor:
    """Read the per-corner UVs [F, 3, 2] of the OBJ file at `path`, whose triangles must equal `faces`."""
    with wrap_read_errors(path):
        face_rows = _read_obj_rows(path, b"f")
        corners = np.array([[corner.split(b"/")[:2] for corner in row] for row in face_rows], np.int64) - 1
        reader = ArrayReader(path, {"vt": np.array([row[:2] for row in _read_obj_rows(path, b"vt")], np.float32)})
    if corners.shape != (len(faces), 3, 2) or not np.array_equal(corners[..., 0], faces):
        raise UserError(f"{path}: expected the model's triangles with UVs; remove it from the model's directory")
    uvs = reader.read_floats("vt", -1, 2)
    return uvs[ArrayReader(path, {"f": corners[..., 1]}).read_indices("f", -1, 3, upper_bound=len(uvs))]


def format_obj_vertices(vertices: Tensor) -> str:
    return _format_rows("v %.7f %.7f %.7f\n", vertices)


def format_obj_surface(faces: Tensor, uvs: Tensor) -> str:
    """Return the OBJ text for `uvs` and `faces`. It follows the vertex lines and is identical in every frame."""
    unique_uvs, uv_indices = uvs.flatten(0, 1).unique(dim=0, return_inverse=True)
    face_indices = torch.stack([faces.flatten(), uv_indices], 1).reshape(-1, 6) + 1
    return _format_rows("vt %.6f %.6f\n", unique_uvs) + "s 1\n" + _format_rows("f %d/%d %d/%d %d/%d\n", face_indices)


def _format_rows(row_format: str, rows: Tensor) -> str:
    return row_format * len(rows) % tuple(rows.flatten().tolist())


def _read_obj_rows(path: Path, keyword: bytes) -> Iterable[list[bytes]]:
    rows = (line.split() for line in path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines())
    return (row[1:] for row in rows if row and row[0] == keyword)

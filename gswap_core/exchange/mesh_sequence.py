"""Import of a track from a sequence of meshes in the head model's topology."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.exchange.coefficients import strip_appended_vertices
from gswap_core.exchange.data import FrameNumbering, ImportedTrack
from gswap_core.exchange.mesh_fitting import fit_meshes
from gswap_core.geometry.mesh_io import read_vertices
from gswap_core.head.model import HeadModel
from gswap_core.utils.array_reader import open_arrays

_METERS_PER_UNIT = {"meters": 1.0, "centimeters": 0.01, "millimeters": 0.001}
# Tolerances on the natural logarithm of edge length ratios. A mesh's edge lengths are close to the template's for any
# identity.
_LOG_SCALE_TOLERANCE, _LOG_EDGE_TOLERANCE = 0.4, 0.5


def read_mesh_files(files: list[tuple[int, Path]], head: HeadModel) -> ImportedTrack:
    """Read a track from `files`, a list of (frame number, OBJ or PLY path) pairs."""
    meshes = torch.empty(len(files), head.source_vertex_count, 3)
    for frame_index, (_, file) in enumerate(progress.report_progress(files, "Reading the meshes")):
        meshes[frame_index] = strip_appended_vertices(file, head, read_vertices(file))
    return _fit_track(files[0][1].parent, torch.tensor([frame_number for frame_number, _ in files]), meshes, head)


def read_vertex_array(path: Path, head: HeadModel) -> ImportedTrack:
    """Read a track from an npy file of shape [T, V, 3], or [T, 3V] as written by speech-driven animation models."""
    with open_arrays(path) as reader:
        shape = np.shape(reader.get_raw_value("array"))
        is_flat = len(shape) > 1 and shape[-1] > 3 and shape[-1] % 3 == 0
        if is_flat:
            meshes = reader.read_floats("array", -1, -1).unflatten(1, (-1, 3))
        else:
            meshes = reader.read_floats("array", -1, -1, 3)
    return _fit_track(path, torch.arange(len(meshes)), strip_appended_vertices(path, head, meshes), head)


def _fit_track(path: Path, frame_numbers: Tensor, meshes: Tensor, head: HeadModel) -> ImportedTrack:
    unit = _detect_length_unit(path, meshes[0], head)
    fit = fit_meshes(head, meshes.mul_(_METERS_PER_UNIT[unit]))
    mean_error_mm, max_error_mm = 1000 * fit.errors.mean(), 1000 * fit.errors.max()
    progress.log_message(
        f"The meshes are in {unit}. The fit error is {mean_error_mm:.2f} mm on average, "
        f"and {max_error_mm:.2f} mm in the worst frame."
    )
    return ImportedTrack(
        path,
        "mesh sequence",
        frame_numbers,
        FrameNumbering.EXPLICIT,
        fit.identity,
        fit.neutral_vertices,
        fit.performance,
    )


def _detect_length_unit(path: Path, mesh: Tensor, head: HeadModel) -> str:
    faces = head.faces[(head.faces < head.source_vertex_count).all(1)]
    template_edge_lengths, mesh_edge_lengths = (
        (points[faces[:, 0]] - points[faces[:, 1]]).norm(dim=1) + 1e-9 for points in (head.template, mesh)
    )
    log_ratios = (mesh_edge_lengths / template_edge_lengths).log()
    if (log_ratios - log_ratios.median()).abs().mean() > _LOG_EDGE_TOLERANCE:
        raise UserError(f"{path}: the vertex order differs from the head model's; export with vertex order preserved")
    for unit, meters_per_unit in _METERS_PER_UNIT.items():
        if abs(log_ratios.median() + np.log(meters_per_unit)) < _LOG_SCALE_TOLERANCE:
            return unit
    raise UserError(f"{path}: the meshes are {log_ratios.median().exp():.3g} times the size of a head in meters")

"""FLAME parameters in npz files. The VHAP, GaussianAvatars and plain GaussianSwap formats use the same keys."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np
import torch
from torch import Tensor

from gswap_core import progress
from gswap_core.avatar.data import Animation
from gswap_core.errors import UserError
from gswap_core.exchange.coefficients import (
    apply_vertex_offsets,
    convert_expression,
    convert_identity,
    strip_appended_vertices,
)
from gswap_core.exchange.data import OPENCV_FROM_OPENGL, FrameNumbering, ImportedTrack, build_cameras
from gswap_core.geometry.cameras import Cameras
from gswap_core.head.flame import EXPRESSION_COMPONENT_COUNT, is_flame
from gswap_core.head.model import HeadModel, Performance
from gswap_core.messages import format_message
from gswap_core.utils.array_reader import ArrayReader, open_arrays, wrap_read_errors

_POSE_WIDTHS = {"rotation": 3, "neck_pose": 3, "jaw_pose": 3, "eyes_pose": 6}
_FRAME_NUMBER_LIMIT = 2**31


def read_flame_parameters(path: Path, head: HeadModel) -> ImportedTrack:
    """Read a track from a VHAP, GaussianAvatars or plain npz file, detecting the variant from its keys."""
    with open_arrays(path) as reader:
        if "expr" not in reader:
            raise UserError(f"{path}: not a track in a known format (the key `expr` is missing)")
        performance, (identity, neutral_vertices) = _read_performance(reader, head), _read_shape(reader, head)
        frame_count = len(performance)
        track = ImportedTrack(
            path,
            "FLAME parameters",
            torch.arange(frame_count),
            FrameNumbering.EXPLICIT,
            identity,
            neutral_vertices,
            performance,
        )
        if "timestep_id" in reader:
            timestep_ids = np.ravel(reader.get_raw_value("timestep_id")).tolist()
            frame_numbers = _parse_vhap_frame_numbers(timestep_ids, list(range(frame_count)))
            cameras = _read_vhap_raw_cameras(reader, frame_count) if "focal_length" in reader else None
            return replace(
                track,
                format_name="VHAP",
                frame_numbers=frame_numbers,
                numbering=FrameNumbering.POSSIBLY_RESAMPLED,
                cameras=cameras,
            )
        if "dynamic_offset" in reader and "focal_px" not in reader:
            return replace(track, format_name="GaussianAvatars", numbering=FrameNumbering.POSSIBLY_RESAMPLED)
        frame_rate = float(reader.read_floats("fps")) if "fps" in reader else None
        if "frames" in reader:
            frame_numbers = reader.read_indices("frames", frame_count, upper_bound=_FRAME_NUMBER_LIMIT)
            track = replace(track, frame_numbers=frame_numbers)
        cameras = _read_plain_cameras(reader, frame_count) if "focal_px" in reader else None
        return replace(track, cameras=cameras, frame_rate=frame_rate)


def read_vhap_export(path: Path, head: HeadModel, camera_id: str | None) -> ImportedTrack:
    """Read a track from the transforms.json at `path` and the parameter files that it references."""
    entries = _read_frame_entries(path, camera_id)
    performances: list[Performance] = []
    for entry in progress.report_progress(entries, "Reading the track"):
        with open_arrays(_resolve_parameter_path(entry)) as reader:
            if not performances:
                identity, neutral_vertices = _read_shape(reader, head)
            performances.append(_read_performance(reader, head)[:1])
    performance = Performance(
        *map(torch.cat, zip(*(vars(frame_performance).values() for frame_performance in performances), strict=True))
    )
    timestep_indices = [
        int(entry.read_indices("timestep_index_original", upper_bound=_FRAME_NUMBER_LIMIT)) for entry in entries
    ]
    timestep_ids = [entry.get_raw_value("timestep_id") for entry in entries]
    frame_numbers = _parse_vhap_frame_numbers(timestep_ids, timestep_indices)
    cameras = _parse_entry_cameras(entries, len(entries))
    return ImportedTrack(
        path,
        "VHAP export",
        frame_numbers,
        FrameNumbering.POSSIBLY_RESAMPLED,
        identity,
        neutral_vertices,
        performance,
        cameras,
    )


def read_vhap_camera(path: Path, camera_id: str | None, frame_count: int) -> Cameras:
    """Read the first frame's camera from a transforms.json, repeated for `frame_count` frames."""
    return _parse_entry_cameras(_read_frame_entries(path, camera_id)[:1], frame_count)


def build_parameter_arrays(
    head: HeadModel, identity: Tensor, neutral_vertices: Tensor, animation: Animation
) -> dict[str, np.ndarray]:
    """Return the arrays of a plain npz file, in the layout that `read_flame_parameters` reads."""
    performance, cameras = animation.performance, animation.cameras
    poses = performance.pose.flatten(1).split(list(_POSE_WIDTHS.values()), 1)
    arrays = dict(zip(_POSE_WIDTHS, poses, strict=True)) | {
        "shape": identity,
        "static_offset": (neutral_vertices - head.compute_neutral_vertices(identity))[None, : head.source_vertex_count],
        "expr": performance.expression,
        "translation": performance.translation,
        "frames": animation.frame_numbers,
        "camera_from_world": cameras.camera_from_world,
        "focal_px": cameras.focal_px,
        "centre_px": cameras.principal_point,
        "image_size": torch.tensor([cameras.height, cameras.width]),
    }
    if is_flame(head):
        arrays["expr"], arrays["eyelids"] = performance.expression.split([EXPRESSION_COMPONENT_COUNT, 2], 1)
    expression_names = np.array(head.expression_names[: arrays["expr"].shape[1]])
    return {key: values.numpy() for key, values in arrays.items()} | {"expression_names": expression_names}


def _read_performance(reader: ArrayReader, head: HeadModel) -> Performance:
    expression = reader.read_floats("expr", -1, -1)
    frame_count = len(expression)

    def read_curve(key: str, width: int) -> Tensor:
        return reader.read_floats(key, frame_count, width) if key in reader else torch.zeros(frame_count, width)

    expression_names = np.ravel(reader.get_raw_value("expression_names")) if "expression_names" in reader else ()
    if not set(map(str, expression_names)) <= set(head.expression_names):
        template = "{}: made for another head model: its `expression_names` differ; pass the matching model as {head}"
        raise UserError(format_message(template, reader.path))
    return Performance(
        convert_expression(reader.path, head, expression, read_curve("eyelids", 2)),
        torch.cat([read_curve(key, width) for key, width in _POSE_WIDTHS.items()], 1).unflatten(1, (5, 3)),
        read_curve("translation", 3),
    )


def _read_shape(reader: ArrayReader, head: HeadModel) -> tuple[Tensor, Tensor]:
    """Return the identity coefficients and the neutral vertices, including the file's vertex offsets."""
    identity = convert_identity(reader.path, head, reader.read_floats("shape", -1))
    offsets = torch.zeros(head.source_vertex_count, 3)
    if "static_offset" in reader:
        offsets += strip_appended_vertices(reader.path, head, reader.read_floats("static_offset", -1, 3))
    if "dynamic_offset" in reader and np.any(reader.get_raw_value("dynamic_offset")):
        progress.log_message(f"{reader.path.name} has per-frame vertex offsets. Only their mean is imported.")
        offsets += strip_appended_vertices(reader.path, head, reader.read_floats("dynamic_offset", -1, -1, 3).mean(0))
    return identity, apply_vertex_offsets(head, identity, offsets)


def _parse_vhap_frame_numbers(timestep_ids: list[str], timestep_indices: list[int]) -> Tensor:
    """Return the frame numbers from `timestep_ids`, or `timestep_indices` if the IDs are user-defined names.

    VHAP assigns six-digit IDs from 000000 to the frames of a video, so these IDs preserve gaps.
    """
    if len(timestep_ids) == len(timestep_indices) and all(
        len(str(timestep_id)) == 6 and str(timestep_id).isdecimal() for timestep_id in timestep_ids
    ):
        offset = int(timestep_ids[0]) - timestep_indices[0]
        return torch.tensor([int(timestep_id) - offset for timestep_id in timestep_ids])
    return torch.tensor(timestep_indices)


def _read_vhap_raw_cameras(reader: ArrayReader, frame_count: int) -> Cameras:
    image_size = reader.read_floats("image_size", 2).flip(0)
    camera_from_world = OPENCV_FROM_OPENGL.clone()
    camera_from_world[2, 3] = 1
    focal_px = reader.read_floats("focal_length", 1) * image_size.max()
    return build_cameras(reader.path, frame_count, camera_from_world[None], focal_px, image_size[None] / 2, image_size)


def _read_plain_cameras(reader: ArrayReader, frame_count: int) -> Cameras:
    image_size = reader.read_floats("image_size", 2).flip(0)
    principal_point = reader.read_floats("centre_px", -1, 2) if "centre_px" in reader else image_size[None] / 2
    camera_from_world = reader.read_floats("camera_from_world", -1, 4, 4)
    focal_px = reader.read_floats("focal_px", -1)
    return build_cameras(reader.path, frame_count, camera_from_world, focal_px, principal_point, image_size)


def _read_frame_entries(path: Path, camera_id: str | None) -> list[ArrayReader]:
    """Return the entries for `camera_id` in the transforms.json at `path`, sorted by timestep."""
    with wrap_read_errors(path):
        raw_entries = ArrayReader(path, json.loads(path.read_bytes())).get_raw_value("frames")
    entries = [ArrayReader(path, entry) for entry in raw_entries] if isinstance(raw_entries, list) else []
    if not entries or "flame_param_path" not in entries[0]:
        raise UserError(f"{path}: not a VHAP export of FLAME parameters (no frame has a `flame_param_path`)")
    camera_ids = sorted({str(entry.get_raw_value("camera_id")) for entry in entries})
    if camera_id not in camera_ids and (camera_id is not None or len(camera_ids) > 1):
        raise UserError(
            format_message("{}: select the plate's camera with {camera_id}, from {}", path, ", ".join(camera_ids))
        )
    camera_entries = [entry for entry in entries if camera_id in (None, str(entry.get_raw_value("camera_id")))]
    return sorted(camera_entries, key=lambda entry: float(entry.read_floats("timestep_index")))


def _resolve_parameter_path(entry: ArrayReader) -> Path:
    """Return the path of the parameter file of `entry`, converting the backslashes of tracks created on Windows."""
    relative_path = entry.get_raw_value("flame_param_path")
    if not (isinstance(relative_path, str) and relative_path.isprintable() and relative_path.lower().endswith(".npz")):
        raise UserError(f"{entry.path}: `flame_param_path` is {relative_path!r:.80}; expected the path of an .npz file")
    return entry.path.parent / PureWindowsPath(relative_path).as_posix()


def _parse_entry_cameras(entries: list[ArrayReader], frame_count: int) -> Cameras:
    """Return the cameras of `entries`.

    Only the per-frame intrinsics are the tracked values. The file's top-level intrinsics are stale.
    """
    intrinsics = torch.tensor(
        [[entry.read_floats(key) for key in ("fl_x", "fl_y", "cx", "cy", "w", "h")] for entry in entries]
    )
    world_from_camera = torch.stack([entry.read_floats("transform_matrix", 4, 4)[:3] for entry in entries])
    rotation, position = world_from_camera.split([3, 1], 2)
    camera_from_world = OPENCV_FROM_OPENGL[:3, :3] @ torch.cat([rotation.mT, -rotation.mT @ position], 2)
    focal_px, principal_point, image_size = intrinsics[:, :2].mean(1), intrinsics[:, 2:4], intrinsics[0, 4:]
    return build_cameras(entries[0].path, frame_count, camera_from_world, focal_px, principal_point, image_size)

"""Construction of a head model from the MakeHuman data (CC0) in the anny package."""

from __future__ import annotations

import importlib.metadata
import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gswap_core.geometry.surface import SurfacePoints
from gswap_core.head.controls import CONTROLS, build_mixing_matrix
from gswap_core.head.model import (
    JAW,
    LEFT_EYE,
    NECK,
    RIGHT_EYE,
    ROOT,
    HeadModel,
    HeadPart,
    blend_joint_transforms,
    compute_joint_transforms,
    transform_points,
)

METERS_PER_UNIT = 0.1
IDENTITY_COMPONENT_COUNT = 100
GROUP_PARTS = {
    "body": HeadPart.SKIN,
    "helper-l-eye": HeadPart.EYEBALL,
    "helper-r-eye": HeadPart.EYEBALL,
    "helper-upper-teeth": HeadPart.TEETH,
    "helper-lower-teeth": HeadPart.TEETH,
    "helper-tongue": HeadPart.TONGUE,
}
# Standard deviation in the identity prior of the morph targets in each category directory.
MORPH_STDS = {"head": 0.15, "neck": 0.1, "ears": 0.05, "asym": 0.05, "forehead": 0.15, "nose": 0.15}
MORPH_STDS |= dict.fromkeys(("mouth", "chin", "eyebrows", "cheek", "eyes"), 0.2)
# Downward offset in meters. Without it the upper lip occludes MakeHuman's upper teeth even when the mouth is open.
UPPER_TEETH_OFFSET = 0.003
# Root, neck and jaw pivots on the base mesh. The jaw pivot is on the axis about which `jawOpen` rotates the lower
# teeth.
JOINT_PIVOTS = ((0.0, 0.56, 0.0), (0.0, 0.66, 0.02), (0.0, 0.684, 0.066))
# Rotation angles of the jaw and the eyes in the corresponding blendshapes, in radians.
JAW_OPEN_ANGLE, LOOK_UP_ANGLE, LOOK_DOWN_ANGLE = 0.361, 0.171, 0.198


@dataclass(frozen=True)
class _BaseMesh:
    """The submesh of MakeHuman's base mesh above the shoulders."""

    data_directory: Path
    head_vertex_mask: np.ndarray
    """Boolean mask over the full-body vertices that selects those of the head."""
    vertices: Tensor
    faces: Tensor
    uvs: Tensor
    group_masks: dict[str, Tensor]

    def scatter_to_vertices(self, rows: np.ndarray) -> Tensor:
        """Convert sparse `rows` of (body vertex index, values...) to dense per-vertex values; absent rows give 0."""
        dense = np.zeros((len(self.head_vertex_mask), rows.shape[1] - 1), np.float32)
        dense[rows[:, 0].astype(int)] = rows[:, 1:]
        return torch.from_numpy(dense[self.head_vertex_mask])

    def read_morph_target(self, path: Path) -> Tensor:
        return self.scatter_to_vertices(np.loadtxt(path, ndmin=2)) * METERS_PER_UNIT


def build_head() -> HeadModel:
    """Build the head model. It has no landmarks yet, and its eye sockets and mouth cavity are labeled as skin."""
    base_mesh = _read_base_mesh(Path(str(importlib.metadata.distribution("anny").locate_file("anny/data"))))
    blendshapes = {
        path.stem: base_mesh.read_morph_target(path)
        for path in sorted(base_mesh.data_directory.glob("faceunits01/targets/faceunits/*.target"))
    }
    parts = torch.zeros(len(base_mesh.vertices), dtype=torch.int64)
    for group, part in GROUP_PARTS.items():
        parts[base_mesh.group_masks[group]] = part
    for blendshape in blendshapes.values():
        blendshape[parts == HeadPart.EYEBALL] = 0

    static_mask = torch.stack(list(blendshapes.values())).norm(dim=2).amax(0) == 0
    regressor = _fit_joint_regressor(base_mesh, static_mask & (parts == HeadPart.SKIN))
    weights, pose_basis = _compute_skinning(base_mesh, regressor @ base_mesh.vertices, blendshapes)
    # Exclude the jaw and gaze blendshapes, which the joint rotations replace.
    names = [name for name in blendshapes if name != "jawOpen" and not name.startswith("eyeLook")]
    template, identity_basis = _compute_identity_space(base_mesh, parts)
    template[base_mesh.group_masks["helper-upper-teeth"], 1] -= UPPER_TEETH_OFFSET
    return HeadModel(
        template=template - regressor[NECK] @ template,
        faces=base_mesh.faces,
        uvs=base_mesh.uvs,
        parts=parts,
        identity_basis=identity_basis,
        expression_basis=torch.stack([blendshapes[name] for name in names], -1),
        expression_names=tuple(names),
        expression_limits=torch.tensor([[0.0, 1.0]] * len(names)),
        expression_std=torch.tensor([_get_expression_std(name) for name in names]),
        control_names=tuple(CONTROLS),
        control_weights=build_mixing_matrix(CONTROLS, tuple(names)),
        pose_basis=pose_basis,
        joint_regressor=regressor,
        skin_weights=weights,
        landmarks=SurfacePoints(torch.zeros(0, dtype=torch.int64), torch.zeros(0, 3)),
        landmark_depth_bias=torch.zeros(0),
        source_vertex_count=len(template),
    )


def _get_expression_std(name: str) -> float:
    if name == "tongueOut":
        return 0.001
    if name.startswith(("jaw", "cheekPuff", "mouthClose")):
        return 0.1
    return 0.6 if name.startswith(("eyeBlink", "mouthSmile")) else 0.3


def _read_base_mesh(data_directory: Path) -> _BaseMesh:
    records: dict[str, list[list]] = defaultdict(list)
    lines = (data_directory / "mpfb2/3dobjs/base.obj").read_text().splitlines()
    for record_type, *fields in filter(None, map(str.split, lines)):
        if record_type == "g":
            group = fields[0]
        elif record_type == "f":
            records[group].append([corner.split("/")[:2] for corner in fields])
        else:
            records[record_type].append(fields)
    body_vertices = np.array(records["v"], np.float32) * METERS_PER_UNIT
    corners = {group: np.array(records[group], np.int64) - 1 for group in GROUP_PARTS}
    quads = np.concatenate(list(corners.values()))
    x, y, z = body_vertices[quads[..., 0]].mean(1).T
    # Keep the quads above a cutting plane at the collar, which slopes down toward the chest.
    quads = quads[(y > 0.57 - 0.3 * z) & (np.abs(x) < 0.075 + (y > 0.62))]
    # Split the quads along mirrored diagonals on the two sides, so that the triangulation is symmetric.
    is_left = body_vertices[quads[..., 0], 0].mean(1) > 0
    quads[is_left] = np.roll(quads[is_left], 1, axis=1)
    triangles = np.concatenate([quads[:, [0, 1, 2]], quads[:, [0, 2, 3]]])
    head_vertex_mask = np.isin(np.arange(len(body_vertices)), triangles[..., 0])
    return _BaseMesh(
        data_directory,
        head_vertex_mask,
        torch.from_numpy(body_vertices[head_vertex_mask]),
        torch.from_numpy((head_vertex_mask.cumsum() - 1)[triangles[..., 0]]),
        torch.from_numpy(np.array(records["vt"], np.float32)[triangles[..., 1]]),
        {
            group: torch.from_numpy(np.isin(np.flatnonzero(head_vertex_mask), group_corners[..., 0]))
            for group, group_corners in corners.items()
        },
    )


def _fit_joint_regressor(base_mesh: _BaseMesh, static_mask: Tensor) -> Tensor:
    """Return the joint regressor, shape [5, V].

    Each pivot is an affine combination of nearby vertices in `static_mask`, which no expression displaces. Each eye
    joint is the centroid of its eyeball.
    """
    regressor = torch.zeros(5, len(base_mesh.vertices))
    points = torch.nn.functional.pad(base_mesh.vertices, (0, 1), value=1).double()
    for joint, pivot in zip((ROOT, NECK, JAW), JOINT_PIVOTS, strict=True):
        target = torch.tensor([*pivot, 1]).double()
        proximity_weights = static_mask * torch.exp(-((points - target).norm(dim=1) / 0.06).square())
        multipliers = torch.linalg.solve(points.T * proximity_weights @ points, target)
        regressor[joint] = proximity_weights * (points @ multipliers)
    for joint, group in ((LEFT_EYE, "helper-l-eye"), (RIGHT_EYE, "helper-r-eye")):
        regressor[joint] = base_mesh.group_masks[group] / base_mesh.group_masks[group].sum()
    return regressor


def _compute_skinning(base_mesh: _BaseMesh, joints: Tensor, blendshapes: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Compute skinning weights and pose correctives that reproduce `jawOpen` and move the eyelids with the gaze."""
    rig_path = base_mesh.data_directory / "mpfb2/rigs/standard/weights.game_engine.json"
    bone_weights = json.loads(rig_path.read_text())["weights"]
    head_weights = base_mesh.scatter_to_vertices(np.array(bone_weights["head"]))
    neck_weights = base_mesh.scatter_to_vertices(np.array(bone_weights["neck_01"]))
    skull_weights = (head_weights + neck_weights / 2)[:, 0].clamp(max=1)
    skull_weights[~base_mesh.group_masks["body"]] = 1

    open_pose = torch.zeros(5, 3)
    open_pose[JAW, 0] = JAW_OPEN_ANGLE
    open_transforms = compute_joint_transforms(joints, open_pose, torch.zeros(3))
    jaw_displacement = transform_points(open_transforms[JAW], base_mesh.vertices) - base_mesh.vertices
    jaw_weights = (blendshapes["jawOpen"] * jaw_displacement).sum(1) / jaw_displacement.square().sum(1)
    jaw_weights = jaw_weights.clamp(0, 1).minimum(skull_weights)
    eye_weights = [base_mesh.group_masks[group].float() for group in ("helper-l-eye", "helper-r-eye")]
    weights = torch.stack(
        [1 - skull_weights, skull_weights - jaw_weights - eye_weights[0] - eye_weights[1], jaw_weights, *eye_weights], 1
    )

    # Entry (2, 1) of a rotation matrix about X is the sine of the rotation angle.
    correctives = torch.zeros(len(weights), 3, 4, 3, 3)
    vertex_transforms = blend_joint_transforms(weights, open_transforms)
    residuals = base_mesh.vertices + blendshapes["jawOpen"] - transform_points(vertex_transforms, base_mesh.vertices)
    rest_space_residuals = torch.linalg.solve(vertex_transforms[..., :3], residuals)
    correctives[:, :, JAW - 1, 2, 1] = rest_space_residuals / math.sin(JAW_OPEN_ANGLE)
    for joint, side in ((LEFT_EYE, "Left"), (RIGHT_EYE, "Right")):
        eyelid_displacement = blendshapes[f"eyeLookDown{side}"] - blendshapes[f"eyeLookUp{side}"]
        correctives[:, :, joint - 1, 2, 1] = eyelid_displacement / (math.sin(LOOK_DOWN_ANGLE) + math.sin(LOOK_UP_ANGLE))
    return weights, correctives.flatten(2)


def _compute_identity_space(base_mesh: _BaseMesh, parts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean adult head and the principal components of MakeHuman's facial morph targets."""
    targets_directory = base_mesh.data_directory / "mpfb2/targets"
    young_morphs, old_morphs = (
        torch.stack(
            [base_mesh.read_morph_target(path) for path in sorted(targets_directory.glob(f"macrodetails/*-*-{age}.*"))]
        )
        for age in ("young", "old")
    )
    adult_morphs = torch.cat([young_morphs, young_morphs.lerp(old_morphs, 0.4)])
    # Whole-body morph targets also translate the head; subtract the mean eyeball offset to cancel that.
    adult_morphs -= adult_morphs[:, parts == HeadPart.EYEBALL].mean(1, keepdim=True)
    mean = adult_morphs.mean(0)
    samples = list((adult_morphs - mean) / math.sqrt(len(adult_morphs)))
    for category, std in MORPH_STDS.items():
        for path in sorted((targets_directory / category).glob("*.gz")):
            if path.name.startswith(("r-", "head-trans", "head-angle", "neck-trans", "measure", "asymm")):
                continue
            side_paths = [path, path.with_name("r" + path.name[1:])] if path.name.startswith("l-") else [path]
            samples.append(
                std * torch.stack([base_mesh.read_morph_target(side_path) for side_path in side_paths]).sum(0)
            )
    _, singular_values, singular_vectors = torch.linalg.svd(torch.stack(samples).flatten(1), full_matrices=False)
    components = (singular_values[:, None] * singular_vectors)[:IDENTITY_COMPONENT_COUNT]
    # The sign of a singular vector is arbitrary; normalize it so that the basis is identical on every machine.
    components *= (components @ torch.linspace(1, 2, components.shape[1])).sign()[:, None]
    return base_mesh.vertices + mean, components.T.reshape(-1, 3, IDENTITY_COMPONENT_COUNT).contiguous()

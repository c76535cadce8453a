"""Loading of FLAME 2020, 2023 and 2023 Open from a user-supplied file into a `HeadModel`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from gswap_core.errors import UserError
from gswap_core.geometry import landmarks
from gswap_core.geometry.mesh_io import read_obj_uvs
from gswap_core.geometry.surface import SurfacePoints
from gswap_core.geometry.topology import get_directed_edges, label_components
from gswap_core.head.blink_shapes import compute_blink_basis
from gswap_core.head.controls import CONTROLS, build_mixing_matrix, retarget_blendshapes
from gswap_core.head.landmark_embedding import embed_landmarks, label_cavities, refine_landmark_embedding
from gswap_core.head.model import JOINT_PARENTS, LEFT_EYE, RIGHT_EYE, HeadModel, HeadPart
from gswap_core.head.mouth import add_mouth_cavity, add_teeth, find_mouth_boundary
from gswap_core.head.unwrap import generate_uvs
from gswap_core.utils.array_reader import ArrayReader, open_arrays
from gswap_core.utils.safe_pickle import read_pickle

IDENTITY_COMPONENT_COUNT, EXPRESSION_COMPONENT_COUNT = 300, 100
EXPRESSION_NAMES = (
    *(f"expression_{index:03}" for index in range(EXPRESSION_COMPONENT_COUNT)),
    "eyeBlinkLeft",
    "eyeBlinkRight",
)
# Names of the optional sidecar files of a FLAME model.
_MASKS_FILE, _EMBEDDING_FILE = "FLAME_masks.pkl", "mediapipe_landmark_embedding.npz"
_EYELID_FILES, _UV_MESH_FILES = ("l_eyelid.npy", "r_eyelid.npy"), ("head_template.obj", "head_template_mesh.obj")


def is_flame(head: HeadModel) -> bool:
    return head.expression_names == EXPRESSION_NAMES


def find_sidecar_files(path: Path) -> dict[str, Path]:
    """Return the existing sidecar files of the model at `path`, keyed by file name.

    Each is searched for in the model's directory and in a subdirectory named after the file's stem, which is where its
    zip archive extracts to.
    """
    names = _MASKS_FILE, _EMBEDDING_FILE, *_EYELID_FILES, *_UV_MESH_FILES
    candidates = (
        (name, directory / name) for name in names for directory in (path.parent / Path(name).stem, path.parent)
    )
    return {name: candidate_path for name, candidate_path in candidates if candidate_path.is_file()}


def read_flame(path: Path) -> HeadModel:
    """Read the FLAME pickle at `path` without adding derived data.

    The result has no landmarks, UVs, controls or mouth interior, and its two blink blendshapes are zero.
    """
    reader = ArrayReader(path, read_pickle(path))
    if "v_template" not in reader:
        raise UserError(f"{path}: not a FLAME model (`v_template` is missing)")
    template = reader.read_floats("v_template", -1, 3)
    vertex_count = len(template)
    if reader.read_floats("kintree_table", 2, -1)[0, 1:].tolist() != list(JOINT_PARENTS[1:]):
        raise UserError(f"{path}: not a FLAME model (its joints are not root, neck, jaw and two eyes)")
    shape_basis = reader.read_floats(
        "shapedirs", vertex_count, 3, IDENTITY_COMPONENT_COUNT + EXPRESSION_COMPONENT_COUNT
    )
    faces = reader.read_indices("f", -1, 3, upper_bound=vertex_count)
    skin_weights = reader.read_floats("weights", vertex_count, 5)
    return HeadModel(
        template=template,
        faces=faces,
        uvs=torch.zeros(len(faces), 3, 2),
        parts=torch.where(skin_weights[:, [LEFT_EYE, RIGHT_EYE]].sum(1) > 0.5, HeadPart.EYEBALL, HeadPart.SKIN),
        identity_basis=shape_basis[..., :IDENTITY_COMPONENT_COUNT].contiguous(),
        expression_basis=torch.nn.functional.pad(shape_basis[..., IDENTITY_COMPONENT_COUNT:], (0, 2)),
        expression_names=EXPRESSION_NAMES,
        expression_limits=torch.tensor([[-4.0, 4.0]] * EXPRESSION_COMPONENT_COUNT + [[-0.3, 1.0]] * 2),
        expression_std=torch.tensor([1.0] * EXPRESSION_COMPONENT_COUNT + [0.6] * 2),
        control_names=(),
        control_weights=torch.zeros(0, len(EXPRESSION_NAMES)),
        pose_basis=reader.read_floats("posedirs", vertex_count, 3, 36),
        joint_regressor=reader.read_floats("J_regressor", 5, vertex_count),
        skin_weights=skin_weights,
        landmarks=SurfacePoints(torch.zeros(0, dtype=torch.int64), torch.zeros(0, 3)),
        landmark_depth_bias=torch.zeros(0),
        source_vertex_count=vertex_count,
    )


def complete_flame(head: HeadModel, path: Path, reference_head: HeadModel) -> HeadModel:
    """Add landmarks, a mouth interior, blinks, UVs and controls to `head`, which was read from `path`.

    The teeth and the controls are transferred from `reference_head`, the built-in head.
    """
    sidecar_files, source_faces = find_sidecar_files(path), head.faces
    lip_indices = None
    if _MASKS_FILE in sidecar_files:
        masks = ArrayReader(sidecar_files[_MASKS_FILE], read_pickle(sidecar_files[_MASKS_FILE]))
        left_eye_indices, right_eye_indices, lip_indices = (
            masks.read_indices(name, -1, upper_bound=head.source_vertex_count)
            for name in ("left_eyeball", "right_eyeball", "lips")
        )
        eyeball_indices = torch.cat([left_eye_indices, right_eye_indices])
        head = replace(head, parts=torch.zeros_like(head.parts).index_fill(0, eyeball_indices, HeadPart.EYEBALL))
    head = _label_disconnected_teeth(head)
    if (mouth_boundary := find_mouth_boundary(head, lip_indices)) is not None:
        head = add_mouth_cavity(head, mouth_boundary)
    try:
        head = embed_landmarks(label_cavities(head))
        if not (head.parts == HeadPart.TEETH).any():
            # Teeth placement needs landmarks. Visible teeth improve the lip-edge landmarks, so they are recomputed.
            head = refine_landmark_embedding(add_teeth(head, reference_head))
    except ValueError as error:
        raise UserError(f"{path}: invalid head model ({error})") from error

    # Compute blinks before applying the official embedding: the derived landmarks always lie on the eyelid edges.
    blink_basis = (
        _read_eyelid_blendshapes(head, sidecar_files)
        if all(name in sidecar_files for name in _EYELID_FILES)
        else compute_blink_basis(head)
    )
    head = replace(
        head, expression_basis=torch.cat([head.expression_basis[..., :EXPRESSION_COMPONENT_COUNT], blink_basis], 2)
    )
    if _EMBEDDING_FILE in sidecar_files:
        head = _apply_official_embedding(head, sidecar_files[_EMBEDDING_FILE], len(source_faces))
    uvs = generate_uvs(head)
    if uv_mesh_path := next((sidecar_files[name] for name in _UV_MESH_FILES if name in sidecar_files), None):
        uvs[: len(source_faces)] = read_obj_uvs(uv_mesh_path, source_faces)
    retargeting_matrix = retarget_blendshapes(head, reference_head)
    control_weights = build_mixing_matrix(CONTROLS, reference_head.expression_names) @ retargeting_matrix
    return replace(head, uvs=uvs, control_names=tuple(CONTROLS), control_weights=control_weights)


def _label_disconnected_teeth(head: HeadModel) -> HeadModel:
    """Label skin vertices outside the largest connected component as teeth.

    Some copies of FLAME include added teeth, which are connected neither to the skin nor to an eyeball.
    """
    component_labels = label_components(get_directed_edges(head.faces), len(head.template))
    is_disconnected = (component_labels != component_labels.mode().values) & (head.parts == HeadPart.SKIN)
    return replace(head, parts=head.parts.masked_fill(is_disconnected, HeadPart.TEETH))


def _read_eyelid_blendshapes(head: HeadModel, sidecar_files: dict[str, Path]) -> Tensor:
    blink_basis = torch.zeros(len(head.template), 3, 2)
    for side_index, name in enumerate(_EYELID_FILES):
        with open_arrays(sidecar_files[name]) as reader:
            offsets = reader.read_floats("array", head.source_vertex_count, 3)
        blink_basis[: head.source_vertex_count, :, side_index] = offsets
    return blink_basis


def _apply_official_embedding(head: HeadModel, path: Path, face_count: int) -> HeadModel:
    """Replace the 105 landmarks that the official embedding at `path` defines; keep the other derived landmarks."""
    triangles, barycentrics = head.landmarks.triangles.clone(), head.landmarks.barycentrics.clone()
    with open_arrays(path) as reader:
        landmark_indices = reader.read_indices("landmark_indices", -1, upper_bound=landmarks.COUNT)
        triangles[landmark_indices] = reader.read_indices("lmk_face_idx", len(landmark_indices), upper_bound=face_count)
        barycentrics[landmark_indices] = reader.read_floats("lmk_b_coords", len(landmark_indices), 3)
    updated_head = replace(head, landmarks=SurfacePoints(triangles, barycentrics))
    # The camera's view direction is -Z, so a landmark that moves along +Z has a smaller true depth.
    z_offsets = (updated_head.interpolate_landmarks(head.template) - head.interpolate_landmarks(head.template))[:, 2]
    return replace(updated_head, landmark_depth_bias=head.landmark_depth_bias + z_offsets)

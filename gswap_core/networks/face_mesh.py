"""MediaPipe's Attention Mesh (Grishchenko et al. 2020): a coarse mesh, refined at the lips and at each eye.

The model crops its feature map with three custom operators that LiteRT does not provide. The graph is therefore split
into the subgraphs before and after them, and this module implements the operators.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from gswap_core.networks.boxes import RotatedBox, compute_segment_angle
from gswap_core.networks.bundled_weights import read_weights
from gswap_core.networks.litert import LiteRtNetwork

# Input pixels per feature-map cell.
_FEATURE_STRIDE = 4
# Side length of an attention crop in cells, and its size relative to the bounding box of its landmarks.
_ATTENTION_GRID_SIZE, _ATTENTION_ROI_SCALE = 16, 1.5
# An eye region lists its eyelid landmarks first. The iris is assigned their mean depth.
_EYELID_LANDMARK_COUNT = 16


@dataclass(frozen=True)
class _AttentionRegion:
    landmark_indices: np.ndarray
    """Indices of the landmarks that the region encloses and refines."""
    roll_landmarks: tuple[int, int]
    """Indices of the two landmarks that define the region's horizontal axis."""

    def compute_roi(self, mesh: np.ndarray) -> RotatedBox:
        roll = compute_segment_angle(*mesh[list(self.roll_landmarks)])
        bounding_box = RotatedBox.from_points(mesh[self.landmark_indices], roll)
        return RotatedBox(bounding_box.center, bounding_box.size * _ATTENTION_ROI_SCALE, bounding_box.roll)


class FaceMesh:
    def __init__(self) -> None:
        coarse_model, refinement_model, self._attention_regions = _split_network()
        self._coarse_network, self._refinement_network = LiteRtNetwork(coarse_model), LiteRtNetwork(refinement_model)

    def __call__(self, image: np.ndarray, roi: RotatedBox) -> np.ndarray | None:
        """Return the landmarks [478, 3] in pixels, or None if `roi` contains no face."""
        mesh, features, face_logit = self._coarse_network.run_on_roi(image, roi)
        if not face_logit.item() > 0:
            return None
        mesh = mesh.reshape(-1, 3)
        boxes = [attention_region.compute_roi(mesh) for attention_region in self._attention_regions]
        outputs = self._refinement_network(*(_crop_features(features[0], box) for box in boxes))
        # The outputs are ordered: lips, right eye, right iris, left eye, left iris.
        lips, right_eye, right_iris, left_eye, left_iris = (
            boxes[box_index].grid_to_image(points.reshape(-1, 2), _ATTENTION_GRID_SIZE * _FEATURE_STRIDE)
            for box_index, points in zip((0, 1, 1, 2, 2), outputs, strict=True)
        )
        for attention_region, points in zip(self._attention_regions, (lips, right_eye, left_eye), strict=True):
            mesh[attention_region.landmark_indices, :2] = points
        irises = [
            np.insert(iris, 2, mesh[eye.landmark_indices[:_EYELID_LANDMARK_COUNT], 2].mean(), 1)
            for eye, iris in zip(self._attention_regions[1:], (right_iris, left_iris), strict=True)
        ]
        return roi.grid_to_image(np.concatenate([mesh, *irises]), self._coarse_network.input_size)


def _crop_features(features: np.ndarray, box: RotatedBox) -> np.ndarray:
    """Sample `box` bilinearly from `features` [S, S, C]. Samples beyond the outermost cell centers are zero."""
    max_index = len(features) - 1
    cell_centers = np.indices((_ATTENTION_GRID_SIZE, _ATTENTION_GRID_SIZE))[::-1].transpose(1, 2, 0) + 0.5
    coordinates = box.grid_to_image(cell_centers, _ATTENTION_GRID_SIZE) / _FEATURE_STRIDE - 0.5
    is_inside = ((coordinates >= 0) & (coordinates <= max_index)).all(2, keepdims=True)
    corners = np.floor(coordinates).clip(0, max_index - 1)
    x, y = corners.astype(int).transpose(2, 0, 1)
    x_fraction, y_fraction = (coordinates - corners).transpose(2, 0, 1)[..., None]
    upper, lower = (features[row, x] * (1 - x_fraction) + features[row, x + 1] * x_fraction for row in (y, y + 1))
    return (upper * (1 - y_fraction) + lower * y_fraction) * is_inside


@cache
def _split_network() -> tuple[bytes, bytes, list[_AttentionRegion]]:
    from ai_edge_litert.schema_py_generated import ModelT
    from flatbuffers import flexbuffers

    model = ModelT.InitFromPackedBuf(read_weights("face_landmark_with_attention"), 0)
    (graph,) = model.subgraphs
    matrix_operators, crop_operators, landmark_operators = (
        [operator for operator in graph.operators if model.operatorCodes[operator.opcodeIndex].customCode == name]
        for name in (b"Landmarks2TransformMatrix", b"TransformTensorBilinear", b"TransformLandmarks")
    )
    mesh, *_, face_logit = graph.outputs
    coarse_model = _extract_subgraph(model, list(graph.inputs), [mesh, crop_operators[0].inputs[0], face_logit])
    refinement_model = _extract_subgraph(
        model,
        [crop_operator.outputs[0] for crop_operator in crop_operators],
        [landmark_operator.inputs[0] for landmark_operator in landmark_operators],
    )
    options = [flexbuffers.Loads(bytes(matrix_operator.customOptions)) for matrix_operator in matrix_operators]
    attention_regions = [
        _AttentionRegion(
            np.array(region_options["subset_idxs"]),
            (region_options["left_rotation_idx"], region_options["right_rotation_idx"]),
        )
        for region_options in options
    ]
    return coarse_model, refinement_model, attention_regions


def _extract_subgraph(model: Any, inputs: list[int], outputs: list[int]) -> bytes:
    """Serialize a TFLite model with only the operators that compute the tensors `outputs` from `inputs`."""
    from flatbuffers import Builder

    model, graph = copy.copy(model), copy.copy(model.subgraphs[0])
    required_tensors, operators = set(outputs), []
    for operator in reversed(graph.operators):
        if required_tensors.intersection(operator.outputs).difference(inputs):
            operators.append(operator)
            required_tensors.update(operator.inputs)
    graph.inputs, graph.outputs, graph.operators = inputs, outputs, operators[::-1]
    model.subgraphs = [graph]
    builder = Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())

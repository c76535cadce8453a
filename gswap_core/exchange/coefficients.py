"""Conversion of third-party coefficients, with validation of their sizes against the head model."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from gswap_core.errors import UserError
from gswap_core.geometry import landmarks
from gswap_core.head.flame import EXPRESSION_COMPONENT_COUNT, is_flame
from gswap_core.head.model import HeadModel
from gswap_core.messages import format_message

# Number of teeth vertices that VHAP and GaussianAvatars append to the FLAME mesh.
_APPENDED_TEETH_VERTEX_COUNT = 120


def convert_identity(path: Path, head: HeadModel, shape_coefficients: Tensor) -> Tensor:
    """Validate the length of `shape_coefficients`, and zero-pad them to the size of the identity basis."""
    return _pad_coefficients(path, head, "identity", shape_coefficients, head.identity_basis.shape[2])


def convert_expression(path: Path, head: HeadModel, expression: Tensor, eyelids: Tensor | None) -> Tensor:
    """Return the expression coefficients for `head`, shape [T, E].

    `eyelids` [T, 2] holds the closure weights of FLAME's left and right eyelids.
    """
    if not is_flame(head):
        return _pad_coefficients(path, head, "expression", expression, len(head.expression_names))
    expression = _pad_coefficients(path, head, "expression", expression, EXPRESSION_COMPONENT_COUNT)
    return pad(expression, (0, 2)) if eyelids is None else torch.cat([expression, eyelids], 1)


def strip_appended_vertices(path: Path, head: HeadModel, values: Tensor) -> Tensor:
    """Return `values` [..., V, 3] without the teeth vertices that GaussianSwap or VHAP appends."""
    vertex_count = values.shape[-2]
    source_count = head.source_vertex_count
    if vertex_count not in (source_count, source_count + _APPENDED_TEETH_VERTEX_COUNT, len(head.template)):
        raise _make_model_mismatch_error(path, head, f"{vertex_count} vertices", source_count)
    return values[..., :source_count, :]


def apply_vertex_offsets(head: HeadModel, identity: Tensor, offsets: Tensor) -> Tensor:
    """Return the neutral vertices of `identity`, displaced by `offsets` for the model file's vertices.

    An appended mouth interior is displaced by the mean offset of the lips.
    """
    padded_offsets = pad(offsets, (0, 0, 0, len(head.template) - head.source_vertex_count))
    lip_offsets = head.interpolate_landmarks(padded_offsets)[landmarks.OUTER_LIPS]
    padded_offsets[head.source_vertex_count :] = lip_offsets.mean(0)
    return head.compute_neutral_vertices(identity) + padded_offsets


def _pad_coefficients(
    path: Path, head: HeadModel, coefficient_type: str, coefficients: Tensor, expected_count: int
) -> Tensor:
    """Zero-pad `coefficients` to `expected_count`, or raise `UserError` if their count is incompatible with `head`.

    FLAME's components are sorted by variance, so a tracker may use only the leading ones.
    """
    actual_count = coefficients.shape[-1]
    if actual_count > expected_count or (actual_count < expected_count and not is_flame(head)):
        raise _make_model_mismatch_error(path, head, f"{actual_count} {coefficient_type} coefficients", expected_count)
    return pad(coefficients, (0, expected_count - actual_count))


def _make_model_mismatch_error(path: Path, head: HeadModel, actual_description: str, expected_count: int) -> UserError:
    model_description = "this FLAME file" if is_flame(head) else "the built-in head"
    template = "{}: made for another head model: it has {}, and {} has {}; pass the matching model as {head}"
    return UserError(format_message(template, path, actual_description, model_description, expected_count))

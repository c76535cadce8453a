"""Conversion of ARKit's 52 blendshape curves to a performance of any head model."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.controls import retarget_blendshapes, strip_side_suffix
from gswap_core.head.makehuman import JAW_OPEN_ANGLE
from gswap_core.head.model import JAW, LEFT_EYE, RIGHT_EYE, HeadModel, Performance

# Eye rotation at a blendshape weight of 1, in radians. Apple does not publish these angles.
_MAX_GAZE_PITCH, _MAX_GAZE_YAW = 0.3, 0.5


def arkit_to_performance(head: HeadModel, curves: Mapping[str, Tensor]) -> Performance:
    """Convert ARKit blendshape `curves`, each of shape [T], to a performance of `head`.

    Keys are case-insensitive ARKit names. A name without a side suffix drives both sides. Unknown names are ignored.
    """
    reference_head = load_builtin_head()
    curves_by_name = {name.lower(): curve.float() for name, curve in curves.items()}
    performance = head.create_rest_performance(len(next(iter(curves_by_name.values()))))

    def get_curve(name: str) -> Tensor:
        return curves_by_name.get(name.lower(), torch.zeros(len(performance)))

    blendshape_weights = [
        get_curve(name) + get_curve(strip_side_suffix(name)) * (strip_side_suffix(name) != name)
        for name in reference_head.expression_names
    ]
    performance.expression[:] = torch.stack(blendshape_weights, 1) @ retarget_blendshapes(head, reference_head)
    performance.pose[:, JAW, 0] = JAW_OPEN_ANGLE * get_curve("jawOpen")
    for joint, side, outward_sign in ((LEFT_EYE, "Left", 1), (RIGHT_EYE, "Right", -1)):
        look_down = get_curve(f"eyeLookDown{side}") - get_curve(f"eyeLookUp{side}")
        look_out = get_curve(f"eyeLookOut{side}") - get_curve(f"eyeLookIn{side}")
        performance.pose[:, joint, 0] = _MAX_GAZE_PITCH * look_down
        performance.pose[:, joint, 1] = outward_sign * _MAX_GAZE_YAW * look_out
    return performance

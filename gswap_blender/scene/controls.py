"""The rig's keyframable controls. They are custom properties, so they persist without the extension."""

from __future__ import annotations

import math
from dataclasses import dataclass

import bpy

from ..shot import Head
from .drivers import PropertySource, format_custom_property_path


@dataclass(frozen=True)
class Control:
    name: str
    description: str
    soft_min: float
    soft_max: float
    """The slider's upper limit. Values entered numerically can be outside [`soft_min`, `soft_max`]."""
    default: float = 0.0
    subtype: str = "NONE"


def _make_strength_control(name: str, target_description: str) -> Control:
    return Control(name, f"How much of {target_description} plays. At 0 only your own keys are left", 0, 1, 1, "FACTOR")


def _make_angle_control(name: str, description: str, max_degrees: float) -> Control:
    return Control(name, description, -math.radians(max_degrees), math.radians(max_degrees), subtype="ANGLE")


def _make_translation_control(axis: str) -> Control:
    return Control(f"head_{axis}", f"Move the head along the {axis.upper()} axis", -0.1, 0.1, subtype="DISTANCE")


def _make_rotation_controls(joint: str, target_description: str) -> tuple[Control, ...]:
    return (
        _make_angle_control(f"{joint}_turn", f"Turn {target_description} to its own left", 45),
        _make_angle_control(f"{joint}_nod", f"Nod {target_description} down", 30),
        _make_angle_control(f"{joint}_tilt", f"Tilt {target_description} to its own right", 30),
    )


STRENGTH_CONTROLS = (
    _make_strength_control("track_strength", "the whole tracked performance"),
    _make_strength_control("track_head", "the tracked head and neck motion"),
    _make_strength_control("track_jaw", "the tracked jaw"),
    _make_strength_control("track_face", "the tracked lips, lids, cheeks and brows"),
    _make_strength_control("track_gaze", "the tracked gaze"),
)
HEAD_CONTROLS = (*_make_rotation_controls("head", "the head and neck as one"), *map(_make_translation_control, "xyz"))
NECK_CONTROLS = _make_rotation_controls("neck", "the head on its neck")
JAW_CONTROLS = (
    _make_angle_control("jaw_open", "Open the mouth", 25),
    _make_angle_control("jaw_side", "Swing the jaw to its own left", 8),
)
GAZE_CONTROLS = (
    _make_angle_control("gaze_side", "Look to the head's own left", 35),
    _make_angle_control("gaze_down", "Look down", 25),
)
_COMMON_CONTROLS = (*STRENGTH_CONTROLS, *HEAD_CONTROLS, *NECK_CONTROLS, *JAW_CONTROLS, *GAZE_CONTROLS)

# Maps each joint to the strength control of its tracked rotation and the controls added to its X, Y and Z angles.
JOINT_CONTROLS: dict[str, tuple[str, tuple[str | None, ...]]] = {
    "root": ("track_head", ("head_nod", "head_turn", "head_tilt")),
    "neck": ("track_head", ("neck_nod", "neck_turn", "neck_tilt")),
    "jaw": ("track_jaw", ("jaw_open", "jaw_side", None)),
    "left_eye": ("track_gaze", ("gaze_down", "gaze_side", None)),
    "right_eye": ("track_gaze", ("gaze_down", "gaze_side", None)),
}
WHOLE_HEAD_PROPERTY = "whole_head"


def add_controls(rig: bpy.types.Object, head: Head) -> None:
    """Add the control properties for `head` to `rig`. Existing properties keep their values."""
    named_controls = [
        Control(name, f"Add {name.replace('_', ' ')} to the expression", 0 if "blink" in name else -1, 1)
        for name in head.control_names.tolist()
    ]
    # Allow negative values, which subtract from the tracked expression.
    expression_controls = [
        Control(name, "Add to this expression coefficient", min(lower_limit, -upper_limit), upper_limit)
        for name, (lower_limit, upper_limit) in zip(
            head.expression_names.tolist(), head.expression_limits.tolist(), strict=True
        )
    ]
    for control in (*_COMMON_CONTROLS, *named_controls, *expression_controls):
        if control.name not in rig:
            rig[control.name] = float(control.default)
        hard_min, hard_max = (0, 2) if control in STRENGTH_CONTROLS else (-1e4, 1e4)
        rig.id_properties_ui(control.name).update(
            description=control.description,
            default=control.default,
            min=hard_min,
            max=hard_max,
            soft_min=control.soft_min,
            soft_max=control.soft_max,
            subtype=control.subtype,
            step=10 if control.subtype == "ANGLE" else 0.1 if control.subtype == "DISTANCE" else 1,
        )
        rig.property_overridable_library_set(format_custom_property_path(control.name), True)
    if WHOLE_HEAD_PROPERTY not in rig:
        rig[WHOLE_HEAD_PROPERTY] = True
    rig.id_properties_ui(WHOLE_HEAD_PROPERTY).update(
        description="Show the avatar's hair, ears and neck, and not only its face"
    )
    rig.gswap.set_control_names(
        [control.name for control in named_controls], [control.name for control in expression_controls]
    )


def reset_controls(rig: bpy.types.Object) -> None:
    for entry in (*_COMMON_CONTROLS, *rig.gswap.named, *rig.gswap.expressions):
        rig[entry.name] = float(rig.id_properties_ui(entry.name).as_dict()["default"])
    rig.update_tag()


def get_control_source(rig: bpy.types.Object, name: str) -> PropertySource:
    return PropertySource(rig, format_custom_property_path(name))


def get_strength_inputs(rig: bpy.types.Object, strength_name: str) -> dict[str, PropertySource]:
    """Return the driver inputs `S`, the global track strength, and `A`, the strength control `strength_name`."""
    return {"S": get_control_source(rig, "track_strength"), "A": get_control_source(rig, strength_name)}

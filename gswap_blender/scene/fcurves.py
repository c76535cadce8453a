"""F-curves of the tracked performance. They are on a separate object, so the rig's action has only user keyframes."""

from __future__ import annotations

import bpy
import numpy as np
from mathutils import Euler, Quaternion

from ..shot import JOINT_NAMES, HeadTrack, Performance, Shot
from .axes import EULER_ORDER, to_blender_axes
from .drivers import PropertySource, format_custom_property_path

_CONSTANT_INTERPOLATION, _LINEAR_INTERPOLATION = 0, 1
FACE_FOUND_PROPERTY = "face_found"


def compute_euler_angles(performance: Performance) -> np.ndarray:
    """Return the Euler angles of the joints, shape [T, 5, 3], unwrapped to avoid 360-degree discontinuities."""
    angles = np.zeros(performance.pose.shape)
    for joint_index in range(len(JOINT_NAMES)):
        previous_euler = Euler((0, 0, 0), EULER_ORDER)
        for frame_index, rotation in enumerate(performance.pose[:, joint_index].tolist()):
            previous_euler = Quaternion(rotation).to_euler(EULER_ORDER, previous_euler)
            angles[frame_index, joint_index] = previous_euler
    return angles


def get_mean_position(track: HeadTrack) -> np.ndarray:
    """Return the head's mean position in Blender's world space. The position F-curves store offsets from it."""
    return to_blender_axes(track.translation.mean(0, dtype=float))


def get_track_source(track_object: bpy.types.Object, name: str, axis: int | None = None) -> PropertySource:
    """Return the driver source for a joint angle or position component on `axis`, or for an expression coefficient."""
    return PropertySource(track_object, format_custom_property_path(_get_channel_name(name, axis)))


def create_track_action(track_object: bpy.types.Object, shot: Shot) -> None:
    """Assign a new action with the shot's track to `track_object`, and mute its NLA tracks.

    The previous action is kept with a fake user, because it may contain manual corrections.
    """
    track, animation_data = shot.track, track_object.animation_data_create()
    if animation_data.action:
        animation_data.action.use_fake_user = True
        animation_data.action.name += " (replaced)"
    for nla_track in animation_data.nla_tracks:
        nla_track.mute = True
    action = _create_action(track_object.name, track_object, track, shot.head.expression_names.tolist(), JOINT_NAMES)
    _add_position_fcurves(action, track_object, track, track)
    frame_numbers, values = _compute_face_found_keyframes(shot)
    _add_fcurve(action, track_object, FACE_FOUND_PROPERTY, "Position", frame_numbers, values, _CONSTANT_INTERPOLATION)
    track_object.id_properties_ui(FACE_FOUND_PROPERTY).update(
        min=0, max=1, description="1 in the frames that have a track, and 0 in gaps"
    )
    animation_data.action, animation_data.action_slot = action, action.slots[0]


def add_performance_strip(
    track_object: bpy.types.Object, name: str, performance: Performance, shot: Shot, include_head: bool
) -> None:
    """Add `performance` as an NLA strip that overrides the tracked jaw, gaze and expression.

    The strip can be offset, blended or muted. If `include_head` is True, it also overrides the head and neck motion.
    """
    animation_data = track_object.animation_data

    def push_action(action: bpy.types.Action) -> bpy.types.NlaStrip:
        nla_track = animation_data.nla_tracks.new()
        nla_track.name = action.name
        return nla_track.strips.new(action.name, int(action.frame_range[0]), action)

    # The active action overrides all NLA strips, so push it down to a strip first.
    if animation_data.action:
        push_action(animation_data.action)
        animation_data.action = None
    joints = JOINT_NAMES if include_head else JOINT_NAMES[2:]
    action = _create_action(name, track_object, performance, shot.head.expression_names.tolist(), joints)
    if include_head:
        _add_position_fcurves(action, track_object, performance, shot.track)
    push_action(action).extrapolation = "NOTHING"


def _create_action(
    name: str,
    track_object: bpy.types.Object,
    performance: Performance,
    expression_names: list[str],
    joints: tuple[str, ...],
) -> bpy.types.Action:
    action = bpy.data.actions.new(name)
    strip = action.layers.new("Track").strips.new(type="KEYFRAME")
    strip.channelbags.new(action.slots.new("OBJECT", track_object.name))
    angles, frame_numbers = compute_euler_angles(performance), performance.frame_numbers
    for joint in joints:
        group_name = joint.replace("_", " ").title()
        for axis, values in enumerate(angles[:, JOINT_NAMES.index(joint)].T):
            _add_fcurve(action, track_object, _get_channel_name(joint, axis), group_name, frame_numbers, values)
    for expression_name, values in zip(expression_names, performance.expression.T, strict=True):
        _add_fcurve(action, track_object, expression_name, "Expression", frame_numbers, values)
    return action


def _add_position_fcurves(
    action: bpy.types.Action, track_object: bpy.types.Object, performance: Performance, track: HeadTrack
) -> None:
    for axis, values in enumerate((to_blender_axes(performance.translation) - get_mean_position(track)).T):
        _add_fcurve(
            action, track_object, _get_channel_name("position", axis), "Position", performance.frame_numbers, values
        )


def _add_fcurve(
    action: bpy.types.Action,
    track_object: bpy.types.Object,
    name: str,
    group_name: str,
    frame_numbers: np.ndarray,
    values: np.ndarray,
    interpolation: int = _LINEAR_INTERPOLATION,
) -> None:
    track_object[name] = float(values[0])
    channelbag = action.layers[0].strips[0].channelbags[0]
    fcurve = channelbag.fcurves.new(format_custom_property_path(name), group_name=group_name)
    fcurve.keyframe_points.add(len(frame_numbers))
    fcurve.keyframe_points.foreach_set("co", np.stack([frame_numbers, values], 1).astype(np.float32).ravel())
    fcurve.keyframe_points.foreach_set("interpolation", np.full(len(frame_numbers), interpolation, np.int32))
    fcurve.update()


def _get_channel_name(name: str, axis: int | None) -> str:
    return name if axis is None else f"{name}_{'xyz'[axis]}"


def _compute_face_found_keyframes(shot: Shot) -> tuple[np.ndarray, np.ndarray]:
    """Return the frame numbers and values of the `face_found` keyframes: 1 where tracking starts, 0 at each gap."""
    frame_numbers, (first_frame, last_frame) = shot.track.frame_numbers, shot.frame_range
    transition_frames = np.union1d([first_frame], np.setxor1d(frame_numbers, frame_numbers + 1))
    transition_frames = transition_frames[transition_frames <= last_frame]
    return transition_frames, np.isin(transition_frames, frame_numbers).astype(float)

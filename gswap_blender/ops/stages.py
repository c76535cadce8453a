"""Operators that edit the list of source photos and run the core's track, train and swap stages."""

from __future__ import annotations

from pathlib import Path

import bpy
from bpy.props import BoolProperty, CollectionProperty, IntProperty, StringProperty

from .. import prefs
from ..errors import UserError
from ..props import GSWAP_PG_settings, parse_path_or_literal, to_absolute_path, to_optional_path
from ..scene.importer import find_rig_by_directory
from ..shot import read_manifest, read_shot, schema
from ..worker.job import JobPlan
from ..worker.process import Command
from .base import BaseOperator, JobOperator, load_shot, parse_shot_directory, use_scene
from .composite import (
    OutputOptions,
    attach_output_image,
    configure_plate_compositing,
    create_composite_plan,
    format_frame_range,
    get_holdout_options,
)


class GSWAP_OT_add_sources(BaseOperator):
    """Add source photos of the replacement face. One sharp, evenly lit frontal photo is sufficient"""

    bl_idname = "gswap.add_sources"
    bl_label = "Add Photos"

    filepath: StringProperty(subtype="FILE_PATH", options={"HIDDEN", "SKIP_SAVE"})
    directory: StringProperty(subtype="DIR_PATH", options={"HIDDEN", "SKIP_SAVE"})
    files: CollectionProperty(type=bpy.types.OperatorFileListElement, options={"HIDDEN", "SKIP_SAVE"})
    filter_image: BoolProperty(default=True, options={"HIDDEN"})
    filter_folder: BoolProperty(default=True, options={"HIDDEN"})

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        context.window_manager.fileselect_add(self)
        return {"RUNNING_MODAL"}

    def run_operation(self, context: bpy.types.Context) -> None:
        sources = context.scene.gswap.sources
        selected_paths = [to_absolute_path(self.directory) / file.name for file in self.files]
        paths = selected_paths or [to_absolute_path(self.filepath)]
        _check_photos_exist(paths)
        for path in paths:
            if all(to_absolute_path(source.path) != path for source in sources):
                sources.add().path = str(path)


class GSWAP_OT_remove_source(BaseOperator):
    """Remove this photo from the list of source photos"""

    bl_idname = "gswap.remove_source"
    bl_label = "Remove Photo"

    index: IntProperty(min=0, options={"HIDDEN"})

    def run_operation(self, context: bpy.types.Context) -> None:
        context.scene.gswap.sources.remove(self.index)


class GSWAP_OT_find_faces(JobOperator):
    """Detect all faces in the plate and display the number to enter in Performer for each"""

    bl_idname = "gswap.find_faces"
    bl_label = "Find Faces"

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        super().check_preconditions(context)
        _check_plate_selected(context.scene.gswap)

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        settings, contact_sheet_path = context.scene.gswap, Path(bpy.app.tempdir, "gswap-faces.png")
        options = _get_plate_options(settings) | {"out": contact_sheet_path, "overwrite": True}
        yield prefs.build_core_command("Detecting faces", "faces", to_absolute_path(settings.plate), **options)


class GSWAP_OT_track(JobOperator):
    """Track the head and solve the camera in every frame of the plate, and import them into the scene"""

    bl_idname = "gswap.track"
    bl_label = "Track"

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        super().check_preconditions(context)
        _check_plate_selected(context.scene.gswap)

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        return _invoke_with_confirmation(self, context, event, confirmation_step="avatar")

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        settings = context.scene.gswap
        directory = settings.resolve_shot_directory()
        command = prefs.build_core_command(
            "Tracking", "track", to_absolute_path(settings.plate), **_get_tracking_options(settings)
        )
        return run_and_load_shot([command], context.scene.session_uid, directory, settings.tracking_signature)


class GSWAP_OT_train(JobOperator):
    """Train a Gaussian avatar of the performer from the plate"""

    bl_idname = "gswap.train"
    bl_label = "Train"

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        super().check_preconditions(context)
        _check_step_completed(context.scene.gswap, "track", "Track the plate first")

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        settings = context.scene.gswap
        directory = to_absolute_path(settings.directory)
        return run_and_load_shot([_build_train_command(settings, directory)], context.scene.session_uid, directory)


class GSWAP_OT_swap(JobOperator):
    """Transfer the identity in the source photos to the avatar"""

    bl_idname = "gswap.swap"
    bl_label = "Swap"

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        super().check_preconditions(context)
        _check_step_completed(context.scene.gswap, "avatar", "Train the avatar first")
        _check_sources_and_consent(context.scene.gswap)

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        settings = context.scene.gswap
        directory = to_absolute_path(settings.directory)
        return run_and_load_shot([_build_identity_command(settings, directory)], context.scene.session_uid, directory)


class GSWAP_OT_run_all(JobOperator):
    """Track, train, swap, configure the compositor and render the final frames. Completed stages are skipped"""

    bl_idname = "gswap.run_all"
    bl_label = "Replace Face"

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        super().check_preconditions(context)
        _check_plate_selected(context.scene.gswap)
        _check_sources_and_consent(context.scene.gswap)

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        settings = context.scene.gswap
        is_unchanged = settings.tracking_signature in (settings.tracked_with, settings.started_with)
        return _invoke_with_confirmation(self, context, event, confirmation_step=None if is_unchanged else "track")

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        settings = context.scene.gswap
        directory = settings.resolve_shot_directory()
        plate_path = to_absolute_path(settings.plate)
        scene_id = context.scene.session_uid
        output_options = OutputOptions.for_frame_range(settings, directory, plate_path)
        # `gswap swap` validates all inputs before processing starts, but composites without the rig's keyframes.
        needs_keyframes = _is_tracked(settings) or find_rig_by_directory(context.scene, directory) is not None
        if _is_tracked(settings):
            commands = [_build_train_command(settings, directory), _build_identity_command(settings, directory)]
        else:
            options = _get_tracking_options(settings) | _get_source_options(settings) | vars(output_options)
            settings.started_with = settings.tracking_signature
            commands = [prefs.build_core_command("Replacing the face", "swap", plate_path, **options)]
        yield from run_and_load_shot(commands, scene_id, directory, settings.tracking_signature)
        with use_scene(scene_id, directory) as context:
            rig, frame_range = find_rig_by_directory(context.scene, directory), read_shot(directory).frame_range
            assert rig
            configure_plate_compositing(context, rig)
            if not needs_keyframes:
                attach_output_image(context, rig, output_options.out, frame_range)
                return
            composite_plan = create_composite_plan(context, rig, output_options, frame_range)
        yield from composite_plan


class GSWAP_OT_reuse(JobOperator):
    """Apply a completed shot's avatar to this plate of the same performer, with only tracking and relighting"""

    bl_idname = "gswap.reuse"
    bl_label = "Reuse Avatar"

    filepath: StringProperty(description="The completed shot", subtype="FILE_PATH", options={"HIDDEN", "SKIP_SAVE"})
    filter_glob: StringProperty(default=schema.MANIFEST_FILE, options={"HIDDEN"})

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        super().check_preconditions(context)
        _check_plate_selected(context.scene.gswap)

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        return self.open_file_browser(context)

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        settings, source_shot_directory = context.scene.gswap, parse_shot_directory(self.filepath)
        if "swapped" not in (manifest := read_manifest(source_shot_directory)).steps:
            raise UserError(f"{source_shot_directory}: its face has not been swapped yet")
        directory = settings.resolve_shot_directory()
        plate_path = to_absolute_path(settings.plate)
        scene_id = context.scene.session_uid
        if directory == source_shot_directory:
            raise UserError("Choose the new shot's Plate first, and then select the completed shot")
        output_options = OutputOptions.for_frame_range(settings, directory, plate_path)
        target_manifest = settings.try_read_manifest()
        options = _get_tracking_options(settings) | vars(output_options) | {"consent": settings.consent.strip() or None}
        # The head model and preset come from the source shot. `overwrite` must not replace a trained avatar.
        options |= {"head": None, "preset": None}
        if target_manifest and "avatar" in target_manifest.steps:
            options["overwrite"] = False
        settings.preset = manifest.preset
        command = prefs.build_core_command("Reusing the avatar", "reuse", source_shot_directory, plate_path, **options)
        yield from run_and_load_shot([command], scene_id, directory, settings.tracking_signature)
        with use_scene(scene_id, directory) as context:
            rig = find_rig_by_directory(context.scene, directory)
            assert rig
            configure_plate_compositing(context, rig)
            attach_output_image(context, rig, output_options.out, read_shot(directory).frame_range)


def run_and_load_shot(commands: list[Command], scene_id: int, directory: Path, tracking_signature: str = "") -> JobPlan:
    """Yield `commands`, then import the shot in `directory` into the scene with `scene_id`.

    If the commands track the shot, pass `tracking_signature`, which is then stored in `tracked_with`.
    """
    yield from commands
    with use_scene(scene_id, directory) as context:
        messages = load_shot(context, directory)
        context.scene.gswap.tracked_with = tracking_signature or context.scene.gswap.tracked_with
    yield from messages


def _invoke_with_confirmation(
    operator: JobOperator, context: bpy.types.Context, event: bpy.types.Event, confirmation_step: str | None
) -> set[str]:
    """Execute `operator` in the background, after a confirmation dialog if `confirmation_step` is completed."""
    operator.wait = False
    manifest = context.scene.gswap.try_read_manifest()
    if not manifest or confirmation_step not in manifest.steps:
        return operator.execute(context)
    message = "If the settings changed, tracking replaces this shot's track and avatar."
    return context.window_manager.invoke_confirm(operator, event, message=message, confirm_text="Track Again")


def _get_tracking_options(settings: GSWAP_PG_settings) -> dict[str, object]:
    directory, manifest = to_absolute_path(settings.directory), settings.try_read_manifest()
    if manifest and manifest.plate and manifest.plate.path.exists() and not settings.has_same_plate(manifest):
        raise UserError(
            f"{directory}: contains a shot of another plate, {manifest.plate.path.name}. Choose another directory"
        )
    face = parse_path_or_literal(settings.face)
    return {
        "shot": directory,
        "preset": settings.preset,
        "face": face.replace(",", " ").split() if isinstance(face, str) else face,
        "head": to_optional_path(settings.head_file),
        **_get_plate_options(settings),
        **get_holdout_options(settings),
    }


def _get_plate_options(settings: GSWAP_PG_settings) -> dict[str, object]:
    return {
        "frames": settings.frame_range and format_frame_range(settings.frame_range),
        "colorspace": settings.colorspace or None,
    }


def _get_source_options(settings: GSWAP_PG_settings) -> dict[str, object]:
    photo_paths = [to_absolute_path(source.path) for source in settings.sources]
    _check_photos_exist(photo_paths)
    # Round the float32 properties so that they equal command-line values and do not invalidate cached steps.
    identity_weights = {name: round(getattr(settings, name), 3) for name in ("strength", "skin_tone")}
    return {"source": photo_paths, "consent": settings.consent, "preset": settings.preset, **identity_weights}


def _build_train_command(settings: GSWAP_PG_settings, directory: Path) -> Command:
    return prefs.build_core_command("Training", "train", directory, preset=settings.preset)


def _build_identity_command(settings: GSWAP_PG_settings, directory: Path) -> Command:
    return prefs.build_core_command("Swapping", "identity", directory, **_get_source_options(settings))


def _is_tracked(settings: GSWAP_PG_settings) -> bool:
    manifest = settings.try_read_manifest()
    return manifest is not None and "track" in manifest.steps and settings.tracked_with == settings.tracking_signature


def _check_plate_selected(settings: GSWAP_PG_settings) -> None:
    if not settings.plate:
        raise UserError("Choose a plate first")


def _check_sources_and_consent(settings: GSWAP_PG_settings) -> None:
    if not settings.sources:
        raise UserError("Add a photo of the new face first")
    if not settings.consent.strip():
        raise UserError("Fill in Consent first: both people must have agreed to the swap")


def _check_photos_exist(paths: list[Path]) -> None:
    for path in paths:
        if not path.is_file():
            raise UserError(f"{path}: photo not found")


def _check_step_completed(settings: GSWAP_PG_settings, step: str, error_message: str) -> None:
    manifest = settings.try_read_manifest()
    if not manifest or step not in manifest.steps:
        raise UserError(error_message)


classes = (
    GSWAP_OT_add_sources,
    GSWAP_OT_remove_source,
    GSWAP_OT_find_faces,
    GSWAP_OT_track,
    GSWAP_OT_train,
    GSWAP_OT_swap,
    GSWAP_OT_run_all,
    GSWAP_OT_reuse,
)

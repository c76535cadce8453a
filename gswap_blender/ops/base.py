"""Operator base classes and helpers: one-line error reports, and blocking or background job execution."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import bpy
from bpy.props import BoolProperty

from .. import job_runner, prefs
from ..errors import UserError
from ..props import get_active_rig, to_absolute_path
from ..scene.importer import find_rig_by_directory, import_shot, list_rigs
from ..scene.setup import enable_material_preview
from ..shot import read_shot
from ..worker.job import Job, JobPlan


class BaseOperator(bpy.types.Operator):
    bl_options: ClassVar = {"UNDO"}

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        """Raise `UserError` if a precondition is unmet. `poll` then disables the button and reports the message."""

    def run_operation(self, context: bpy.types.Context) -> None:
        raise NotImplementedError

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        try:
            cls.check_preconditions(context)
        except UserError as error:
            cls.poll_message_set(str(error))
            return False
        return True

    def execute(self, context: bpy.types.Context) -> set[str]:
        try:
            self.run_operation(context)
        except UserError as error:
            self.report({"ERROR"}, str(error))
            return {"CANCELLED"}
        return {"FINISHED"}


class RigOperator(BaseOperator):
    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        require_active_rig(context)


class JobOperator(BaseOperator):
    wait: BoolProperty(default=True, description="Block until the job finishes", options={"HIDDEN", "SKIP_SAVE"})

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        """Return the job's plan.

        The plan outlives the operator instance and undo steps, so it must keep only plain values, not references to
        Blender data, across a `yield`.
        """
        raise NotImplementedError

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        check_no_job_running()
        prefs.find_interpreter()

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        self.wait = False
        return self.execute(context)

    def open_file_browser(self, context: bpy.types.Context) -> set[str]:
        """Open the file browser from `invoke`, and configure the job to run in the background."""
        self.wait = False
        context.window_manager.fileselect_add(self)
        return {"RUNNING_MODAL"}

    def run_operation(self, context: bpy.types.Context) -> None:
        job_runner.cancel_job()
        job = Job(self.bl_label, self.create_plan(context))
        job.poll_status()
        if self.wait or bpy.app.background:
            job.wait_until_finished()
            for message in job.messages:
                self.report({"INFO"}, message)
        elif not job.error:
            job_runner.start_job(job)
        if job.error:
            raise UserError(job.error)


def check_no_job_running() -> None:
    if job_runner.is_job_running():
        raise UserError("Another job is running")


def require_active_rig(context: bpy.types.Context) -> bpy.types.Object:
    """Return the active rig, or raise `UserError` if the scene has none."""
    if not (rig := get_active_rig(context)):
        raise UserError("Track a plate or import a shot first")
    return rig


def find_rig_by_id(scene: bpy.types.Scene, rig_id: int) -> bpy.types.Object | None:
    """Return the rig whose `session_uid` is `rig_id`, or None. The ID is stable across undo and renaming."""
    return next((rig for rig in list_rigs(scene) if rig.session_uid == rig_id), None)


@contextmanager
def use_scene(scene_id: int, directory: Path) -> Iterator[bpy.types.Context]:
    """Override the context with the scene whose `session_uid` is `scene_id`.

    The active scene may have changed since the job started. Raises `UserError`, naming `directory`, if the scene no
    longer exists.
    """
    scene = next((scene for scene in bpy.data.scenes if scene.session_uid == scene_id), None)
    if scene is None:
        raise UserError(f"The result is in {directory}, but its scene was closed. Import the shot to continue")
    view_layer = bpy.context.view_layer if bpy.context.scene == scene else scene.view_layers[0]
    with bpy.context.temp_override(scene=scene, view_layer=view_layer):
        yield bpy.context
        if job_runner.is_job_running():
            bpy.ops.ed.undo_push(message="GaussianSwap")


def parse_shot_directory(selected_path: str) -> Path:
    """Return the shot directory for `selected_path`, which is the directory itself or any file in it."""
    if not selected_path:
        raise UserError("Choose a shot directory")
    path = to_absolute_path(selected_path)
    return path.parent if path.is_file() else path


def load_shot(context: bpy.types.Context, directory: Path, as_copy: bool = False) -> list[str]:
    """Import the shot in `directory`, or update its existing rig unless `as_copy`, and return user-facing messages."""
    shot = read_shot(directory)
    messages = import_shot(context, shot, None if as_copy else find_rig_by_directory(context.scene, directory))
    if shot.avatar:
        enable_material_preview(context)
    return messages

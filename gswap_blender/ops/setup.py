"""Operators that install the core, run its diagnostics and cancel jobs."""

from __future__ import annotations

from typing import ClassVar

import bpy

from .. import job_runner, prefs
from ..errors import UserError
from ..worker.job import JobPlan
from .base import BaseOperator, JobOperator, check_no_job_running


class GSWAP_OT_install_core(JobOperator):
    """Download Python and the packages required for tracking and training: 2 GB, or more for a GPU build"""

    bl_idname = "gswap.install_core"
    bl_label = "Install Core"
    bl_options: ClassVar = set()

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        check_no_job_running()
        if not bpy.app.online_access:
            raise UserError("Installation requires Allow Online Access, under Preferences > System > Network")

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        yield prefs.build_install_command()
        yield "The core is installed."


class GSWAP_OT_check_core(JobOperator):
    """Run the core's diagnostics, and list the compute device and the networks that it will use"""

    bl_idname = "gswap.check_core"
    bl_label = "Check Core"
    bl_options: ClassVar = set()

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        yield prefs.build_core_command("Checking the core", "doctor")


class GSWAP_OT_cancel(BaseOperator):
    """Cancel the running job, or dismiss its result. Completed stages are preserved"""

    bl_idname = "gswap.cancel"
    bl_label = "Cancel"
    bl_options: ClassVar = set()

    def run_operation(self, context: bpy.types.Context) -> None:
        job_runner.cancel_job()


classes = (GSWAP_OT_install_core, GSWAP_OT_check_core, GSWAP_OT_cancel)

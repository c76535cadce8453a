"""Add-on preferences, and the subprocess commands that are built from them."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import bpy
from bpy.props import EnumProperty, StringProperty

from .errors import UserError
from .ui.widgets import draw_job, draw_paragraph
from .worker import install
from .worker.process import Command

_PACKAGE_DIRECTORY = Path(__file__).parent
_PYPROJECT_PATH = _PACKAGE_DIRECTORY / "core" / "pyproject.toml"


class GSWAP_AP_preferences(bpy.types.AddonPreferences):
    bl_idname = __package__

    python: StringProperty(
        name="Own Python",
        description="An interpreter, or its virtual environment, that has GaussianSwap's packages",
        subtype="FILE_PATH",
    )
    models: StringProperty(
        name="Own Networks",
        description="A directory with arcface.onnx, facenet.pt and rvm.onnx, used instead of downloads",
        subtype="DIR_PATH",
    )
    speech_model: StringProperty(
        name="Own Speech Model",
        description="An audio-to-ARKit network (.onnx) for Speak Sound, used instead of wav2vec2",
        subtype="FILE_PATH",
    )
    torch: EnumProperty(
        name="PyTorch",
        description="Which build of PyTorch to install",
        items=(
            ("auto", "For This Machine", "The build for the installed GPU and driver"),
            ("cpu", "Processor Only", "The smallest download"),
            ("index", "From the Package Index", "For machines that reach only a package index mirror"),
        ),
    )

    def draw(self, context: bpy.types.Context) -> None:
        layout = self.layout
        layout.use_property_split = True
        try:
            draw_paragraph(layout, context, f"The core runs in {find_interpreter()}", "CHECKMARK")
        except UserError as error:
            draw_paragraph(layout, context, str(error), "INFO")
        layout.prop(self, "torch")
        row = layout.row()
        row.scale_y = 1.4
        row.operator("gswap.install_core", icon="IMPORT")
        row.operator("gswap.check_core", icon="VIEWZOOM")
        if not bpy.app.online_access:
            draw_paragraph(
                layout,
                context,
                "Installation requires Allow Online Access, under System > Network.",
                "INTERNET_OFFLINE",
            )
        draw_job(layout, context)
        layout.separator(type="LINE")
        layout.prop(self, "python", placeholder="Optional: instead of installing")
        layout.prop(self, "models", placeholder="Optional: instead of downloading")
        layout.prop(self, "speech_model", placeholder="Optional: instead of wav2vec2")


def get_preferences() -> GSWAP_AP_preferences:
    return bpy.context.preferences.addons[__package__].preferences


def find_interpreter() -> Path:
    """Return the path of the core's Python interpreter.

    The order of precedence is the `python` preference, `GSWAP_PYTHON`, then the installed environment. Raises
    `UserError` if the configured path has no interpreter, or if the installation is missing or out of date.
    """
    if configured_path := get_preferences().python or os.environ.get("GSWAP_PYTHON"):
        # Do not resolve symlinks: a virtual environment's interpreter is a symlink to the base interpreter.
        path = Path(configured_path).expanduser().absolute()
        for candidate_path in (path, path / "bin/python", path / "Scripts/python.exe", path / "python.exe"):
            if candidate_path.is_file():
                return candidate_path
        raise UserError(f"{path}: no Python interpreter found. See GaussianSwap's preferences")
    if not install.is_up_to_date(_get_user_directory(), _PYPROJECT_PATH):
        raise UserError("The core is not installed yet. Press Install Core in GaussianSwap's preferences")
    return install.get_interpreter_path(_get_user_directory())


def build_core_command(title: str, *arguments: str | Path, **options: object) -> Command:
    """Build a `gswap` command from positional `arguments` and keyword `options`.

    An option that is None or False is omitted, True becomes a flag, and a list becomes a flag with several values.
    """
    command_arguments = [str(argument) for argument in arguments]
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            command_arguments.append(flag)
        elif isinstance(value, list):
            command_arguments += [flag, *map(str, value)]
        elif value is not None and value is not False:
            # With `--flag=value`, a value that starts with a dash is not parsed as an option.
            command_arguments.append(f"{flag}={value}")
    environment = _build_environment()
    if not bpy.app.online_access:
        environment["GSWAP_OFFLINE"] = "1"
    if get_preferences().models:
        environment["GSWAP_MODELS"] = get_preferences().models
    launcher_path = str(_PACKAGE_DIRECTORY / "worker" / "launch.py")
    return Command(
        title, [str(find_interpreter()), "-P", launcher_path, *command_arguments, "--supervised"], environment
    )


def build_install_command() -> Command:
    """Build the command that installs the core's environment, using Blender's interpreter."""
    torch_backend = "" if get_preferences().torch == "index" else get_preferences().torch
    arguments = [
        sys.executable,
        "-I",
        install.__file__,
        str(_get_user_directory(create=True)),
        str(_PYPROJECT_PATH),
        torch_backend,
    ]
    return Command("Installing the core", arguments, _build_environment())


def _get_user_directory(create: bool = False) -> Path:
    return Path(bpy.utils.extension_path_user(__package__, create=create))


def _build_environment() -> dict[str, str]:
    """Return the subprocess environment, without PYTHONHOME and PYTHONPATH.

    Those variables refer to Blender's Python, whose version differs from the core's.
    """
    inherited_variables = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONHOME", "PYTHONPATH")
    }
    return inherited_variables | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}


classes = (GSWAP_AP_preferences,)

"""Tests for the extension's zip archive, its registration and unregistration, and its panels."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import bpy
import pytest
from harness import ADDON_MODULE, REPOSITORY_ROOT, import_addon_module, import_shot


def test_extension_zip_passes_blender_validation(extension_zip):
    validator_path = Path(sys.modules["bl_pkg"].__file__).parent / "cli" / "blender_ext.py"
    subprocess.run([sys.executable, validator_path, "validate", extension_zip], check=True)
    with zipfile.ZipFile(extension_zip) as archive:
        manifest, project = (
            tomllib.loads(archive.read(name).decode()) for name in ("blender_manifest.toml", "core/pyproject.toml")
        )
    assert manifest["version"] == project["project"]["version"]


def test_extension_imports_copy_of_core_schema_without_importing_core():
    schema_path = Path(import_addon_module("shot").schema.__file__)
    assert schema_path.read_bytes() == (REPOSITORY_ROOT / "gswap_core/shot/schema.py").read_bytes()
    assert not {"gswap_core", "torch"} & sys.modules.keys()


def test_launcher_uses_bundled_core_when_core_is_not_installed():
    query_script = "import os, site; print(os.pathsep.join(site.getsitepackages()))"
    site_packages = subprocess.run(
        [os.environ["GSWAP_PYTHON"], "-c", query_script], capture_output=True, text=True
    ).stdout.strip()
    launcher_path = Path(import_addon_module("worker").__file__).with_name("launch.py")
    # `-S` disables the `site` module, so an editable install of the repository is not importable.
    command = [os.environ["GSWAP_PYTHON"], "-S", "-P", "-v", launcher_path, "--version"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": site_packages})
    assert result.stdout.startswith("GaussianSwap") and str(REPOSITORY_ROOT / "gswap_core") not in result.stderr


def list_registered_items():
    base_classes = (
        bpy.types.Operator,
        bpy.types.Panel,
        bpy.types.UIList,
        bpy.types.PropertyGroup,
        bpy.types.FileHandler,
    )
    classes, registered_items = [*base_classes, bpy.types.USDHook, bpy.types.AddonPreferences], []
    for cls in classes:
        classes += cls.__subclasses__()
        registered_items += [cls] if cls.__module__.startswith(ADDON_MODULE) and cls.is_registered else []
    handler_lists = [
        handlers for handlers in map(bpy.app.handlers.__getattribute__, dir(bpy.app.handlers)) if type(handlers) is list
    ]
    functions = [
        *(handler for handlers in handler_lists for handler in handlers),
        *bpy.types.TOPBAR_MT_file_import._dyn_ui_initialize(),
        *bpy.types.TOPBAR_MT_file_export._dyn_ui_initialize(),
    ]
    registered_items += [function for function in functions if function.__module__.startswith(ADDON_MODULE)]
    return registered_items + [id_type for id_type in (bpy.types.Scene, bpy.types.Object) if hasattr(id_type, "gswap")]


def test_disabling_addon_releases_all_registrations_and_resources(shots_directory):
    rig = import_shot(shots_directory / "trained")
    job_runner = import_addon_module("job_runner")
    initial_item_count = len(list_registered_items())
    import_addon_module("ui.widgets").load_thumbnail(shots_directory / "plate" / "frame.1001.png")
    job = import_addon_module("worker.job").Job("Test", (message for message in ["never reached"]))
    job_runner.start_job(job)
    bpy.ops.preferences.addon_disable(module=ADDON_MODULE)
    try:
        assert initial_item_count > 25 and list_registered_items() == []
        assert not job.is_running and not bpy.app.timers.is_registered(job_runner._poll_current_job)
        assert not bpy.utils.previews._uuid_open
    finally:
        bpy.ops.preferences.addon_enable(module=ADDON_MODULE)
    assert len(list_registered_items()) == initial_item_count and import_shot(shots_directory / "trained") == rig


class MockLayout:
    """A mock UILayout that records strings and validates each call against Blender's RNA signatures.

    The bpy module has no window, so a real layout is unavailable.
    """

    def __init__(self, drawn_strings):
        self.drawn_strings = drawn_strings

    def __getattr__(self, name):
        parameters = bpy.types.UILayout.bl_rna.functions[name].parameters if name != "panel" else None

        def record_call(*arguments, **options):
            if name == "panel":
                return self, self
            assert options.keys() <= set(parameters.keys())
            assert "icon" not in options or options["icon"] in parameters["icon"].enum_items
            if name in ("prop", "prop_decorator"):
                arguments[0].path_resolve(arguments[1])
            if name == "operator":
                group, operator = arguments[0].split(".")
                getattr(getattr(bpy.ops, group), operator).get_rna_type()
            self.drawn_strings += [
                argument for argument in (*arguments, options.get("text")) if isinstance(argument, str)
            ]
            return MockLayout(self.drawn_strings)

        return record_call


@pytest.mark.parametrize("has_shot", [False, True])
def test_panels_draw_expected_items_with_valid_layout_calls(shots_directory, has_shot):
    drawn_strings, job_runner = [], import_addon_module("job_runner")
    if has_shot:
        import_shot(shots_directory / "flame")
        bpy.context.scene.timeline_markers.new("Missed 4")
        bpy.ops.gswap.add_sources(filepath=str(shots_directory / "plate" / "frame.1001.png"))
        job_runner.start_job(import_addon_module("worker.job").Job("Training", (message for message in [])))
        job_runner.current_job.seconds_left = 300
        job_runner.current_job.preview = shots_directory / "plate" / "frame.1002.png"
    panel_stub = type("PanelStub", (), {"layout": MockLayout(drawn_strings)})()
    try:
        for panel in (*import_addon_module("ui.stages").classes, import_addon_module("ui.animate").GSWAP_PT_animate):
            panel.draw(panel_stub, bpy.context)
    finally:
        job_runner.cancel_job()
    expected_strings = ['["jaw_open"]', '["smile"]', "frame.1001.png", "5 min left in this step", "gswap.cancel"]
    assert has_shot == ("Missed 4" in " ".join(drawn_strings))
    assert set(expected_strings if has_shot else ["Choose a plate first"]) <= set(drawn_strings)

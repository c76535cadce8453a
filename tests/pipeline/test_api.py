"""Tests of the top-level API, and of the option definitions that it shares with the command line."""

import ast
import subprocess
import sys
from pathlib import Path
from string import Formatter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gswap_core
from gswap_core import UserError, open_shot, progress
from gswap_core.cli.spelling import COMMAND_NAMES, format_for_cli
from gswap_core.messages import format_message
from gswap_core.options import get_parameters

COMMAND_FUNCTIONS = {name: getattr(gswap_core, name) for name in COMMAND_NAMES}


class TaskRecorder(progress.Listener):
    def __init__(self):
        self.task_names = set()

    def progress(self, task, done, total):
        self.task_names.add(task)


@pytest.fixture
def run_swap(shot_copy):
    def call_swap_face(**overrides):
        options = {
            "sources": [str(shot_copy.photo)],
            "consent": shot_copy.consent,
            "output": str(shot_copy.root / "take" / "####.png"),
            "preset": "smoke",
        }
        return gswap_core.swap_face(str(shot_copy.plate), **options | overrides)

    return call_swap_face


def iterate_library_nodes():
    for path in Path(gswap_core.__file__).parent.rglob("*.py"):
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_bytes())))


def test_importing_api_does_not_import_large_dependencies():
    code = f"""
import sys
from gswap_core import UserError, {", ".join(COMMAND_NAMES)}
sys.exit(" ".join({{"torch", "numba", "av", "tyro"}} & set(sys.modules)) or None)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_api_exports_one_function_per_command():
    assert set(gswap_core.__all__) == {*COMMAND_NAMES, "open_shot", "UserError"} <= set(dir(gswap_core))
    assert all(getattr(gswap_core, name).__name__ == name for name in gswap_core.__all__)
    assert not hasattr(gswap_core, "swap")


def test_options_are_keyword_only(shot_copy):
    with pytest.raises(TypeError, match="positional"):
        gswap_core.composite_shot(shot_copy.directory, "comp.mov")
    assert "skin_tone: The skin tone" in gswap_core.swap_face.__doc__


def test_equivalent_argument_types_reuse_trained_shot(shot_copy, run_swap, read_images):
    with progress.listening(recorder := TaskRecorder()):
        result = run_swap(sources=shot_copy.photo, frames=(0, 7), strength=1, skin_tone=0, device="cpu")
    assert recorder.task_names == {"Compositing"}
    assert (len(result.files), result.status) == (8, 0)
    assert np.array_equal(read_images(result.files[0]), read_images(shot_copy.output_pattern))


def test_step_functions_match_whole_swap(shot_copy, read_images):
    shot, output = str(shot_copy.root / "steps.shot"), shot_copy.root / "steps" / "####.png"
    gswap_core.track_shot(shot_copy.plate, shot=shot, preset="smoke")
    gswap_core.train_avatar(shot, device="cpu")
    gswap_core.transfer_identity(shot, sources=str(shot_copy.photo), consent="release 8")
    gswap_core.composite_shot(shot, output=output)
    assert np.array_equal(read_images(output), read_images(shot_copy.output_pattern))
    with open_shot(shot) as opened_shot:
        assert (opened_shot.manifest.preset, opened_shot.manifest.consent) == ("smoke", "release 8")


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"preset": "best"}, "`preset` is 'best'; expected 'draft'"),
        ({"skin_tone": 2}, "`skin_tone` is 2.0; expected a value from 0 to 1"),
        ({"train_steps": "5"}, "`train_steps` is '5'; expected a valid integer"),
        ({"overwrite": "no"}, "`overwrite` is 'no'"),
        ({"sources": []}, "`sources` takes 1 to 32 photos"),
        ({"consent": " "}, "`consent` is empty"),
        ({"output": None}, "`output` is None"),
        ({"frames": "1..4"}, "`frames` is '1..4'"),
        ({"face": ["a.jpg", "b.jpg"]}, "`face` takes face numbers or one photo"),
    ],
)
def test_invalid_argument_error_names_parameter(shot_copy, run_swap, overrides, expected_message):
    with pytest.raises(UserError, match=expected_message):
        run_swap(**overrides)
    assert not (shot_copy.root / "take").exists()


def test_invalid_animation_type_is_rejected(shot_copy):
    with pytest.raises(UserError, match="`animation` is a dict"):
        gswap_core.composite_shot(shot_copy.directory, output=shot_copy.root / "comp.mov", animation={})


def test_unavailable_cuda_device_is_rejected(run_swap, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="`device` is cuda, but no NVIDIA GPU is usable"):
        run_swap(device="cuda")


def test_error_is_spelled_for_each_interface(shot_copy, run_gswap):
    output = shot_copy.root / "--shot `head` {plate}.mov"
    output.write_bytes(b"unrelated")
    prefix = f"{output}: exists, and this shot did not write it; pass "
    with pytest.raises(UserError) as error_info:
        gswap_core.composite_shot(shot_copy.directory, output=output)
    assert str(error_info.value) == prefix + "`overwrite` to replace it"
    event = run_gswap("composite", shot_copy.directory, "--out", output, check=False).events[-1]
    assert event["text"] == prefix + "--overwrite to replace it"
    assert event["parts"][-2] == {"kind": "parameter", "name": "overwrite", "text": "--overwrite"}


@given(st.text("{}`-()!:abc\\ \0"))
def test_message_values_are_never_interpreted(text):
    message = format_message("{}: {}", text, format_message("set {sources} or run {track_shot()}{}", text))
    assert message == f"{text}: set `sources` or run `track_shot`{text}"
    assert format_for_cli(message) == f"{text}: set --source or run `gswap track`{text}"


def test_message_templates_reference_existing_names():
    valid_names = {name for function in COMMAND_FUNCTIONS.values() for name in get_parameters(function)}
    valid_names |= {f"{name}()" for name in COMMAND_NAMES}
    templates = []
    for _, node in iterate_library_nodes():
        match node:
            case ast.Call(func=ast.Name(id="format_message" | "Option"), args=[ast.Constant(value=template), *_]):
                templates.append(template)
            case ast.Assign(targets=[ast.Name(id="template")], value=ast.Constant(value=template)):
                templates.append(template)
    referenced_names = {name for template in templates for _, name, _, _ in Formatter().parse(template) if name}
    assert "overwrite" in referenced_names
    assert referenced_names <= valid_names


def test_library_messages_contain_no_command_line_flags():
    for path, node in iterate_library_nodes():
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("UserError", "_message")):
            assert " --" not in ast.unparse(node).replace("'--", " --"), f"{path}:{node.lineno}"

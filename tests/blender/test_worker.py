"""Tests for job progress, cancellation, subprocess cleanup and installation of the core."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import bpy
import pytest
from harness import import_addon_module

posix_only = pytest.mark.skipif(os.name != "posix", reason="uses signals and shell scripts")


def make_script_job(*scripts):
    def generate_commands():
        for script in scripts:
            yield import_addon_module("worker.process").Command(
                "Working", [sys.executable, "-u", "-c", script], os.environ
            )

    return import_addon_module("worker.job").Job("Test", generate_commands())


def wait_until(condition, action=lambda: None):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        action()
        time.sleep(0.02)


def is_process_alive(pid):
    """Return whether `pid` exists and is not a zombie. In a container, an exited orphan may never be reaped."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


EVENT_SCRIPT = """
import json, os, sys
print("third-party output" * 20000)
print(json.dumps({"event": "note", "text": str(os.getpid())}))
print(json.dumps({"event": "preview", "path": "preview.png"}))
print(json.dumps({"event": "progress", "task": "Training é", "done": 1, "total": 4, "seconds_left": 9.0}))
sys.stdin.read()
"""


@posix_only
def test_job_reports_progress_without_blocking_and_supports_cancellation(tmp_path):
    job = make_script_job(EVENT_SCRIPT, f"open({str(tmp_path / 'second')!r}, 'w')")
    wait_until(lambda: job.progress_fraction, job.poll_status)
    assert (job.task, job.progress_fraction, job.seconds_left, job.preview) == (
        "Training é",
        0.25,
        9,
        Path("preview.png"),
    )
    assert is_process_alive(job.messages[0])
    import_addon_module("job_runner").start_job(job)
    assert not bpy.ops.gswap.check_core.poll()
    bpy.ops.gswap.cancel()
    job.poll_status()
    assert not is_process_alive(job.messages[0]) and not job.error and not list(tmp_path.iterdir())
    assert bpy.ops.gswap.check_core.poll()


@pytest.mark.parametrize(
    ("script", "expected_error"),
    [
        ("raise ValueError('invalid')", "Working failed: ValueError: invalid"),
        ("""print('{"event": "error", "text": "a --head.mov: missing"}'); exit(1)""", "a --head.mov: missing"),
        ("""print('{"event": "done"}'); exit(3)""", ""),
    ],
    ids=["exception", "error_event", "nonzero_exit_after_done"],
)
def test_job_error_matches_command_result(script, expected_error):
    job = make_script_job(script)
    job.wait_until_finished()
    assert job.error == expected_error


def test_job_replaces_only_references_with_ui_labels():
    parts = [
        "take --overwrite.mov: set ",
        {"kind": "parameter", "name": "camera_id", "text": "--camera-id"},
        " or ",
        {"kind": "parameter", "name": "driver_rate", "text": "--driver-rate"},
        "; see ",
        {"kind": "command", "name": "list_faces", "text": "`gswap faces`"},
        " or ",
        {"kind": "command", "name": "list_models", "text": "`gswap models`"},
    ]
    lines = [json.dumps({"event": event, "text": "unused", "parts": parts}) for event in ("note", "note", "error")]
    job = make_script_job(f"print(*{lines!r}, sep='\\n')")
    job.wait_until_finished()
    expected_text = "take --overwrite.mov: set Camera ID or --driver-rate; see Find Faces or `gswap models`"
    assert job.messages == [expected_text] and job.error == expected_text


BLENDER_SCRIPT = """
import sys, time, harness
harness.install_extension()
command = harness.import_addon_module("prefs").build_core_command("Demo", "demo", out=sys.argv[1])
job = harness.import_addon_module("worker.job").Job("Test", iter([command]))
while job.task == "Starting":
    job.poll_status()
    assert job.is_running, job.error
    time.sleep(0.05)
print("worker", job._process._child.pid, flush=True)
time.sleep(600)
"""


@posix_only
@pytest.mark.core
def test_core_process_exits_when_blender_is_killed(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", BLENDER_SCRIPT, tmp_path / "demo"], stdout=subprocess.PIPE, env=environment
    ) as blender_process:
        worker_pid = next(line for line in blender_process.stdout if line.startswith(b"worker")).split()[1].decode()
        assert is_process_alive(worker_pid)
        blender_process.send_signal(signal.SIGKILL)
    wait_until(lambda: not is_process_alive(worker_pid))
    assert not list(tmp_path.glob("demo/**/swapped.npz"))


def test_disabled_online_access_blocks_install_and_sets_core_offline(monkeypatch):
    monkeypatch.delenv("GSWAP_PYTHON")
    assert not bpy.app.online_access
    with pytest.raises(RuntimeError, match="Allow Online Access"):
        bpy.ops.gswap.install_core()
    with pytest.raises(RuntimeError, match="not installed"):
        bpy.ops.gswap.check_core()
    monkeypatch.setenv("GSWAP_PYTHON", sys.executable)
    assert import_addon_module("prefs").build_core_command("Test", "models").environment["GSWAP_OFFLINE"] == "1"


FAKE_UV_SCRIPT = """#!/bin/sh
echo "$@" >> "$(dirname "$0")/calls"
if [ "$1" = venv ]; then
  for last; do :; done
  mkdir -p "$last/bin" && printf '#!/bin/sh\\n' > "$last/bin/python" && chmod +x "$last/bin/python"
elif [ -n "$NO_SPACE" ]; then
  echo "error: No space left on device" && exit 1
fi
"""


@posix_only
def test_core_is_available_only_after_successful_installation(tmp_path, monkeypatch):
    (tmp_path / "uv").write_text(FAKE_UV_SCRIPT)
    (tmp_path / "uv").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("GSWAP_PYTHON")

    def run_installer():
        job = import_addon_module("worker.job").Job(
            "Test", (command for command in [import_addon_module("prefs").build_install_command()])
        )
        job.wait_until_finished()
        return job.error

    assert not run_installer()
    assert import_addon_module("prefs").find_interpreter().is_relative_to(os.environ["BLENDER_USER_RESOURCES"])
    calls = (tmp_path / "calls").read_text()
    assert all(
        argument in calls for argument in ("--python >=3.14", "--torch-backend auto", "ai-edge-litert>=", "torch>=")
    )
    monkeypatch.setenv("NO_SPACE", "1")
    assert run_installer() == "Installing packages failed: error: No space left on device"
    assert not bpy.ops.gswap.check_core.poll()

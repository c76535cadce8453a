"""Installs the core's virtual environment with uv. Runs in Blender's interpreter and emits the core's JSON events.

Usage: install.py DIRECTORY PYPROJECT TORCH_BACKEND. An empty TORCH_BACKEND installs PyTorch from the package index.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

_STEP_COUNT = 4
_child_processes: list[subprocess.Popen[str]] = []


def get_interpreter_path(directory: Path) -> Path:
    return directory / "environment" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def is_up_to_date(directory: Path, pyproject_path: Path) -> bool:
    """Return whether the installation in `directory` completed and matches the requirements in `pyproject_path`."""
    marker_path = _get_marker_path(directory)
    return (
        get_interpreter_path(directory).exists()
        and marker_path.is_file()
        and json.loads(marker_path.read_bytes()) == _read_requirements(pyproject_path)
    )


def install_environment(directory: Path, pyproject_path: Path, torch_backend: str) -> None:
    _get_marker_path(directory).unlink(missing_ok=True)
    os.environ.setdefault("UV_PYTHON_INSTALL_DIR", str(directory / "python"))
    if not (uv := shutil.which("uv")):
        pip_arguments = ["install", "-U", "--target", str(directory / "uv"), "uv"]
        _run_step(0, "Getting the installer", sys.executable, "-m", "pip", *pip_arguments)
        uv = str(directory / "uv" / "bin" / "uv")
    requirements, interpreter_path = _read_requirements(pyproject_path), get_interpreter_path(directory)
    venv_options = ["--clear", "--no-project", "--python", requirements[0]]
    _run_step(1, "Getting Python", uv, "venv", *venv_options, interpreter_path.parents[1])
    install_options = ["--no-cache", "--python", str(interpreter_path)]
    if torch_backend:
        install_options += ["--torch-backend", torch_backend]
    _run_step(2, "Installing packages", uv, "pip", "install", *install_options, *requirements[1:])
    import_statement = "import ai_edge_litert.interpreter, av, cv2, numba, torch"
    _run_step(3, "Checking the packages", interpreter_path, "-I", "-c", import_statement)
    _get_marker_path(directory).write_text(json.dumps(requirements))


def _read_requirements(pyproject_path: Path) -> list[str]:
    """Return the Python version specifier, followed by the package requirements, from `pyproject_path`."""
    project = tomllib.loads(pyproject_path.read_text("utf-8"))["project"]
    return [project["requires-python"], *project["dependencies"], *project["optional-dependencies"]["speech"]]


def _get_marker_path(directory: Path) -> Path:
    return directory / "installed.json"


def _emit_event(**event: object) -> None:
    print(json.dumps(event), flush=True)


def _run_step(step_index: int, task: str, *command: str | Path) -> None:
    _emit_event(event="progress", task=task, done=step_index, total=_STEP_COUNT)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    child = subprocess.Popen(command, encoding="utf-8", errors="replace", **streams)  # type: ignore[call-overload]
    _child_processes.append(child)
    output_lines = []
    for line in filter(None, map(str.strip, child.stdout)):
        print(line, file=sys.stderr, flush=True)
        output_lines.append(line)
        if line.startswith(("Downloading", "Resolved", "Prepared")):
            _emit_event(event="progress", task=line, done=step_index, total=_STEP_COUNT)
    if child.wait():
        _emit_event(event="error", text=f"{task} failed: {' '.join(output_lines[-2:])}")
        sys.exit(1)


def _exit_on_stdin_eof() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    for child in _child_processes:
        child.kill()
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_on_stdin_eof, daemon=True).start()
    install_environment(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])

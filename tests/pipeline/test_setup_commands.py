import subprocess
import sys

import av
import numpy as np
import pytest

from gswap_core.cli.spelling import COMMAND_NAMES
from gswap_core.jobs.demo import run_demo
from gswap_core.shot.layout import derive_shot_directory


def test_help_does_not_import_large_dependencies():
    code = f"""
import contextlib, sys
from gswap_core.cli import main
for arguments in [[], *([name] for name in {list(COMMAND_NAMES.values())})]:
    with contextlib.suppress(SystemExit):
        assert not main([*arguments, "--help"])
sys.exit(" ".join({{"torch", "numba", "av", "ai_edge_litert", "distributed"}} & set(sys.modules)) or None)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("usage: gswap") == len(COMMAND_NAMES) + 1


def test_doctor_reports_corrupt_model_file(run_gswap, monkeypatch, tmp_path):
    assert all(line.startswith("ok") for line in run_gswap("doctor").get_messages("note"))
    monkeypatch.setenv("GSWAP_MODELS", str(tmp_path))
    (tmp_path / "arcface.onnx").write_bytes(b"half a download")
    result = run_gswap("doctor", check=False)
    result.assert_error("not working: Models")
    assert "arcface.onnx is damaged" in result.get_messages("note")[-1]


def test_models_command_lists_networks_with_license_terms(run_gswap):
    rows = {line.split()[0]: line for line in run_gswap("models").get_messages("note")}
    assert "embedded" in rows["dlib"]
    assert "not for commercial work" in rows["buffalo_l"]
    run_gswap("models", "--fetch", "unheard-of", check=False).assert_error("unheard-of", "auraface")


def test_demo_writes_comparison_video(tmp_path):
    with av.open(run_demo(tmp_path, "smoke", frame_count=2, image_size=256)) as video:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]).astype(int)
    before, _, after = np.split(frames, 3, axis=2)
    assert before.shape == (2, 256, 256, 3)
    assert np.abs(after - before)[:, 100:160, 105:150].mean() > 3 * np.abs(after - before)[:, :30, :30].mean()


def test_demo_does_not_overwrite_unrelated_files(tmp_path, run_gswap):
    (tmp_path / "plate.mp4").write_bytes(b"mine")
    run_gswap("demo", "--out", tmp_path, check=False).assert_error("plate.mp4")
    assert [file.name for file in tmp_path.iterdir()] == ["plate.mp4"]


@pytest.mark.parametrize("out", ["take.mov", "take.####.exr", "take_%04d.png", "take/####.png"])
def test_default_shot_directory_is_sibling_of_output(tmp_path, out):
    assert derive_shot_directory(tmp_path / out) == tmp_path / "take.shot"

"""Backward compatibility tests for a shot that an earlier release wrote."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from gswap_core.shot import open_shot
from gswap_core.shot.schema import STEP_FILES


@pytest.fixture
def job_directory(tmp_path):
    return shutil.copytree(Path(__file__).parent / "fixtures" / "format1", tmp_path / "job")


def test_format_1_shot_loads_all_steps_and_renders(job_directory, run_gswap):
    with open_shot(job_directory / "take.shot", read_only=True) as shot:
        assert shot.manifest.format == 1 and all(map(shot.is_up_to_date, STEP_FILES))
        assert list(shot.plate().frame_numbers) == shot.track().frame_numbers.tolist() == [0, 1]
        assert len(shot.footage()) == 2 and shot.avatar().consent == "" != shot.swapped().consent

    run_gswap("render", job_directory / "take.shot", "--out", job_directory / "head.####.png")
    alpha = np.asarray(Image.open(job_directory / "head.0001.png"))[..., 3]
    assert alpha[110:150, 110:150].mean() > 230 and not alpha[:12, :12].any()


def test_format_1_shot_can_be_composited(job_directory, run_gswap, read_images):
    out = job_directory / "out" / "####.png"
    run_gswap("composite", job_directory / "take.shot", "--out", out)
    difference = np.abs(read_images(out).astype(int) - read_images(job_directory / "plate" / "####.png"))
    assert difference[:, 100:160, 105:150].mean() > 5
    assert not difference[:, :12, :12].any()
    with open_shot(job_directory / "take.shot") as shot:
        assert Image.open(job_directory / "out" / "0001.png").text["ConsentID"] == shot.manifest.consent_id


def test_manifest_accepts_bom_and_crlf(job_directory):
    manifest = job_directory / "take.shot" / "shot.json"
    manifest.write_text(manifest.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    with open_shot(job_directory / "take.shot") as shot:
        assert shot.manifest.consent == "Both people are synthetic"

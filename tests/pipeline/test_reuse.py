from dataclasses import replace

import numpy as np
import pytest
import torch

from gswap_core import demo
from gswap_core.image.color import linear_to_srgb8, srgb_to_linear
from gswap_core.shot import open_shot
from gswap_core.utils.serialization import hash_record

FACE_REGION = np.s_[:, 110:150, 112:144]


def test_reused_avatar_matches_lighting_of_new_shot(shot_copy, run_gswap, read_images):
    light_gain, frame_indices = np.array([0.6, 0.45, 0.3]), [5, 6, 7]
    darkened_frames = np.roll(
        linear_to_srgb8(srgb_to_linear(shot_copy.ground_truth.frames[frame_indices] / 255) * light_gain), 20, axis=2
    )
    plate = demo.write_plate(shot_copy.root / "dusk", replace(shot_copy.ground_truth, frames=darkened_frames))
    out = shot_copy.root / "second" / "####.png"
    result = run_gswap("reuse", shot_copy.directory, plate, "--out", out)
    assert not [task for task in result.task_names if "Training" in task or "likeness" in task]
    assert not [message for message in result.get_messages("note") if "does not match" in message]

    actual = np.roll(read_images(out), -20, axis=2)[FACE_REGION].astype(int)
    expected = linear_to_srgb8(srgb_to_linear(read_images(shot_copy.output_pattern)[frame_indices] / 255) * light_gain)[
        FACE_REGION
    ]
    assert (
        np.abs(actual - expected).mean()
        < 0.6 * np.abs(actual - np.roll(darkened_frames, -20, axis=2)[FACE_REGION]).mean()
    )
    assert actual.mean((0, 1, 2)) == pytest.approx(expected.mean((0, 1, 2)), abs=4)
    with open_shot(shot_copy.directory) as source_shot, open_shot(shot_copy.root / "second.shot") as target_shot:
        assert torch.equal(target_shot.track().neutral_vertices, source_shot.track().neutral_vertices)
        assert hash_record(target_shot.swapped()) == hash_record(source_shot.swapped())

    assert run_gswap("reuse", shot_copy.directory, plate, "--out", out, "--consent", "day 2").task_names == {
        "Compositing"
    }
    with open_shot(shot_copy.root / "second.shot") as target_shot:
        assert (target_shot.swapped().consent, source_shot.manifest.consent) == ("day 2", shot_copy.consent)
        assert target_shot.manifest.consent_id != source_shot.manifest.consent_id


def test_reuse_rejects_trained_shot_without_overwrite(shot_copy, swapped_shot, run_gswap):
    arguments = shot_copy.plate, "--out", shot_copy.root / "x.mov", "--shot", shot_copy.directory
    run_gswap("reuse", swapped_shot.directory, *arguments, check=False).assert_error("trained avatar", "--overwrite")
    run_gswap("reuse", shot_copy.directory, *arguments, "--overwrite", check=False).assert_error("the source shot")

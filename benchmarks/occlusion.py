"""Benchmark of the automatic holdout's recall, false positive rate and CPU time.

python -m benchmarks.occlusion SHOT [SHOT ...]
"""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import tyro

from benchmarks.common import start_markdown_table
from gswap_core.occlusion.detector import detect_occluders
from gswap_core.shot import open_shot
from gswap_core.track.tracks import HeadCrops, HeadTrack
from tests.occlusion.occluders import OCCLUDERS, add_occluder, add_shadow, compute_face_masks, score_mattes


def main(shots: tyro.conf.Positional[list[Path]], frames: int = 24, step: int = 2) -> None:
    """Composite synthetic occluders over every `step`-th crop of unoccluded tracked `shots`, and score the mattes."""
    print_row = start_markdown_table("Shot", "Occluder", "Recall, %", "False positives, %", "CPU s per frame")
    for shot_directory in shots:
        with open_shot(shot_directory, read_only=True) as shot:
            head = shot.head()
            head_crops, track = _slice_frames(shot.footage(), shot.track(), slice(0, frames * step, step))
        face_masks = compute_face_masks(head, head_crops, track)
        for occluder_name in ("none", "shadow", *OCCLUDERS):
            unoccluded_case = (
                add_shadow(head_crops) if occluder_name == "shadow" else head_crops,
                np.zeros_like(face_masks),
            )
            occluded_crops, ground_truth = (
                add_occluder(head_crops, occluder_name) if occluder_name in OCCLUDERS else unoccluded_case
            )
            start_time = time.process_time()
            mattes = np.stack(list(detect_occluders(head, occluded_crops, track)))
            seconds_per_frame = (time.process_time() - start_time) / len(head_crops)
            recall, false_positive_rate = score_mattes(mattes, ground_truth, face_masks)
            print_row(
                shot_directory.stem,
                occluder_name,
                f"{100 * recall:.1f}" if ground_truth.any() else "",
                f"{100 * false_positive_rate:.2f}",
                seconds_per_frame,
            )


def _slice_frames(head_crops: HeadCrops, track: HeadTrack, frame_indices: slice) -> tuple[HeadCrops, HeadTrack]:
    per_frame_fields = {
        field_name: getattr(head_crops.landmark_track, field_name)[frame_indices]
        for field_name in ("frame_numbers", "landmarks", "crop_boxes", "segment_ids")
    }
    return (
        HeadCrops(replace(head_crops.landmark_track, **per_frame_fields), np.array(head_crops.crops[frame_indices])),
        replace(track, frame_numbers=track.frame_numbers[frame_indices], performance=track.performance[frame_indices]),
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    tyro.cli(main)

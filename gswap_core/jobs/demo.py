"""Demo job: run the full pipeline on two synthetic subjects."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np

from gswap_core import demo
from gswap_core.errors import UserError
from gswap_core.image.color import linear_to_srgb8
from gswap_core.jobs.swap import swap
from gswap_core.networks.store import find_networks
from gswap_core.plate import make_provenance_tags, open_plate, read_photo, write_video
from gswap_core.presets import PRESETS, PresetName
from gswap_core.shot import open_shot

_SHOT_DIRECTORY_NAME = "demo.shot"


def run_demo(
    output_directory: Path, preset: PresetName = "draft", frame_count: int = 48, image_size: int = 512
) -> Path:
    """Run a swap on synthetic inputs in `output_directory`, and return the path of a comparison video.

    The video shows the plate, the source photo and the result side by side. No model is downloaded.
    """
    plate_file, photo_file, result_file, comparison_file = (
        output_directory / name for name in ("plate.mp4", "source.png", "swapped.mp4", "before_and_after.mp4")
    )
    if not (output_directory / _SHOT_DIRECTORY_NAME).is_dir() and (
        existing_files := [file for file in (plate_file, photo_file, result_file, comparison_file) if file.exists()]
    ):
        raise UserError(f"{existing_files[0]}: exists, and is not from an earlier demo; choose another directory")
    with open_shot(output_directory / _SHOT_DIRECTORY_NAME, create=True) as shot:
        shot.manifest.preset = preset
        shot.save_manifest()
        demo.write_plate(plate_file, demo.render_shot(frame_count, image_size))
        demo.write_portrait(photo_file)
        plate = open_plate(plate_file)
        swap(
            shot,
            plate,
            [photo_file],
            "Demo: both people are synthetic",
            result_file,
            PRESETS[preset],
            find_networks(download=False),
        )

        source_image = cv2.resize(
            linear_to_srgb8(read_photo(photo_file)), (image_size, image_size), interpolation=cv2.INTER_AREA
        )
        frame_pairs = zip(plate.read_frames(), open_plate(result_file).read_frames(), strict=True)
        comparison_frames = (
            np.hstack([plate_frame.make_proxy(image_size), source_image, result_frame.make_proxy(image_size)])
            for plate_frame, result_frame in frame_pairs
        )
        write_video(
            comparison_file, comparison_frames, plate.frame_rate, make_provenance_tags(shot.manifest.consent_id)
        )
    return comparison_file

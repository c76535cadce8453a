"""Evaluation job: compute the metrics of a comp, and write a contact sheet of its worst frames."""

from __future__ import annotations

import filecmp
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import torch

from gswap_core import progress
from gswap_core.avatar.metrics import ReconstructionMetrics, compute_reconstruction_metrics
from gswap_core.errors import UserError
from gswap_core.evaluate.contact_sheet import THUMBNAIL_SIZE, draw_contact_sheet, select_columns
from gswap_core.evaluate.features import estimate_pose_and_expression, extract_face_features, open_face_landmarker
from gswap_core.evaluate.metrics import ClipFeatures, Metric, compute_metrics
from gswap_core.evaluate.recognizer import FaceRecognizer
from gswap_core.image.color import linear_to_srgb8
from gswap_core.image.filters import resize_image
from gswap_core.jobs.result_lookup import align_result_frames, find_last_comp
from gswap_core.networks.store import ModelPaths, find_networks, find_sface
from gswap_core.plate import Frame, Plate, make_provenance_tags, read_photo, write_png
from gswap_core.plate.validation import check_output_paths
from gswap_core.shot import Shot
from gswap_core.shot.outputs import record_outputs
from gswap_core.track.source_photos import crop_source_face
from gswap_core.utils.atomic_write import write_atomically
from gswap_core.utils.frame_range import sample_indices
from gswap_core.utils.serialization import record_to_json
from gswap_core.utils.stored_keys import Key

_RECONSTRUCTION_FRAME_COUNT = 16
_SAME_IDENTITY_THRESHOLD = 90


@dataclass(frozen=True)
class EvaluatorInfo:
    """The name of the network that computes a group of metrics, and whether training also used that network."""

    name: Annotated[str, Key("name")]
    used_in_training: Annotated[bool, Key("used_in_training")]


@dataclass(frozen=True)
class Evaluation:
    """The evaluation report. Its fields are the keys of the JSON file."""

    networks: Annotated[dict[str, EvaluatorInfo], Key("networks")]
    reconstruction: Annotated[ReconstructionMetrics, Key("reconstruction")]
    """Reconstruction metrics of the avatar before identity transfer, on frames that were available to training."""
    faces_lost: Annotated[list[int], Key("faces_lost")]
    """Numbers of the frames with a face detected in the plate but not in the result. All metrics exclude them."""
    frames: Annotated[list[int], Key("frames")]
    measures: Annotated[dict[str, Metric], Key("measures")]


def evaluate(
    shot: Shot,
    out: Path,
    result: Path | None = None,
    photos: Sequence[Path] = (),
    frames: tuple[int, int] | None = None,
    encoder: Path | None = None,
    landmarker: Path | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Evaluate `result` against `photos`, write the JSON report to `out` and a .png contact sheet next to it.

    `result` defaults to the shot's last comp, and `photos` to the shot's source photos.
    """
    tags = make_provenance_tags(shot.swapped().consent_id)
    head_crops = shot.footage()
    head = shot.head()
    track = shot.track()
    result, result_range = (result, None) if result else find_last_comp(shot)
    plate, comp, frame_offset = align_result_frames(shot, result, result_range, frames)
    photos = photos or shot.find_source_photos()
    if out.suffix.lower() != ".json":
        raise UserError(f"{out}: the report's name must end in .json")
    files = [out, out.with_suffix(".png")]
    check_output_paths(files, [*plate.files, *comp.files, *photos])

    def enumerate_frames(clip: Plate, task: str) -> Iterator[tuple[int, Frame]]:
        offset = frame_offset if clip is comp else 0
        return (
            (frame.frame_number + offset, frame)
            for frame in progress.report_progress(clip.read_frames(), task, len(clip.frame_numbers))
        )

    with record_outputs(shot.directory, files, overwrite) as write_context, open_face_landmarker(landmarker) as task:
        source_crops = [crop_source_face(read_photo(photo), photo, None) for photo in photos]
        recognizer, landmark_track = select_face_recognizer(encoder), head_crops.landmark_track
        plate_faces = extract_face_features(
            enumerate_frames(plate, "Reading the plate"), landmark_track, recognizer, task
        )
        result_faces = extract_face_features(
            enumerate_frames(comp, "Reading the result"), landmark_track, recognizer, task
        )
        frame_numbers = [frame_number for frame_number in plate_faces if frame_number in result_faces]
        if not frame_numbers:
            raise UserError(f"{result}: no face was found where the plate has one")
        clips = [
            ClipFeatures(
                torch.stack([faces[frame_number].embedding for frame_number in frame_numbers]),
                *estimate_pose_and_expression(
                    head,
                    landmark_track,
                    float(track.camera.focal_px),
                    {frame_number: faces[frame_number] for frame_number in frame_numbers},
                ),
            )
            for faces in (plate_faces, result_faces)
        ]
        frame_indices = torch.searchsorted(landmark_track.frame_numbers, torch.tensor(frame_numbers))
        source_embedding = recognizer.compute_mean_embedding(
            [(source_crop.image, source_crop.landmarks) for source_crop in source_crops]
        )
        sampled_indices = frame_indices[sample_indices(len(frame_indices), _RECONSTRUCTION_FRAME_COUNT)]
        pose_evaluator = (
            EvaluatorInfo(landmarker.name, False)
            if landmarker
            else EvaluatorInfo("MediaPipe face mesh and the shot's head", True)
        )
        evaluation = Evaluation(
            {
                "identity": EvaluatorInfo(recognizer.encoder.name, recognizer.used_in_training),
                "pose_and_expression": pose_evaluator,
            },
            compute_reconstruction_metrics(head, head_crops, track, shot.avatar(), sampled_indices),
            [frame_number for frame_number in plate_faces if frame_number not in result_faces],
            frame_numbers,
            compute_metrics(
                torch.tensor(frame_numbers),
                landmark_track.segment_ids[frame_indices],
                clips[0],
                clips[1],
                source_embedding,
            ),
        )
        if (evaluation.measures["plate_identity"].mean or 0) > _SAME_IDENTITY_THRESHOLD:
            progress.log_message(
                f"{recognizer.encoder.name} scores source and performer as one person; identity is unreliable."
            )

        crop_boxes = dict(zip(frame_numbers, landmark_track.crop_boxes[frame_indices].tolist(), strict=True))
        thumbnail_frames = {frame_number for frame_number, _ in select_columns(frame_numbers, evaluation.measures)}
        thumbnails: list[dict[int, np.ndarray]] = [
            {
                frame_number: _crop_thumbnail(frame, crop_boxes[frame_number])
                for frame_number, frame in enumerate_frames(clip, task)
                if frame_number in thumbnail_frames
            }
            for clip, task in ((plate, "Cropping the plate"), (comp, "Cropping the result"))
        ]
        source_thumbnail = linear_to_srgb8(
            resize_image(source_crops[0].image[..., :3], THUMBNAIL_SIZE, THUMBNAIL_SIZE).numpy()
        )
        contact_sheet = draw_contact_sheet(
            frame_numbers,
            evaluation.measures,
            source_thumbnail,
            thumbnails[0],
            thumbnails[1],
            describe_networks(evaluation),
        )
        write_png(files[1], contact_sheet, tags, write_context)
        with write_atomically(out, write_context) as temporary_path:
            temporary_path.write_text(json.dumps(record_to_json(evaluation), indent=1), "utf-8")
    return evaluation


def describe_networks(evaluation: Evaluation) -> str:
    """Return one line that names each evaluation network and states whether training used it."""
    return " ".join(
        f"{role.replace('_', ' ').capitalize()}: {evaluator.name}"
        f" ({'used in training, so the score is inflated' if evaluator.used_in_training else 'not used in training'})."
        for role, evaluator in evaluation.networks.items()
    )


def select_face_recognizer(file: Path | None) -> FaceRecognizer:
    """Load the recognizer from `file` if set, else SFace if installed, else the most accurate training network."""
    arcface = find_networks(download=False).arcface
    if file:
        return FaceRecognizer.from_onnx(file, file.name, bool(arcface and filecmp.cmp(file, arcface, shallow=False)))
    if sface := find_sface():
        return FaceRecognizer.from_onnx(sface, "SFace", used_in_training=False, expects_byte_range=True)
    return FaceRecognizer.from_training_networks(ModelPaths(arcface))


def _crop_thumbnail(frame: Frame, crop_box: list[float]) -> np.ndarray:
    left, top, side = crop_box
    return linear_to_srgb8(frame.sample_square(left, top, side, THUMBNAIL_SIZE))

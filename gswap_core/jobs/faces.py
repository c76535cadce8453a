"""Identification of the people in a plate, and selection of one by a reference photo."""

from __future__ import annotations

import os
from pathlib import Path

import cv2
import numpy as np
import torch

from gswap_core.errors import UserError
from gswap_core.image.color import linear_to_srgb8
from gswap_core.image.filters import resize_image
from gswap_core.messages import format_message
from gswap_core.plate import Plate, read_photo, write_png
from gswap_core.track.clustering import FaceClusters, cluster_tracklets
from gswap_core.track.detection import FaceDetection
from gswap_core.track.embedding import FaceEmbedder, MeanEmbedding
from gswap_core.track.face_tracker import track_faces
from gswap_core.track.source_photos import crop_source_face

_PHOTO_SIZE = 384
_SHEET_COLUMN_COUNT = 6


def identify_faces(plate: Plate, sheet_path: Path | None = None, overwrite: bool = False) -> FaceClusters:
    """Track the faces in `plate`, and cluster them by person.

    If `sheet_path` is set, also write a PNG contact sheet there that shows each face with its number.
    """
    if sheet_path:
        _validate_sheet_path(sheet_path, plate, overwrite)
    face_clusters = cluster_tracklets(plate.path, track_faces(plate))
    if sheet_path:
        write_png(sheet_path, _draw_contact_sheet(face_clusters))
    return face_clusters


def match_photo_in_plate(plate: Plate, photo: Path) -> tuple[FaceClusters, list[int]]:
    """Return the face clusters of `plate`, and a list with the face number of the person in `photo`."""
    embedding = _compute_photo_embedding(photo)
    face_clusters = identify_faces(plate)
    return face_clusters, [face_clusters.identify_person(embedding, photo)]


def _compute_photo_embedding(photo: Path) -> MeanEmbedding:
    source_crop = crop_source_face(read_photo(photo), photo, None)
    crop = linear_to_srgb8(resize_image(source_crop.image[..., :3], _PHOTO_SIZE, _PHOTO_SIZE).numpy())
    landmarks = (source_crop.landmarks * _PHOTO_SIZE / len(source_crop.image)).to(torch.float32).numpy()
    return FaceEmbedder()(FaceDetection(landmarks, crop, landmarks[:, :2]))


def _validate_sheet_path(sheet_path: Path, plate: Plate, overwrite: bool) -> None:
    if sheet_path.suffix.lower() != ".png":
        raise UserError(f"{sheet_path}: the image's name must end in .png")
    if sheet_path.exists() and any(sheet_path.samefile(file) for file in plate.files):
        raise UserError(f"{sheet_path}: this file is part of the plate")
    if os.path.lexists(sheet_path) and not overwrite:
        raise UserError(format_message("{}: the file exists; pass {overwrite} to replace it", sheet_path))


def _draw_contact_sheet(face_clusters: FaceClusters) -> np.ndarray:
    tiles = []
    for face_number, person in enumerate(face_clusters.people, 1):
        tile = cv2.copyMakeBorder(person.thumbnail, 4, 32, 4, 4, cv2.BORDER_CONSTANT)
        tiles.append(
            cv2.putText(
                tile,
                str(face_number),
                (8, len(tile) - 8),
                cv2.FONT_HERSHEY_DUPLEX,
                0.8,
                (255, 255, 255),
                1,
                cv2.LINE_AA,
            )
        )
    column_count = min(len(tiles), _SHEET_COLUMN_COUNT)
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % column_count)
    return np.vstack([np.hstack(tiles[start : start + column_count]) for start in range(0, len(tiles), column_count)])

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from gswap_core import demo
from gswap_core.exchange.validation import project_landmark_track
from gswap_core.head.builtin import load_builtin_head
from gswap_core.image.color import srgb_to_linear
from gswap_core.occlusion.analysis_image import ANALYSIS_SIZE
from gswap_core.track.tracks import HeadCrops, HeadTrack

from .occluders import compute_face_masks


@pytest.fixture(scope="session")
def unoccluded():
    """Return an unoccluded synthetic shot with speech, blinks and head rotation, and its ground-truth track."""
    head, shot = load_builtin_head(), demo.render_shot(10, 256, speed=3)
    track = HeadTrack(torch.arange(10), shot.camera, torch.zeros(0), shot.neutral_vertices, shot.performance)
    landmark_track, crops = project_landmark_track(head, track), []
    for frame, matte, (left, top, side) in zip(
        shot.frames, shot.mattes, landmark_track.crop_boxes.tolist(), strict=True
    ):
        scale, image = ANALYSIS_SIZE / side, np.dstack([srgb_to_linear(frame / 255), matte / 255])
        crop_from_plate = np.array([[scale, 0, (0.5 - left) * scale - 0.5], [0, scale, (0.5 - top) * scale - 0.5]])
        crops.append(
            cv2.warpAffine(image, crop_from_plate, (ANALYSIS_SIZE, ANALYSIS_SIZE), borderMode=cv2.BORDER_REPLICATE)
        )
    head_crops = HeadCrops(landmark_track, np.stack(crops).astype(np.float16))
    return SimpleNamespace(
        head=head, shot=shot, track=track, head_crops=head_crops, face_masks=compute_face_masks(head, head_crops, track)
    )

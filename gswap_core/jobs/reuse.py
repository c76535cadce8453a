"""Reuse job: apply a swapped avatar to another shot of the same performer, without training."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.evaluate.recognizer import FaceRecognizer
from gswap_core.jobs.composite import CompositeResult, composite, plan_outputs
from gswap_core.jobs.holdout import update_holdout
from gswap_core.jobs.source_validation import validate_consent
from gswap_core.jobs.track import track
from gswap_core.messages import format_message
from gswap_core.networks.store import ModelPaths
from gswap_core.plate import Holdout, Plate, generate_consent_id
from gswap_core.presets import Preset
from gswap_core.shot import Shot, hash_inputs
from gswap_core.shot.outputs import validate_output_paths
from gswap_core.track.tracks import HeadCrops
from gswap_core.utils.frame_range import sample_indices

# Prefix of the cache key of an avatar that was trained on a different shot.
_REUSED_PREFIX = "borrowed:"
# Cosine similarity is near 0 for different people, and above 0.6 for two shots of the same person.
_MIN_PERFORMER_SIMILARITY, _COMPARED_FRAME_COUNT = 0.35, 5


def reuse(
    shot: Shot,
    source_shot: Shot,
    plate: Plate,
    out: Path,
    preset: Preset,
    networks: ModelPaths,
    consent: str | None = None,
    overwrite: bool = False,
    holdout: Path | None = None,
    passes: Path | None = None,
) -> CompositeResult:
    """Track `plate` with the head shape of `source_shot`, and composite the swapped avatar of that shot.

    Both the swapped and the performer's avatar are copied, because each frame's lighting is the ratio of the plate to
    the render of the performer's avatar. `consent` defaults to the consent of `source_shot`.
    """
    swapped_avatar, performer_avatar = source_shot.swapped(), source_shot.avatar()
    roto = Holdout(holdout, plate) if holdout else None
    for output in plan_outputs(out, passes, plate, roto.files if roto else []):
        validate_output_paths(shot.directory, output.files, overwrite)
    if shot.is_up_to_date("avatar") and not shot.get_cache_key("avatar").startswith(_REUSED_PREFIX) and not overwrite:
        raise UserError(
            format_message("{}: the shot has a trained avatar; pass {overwrite} to replace it", shot.directory)
        )
    if consent is not None and consent != swapped_avatar.consent:
        validate_consent(consent)
        consent_id = shot.manifest.consent_id if shot.manifest.consent == consent else generate_consent_id()
        swapped_avatar = replace(swapped_avatar, consent=consent, consent_id=consent_id)

    track(shot, plate, preset.track, networks, reference_shot=source_shot)
    update_holdout(shot, roto)
    cache_key = _REUSED_PREFIX + hash_inputs(
        shot.get_training_input_key(), source_shot.get_cache_key("swapped"), swapped_avatar.consent_id
    )
    if not (shot.is_up_to_date("avatar", cache_key) and shot.is_up_to_date("swapped", cache_key)):
        if (
            source_shot.is_up_to_date("footage")
            and _compute_performer_similarity(shot.footage(), source_shot.footage(), networks)
            < _MIN_PERFORMER_SIMILARITY
        ):
            progress.log_message(
                f"The performer does not match the one in {source_shot.directory}. Check the comp and the consent."
            )
        shot.save_avatar(cache_key, performer_avatar)
        shot.manifest.sources = source_shot.manifest.sources
        shot.save_swapped_avatar(cache_key, swapped_avatar)
    return composite(shot, out, preset.composite, overwrite=overwrite, passes=passes)


def _compute_performer_similarity(first_crops: HeadCrops, second_crops: HeadCrops, networks: ModelPaths) -> float:
    recognizer = FaceRecognizer.from_training_networks(networks)

    def embed_performer(head_crops: HeadCrops) -> Tensor:
        frame_indices = sample_indices(len(head_crops), _COMPARED_FRAME_COUNT)
        return recognizer.compute_mean_embedding(
            [
                (head_crops.get_crop(frame_index), head_crops.get_crop_landmarks(frame_index))
                for frame_index in frame_indices
            ]
        )

    return float(embed_performer(first_crops) @ embed_performer(second_crops))

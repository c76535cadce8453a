"""Identity job: transfer the source identity to the shot's avatar."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from gswap_core.identity.finetune import finetune_identity
from gswap_core.identity.transfer import transfer
from gswap_core.jobs.previews import make_preview_callback
from gswap_core.jobs.report import record_step_metrics
from gswap_core.jobs.source_validation import validate_consent, validate_photo_count
from gswap_core.networks.encoders import IdentityEncoder, load_encoders, select_encoder_device
from gswap_core.networks.store import ModelPaths
from gswap_core.plate import generate_consent_id, make_provenance_tags, read_photo
from gswap_core.presets import IdentitySettings
from gswap_core.shot import Shot, hash_inputs
from gswap_core.shot.checkpoints import open_checkpoint_store
from gswap_core.track.source_photos import SourceCrop, crop_source_face, fit_source_heads
from gswap_core.utils.training_loop import TrainingHooks


@dataclass(frozen=True)
class Source:
    """The source identity: its photos, their face crops, the consent reference and the recognition encoders.

    `read` validates all of them.
    """

    face_crops: list[SourceCrop]
    consent: str
    encoders: list[IdentityEncoder]
    fingerprint: str
    photos: Sequence[Path]

    @classmethod
    def read(
        cls, photos: Sequence[Path], consent: str, networks: ModelPaths, *, device: torch.device | None = None
    ) -> Source:
        """Validate `photos` and `consent`, crop the faces, and load the encoders on `device`.

        `consent` is the user's reference to the performers' signed releases.
        """
        validate_consent(consent)
        validate_photo_count(photos)
        face_crops = [crop_source_face(read_photo(photo), photo, networks.rvm) for photo in photos]
        fingerprint = hash_inputs(*photos, networks.arcface, networks.facenet, networks.rvm)
        return cls(face_crops, consent, load_encoders(networks, device or select_encoder_device()), fingerprint, photos)


def give_identity(
    shot: Shot, source: Source, settings: IdentitySettings, *, device: torch.device | None = None
) -> None:
    """Transfer the identity of `source` to the shot's avatar, and save the result as the swapped avatar.

    If the swapped avatar is up to date, only the consent and the source photo paths are updated.
    """
    cache_key = hash_inputs(shot.get_cache_key("avatar"), source.fingerprint, settings)
    is_same_consent = shot.manifest.consent == source.consent
    shot.set_sources(source.photos)
    if shot.is_up_to_date("swapped", cache_key) and is_same_consent:
        shot.save_manifest()
        return
    consent_id = shot.manifest.consent_id if is_same_consent else generate_consent_id()
    if shot.is_up_to_date("swapped", cache_key):
        shot.save_swapped_avatar(cache_key, replace(shot.swapped(), consent=source.consent, consent_id=consent_id))
        return
    head, transfer_method = shot.head(), finetune_identity if settings.method == "paper" else transfer
    with (
        record_step_metrics(shot, "identity") as metrics,
        open_checkpoint_store(shot, "swapped", cache_key) as store,
    ):
        hooks = TrainingHooks(store, make_preview_callback(shot.preview_path, make_provenance_tags(consent_id)))
        fitted_sources = fit_source_heads(head, source.face_crops)
        avatar = transfer_method(
            head,
            shot.footage(),
            shot.track(),
            shot.avatar(),
            fitted_sources,
            source.encoders,
            settings,
            device=device,
            hooks=hooks,
        )
        shot.save_swapped_avatar(cache_key, replace(avatar, consent=source.consent, consent_id=consent_id))
        metrics |= {"encoders": [encoder.name for encoder in source.encoders], "gaussians": len(avatar.gaussians)}

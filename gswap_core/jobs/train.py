"""Training job: reconstruct the performer's avatar."""

from __future__ import annotations

import torch

from gswap_core.avatar.metrics import compute_reconstruction_metrics
from gswap_core.avatar.reconstruct import reconstruct
from gswap_core.jobs.holdout import update_auto_holdout
from gswap_core.jobs.previews import make_preview_callback
from gswap_core.jobs.report import record_step_metrics
from gswap_core.presets import AvatarSettings
from gswap_core.shot import Shot, hash_inputs
from gswap_core.shot.checkpoints import open_checkpoint_store
from gswap_core.utils.frame_range import sample_indices
from gswap_core.utils.serialization import record_to_json
from gswap_core.utils.training_loop import TrainingHooks

_METRIC_FRAME_COUNT = 8


def train(shot: Shot, settings: AvatarSettings, *, device: torch.device | None = None) -> None:
    """Train and save the performer's avatar unless it is up to date, and record its reconstruction metrics."""
    update_auto_holdout(shot)
    cache_key = hash_inputs(shot.get_training_input_key(), settings)
    if shot.is_up_to_date("avatar", cache_key):
        return
    head, head_crops, track = shot.head(), shot.footage(), shot.track()
    with (
        record_step_metrics(shot, "avatar") as metrics,
        open_checkpoint_store(shot, "avatar", cache_key) as store,
    ):
        hooks = TrainingHooks(store, make_preview_callback(shot.preview_path))
        avatar = reconstruct(head, head_crops, track, settings, device=device, hooks=hooks)
        shot.save_avatar(cache_key, avatar)
        frame_indices = torch.tensor(sample_indices(len(head_crops), _METRIC_FRAME_COUNT))
        reconstruction = compute_reconstruction_metrics(head, head_crops, track, avatar, frame_indices)
        metrics |= {"gaussians": len(avatar.gaussians), **record_to_json(reconstruction)}

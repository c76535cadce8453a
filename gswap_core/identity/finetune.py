"""The paper's identity finetuning (equation 7), which optimizes every parameter of every Gaussian."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gswap_core.avatar.data import Avatar
from gswap_core.avatar.dataset import make_views, select_keyframes
from gswap_core.avatar.reconstruct import make_paper_config
from gswap_core.avatar.trainer import train_gaussians
from gswap_core.head.model import HeadModel
from gswap_core.identity.loss import IdentityLoss
from gswap_core.image.color import linear_to_srgb
from gswap_core.networks.encoders import IdentityEncoder
from gswap_core.presets import PRESETS, IdentitySettings
from gswap_core.splat import select_device
from gswap_core.track.tracks import FittedSource, HeadCrops, HeadTrack
from gswap_core.utils.training_loop import NO_HOOKS, TrainingHooks, TrainingTask

ENCODER_WEIGHTS = {"arcface": 0.9, "facenet": 0.001, "dlib": 0.1}
IDENTITY_WEIGHT = 0.1
FINETUNING_TASK = TrainingTask("Finetuning the identity", checkpoint_id="4c8b7bce")


def finetune_identity(
    head: HeadModel,
    footage: HeadCrops,
    track: HeadTrack,
    avatar: Avatar,
    sources: Sequence[FittedSource],
    encoders: Sequence[IdentityEncoder],
    settings: IdentitySettings,
    *,
    device: torch.device | None = None,
    hooks: TrainingHooks = NO_HOOKS,
) -> Avatar:
    """Return `avatar` finetuned on `device` toward the identity of `sources`."""
    device = device or select_device()
    rig, paper_settings = avatar.rig(head), PRESETS["paper"].avatar
    keyframe_indices = select_keyframes(head, track, torch.arange(len(footage)), paper_settings.frames)
    views = make_views(rig, footage, track, keyframe_indices.tolist(), "Preparing frames")
    landmark_positions = torch.stack([footage.get_crop_landmarks(index) for index in keyframe_indices.tolist()])
    alignments = [encoder.estimate_alignment(landmark_positions).to(device) for encoder in encoders]
    identity_loss = IdentityLoss(encoders, ENCODER_WEIGHTS, sources, centered=False)

    def compute_identity_loss(rendered: Tensor, view_index: Tensor) -> Tensor:
        image = linear_to_srgb(rendered[..., :3] + 1 - rendered[..., 3:]).permute(2, 0, 1)[None]
        return (
            IDENTITY_WEIGHT
            * settings.strength
            * identity_loss(image, [alignment[view_index] for alignment in alignments])
        )

    config = make_paper_config(rig, paper_settings.gaussians)
    config = replace(config, densification=replace(config.densification, round_count=60, opacity_reset_count=0))
    gaussians = train_gaussians(
        avatar.gaussians,
        views,
        config,
        FINETUNING_TASK,
        step_count=settings.steps,
        seed=settings.seed,
        device=device,
        hooks=hooks,
        extra_loss=compute_identity_loss,
    )
    triangle_face_weights = torch.zeros(len(head.faces)).scatter(0, avatar.gaussians.triangles, avatar.face_weights)
    return replace(avatar, gaussians=gaussians, face_weights=triangle_face_weights[gaussians.triangles])

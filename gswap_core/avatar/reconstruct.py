"""Reconstruction of the performer's avatar from a tracked shot."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from gswap_core.avatar import initialization
from gswap_core.avatar.data import Avatar
from gswap_core.avatar.dataset import make_views, select_keyframes
from gswap_core.avatar.densification import DensificationConfig
from gswap_core.avatar.trainer import TrainingConfig, train_gaussians
from gswap_core.head.model import HeadModel
from gswap_core.head.regions import FaceRegions, compute_face_regions
from gswap_core.image.ramps import smoothstep
from gswap_core.presets import AvatarSettings
from gswap_core.splat import compute_triangle_frames, select_device
from gswap_core.splat.constants import SCALE_LIMIT
from gswap_core.track.tracks import HeadCrops, HeadTrack
from gswap_core.utils.training_loop import NO_HOOKS, TrainingHooks, TrainingTask

_INITIAL_GAUSSIAN_FRACTION, _INITIALIZATION_VIEW_COUNT, _SIDE_VIEW_FRACTION = 0.7, 10, 0.15
TRAINING_TASK = TrainingTask("Training the avatar", checkpoint_id="4122b568")


def reconstruct(
    head: HeadModel,
    head_crops: HeadCrops,
    track: HeadTrack,
    settings: AvatarSettings,
    frame_indices: Tensor | None = None,
    *,
    device: torch.device | None = None,
    hooks: TrainingHooks = NO_HOOKS,
) -> Avatar:
    """Train and return the performer's avatar.

    `frame_indices` are the indices into `track` of the candidate training frames. The default is all frames.
    `device` defaults to the result of `select_device`.
    """
    regions, shaped_head = compute_face_regions(head), replace(head, template=track.neutral_vertices)
    face_weights = smoothstep(regions.face_sdf, -0.008, 0.004)
    keyframe_indices = select_keyframes(
        head, track, torch.arange(len(head_crops)) if frame_indices is None else frame_indices, settings.frames
    )
    extra_vertex_weights = face_weights * (2 + 3 * (regions.eyes + regions.lips + regions.mouth).clamp(max=1))
    views = make_views(
        shaped_head,
        head_crops,
        track,
        keyframe_indices.tolist(),
        "Preparing frames",
        None if settings.method == "paper" else extra_vertex_weights,
    )
    if settings.method == "paper":
        initial_gaussians = initialization.initialize_per_triangle(shaped_head)
        config = make_paper_config(shaped_head, settings.gaussians)
    else:
        initial_gaussians, side_views = initialization.initialize_from_views(
            shaped_head,
            regions,
            views[:_INITIALIZATION_VIEW_COUNT],
            round(_INITIAL_GAUSSIAN_FRACTION * settings.gaussians),
        )
        views += side_views * max(1, round(_SIDE_VIEW_FRACTION * len(views) / len(side_views)))
        config = _make_default_config(shaped_head, regions, settings.gaussians)
    gaussians = train_gaussians(
        initial_gaussians,
        views,
        config,
        TRAINING_TASK,
        step_count=settings.steps,
        seed=settings.seed,
        device=device or select_device(),
        hooks=hooks,
    )
    gaussian_face_weights = face_weights[head.faces].mean(1)[gaussians.triangles]
    return Avatar(gaussians, gaussian_face_weights, track.neutral_vertices, head.expression_basis)


def make_paper_config(shaped_head: HeadModel, max_gaussian_count: int) -> TrainingConfig:
    """Return a config with 3DGS learning rates, the paper's limits and the GaussianAvatars densification schedule."""
    ones = torch.ones(len(shaped_head.faces))
    return TrainingConfig(
        learning_rates={
            "means": 1.6e-4,
            "quats": 1e-3,
            "log_scales": 5e-3,
            "opacity_logits": 0.05,
            "sh0": 2.5e-3,
            "shN": 2.5e-3 / 20,
        },
        lr_decay_factors={"means": 0.01},
        densification=DensificationConfig(
            max_gaussian_count, 1 / 60, 1.0, round_count=295, grow_grad2d=2e-4, split_size=0.002, opacity_reset_count=9
        ),
        position_limits=ones,
        scale_limits=SCALE_LIMIT * ones,
        random_backgrounds=False,
        ssim_start_fraction=0,
    )


def _make_default_config(shaped_head: HeadModel, regions: FaceRegions, max_gaussian_count: int) -> TrainingConfig:
    triangle_sizes = compute_triangle_frames(shaped_head.template, shaped_head.faces)[:, 7]
    # Hair Gaussians lie far from the scalp triangles that they are bound to, so the scalp gets looser limits.
    scalp_weights = (regions.skin * smoothstep(regions.face_sdf, 0.005, -0.005))[shaped_head.faces].mean(1)
    return TrainingConfig(
        learning_rates={
            "means": 0.012,
            "quats": 0.01,
            "log_scales": 0.02,
            "opacity_logits": 0.06,
            "sh0": 0.015,
            "shN": 0.001,
        },
        lr_decay_factors={
            "means": 0.05,
            "quats": 0.2,
            "log_scales": 0.2,
            "opacity_logits": 0.3,
            "sh0": 0.1,
            "shN": 0.2,
        },
        densification=DensificationConfig(max_gaussian_count, 0.1, 0.6, round_count=5, grow_grad2d=0, split_size=0.0),
        position_limits=((0.002 + 0.2 * scalp_weights) / triangle_sizes).clamp(min=1),
        scale_limits=((0.0015 + 0.008 * scalp_weights) / triangle_sizes).clamp(min=SCALE_LIMIT),
        random_backgrounds=True,
        # SSIM takes four times as long as L1, and improves the result only in the last steps.
        ssim_start_fraction=0.75,
    )

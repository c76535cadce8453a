"""Identity-loss optimization of a smooth, symmetric shape offset and a smooth gain field."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import pad

from gswap_core.avatar.initialization import MIRROR_X
from gswap_core.head.deformation_basis import compute_smooth_basis
from gswap_core.head.model import HeadModel, compute_blendshape_offsets
from gswap_core.identity.atlas import Atlas
from gswap_core.identity.face_surfels import FaceSurfels
from gswap_core.identity.gain_field import GainField
from gswap_core.identity.loss import IdentityLoss
from gswap_core.identity.pose_correction import compute_rigidity_weights
from gswap_core.identity.shape import constrain_apertures
from gswap_core.identity.views import IdentityView
from gswap_core.image.color import linear_to_srgb
from gswap_core.image.filters import blur_with_kernel
from gswap_core.image.ramps import smoothstep
from gswap_core.utils.tensors import capture_cuda_graph, create_adam, step_optimizer, to_device
from gswap_core.utils.training_loop import TrainingHooks, TrainingTask, iterate_steps

# The smooth displacement fields: their width in meters, their count per axis, and their typical amplitude in meters.
_FIELD_WIDTH, _FIELD_COUNT, _FIELD_AMPLITUDE = 0.012, 140, 0.0015
_IDENTITY_BASIS_SCALE = 0.5
_SHAPE_PRIOR_WEIGHT, _PITCH_PRIOR_WEIGHT = 0.12, 20.0
# The Adam learning rates of the shape coefficients and of the gain field.
_LEARNING_RATES = (0.06, 0.03)
REFINEMENT_TASK = TrainingTask("Refining the identity", checkpoint_id="961aeb4a")


def refine_identity(
    atlas: Atlas,
    rig: HeadModel,
    surfels: FaceSurfels,
    gain_field: GainField,
    views: Sequence[IdentityView],
    loss: IdentityLoss,
    step_count: int,
    seed: int,
    hooks: TrainingHooks,
) -> Tensor:
    """Minimize `loss` over `views`, update `gain_field` in place, and return the neutral vertices, shape [V, 3]."""
    device, generator = gain_field.parameters.device, torch.Generator().manual_seed(seed)
    face_gaussians = surfels.to_gaussians(rig.template, rig.faces).to(device)
    sample_gains = gain_field.make_gain_sampler(surfels.points)
    rig, views, basis, pitch_jacobian = to_device(
        (rig, tuple(views), _build_shape_basis(atlas), _compute_pitch_jacobian(atlas)), device
    )
    view_order = torch.randperm(len(views), generator=generator).tolist()
    shape_coefficients = basis.new_zeros(basis.shape[2], requires_grad=True)
    optimizer = create_adam([shape_coefficients, gain_field.parameters], betas=(0.8, 0.99), eps=1e-6)

    def train_step(
        view: IdentityView, blur_kernel: Tensor, mirrored: bool, jitters: Tensor, learning_rates: Tensor
    ) -> Tensor:
        offsets, log_gains = compute_blendshape_offsets(basis, shape_coefficients), gain_field.compute_log_gains()
        image, landmark_positions = view.render_composite(
            replace(rig, template=rig.template + offsets), face_gaussians, sample_gains(log_gains)
        )
        blurred = blur_with_kernel(linear_to_srgb(image), blur_kernel).permute(2, 0, 1)[None]
        center = landmark_positions.mean(0)
        jittered = (landmark_positions - center) @ jitters[:, :2] + center + jitters[:, 2:]
        alignments = [
            encoder.estimate_alignment(encoder_landmarks[None])
            for encoder, encoder_landmarks in zip(loss.encoders, jittered, strict=True)
        ]
        total_loss = (
            loss(blurred, alignments, mirrored)
            + _SHAPE_PRIOR_WEIGHT * shape_coefficients.square().mean()
            + gain_field.compute_penalty(log_gains)
        )
        # Without the pitch penalty, the face would rotate toward its pose in the source photo.
        step_optimizer(
            optimizer,
            total_loss + _PITCH_PRIOR_WEIGHT * (rig.interpolate_landmarks(offsets) * pitch_jacobian).sum().square(),
            learning_rates,
        )
        return pad(image.detach(), (0, 1), value=1)

    run_step = capture_cuda_graph(train_step, device)
    for step in iterate_steps(REFINEMENT_TASK, step_count, hooks.checkpoint_store, optimizer, generator):
        blur_sample, flip_sample = torch.rand(2, generator=generator).tolist()
        blur_kernel = torch.exp(-0.5 * (torch.arange(-2, 3) / (0.3 + 0.7 * blur_sample)).square())
        jitters = torch.stack([_sample_jitter(generator) for _ in loss.encoders])
        learning_rates = torch.tensor(_LEARNING_RATES) * (1 + math.cos(math.pi * step / step_count)) / 2
        hooks.on_render(
            run_step(views[view_order[step % len(views)]], blur_kernel, flip_sample < 0.5, jitters, learning_rates)
        )
    return (rig.template + compute_blendshape_offsets(basis, shape_coefficients.detach())).cpu()


def _compute_pitch_jacobian(atlas: Atlas) -> Tensor:
    """Return the Jacobian of the face's pitch, in radians, with respect to the landmark offsets, shape [478, 3]."""
    landmark_positions = atlas.head.interpolate_landmarks(atlas.head.template)
    rigidity_weights = compute_rigidity_weights(atlas.head, atlas.regions)[:, None]
    pitch_displacements = torch.linalg.cross(
        torch.tensor([[1.0, 0, 0]]),
        landmark_positions - (landmark_positions * rigidity_weights).sum(0) / rigidity_weights.sum(),
    )
    return pitch_displacements * rigidity_weights / (pitch_displacements.square() * rigidity_weights).sum()


def _build_shape_basis(atlas: Atlas) -> Tensor:
    """Build a symmetric basis of smooth displacement fields and identity blendshapes, shape [V, 3, K], in meters."""
    head, face_sdf = atlas.head, atlas.regions.face_sdf
    smooth_basis = (
        _FIELD_AMPLITUDE
        * torch.eye(3)[:, :, None]
        * compute_smooth_basis(head, _FIELD_WIDTH, _FIELD_COUNT)[:, None, None]
    ).flatten(2)
    basis = torch.cat([smooth_basis, _IDENTITY_BASIS_SCALE * head.identity_basis], 2)
    mirror_indices = torch.from_numpy(KDTree(head.template).query(head.template * MIRROR_X)[1])
    # Attenuate offsets at the face boundary: the background is not warped with them, so the loss is unreliable there.
    deformation_weights = 0.25 * smoothstep(face_sdf, -0.03, -0.005) + 0.75 * smoothstep(face_sdf, 0.0, 0.025)
    symmetric_basis = (
        (basis + basis[mirror_indices] * MIRROR_X[:, None])
        / 2
        * deformation_weights.maximum(1 - atlas.regions.skin)[:, None, None]
    )
    return constrain_apertures(head, symmetric_basis, include_eyelids=True)


def _sample_jitter(generator: torch.Generator) -> Tensor:
    """Sample a similarity transform with about the magnitude of the variation between face detectors.

    The result has shape [3, 2]: two rows of rotation and scale, then the translation in pixels.
    """
    translation_x, translation_y, rotation, scale_offset = (
        torch.randn(4, generator=generator) * torch.tensor([1.5, 1.5, 0.025, 0.03])
    ).tolist()
    return torch.tensor([[1 + scale_offset, rotation], [-rotation, 1 + scale_offset], [translation_x, translation_y]])

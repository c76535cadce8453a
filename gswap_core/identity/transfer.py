"""The default identity transfer method: shape transfer and photo projection, then identity-loss refinement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle

import torch
from scipy.spatial import KDTree
from torch import Tensor

from gswap_core.avatar.data import Avatar, Gaussians
from gswap_core.avatar.dataset import TrainingView, gather_colors, make_views, select_keyframes
from gswap_core.avatar.drawing import pose_mesh, transform_gaussians
from gswap_core.composite.warp import PlateWarp
from gswap_core.head.model import HeadModel, HeadPart
from gswap_core.identity.atlas import TEXELS_PER_METER, Atlas
from gswap_core.identity.eyes import estimate_plate_sclera_color
from gswap_core.identity.face_surfels import FaceSurfels, compute_face_mask, create_face_surfels
from gswap_core.identity.gain_field import GainField
from gswap_core.identity.loss import IdentityLoss
from gswap_core.identity.mouth import create_mouth_gaussians
from gswap_core.identity.pose_correction import correct_face_rotation
from gswap_core.identity.refine import refine_identity
from gswap_core.identity.shape import rescale_blink_basis, transfer_shape
from gswap_core.identity.skin_segmentation import segment_skin
from gswap_core.identity.texture import SourceTexture
from gswap_core.identity.views import IdentityView, compute_novel_view_directions, make_novel_view, make_shot_view
from gswap_core.networks.encoders import IdentityEncoder
from gswap_core.presets import IdentitySettings
from gswap_core.splat import select_device
from gswap_core.track.tracks import FittedSource, HeadCrops, HeadTrack
from gswap_core.utils.frame_range import sample_indices
from gswap_core.utils.parallel import map_ordered
from gswap_core.utils.training_loop import NO_HOOKS, TrainingHooks

_LIGHTING_FRAME_COUNT, _SHOT_VIEW_COUNT, _NOVEL_VIEW_COUNT, _COARSE_SURFEL_COUNT = 12, 16, 10, 18_000


def transfer(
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
    """Return `avatar` with the identity of `sources`. `device` defaults to the result of `select_device`."""
    atlas, performer_rig = Atlas(head), avatar.rig(head)
    lighting_indices = sample_indices(len(footage), _LIGHTING_FRAME_COUNT)
    lighting_views = make_views(performer_rig, footage, track, lighting_indices, "Estimating the lighting")
    colors, confidence = gather_colors(head.faces, lighting_views, atlas.points)
    black_level = _estimate_black_level(lighting_views)
    plate = segment_skin(atlas, (colors - black_level).clamp(min=0), confidence.sqrt())
    sclera_color = (estimate_plate_sclera_color(head, lighting_views) - black_level).clamp(min=1e-3)
    face_mask, warp = compute_face_mask(atlas, plate), PlateWarp(head, atlas.regions)
    texture = SourceTexture(atlas, sources, plate, face_mask, settings.skin_tone)
    surfels, coarse_surfels = (
        create_face_surfels(atlas, face_mask, texture, sources, sclera_color, black_level, surfel_count)
        for surfel_count in (settings.face_gaussians, _COARSE_SURFEL_COUNT)
    )

    def make_rig(neutral_vertices: Tensor) -> HeadModel:
        basis = rescale_blink_basis(head, atlas.regions, avatar.neutral_vertices, neutral_vertices)
        return replace(head, template=neutral_vertices, expression_basis=basis)

    def make_shot_views(rig: HeadModel, frame_indices: Sequence[int]) -> list[IdentityView]:
        return list(map_ordered(partial(make_shot_view, warp, rig, footage, track), frame_indices))

    def correct_rig_rotation(rig: HeadModel, face_surfels: FaceSurfels) -> HeadModel:
        views = make_shot_views(rig, lighting_indices[::2])
        return make_rig(
            correct_face_rotation(
                head, atlas.regions, rig, face_surfels.to_gaussians(rig.template, head.faces), views, track.camera
            )
        )

    rig = correct_rig_rotation(make_rig(transfer_shape(head, atlas.regions, footage, track, sources)), coarse_surfels)
    if settings.steps:
        keyframe_indices = select_keyframes(head, track, torch.arange(len(footage)), _SHOT_VIEW_COUNT).tolist()
        views = make_shot_views(rig, keyframe_indices)
        # Add views near the photos' camera directions, so that the optimization does not deform the face to compensate
        # for the shot's view angle.
        for index, direction in zip(
            cycle(keyframe_indices), compute_novel_view_directions(head, sources, _NOVEL_VIEW_COUNT)
        ):
            views.append(make_novel_view(rig, avatar.gaussians, track.performance[[index]], direction))
        loss = IdentityLoss(encoders, {encoder.name: 1 / len(encoders) for encoder in encoders}, sources, centered=True)
        gain_field = GainField(
            atlas, texture.sample_colors(atlas.points, 1 / TEXELS_PER_METER), device or select_device()
        )
        rig = make_rig(
            refine_identity(atlas, rig, coarse_surfels, gain_field, views, loss, settings.steps, settings.seed, hooks)
        )
        surfels, coarse_surfels = gain_field.apply_gains(surfels), gain_field.apply_gains(coarse_surfels)
    rig = make_rig(avatar.neutral_vertices.lerp(correct_rig_rotation(rig, coarse_surfels).template, settings.strength))

    surfels = replace(surfels, alpha=surfels.alpha * settings.strength)
    non_face_gaussians = _select_retained_gaussians(
        performer_rig, avatar.gaussians, surfels, track
    ) + create_mouth_gaussians(rig, sclera_color, texture.sample_skin_tone(head.landmarks).mean(0))
    face_gaussians = surfels.to_gaussians(rig.template, head.faces)
    return Avatar(
        non_face_gaussians + face_gaussians,
        torch.cat([torch.zeros(len(non_face_gaussians)), torch.ones(len(face_gaussians))]),
        rig.template,
        rig.expression_basis,
    )


def _estimate_black_level(views: Sequence[TrainingView]) -> Tensor:
    """Estimate the plate's black level (flare or lift) in linear RGB, shape [3], from the head's darkest pixels."""
    pixels = torch.cat(
        [view.target[(view.target[..., 3] > 0.99) & (view.weights > 0)][::3, :3] for view in views]
    ).float()
    if not len(pixels):
        return torch.zeros(3)
    darkest_pixels = pixels[pixels.sum(1).topk(1 + len(pixels) // 300, largest=False).indices]
    return 0.8 * darkest_pixels.mean(0).minimum(pixels.mean(0))


def _select_retained_gaussians(
    rig: HeadModel, gaussians: Gaussians, surfels: FaceSurfels, track: HeadTrack
) -> Gaussians:
    """Return the performer's Gaussians that are not replaced: the hair, ears and neck."""
    means = transform_gaussians(gaussians, pose_mesh(rig, rig.create_rest_performance()), track.camera).means
    distances, nearest_indices = KDTree(surfels.points.interpolate_attributes(rig.faces, rig.template)).query(means)
    in_mouth = (rig.parts[rig.faces[gaussians.triangles]] >= HeadPart.TEETH).all(1)
    return gaussians[~in_mouth & ((surfels.alpha[nearest_indices] < 0.9) | torch.from_numpy(distances > 0.03))]

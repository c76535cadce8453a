"""Image quality metrics of an avatar against the head crops of its shot."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from gswap_core.avatar.data import Avatar
from gswap_core.avatar.dataset import make_view
from gswap_core.avatar.drawing import draw
from gswap_core.head.model import HeadModel
from gswap_core.image.color import linear_to_srgb
from gswap_core.splat.reference import compute_ssim_map
from gswap_core.track.tracks import HeadCrops, HeadTrack
from gswap_core.utils.stored_keys import Key


@dataclass(frozen=True)
class ReconstructionMetrics:
    """PSNR and SSIM of sRGB values, averaged over frames. The head region is the person's matte above the shoulders."""

    face_psnr: Annotated[float, Key("face_psnr")]
    head_psnr: Annotated[float, Key("head_psnr")]
    head_ssim: Annotated[float, Key("head_ssim")]


def compute_reconstruction_metrics(
    head: HeadModel,
    head_crops: HeadCrops,
    track: HeadTrack,
    avatar: Avatar,
    frame_indices: Tensor,
    background: float = 0.0,
) -> ReconstructionMetrics:
    """Compare renders of `avatar` with `head_crops` at `frame_indices`.

    Both images are composited over the gray level `background`. The paper's method trains over white, so its avatars
    are accurate only with `background` = 1.
    """
    shaped_head, frame_metrics = avatar.rig(head), []
    for frame_index in frame_indices.tolist():
        view = make_view(shaped_head, head_crops, track, frame_index)
        rendered = draw(avatar.gaussians, view.mesh, view.camera, avatar.face_weights[:, None])
        rendered_srgb, target_srgb = (
            linear_to_srgb((image[..., :3] + background * (1 - image[..., -1:])).clamp(0, 1))
            for image in (rendered, view.target.float())
        )
        face_mask, head_mask = ((matte > 0.5) & (view.weights > 0) for matte in (rendered[..., 3], view.target[..., 3]))
        psnr = [
            -10 * (rendered_srgb - target_srgb)[region].square().mean().log10() for region in (face_mask, head_mask)
        ]
        frame_metrics.append(torch.stack([*psnr, compute_ssim_map(rendered_srgb, target_srgb)[head_mask].mean()]))
    return ReconstructionMetrics(*torch.stack(frame_metrics).nanmean(0).nan_to_num().tolist())

from dataclasses import replace

import numpy as np
import pytest
import roma
import torch
from hypothesis import given
from hypothesis import strategies as st

from gswap_core.avatar.data import Gaussians
from gswap_core.avatar.dataset import make_view, select_keyframes
from gswap_core.avatar.densification import DensificationConfig, densify_and_prune
from gswap_core.avatar.drawing import draw, pose_mesh
from gswap_core.avatar.metrics import compute_reconstruction_metrics
from gswap_core.avatar.reconstruct import reconstruct
from gswap_core.presets import AvatarSettings

TRAINING_INDICES, VALIDATION_INDICES = torch.tensor([0, 2, 4, 6, 7]), torch.tensor([3, 5])


@pytest.mark.parametrize(("method", "min_psnr"), [("default", 25), ("paper", 14)])
def test_training_improves_psnr_on_validation_frames(step_outputs, method, min_psnr):
    head, head_crops, track = step_outputs.head, step_outputs.footage, step_outputs.track

    def train_and_evaluate(step_count):
        settings = AvatarSettings(step_count, 12_000, method=method)
        avatar = reconstruct(head, head_crops, track, settings, TRAINING_INDICES)
        return compute_reconstruction_metrics(head, head_crops, track, avatar, VALIDATION_INDICES)

    initial_metrics, trained_metrics = train_and_evaluate(1), train_and_evaluate(100)
    assert trained_metrics.head_psnr > initial_metrics.head_psnr + 1
    assert trained_metrics.face_psnr > min_psnr


def test_avatar_alpha_matches_matte_in_hair_region(step_outputs, swapped_shot):
    mesh = pose_mesh(step_outputs.avatar.rig(step_outputs.head), step_outputs.track.performance[[0]])
    rendered_mask = draw(step_outputs.avatar.gaussians, mesh, step_outputs.track.camera)[:110, :, 3] > 0.5
    expected_mask = torch.from_numpy(swapped_shot.ground_truth.mattes[0, :110] > 127)
    assert (rendered_mask & expected_mask).sum() / (rendered_mask | expected_mask).sum() > 0.9


def test_render_is_invariant_to_joint_head_and_camera_rotation(step_outputs):
    """Check an invariance that holds only if the spherical harmonics are evaluated in head space."""
    shaped_head = step_outputs.avatar.rig(step_outputs.head)
    camera = step_outputs.track.camera
    original_pose = step_outputs.track.performance[[0]]
    gaussians = step_outputs.avatar.gaussians
    gaussians = replace(gaussians, sh=gaussians.sh + torch.tensor([0, 0.2, 0.2, 0.2])[:, None])
    rotated_pose = replace(original_pose, pose=original_pose.pose.clone())
    rotated_pose.pose[0, 0] = roma.rotvec_composition([torch.tensor([0.1, 0.5, 0.2]), original_pose.pose[0, 0]])
    world_from_original, world_from_rotated = (
        torch.cat([shaped_head.compute_world_from_head(shaped_head.template, performance)[0], torch.eye(4)[3:]])
        for performance in (original_pose, rotated_pose)
    )
    rotated_camera = replace(
        camera, camera_from_world=camera.camera_from_world @ world_from_original @ world_from_rotated.inverse()
    )
    expected = draw(gaussians, pose_mesh(shaped_head, original_pose), camera)
    actual = draw(gaussians, pose_mesh(shaped_head, rotated_pose), rotated_camera)
    assert (actual - expected).abs().mean() < 1e-4


@given(st.integers(0, 1000), st.integers(1, 200), st.integers(0, 300), st.sampled_from([0, 0.5]))
def test_densification_preserves_triangle_binding_and_max_count(seed, gaussian_count, budget, grow_grad2d):
    generator = torch.Generator().manual_seed(seed)
    shapes = (3,), (4,), (3,), (), (4, 3)
    values = [torch.randn(gaussian_count, *shape, generator=generator) * (1 if shape else 8) for shape in shapes]
    original = Gaussians(torch.randint(20, (gaussian_count,), generator=generator), *values)
    config = DensificationConfig(gaussian_count + budget, 0, 1, round_count=2, grow_grad2d=grow_grad2d, split_size=2.0)
    densified, parent_indices = densify_and_prune(
        original, torch.ones(gaussian_count), torch.rand(gaussian_count, generator=generator), config, 0.5, generator
    )
    assert len(densified) <= config.max_gaussian_count
    assert torch.equal(densified.triangles, original.triangles[parent_indices])
    assert torch.equal(densified.triangles.unique(), original.triangles.unique())
    assert torch.equal(densified.sh, original.sh[parent_indices])


def test_holdout_pixels_have_zero_loss_weight(step_outputs):
    head_crops = replace(step_outputs.footage, holdouts=np.ones((len(step_outputs.footage), 4, 4), bool))
    view = make_view(step_outputs.avatar.rig(step_outputs.head), head_crops, step_outputs.track, 0)
    head_mask = (view.target[..., 3] > 0) & head_crops.compute_in_frame_mask(0, head_crops.size)
    assert not view.weights[head_mask].any()


def test_keyframe_selection_skips_duplicate_poses(step_outputs):
    frame_indices = torch.tensor([0] * 20 + [3, 7])
    repeated_track = replace(step_outputs.track, performance=step_outputs.track.performance[frame_indices])
    keyframe_indices = select_keyframes(step_outputs.head, repeated_track, torch.arange(22), 3)
    assert sorted(frame_indices[keyframe_indices].tolist()) == [0, 3, 7]

from dataclasses import replace

import pytest
import roma
import torch

from gswap_core import demo
from gswap_core.avatar.drawing import draw, pose_mesh
from gswap_core.geometry import landmarks
from gswap_core.head.deformation_basis import compute_lip_gaps
from gswap_core.head.model import HeadPart
from gswap_core.identity.finetune import finetune_identity
from gswap_core.identity.loss import IdentityLoss
from gswap_core.identity.shape import constrain_apertures
from gswap_core.identity.texture import project_photo
from gswap_core.identity.transfer import transfer
from gswap_core.image.color import linear_to_srgb, srgb_to_linear
from gswap_core.jobs.identity import Source
from gswap_core.networks.store import ModelPaths
from gswap_core.presets import IdentitySettings
from gswap_core.splat.constants import SH_C0
from gswap_core.track.source_photos import fit_source_heads


@pytest.fixture(scope="module")
def source(swapped_shot):
    return Source.read([swapped_shot.photo], "consent", ModelPaths())


@pytest.fixture(scope="module")
def fitted_sources(step_outputs, source):
    return fit_source_heads(step_outputs.head, source.face_crops)


@pytest.fixture(scope="module")
def run_transfer(step_outputs, source, fitted_sources):
    def transfer_source_identity(step_count=0, transfer_method=transfer, sources=fitted_sources, **settings):
        shot_data = step_outputs.head, step_outputs.footage, step_outputs.track, step_outputs.avatar
        return transfer_method(*shot_data, sources, source.encoders, IdentitySettings(step_count, 15_000, **settings))

    return transfer_source_identity


@pytest.fixture(scope="module")
def projected_avatar(run_transfer):
    return run_transfer()


@pytest.fixture(scope="module")
def measure_identity_distance(step_outputs, source, fitted_sources):
    loss = IdentityLoss(source.encoders, {"dlib": 1}, fitted_sources, centered=True)

    def compute_identity_distance(avatar):
        shaped_head, camera = avatar.rig(step_outputs.head), step_outputs.track.camera
        mesh = pose_mesh(shaped_head, step_outputs.track.performance[[1]])
        color, alpha = draw(avatar.gaussians, mesh, camera).split([3, 1], 2)
        landmark_positions = camera.project_points(shaped_head.interpolate_landmarks(mesh.vertices))[None, :, :2]
        image = linear_to_srgb(color + 1 - alpha).permute(2, 0, 1)[None]
        return float(loss(image, [encoder.estimate_alignment(landmark_positions) for encoder in source.encoders]))

    return compute_identity_distance


def compute_median_color(points, avatar):
    on_triangles = torch.isin(avatar.gaussians.triangles, points.triangles)
    return srgb_to_linear(0.5 + SH_C0 * avatar.gaussians.sh[on_triangles, 0]).median(0).values


def test_projection_and_refinement_each_reduce_identity_distance(
    step_outputs, run_transfer, projected_avatar, measure_identity_distance
):
    assert (
        measure_identity_distance(run_transfer(20))
        < measure_identity_distance(projected_avatar)
        < measure_identity_distance(step_outputs.avatar)
    )


def test_paper_finetuning_reduces_identity_distance(step_outputs, run_transfer, measure_identity_distance):
    assert measure_identity_distance(run_transfer(24, finetune_identity)) < measure_identity_distance(
        run_transfer(24, finetune_identity, strength=0)
    )


def test_transfer_reduces_distance_to_ground_truth_source_shape(step_outputs, projected_avatar):
    expected = step_outputs.head.interpolate_landmarks(demo.render_portrait(32).neutral_vertices)

    def compute_shape_distance(avatar):
        landmark_positions = step_outputs.head.interpolate_landmarks(avatar.neutral_vertices)
        rotation, translation, scale = roma.rigid_points_registration(
            landmark_positions, expected, compute_scaling=True
        )
        return (scale * landmark_positions @ rotation.T + translation - expected).norm(dim=1).mean()

    assert compute_shape_distance(projected_avatar) < 0.85 * compute_shape_distance(step_outputs.avatar)


def test_zero_strength_preserves_performer_appearance(step_outputs, run_transfer):
    images = [
        draw(
            avatar.gaussians,
            pose_mesh(avatar.rig(step_outputs.head), step_outputs.track.performance[[0]]),
            step_outputs.track.camera,
        )
        for avatar in (step_outputs.avatar, run_transfer(strength=0))
    ]
    assert (images[0] - images[1]).abs().mean() < 1e-3


def test_skin_tone_setting_selects_plate_or_source_tone(step_outputs, run_transfer, fitted_sources):
    darkened_sources = [
        replace(fitted_source, image=fitted_source.image * torch.tensor([0.3, 0.3, 0.3, 1]))
        for fitted_source in fitted_sources
    ]
    # Sample only the center of the face, because the tone always blends to the plate's at the face boundary.
    central_landmarks = step_outputs.head.landmarks[
        step_outputs.head.interpolate_landmarks(step_outputs.head.template)[:, 0].abs() < 0.03
    ]
    source_color = project_photo(step_outputs.head, darkened_sources[0], central_landmarks, 0.001)[0].median(0).values
    for skin_tone, expected in ((0, compute_median_color(central_landmarks, step_outputs.avatar)), (1, source_color)):
        assert (
            compute_median_color(central_landmarks, run_transfer(sources=darkened_sources, skin_tone=skin_tone))
            / expected
        ).log().abs().max() < 0.4


def test_second_photo_fills_regions_missing_from_first(run_transfer, fitted_sources, projected_avatar):
    (full_source,), cutoff_row = fitted_sources, int(fitted_sources[0].landmarks[landmarks.NOSE_BASE, 1])
    partial_source = replace(full_source, image=full_source.image.clone())
    partial_source.image[cutoff_row:] = 0

    def compute_color_error(*sources):
        fused, expected = (
            avatar.gaussians.sh[avatar.face_weights > 0] for avatar in (run_transfer(sources=sources), projected_avatar)
        )
        return (fused - expected).abs().mean()

    assert compute_color_error(partial_source, full_source) < 0.5 * compute_color_error(partial_source)


def test_blink_occludes_transferred_eyeballs(step_outputs, projected_avatar):
    head, performance = step_outputs.head, step_outputs.head.create_rest_performance()
    on_eyeball = (
        (head.parts[head.faces[projected_avatar.gaussians.triangles]] == HeadPart.EYEBALL).all(1, keepdim=True).float()
    )
    performance = replace(step_outputs.track.performance[[0]], expression=performance.expression)

    def measure_eyeball_coverage():
        mesh = pose_mesh(projected_avatar.rig(head), performance)
        return draw(
            projected_avatar.gaussians, mesh, step_outputs.track.camera.crop_viewport(0, 0, 3, 768, 768), on_eyeball
        )[..., 3].sum()

    open_eye_coverage = measure_eyeball_coverage()
    for name in ("blink_left", "blink_right"):
        performance.expression.add_(head.control_weights[head.control_names.index(name)])
    assert measure_eyeball_coverage() < 0.15 * open_eye_coverage


def test_constrained_shape_offsets_preserve_lip_closure(step_outputs):
    offsets = 0.002 * torch.sin(step_outputs.head.template[:, 1:2] * 300).expand(-1, 3)
    before, after = (
        compute_lip_gaps(step_outputs.head, x)[:, 1].abs().max()
        for x in (offsets, constrain_apertures(step_outputs.head, offsets))
    )
    assert after < 0.2 * before

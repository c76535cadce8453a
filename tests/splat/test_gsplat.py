"""Tests against gsplat as an oracle, run on the CPU with PyTorch replacements for its CUDA kernels."""

import pytest
import torch

from gswap_core import splat
from gswap_core.splat import reference

gsplat = pytest.importorskip("gsplat")
gsplat_torch_impl = pytest.importorskip("gsplat.cuda._torch_impl")


def project_gaussians(
    means, covars, quats, scales, viewmats, intrinsics, width, height, *, packed, eps2d, near_plane, **_
):
    assert not packed
    covars, _ = gsplat_torch_impl._quat_scale_to_covar_preci(quats, scales, compute_preci=False)
    return gsplat_torch_impl._fully_fused_projection(
        means, covars, viewmats, intrinsics, width, height, eps2d, near_plane
    )


def intersect_tiles(means2d, radii, depths, *tile_arguments, **_):
    return gsplat_torch_impl._isect_tiles(means2d, radii, depths, *tile_arguments)


def rasterize_to_pixels(
    means2d, conics, colors, opacities, width, height, tile_size, isect_offsets, flatten_ids, *, backgrounds, **_
):
    assert backgrounds is None
    image = torch.zeros(1, height, width, colors.shape[-1] + 1)
    pixels = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1).view(height, width, 2) + 0.5
    conic_matrices = conics[0][:, [[0, 1], [1, 2]]]
    for tile_id, gaussian_ids in enumerate(flatten_ids.long().tensor_split(isect_offsets.flatten()[1:].long())):
        top, left = (tile_size * tile_coordinate for tile_coordinate in divmod(tile_id, isect_offsets.shape[-1]))
        tile_slices = slice(top, top + tile_size), slice(left, left + tile_size)
        image[0][tile_slices] = reference._blend_pixels(
            pixels[tile_slices],
            means2d[0, gaussian_ids],
            conic_matrices[gaussian_ids],
            opacities[0, gaussian_ids],
            colors[0, gaussian_ids],
        )
    return image[..., :-1], image[..., -1:]


@pytest.fixture
def gsplat_on_cpu(monkeypatch):
    monkeypatch.setattr(gsplat.rendering, "fully_fused_projection", project_gaussians)
    monkeypatch.setattr(gsplat.rendering, "isect_tiles", intersect_tiles)
    monkeypatch.setattr(gsplat.rendering, "isect_offset_encode", gsplat_torch_impl._isect_offset_encode)
    monkeypatch.setattr(gsplat.rendering, "rasterize_to_pixels", rasterize_to_pixels)


@pytest.mark.usefixtures("gsplat_on_cpu")
@pytest.mark.parametrize("seed", range(3))
def test_image_and_gradients_match_gsplat(scene_factory, forward_backward_runner, assert_tensors_close, seed):
    splats, camera = scene_factory(seed)
    camera_matrices = camera.camera_from_world[None], camera.intrinsics[None]

    def rasterize_with_gsplat(*splats):
        return torch.cat(
            gsplat.rasterization(*splats, *camera_matrices, camera.width, camera.height, packed=False)[:2], -1
        )[0]

    actual = forward_backward_runner(lambda *splats: splat.rasterize_splats(*splats, camera), *splats)
    assert_tensors_close(actual, forward_backward_runner(rasterize_with_gsplat, *splats), tolerance=2e-3)


def test_spherical_harmonics_match_gsplat():
    torch.manual_seed(0)
    means, sh, eye_in_head = torch.randn(50, 3), 0.4 * torch.randn(50, 4, 3), torch.randn(3)
    frame, triangles = torch.tensor([[0.0, 0, 0, 1, 0, 0, 0, 1]]), torch.zeros(50, dtype=torch.int64)
    local_parameters = means, torch.ones(50, 4), torch.zeros(50, 3), torch.zeros(50), sh
    colors = splat.bind_splats(frame, triangles, *local_parameters, eye_in_head, torch.eye(3, 4)).colors
    expected = (gsplat_torch_impl._spherical_harmonics(1, means - eye_in_head, sh) + 0.5).relu()
    torch.testing.assert_close(reference.linear_to_srgb(colors), expected)

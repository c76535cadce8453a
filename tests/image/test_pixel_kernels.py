import numpy as np
import pytest

from gswap_core.image import color, pixel_kernels


@pytest.mark.parametrize("value_count", [1, 8, 1003])
def test_srgb_kernels_match_reference_curves(value_count):
    values = np.random.default_rng(0).uniform(-0.2, 2, value_count).astype(np.float32)
    np.testing.assert_allclose(
        pixel_kernels.srgb_to_linear(values), color.srgb_to_linear(values.astype(float)), rtol=2e-6
    )
    np.testing.assert_allclose(
        pixel_kernels.linear_to_srgb(values), color.linear_to_srgb(values.astype(float)), rtol=2e-6
    )

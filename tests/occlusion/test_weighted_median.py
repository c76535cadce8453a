import numpy as np
import pytest

from gswap_core.occlusion.weighted_median import compute_weighted_median


@pytest.mark.parametrize("sample_count", [1, 2, 9, 200])
def test_weighted_median_equals_median_of_repeated_samples(sample_count):
    rng = np.random.default_rng(sample_count)
    values, weights = rng.normal(size=(sample_count, 30, 3)).round(1), rng.integers(0, 4, (sample_count, 30))
    weights[0] += 1
    repeated_samples = [values[:, index].repeat(weights[:, index], 0) for index in range(30)]
    expected = [np.quantile(samples, 0.5, 0, method="inverted_cdf") for samples in repeated_samples]
    assert np.array_equal(compute_weighted_median(values, weights), expected)

import numpy as np
import scipy.ndimage

from gswap_core.image.morphology import fill_holes


def test_fill_holes_matches_scipy():
    mask = np.random.default_rng(0).random((40, 50)) < 0.45
    assert np.array_equal(fill_holes(mask), scipy.ndimage.binary_fill_holes(mask))

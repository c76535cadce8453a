import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gswap_core.image.roi import Roi

rois = st.builds(Roi.from_size, st.integers(0, 12), st.integers(0, 12), st.integers(1, 12), st.integers(1, 12))


def roi_to_mask(roi):
    mask = np.zeros((25, 30), bool)
    mask[roi] = True
    return mask


def test_roi_indexes_rows_then_columns():
    roi, image = Roi.from_size(1, 2, 3, 4), np.arange(80).reshape(8, 10)
    assert np.array_equal(image[roi], image[2:6, 1:4])
    assert (roi.origin, roi.size, roi.shape) == ((1, 2), (3, 4), (4, 3))


@given(rois, rois)
def test_intersection_and_union_match_mask_operations(first, second):
    first_mask, second_mask = roi_to_mask(first), roi_to_mask(second)
    overlap = first_mask & second_mask
    assert np.array_equal(roi_to_mask(first.clip(second)), overlap)
    assert first.intersect(second) == (Roi.from_mask(overlap) if overlap.any() else None)
    assert Roi.from_union([first, second]) == Roi.from_mask(first_mask | second_mask)


@given(rois, rois)
def test_to_global_inverts_to_local(roi, parent):
    assert parent.to_local(parent).origin == (0, 0)
    assert roi.to_local(parent).to_global(parent) == roi


def test_mask_margin_is_clipped_to_image():
    assert Roi.from_mask(roi_to_mask(Roi.from_corners(1, 10, 5, 24)), margin=3) == Roi.from_corners(0, 7, 8, 25)

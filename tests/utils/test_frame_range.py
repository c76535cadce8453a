import numpy as np
import pytest

from gswap_core.cli.spelling import format_for_cli
from gswap_core.errors import UserError
from gswap_core.utils.frame_range import parse_frame_range


@pytest.mark.parametrize(
    ("frames", "expected"),
    [(None, None), (" 10 - 59", (10, 59)), ("10", (10, 10)), ((0, 59), (0, 59)), ([np.int64(1), 2], (1, 2))],
)
def test_parse_frame_range_accepts_text_and_pairs(frames, expected):
    assert parse_frame_range(frames) == expected


@pytest.mark.parametrize("frames", ["", "1-2-3", "-1", 5, (1,), (1, 2, 3), (1.0, 2), ("1", "2"), (-1, 2), (False, 2)])
def test_parse_frame_range_rejects_invalid_value(frames):
    with pytest.raises(UserError, match=r"^`frames` is .*, not a frame range"):
        parse_frame_range(frames)


def test_parse_frame_range_error_references_parameter_name():
    with pytest.raises(UserError) as raised:
        parse_frame_range("{x}", "driver_frames")
    assert format_for_cli(raised.value.message) == "--driver-frames is '{x}', not a frame range such as 10-59"

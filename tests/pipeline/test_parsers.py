"""Seeded property tests of the parsers: valid data round-trips, and corrupt data parses or raises a one-line error."""

import io
import json
import pickle
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from unicodedata import normalize

import numpy as np
import plyfile
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gswap_core.animate.livelink import read_livelink_csv
from gswap_core.errors import UserError
from gswap_core.exchange.flame_npz import read_vhap_export
from gswap_core.geometry.mesh_io import format_obj_surface, format_obj_vertices, read_obj_uvs, read_vertices
from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.model import NECK
from gswap_core.plate import timecode
from gswap_core.plate.sequence_pattern import SequencePattern
from gswap_core.utils.array_reader import open_arrays
from gswap_core.utils.safe_pickle import read_pickle

CSV = """Timecode,BlendShapeCount,JawOpen,HeadYaw
10:00:00:58.000,61,0.25,0.5
10:00:00:59.000,0
10:00:01:01.500,61,0.5,-0.125
"""
TRIANGLE, UVS = torch.tensor([[0, 1, 2]]), torch.tensor([[[0, 0.5], [0.25, 1], [1, 0.75]]])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a0/\\\0\n", max_size=6),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("a"), inner),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


@pytest.fixture(scope="module")
def head():
    return load_builtin_head()


@contextmanager
def allow_one_line_user_error(directory):
    try:
        yield
    except UserError as error:
        assert str(error).startswith(str(directory))
        assert "\n" not in str(error)


def make_corruption_strategy(content):
    """Return a strategy that replaces up to three short byte ranges of `content` and may truncate it."""

    def apply_edits(edits, end):
        result = bytearray(content)
        for start, length, replacement in edits:
            result[start : start + length] = replacement
        return bytes(result[:end])

    offsets, text = st.integers(0, len(content)), st.text('0189-.,;:/e "\n', max_size=3).map(str.encode)
    edits = st.lists(st.tuples(offsets, st.integers(0, 3), st.binary(max_size=3) | text), max_size=3)
    return st.builds(apply_edits, edits, st.none() | offsets)


def write_to_bytes(write_file):
    write_file(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.replace(",", "\t"),
        CSV.replace(",", "\t").replace(".", ","),
        "Take 3\n\n" + CSV.replace("JawOpen", "Jaw Open").replace("\n", ",\n\n"),
        "".join(f"{note},{line}\n" for note, line in zip(["Note", "good", "", "é"], CSV.splitlines(), strict=True)),
    ],
    ids=["plain", "tabs", "decimal commas", "title and gaps", "notes"],
)
def test_livelink_reader_accepts_spreadsheet_dialects(directory, head, text):
    (directory / "take.csv").write_text(text, "utf-8")
    driver = read_livelink_csv(directory / "take.csv", head, None)
    assert (driver.times * 60).tolist() == pytest.approx([0, 3.5])
    assert driver.performance.pose[:, NECK, 1].tolist() == pytest.approx([-0.5, 0.125])


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        (",-0.125", "", "line 4: 'headyaw' is ''"),
        ("-0.125", "35", "radians"),
        ("01:01.5", "00:01.5", "line 4.*decreases"),
    ],
)
def test_livelink_error_identifies_invalid_row(directory, head, old_text, new_text, expected_message):
    (directory / "take.csv").write_text(CSV.replace(old_text, new_text))
    with pytest.raises(UserError, match=expected_message):
        read_livelink_csv(directory / "take.csv", head, None)


@settings(max_examples=50)
@given(content=make_corruption_strategy(CSV.encode()))
def test_corrupt_livelink_csv_parses_or_raises_user_error(directory, head, content):
    (directory / "take.csv").write_bytes(content)
    with allow_one_line_user_error(directory):
        driver = read_livelink_csv(directory / "take.csv", head, None)
        assert driver.times[0] == 0 and (driver.times.diff() > 0).all()
        assert driver.performance.pose.isfinite().all()


@settings(max_examples=30)
@given(values=st.lists(st.floats(-2, 2, width=32), min_size=9, max_size=9), ending=st.sampled_from(["\n", "\r\n"]))
def test_obj_round_trips(directory, values, ending):
    vertices = torch.tensor(values).reshape(3, 3)
    (directory / "a.obj").write_text(format_obj_vertices(vertices) + format_obj_surface(TRIANGLE, UVS), newline=ending)
    assert torch.allclose(read_vertices(directory / "a.obj"), vertices, atol=2e-7)
    assert read_obj_uvs(directory / "a.obj", TRIANGLE).equal(UVS)


OBJ = (format_obj_vertices(torch.eye(3)) + format_obj_surface(TRIANGLE, UVS)).encode()
PLY = plyfile.PlyData([plyfile.PlyElement.describe(np.ones(3, [(axis, "<f4") for axis in "xyz"]), "vertex")])


@given(content=make_corruption_strategy(OBJ) | make_corruption_strategy(write_to_bytes(PLY.write)))
def test_corrupt_mesh_parses_or_raises_user_error(directory, content):
    (directory / "a.obj").write_bytes(content)
    with allow_one_line_user_error(directory):
        vertices = read_vertices(directory / "a.obj")
        assert vertices.shape[1:] == (3,) and vertices.isfinite().all()
        assert read_obj_uvs(directory / "a.obj", TRIANGLE).shape == UVS.shape


NPY = write_to_bytes(lambda file: np.save(file, np.eye(2)))
NPZ = write_to_bytes(lambda file: np.savez(file, array=np.eye(2)))


@given(content=make_corruption_strategy(NPY) | make_corruption_strategy(NPZ))
def test_corrupt_array_file_parses_or_raises_user_error(directory, content):
    (directory / "a.npz").write_bytes(content)
    with allow_one_line_user_error(directory), open_arrays(directory / "a.npz") as file:
        assert file.read_floats("array", 2, 2).isfinite().all()


@settings(max_examples=300)
@given(
    content=st.sampled_from([pickle.dumps({"a": np.eye(2)}, protocol) for protocol in (0, 2, 5)]).flatmap(
        make_corruption_strategy
    )
)
def test_corrupt_pickle_parses_or_raises_user_error(directory, content):
    (directory / "a.pkl").write_bytes(content)
    with allow_one_line_user_error(directory):
        read_pickle(directory / "a.pkl")


@pytest.fixture(scope="module")
def transforms_entry(directory, head):
    """Return one frame entry of a transforms.json file, with a Windows path separator."""
    (directory / "flame_param").mkdir()
    shape, expression = np.zeros(head.identity_basis.shape[2]), np.ones(len(head.expression_names))
    np.savez(directory / "flame_param" / "0.npz", shape=shape, expr=expression)
    frame = {"timestep_index": 0, "timestep_index_original": 0, "timestep_id": "000000", "camera_id": "0"}
    frame |= {"fl_x": 800, "fl_y": 800, "cx": 32, "cy": 18, "w": 64, "h": 36, "transform_matrix": np.eye(4).tolist()}
    return frame | {"flame_param_path": "flame_param\\0.npz"}


def test_transforms_file_accepts_bom_and_backslash_paths(directory, head, transforms_entry):
    (directory / "transforms.json").write_text(json.dumps({"frames": [transforms_entry]}), "utf-8-sig")
    assert read_vhap_export(directory / "transforms.json", head, None).performance.expression.eq(1).all()


@settings(max_examples=200)
@given(data=st.data(), value=JSON_VALUES)
def test_arbitrary_transforms_value_parses_or_raises_user_error(directory, head, transforms_entry, data, value):
    frame = transforms_entry | {data.draw(st.sampled_from(list(transforms_entry))): value}
    (directory / "transforms.json").write_text(json.dumps({"frames": [frame]}))
    with allow_one_line_user_error(directory):
        assert read_vhap_export(directory / "transforms.json", head, None).cameras.focal_px > 0


@given(st.text("ab1 ._é", max_size=4), st.integers(1, 8), st.integers(0, 10**6), st.booleans())
def test_sequence_pattern_is_recovered_from_frame_file_name(prefix, digit_count, frame_number, with_hashes):
    pattern = SequencePattern.from_placeholder(
        Path(f"{prefix}_{'#' * digit_count if with_hashes else f'%0{digit_count}d'}.exr")
    )
    assert pattern.format_path(frame_number).name == f"{prefix}_{str(frame_number).zfill(digit_count)}.exr"
    assert SequencePattern.from_frame_path(pattern.format_path(frame_number)).format_path(10**9) == pattern.format_path(
        10**9
    )


def test_sequence_pattern_matches_nfd_file_names(tmp_path):
    (tmp_path / normalize("NFD", "Zoë.7.exr")).touch()
    assert [
        frame_number
        for frame_number, _ in SequencePattern.from_placeholder(tmp_path / "Zoë.#.exr").list_existing_frames()
    ] == [7]


@given(st.sampled_from([(":", 24), (":", 25), (";", Fraction(30000, 1001))]), *[st.integers(0, 10**6)] * 2)
def test_timecode_addition_is_associative_and_packing_round_trips(timecode_format, first_offset, second_offset):
    separator, rate = timecode_format
    zero = f"00:00:00{separator}00"
    label = timecode.advance_timecode(zero, first_offset, rate)
    assert timecode.advance_timecode(label, second_offset, rate) == timecode.advance_timecode(
        zero, first_offset + second_offset, rate
    )
    assert timecode.unpack_timecode(timecode.pack_timecode(label)) == label

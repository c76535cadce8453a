import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gswap_core.errors import UserError
from gswap_core.utils.safe_pickle import read_pickle


@pytest.fixture(scope="module")
def pickle_path(tmp_path_factory):
    return tmp_path_factory.mktemp("pickles") / "data.pkl"


@given(
    arrays.arrays(arrays.floating_dtypes() | arrays.integer_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
    st.integers(0, 5),
    st.booleans(),
)
def test_read_pickle_round_trips_arrays(pickle_path, array, protocol, transposed):
    array = array.T if transposed else array
    pickle_path.write_bytes(pickle.dumps({"a": {"b": array}, "n": np.int64(3)}, protocol))
    loaded = read_pickle(pickle_path)
    np.testing.assert_array_equal(loaded["a"]["b"], array)
    assert loaded["n"] == 3


@pytest.mark.parametrize("use_zip_format", [True, False])
def test_read_pickle_loads_arrays_saved_by_torch(pickle_path, use_zip_format):
    torch.save(np.arange(4), pickle_path, _use_new_zipfile_serialization=use_zip_format)
    assert read_pickle(pickle_path).tolist() == [0, 1, 2, 3]


def test_read_pickle_rejects_disallowed_global_without_calling_it(pickle_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(pickle_path.with_name("executed")),)

    pickle_path.write_bytes(pickle.dumps({"v_template": MkdirPayload()}))
    with pytest.raises(UserError, match=r"rejected, because it references .*mkdir"):
        read_pickle(pickle_path)
    assert not pickle_path.with_name("executed").exists()


def test_read_pickle_rejects_object_array_from_raw_buffer(pickle_path):
    class ObjectArrayPayload:
        def __reduce__(self):
            return np.ndarray, ((1,), np.dtype(object), bytes(8))

    pickle_path.write_bytes(pickle.dumps(ObjectArrayPayload()))
    with pytest.raises(UserError, match="damaged"):
        read_pickle(pickle_path)


@settings(max_examples=40)
@given(st.integers(0, 150))
def test_read_pickle_rejects_truncated_file(pickle_path, length):
    pickle_path.write_bytes(pickle.dumps({"a": np.arange(10.0)})[:length])
    with pytest.raises(UserError, match="truncated"):
        read_pickle(pickle_path)

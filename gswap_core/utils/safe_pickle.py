"""A restricted unpickler that reads arrays from third-party pickles without executing code from the file.

Every global that a pickle may call resolves to a stub in this module. numpy's constructors are excluded too, because an
object array built from raw bytes would contain pointers that the file controls.
"""

from __future__ import annotations

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from gswap_core.errors import UserError

MAX_BYTES = 2**30
_MAX_SPARSE_ENTRIES = 10**7
# Files written by `torch.save` before torch 1.6 start with this magic number, a version and a system description.
_LEGACY_TORCH_MAGIC = 0x1950A86A20F9469CFC6C


class _Stub:
    """A placeholder that records a pickled object's arguments and state. `build_value` returns None by default."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def build_value(self) -> Any:
        return None


class _DtypeStub(_Stub):
    def build_value(self) -> np.dtype:
        return np.dtype(str(self.arguments[0])).newbyteorder(self.state[1].replace("|", "="))


class _ArrayStub(_Stub):
    def build_value(self) -> Any:
        *_, shape, dtype, is_fortran, content = self.state
        if isinstance(content, list):
            return [_resolve_stubs(item) for item in content] if shape else _resolve_stubs(content[0])
        return _decode_buffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")


class _BufferArrayStub(_Stub):
    def build_value(self) -> np.ndarray:
        content, dtype, shape, order = self.arguments
        return _decode_buffer(content, dtype).reshape(shape, order=order)


class _ScalarStub(_Stub):
    def build_value(self) -> Any:
        dtype, content = self.arguments
        return _decode_buffer(content, dtype).item()


class _ChumpyStub(_Stub):
    def build_value(self) -> Any:
        return _resolve_stubs(self.state["x"])


class _CscMatrixStub(_Stub):
    def build_value(self) -> np.ndarray:
        fields = _resolve_stubs(self.state)
        row_count, column_count = fields["_shape"]
        if row_count * column_count > _MAX_SPARSE_ENTRIES:
            raise ValueError(f"a {row_count} x {column_count} sparse matrix exceeds {_MAX_SPARSE_ENTRIES} entries")
        matrix = scipy.sparse.csc_array(
            (fields["data"], fields["indices"], fields["indptr"]), (row_count, column_count)
        )
        matrix.check_format(full_check=True)
        return matrix.toarray()


def _decode_buffer(content: Any, dtype: _DtypeStub) -> np.ndarray:
    """Decode `content` as a flat array of `dtype`.

    `np.frombuffer` rejects object dtypes. Python 2 byte strings are unpickled as Latin-1 text, so they are re-encoded.
    """
    return np.frombuffer(content.encode("latin1") if isinstance(content, str) else content, dtype.build_value())


def _resolve_stubs(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _resolve_stubs(value) for key, value in item.items()}
    return item.build_value() if isinstance(item, _Stub) else item


_ALLOWED_GLOBALS: dict[str, Any] = {
    "numpy.dtype": _DtypeStub,
    "numpy.ndarray": _ArrayStub,
    "numpy.core.multiarray._reconstruct": _ArrayStub,
    "numpy.core.multiarray.scalar": _ScalarStub,
    "numpy.core.numeric._frombuffer": _BufferArrayStub,
    "chumpy.ch.Ch": _ChumpyStub,
    "scipy.sparse.csc.csc_matrix": _CscMatrixStub,
    "scipy.sparse._csc.csc_matrix": _CscMatrixStub,
    "collections.OrderedDict": dict,
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "copy_reg._reconstructor": lambda stub_class, *_: stub_class(),
    "copyreg._reconstructor": lambda stub_class, *_: stub_class(),
    **{f"{module}.{name}": _Stub for module in ("__builtin__", "builtins") for name in ("object", "set")},
    **{f"{module}.bytes": lambda: b"" for module in ("__builtin__", "builtins")},
}


class _ForbiddenGlobalError(Exception):
    pass


class _RestrictedUnpickler(pickle._Unpickler):
    """An unpickler that resolves only `_ALLOWED_GLOBALS`.

    It extends the pure-Python implementation, because one corrupt byte can make the C implementation allocate gigabytes
    for its memo table.
    """

    # Load BYTEARRAY8 as bytes, because a bytearray is allocated at its declared length before any data is read.
    dispatch = pickle._Unpickler.dispatch | {pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]}

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if (allowed := _ALLOWED_GLOBALS.get(full_name.replace("numpy._core.", "numpy.core."))) is None:
            raise _ForbiddenGlobalError(ascii(full_name[:80]))
        # Return a new subclass or wrapper each time, because a pickle can set attributes on the returned object.
        return type(name, (allowed,), {}) if isinstance(allowed, type) else lambda *arguments: allowed(*arguments)


def read_pickle(path: Path) -> Any:
    """Read dictionaries, arrays and primitive values from a pickle, or from a `torch.save` file of numpy arrays."""
    try:
        stream = io.BytesIO(_read_pickle_bytes(path))
        loaded = _RestrictedUnpickler(stream, encoding="latin1").load()
        if loaded == _LEGACY_TORCH_MAGIC:
            *_, loaded = (_RestrictedUnpickler(stream, encoding="latin1").load() for _ in range(3))
        return _resolve_stubs(loaded)
    except _ForbiddenGlobalError as forbidden_global:
        raise UserError(
            f"{path}: rejected, because it references {forbidden_global}, which is code, not array data"
        ) from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error})") from error
    # Unpickling corrupt data can raise any exception type.
    except Exception as error:
        raise UserError(f"{path}: truncated, damaged or not a pickle ({str(error)[:100]!a})") from error


def _read_pickle_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        if is_zip:
            archive = zipfile.ZipFile(file)
            members = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            if not members:
                raise ValueError("the file is a zip archive; extract it first")
            size, source = archive.getinfo(members[0]).file_size, archive.open(members[0])
        else:
            size, source = path.stat().st_size, file
        if size > MAX_BYTES:
            raise ValueError(f"the file size exceeds {MAX_BYTES >> 20} MB")
        return source.read(size)

"""Synthetic FLAME files made from the built-in head in each release's pickle layout, and reference skinning by smplx.

Like FLAME, the model has an open mouth boundary, no teeth, no blinks, its origin inside the skull, dense pose
correctives and expression-dependent joints.
"""

import functools
import io
import pickle
import struct
import sys
import types
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import smplx.lbs
import torch

from gswap_core.head import loader
from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.model import HeadPart

RELEASES = ("2020", "2023", "2023_Open")


def select_exterior_faces():
    """Return the triangles of the built-in head, excluding the mouth interior."""
    head = load_builtin_head()
    return head.faces[(head.parts[head.faces] <= HeadPart.EYE_SOCKET).any(1)]


@functools.cache
def build_flame_arrays():
    head, rng = load_builtin_head(), np.random.default_rng(0)
    faces = select_exterior_faces()
    vertex_indices = faces.unique()
    points = head.template[vertex_indices].double().numpy()

    def generate_sinusoid_basis(component_count, amplitude_std):
        phases = points @ rng.normal(0, 25, (3, component_count)) + rng.uniform(0, 7, component_count)
        return np.sin(phases)[:, None] * rng.normal(0, amplitude_std, (3, component_count))

    blendshape_indices = [
        index for index, name in enumerate(head.expression_names) if not name.startswith(("eyeBlink", "tongue"))
    ]
    scaled_basis = (
        (head.expression_basis * head.expression_std)[vertex_indices][..., blendshape_indices].double().numpy()
    )
    singular_vectors, singular_values, _ = np.linalg.svd(
        scaled_basis.reshape(-1, len(blendshape_indices)), full_matrices=False
    )
    singular_vectors *= np.sign(np.linspace(1, 2, len(singular_vectors)) @ singular_vectors)
    expression = np.dstack(
        [
            (singular_vectors * singular_values).reshape(-1, 3, len(blendshape_indices)),
            generate_sinusoid_basis(100 - len(blendshape_indices), 1e-4),
        ]
    )
    regressor = head.joint_regressor[:, vertex_indices].double().numpy()
    regressor /= regressor.sum(1, keepdims=True)
    template = points - [0, 0.049, 0.07]
    return {
        "v_template": template,
        "f": np.searchsorted(vertex_indices.numpy(), faces.numpy()).astype(np.uint32),
        "shapedirs": np.dstack([head.identity_basis[vertex_indices], generate_sinusoid_basis(200, 5e-5), expression]),
        "posedirs": head.pose_basis[vertex_indices].double().numpy() + generate_sinusoid_basis(36, 5e-4),
        "weights": head.skin_weights[vertex_indices].double().numpy(),
        "J_regressor": regressor,
        "J": regressor @ template,
        "kintree_table": np.array([[2**32 - 1, 0, 1, 1, 1], range(5)], np.int64),
        "bs_style": "lbs",
        "bs_type": "lrotmin",
    }


class _Python2Pickler(pickle._Pickler):
    """A pickler that serializes bytes with Python 2's string opcode."""

    def save_bytes(self, content):
        self.write(pickle.BINSTRING + struct.pack("<i", len(content)) + content)

    dispatch = pickle._Pickler.dispatch | {bytes: save_bytes}


def _create_pickle_stub(module_name, class_name, state):
    """Return an object that pickles as `module_name.class_name`, and the `sys.modules` entries that pickle needs."""
    stub_class = type(class_name, (), {"__module__": module_name})
    instance = stub_class()
    vars(instance).update(state)
    return instance, {
        module_name.split(".")[0]: sys.modules.get(module_name.split(".")[0], types),
        module_name: mock.Mock(**{class_name: stub_class}),
    }


def write_flame(path, release, **overrides):
    model = build_flame_arrays() | overrides
    regressor = scipy.sparse.csc_matrix(model["J_regressor"])
    if release == "2023_Open":
        model |= {"J_regressor": regressor, "supr_expression_metadata": {"n_expr": 100}}
        path.write_bytes(pickle.dumps(model, protocol=5))
        return path
    state = {"x": model["shapedirs"], "_dirty_vars": {"x"}, "_itr": None, "_depends_on_deps": False}
    model["shapedirs"], chumpy_modules = _create_pickle_stub("chumpy.ch", "Ch", state)
    state = {name: getattr(regressor, name) for name in ("data", "indices", "indptr", "_shape")} | {"maxprint": 50}
    model["J_regressor"], legacy_scipy_modules = _create_pickle_stub("scipy.sparse.csc", "csc_matrix", state)
    stream = io.BytesIO()
    with mock.patch.dict(sys.modules, chumpy_modules | legacy_scipy_modules):
        (_Python2Pickler if release == "2020" else pickle.Pickler)(stream, protocol=2).dump(model)
    path.write_bytes(stream.getvalue())
    return path


def compute_smplx_vertices(shape, expression, pose, offset=0.0):
    """Return smplx's float64 vertices [T, V, 3], without translation, for the axis-angle `pose` [T, 15]."""
    model = {key: torch.tensor(value.astype(float)) for key, value in build_flame_arrays().items() if key[:3] != "bs_"}
    shape, expression, pose, offset = (torch.as_tensor(x).double() for x in (shape, expression, pose, offset))
    vertices, _ = smplx.lbs.lbs(
        torch.cat([shape.expand(len(pose), -1), expression], 1),
        pose,
        model["v_template"] + offset,
        model["shapedirs"],
        model["posedirs"].reshape(-1, 36).T,
        model["J_regressor"],
        torch.tensor([-1, 0, 1, 1, 1]),
        model["weights"],
    )
    return vertices.numpy()


@pytest.fixture(scope="package")
def flame_file(tmp_path_factory):
    """Yield the path of a FLAME 2020 file. Heads derived from it are cached only for this test session."""
    directory = tmp_path_factory.getbasetemp() / "flame"
    directory.mkdir(exist_ok=True)
    path = directory / "generic_model.pkl"
    with mock.patch.object(loader, "get_cache_directory", lambda: directory):
        yield path if path.exists() else write_flame(path, "2020")


@pytest.fixture(scope="package")
def flame_head(flame_file):
    return loader.load_head(flame_file)

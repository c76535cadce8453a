import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from gswap_core.errors import UserError
from gswap_core.networks.matting import load_matting_model
from gswap_core.networks.native_logging import suppress_native_logs

# A mock with RVM's inputs and outputs: alpha is the running sum of the red channel times `downsample_ratio`.
MOCK_RVM_GRAPH = """
<ir_version: 8, opset_import: ["" : 13]>
rvm (float[1,3,H,W] src, float[a,b,c,d] r1i, float[e,f,g,h] r2i, float[i,j,k,l] r3i, float[m,n,o,p] r4i,
     float[1] downsample_ratio)
 => (float[1,3,H,W] pha, float[1,3,H,W] r1o, float[e,f,g,h] r2o, float[i,j,k,l] r3o, float[m,n,o,p] r4o) {
    r1o = Add(r1i, src)
    pha = Mul(r1o, downsample_ratio)
    r2o = Identity(r2i)
    r3o = Identity(r3i)
    r4o = Identity(r4i)
}
"""


def test_rvm_propagates_recurrent_state_between_frames(tmp_path):
    onnx.save(onnx.parser.parse_model(MOCK_RVM_GRAPH), tmp_path / "rvm.onnx")
    frame = np.full((512, 512, 3), (51, 0, 0), np.uint8)
    with load_matting_model(tmp_path / "rvm.onnx") as predict_alpha:
        alphas = [predict_alpha(frame) for _ in range(3)]
    assert alphas[0].shape == (512, 512)
    assert [alpha.mean() for alpha in alphas] == pytest.approx([0.1, 0.2, 0.3], rel=1e-4)


@pytest.mark.parametrize(
    "content",
    [b"not a network", onnx.parser.parse_model(MOCK_RVM_GRAPH.replace("src", "image")).SerializeToString()],
    ids=["invalid_bytes", "incompatible_inputs"],
)
def test_invalid_rvm_file_raises_error_with_file_name(tmp_path, content):
    (tmp_path / "invalid.onnx").write_bytes(content)
    with pytest.raises(UserError, match=r"invalid\.onnx"), load_matting_model(tmp_path / "invalid.onnx"):
        pass


@pytest.mark.parametrize("image_size", [256, 601])
@pytest.mark.parametrize("use_rvm", [False, True])
def test_matte_separates_portrait_from_background(shared_directory, use_rvm, image_size):
    frame = np.asarray(
        Image.open(shared_directory / "portraits/london_024_neutral.jpg").resize((image_size, image_size))
    )
    with load_matting_model(shared_directory / "models/rvm.onnx" if use_rvm else None) as predict_alpha:
        predict_alpha(frame)
        alpha = predict_alpha(frame)
    assert (alpha.shape, alpha.dtype) == ((image_size, image_size), np.float32)
    assert alpha[image_size * 2 // 5 : image_size * 3 // 5, image_size * 2 // 5 : image_size * 3 // 5].mean() > 0.95
    assert alpha[: image_size // 2, : image_size // 10].mean() < 0.05


def test_bundled_model_prints_nothing_and_returns_empty_matte_for_blank_frame():
    script = """
import numpy as np
from gswap_core.networks.matting import load_matting_model
with load_matting_model(None) as predict_alpha:
    alpha = predict_alpha(np.full((300, 300, 3), 128, np.uint8))
print(alpha.shape, alpha.mean() < 0.1)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("(300, 300) True\n", "")


def test_log_suppression_restores_stderr_after_exception(capfd):
    with pytest.raises(KeyError), suppress_native_logs():
        os.write(2, b"suppressed")
        raise KeyError
    os.write(2, b"restored")
    assert capfd.readouterr().err == "restored"

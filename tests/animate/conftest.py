import pytest

from gswap_core.animate.face_controls import FaceControls
from gswap_core.animate.speech_encoder import SpeechEncoder
from gswap_core.errors import UserError
from gswap_core.head.builtin import load_builtin_head
from gswap_core.networks.store import DEFAULT_SPEECH_MODEL

from ..head.flame_files import flame_file, flame_head  # noqa: F401


@pytest.fixture(params=["builtin", "flame"])
def face(request):
    head = request.getfixturevalue("flame_head") if request.param == "flame" else load_builtin_head()
    return FaceControls(head, head.template)


@pytest.fixture(scope="package")
def speech_encoder():
    try:
        return SpeechEncoder(DEFAULT_SPEECH_MODEL, offline=False)
    except UserError as error:
        pytest.skip(f"requires the speech model: {error}")

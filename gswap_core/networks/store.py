"""The registry of pretrained networks, and the lookup of their local files."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.messages import format_message
from gswap_core.networks.download import DownloadSource, download_file, find_reachable_urls
from gswap_core.utils.cache import get_cache_directory


@dataclass(frozen=True)
class _RegistryEntry:
    name: str
    role: str
    license: str
    allows_commercial_use: bool
    """Whether the license permits commercial use. Only such networks are downloaded automatically."""
    source: DownloadSource

    @property
    def cache_path(self) -> Path:
        return get_cache_directory() / "models" / self.name / _ROLE_FILES.get(self.role, f"{self.name}.onnx")


DEFAULT_SPEECH_MODEL = "facebook/wav2vec2-base-960h"
_ROLE_FILES = {"arcface": "arcface.onnx", "facenet": "facenet.pt", "rvm": "rvm.onnx"}
_SFACE = "sface"

# For each role the first cached entry is used, so opt-in networks are listed before the default.
_REGISTRY = (
    _RegistryEntry(
        "buffalo_l",
        "arcface",
        "non-commercial research only",
        allows_commercial_use=False,
        source=DownloadSource(
            "https://github.com/deepinsight/insightface/releases/download/model-zoo/buffalo_l.zip",
            "80ffe37d8a5940d59a7384c201a2a38d4741f2f3c51eef46ebb28218a7b0ca2f",
            288_621_354,
            member="w600k_r50.onnx",
        ),
    ),
    _RegistryEntry(
        "auraface",
        "arcface",
        "Apache-2.0",
        allows_commercial_use=True,
        source=DownloadSource(
            "https://huggingface.co/fal/AuraFace-v1/resolve/af6d057c9b0ec4071d4c49c80e3539258798b609/glintr100.onnx",
            "a7933ea5330113b01c9b60351d8f4c33003f145d8470ac5f0e52ee2effe25c60",
            260_694_151,
        ),
    ),
    _RegistryEntry(
        "facenet",
        "facenet",
        "none stated; trained on research data",
        allows_commercial_use=False,
        source=DownloadSource(
            "https://github.com/timesler/facenet-pytorch/releases/download/v2.2.9/20180402-114759-vggface2.pt",
            "281cebca8662831adb987a874bdcb36e73f5b1c6dc5ee5878f305e985625d99b",
            111_898_327,
        ),
    ),
    _RegistryEntry(
        "rvm",
        "rvm",
        "GPL-3.0",
        allows_commercial_use=True,
        source=DownloadSource(
            "https://github.com/PeterL1n/RobustVideoMatting/releases/download/v1.0.0/rvm_mobilenetv3_fp32.onnx",
            "88d4531297118f595bf2fd60f6f566aec2e559393802d1f436c380f0cbbd2828",
            14_975_696,
        ),
    ),
    _RegistryEntry(
        _SFACE,
        "evaluation",
        "Apache-2.0",
        allows_commercial_use=True,
        source=DownloadSource(
            "https://huggingface.co/opencv/face_recognition_sface/resolve/main/face_recognition_sface_2021dec.onnx",
            "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79",
            38_696_353,
        ),
    ),
)


@dataclass(frozen=True)
class ModelPaths:
    """The model file of each optional network role, or None where no file is available."""

    arcface: Path | None = None
    facenet: Path | None = None
    rvm: Path | None = None

    def format_summary(self) -> str:
        """Return one line that lists the networks in use, the missing ones, and how to install those."""
        active_labels = ["MediaPipe landmarks", *([] if self.rvm else ["MediaPipe matte"]), "dlib"]
        active_labels += [_format_model_label(role, path) for role in _ROLE_FILES if (path := getattr(self, role))]
        missing_roles = [role for role in _ROLE_FILES if getattr(self, role) is None]
        summary = f"Networks: {', '.join(active_labels)}."
        if not missing_roles:
            return summary
        return format_message(
            "{} Missing: {} ({}).", summary, ", ".join(missing_roles), _format_install_hint(missing_roles)
        )


@dataclass(frozen=True)
class ModelInfo:
    """One row of the table of networks that `list_models` returns."""

    name: str
    role: str
    license: str
    allows_commercial_use: bool | None
    """Whether the license permits commercial use. None for user-supplied files, whose license is unknown."""
    location: str
    """The file path, or the string "embedded" or "absent"."""


def find_networks(download: bool = True) -> ModelPaths:
    """Return the preferred available networks: only those in GSWAP_MODELS if it is set, otherwise the cached ones.

    With `download`, missing default networks are first downloaded into the cache. A failed download is logged, not
    raised.
    """
    if user_directory := _get_user_model_directory():
        return ModelPaths(**_find_user_models(user_directory))
    if download:
        _fetch_default_models(_ROLE_FILES.keys() - _find_cached_models().keys())
    return ModelPaths(**_find_cached_models())


def find_sface() -> Path | None:
    """Return the path of SFace, found or downloaded as in `find_networks`, or None if it is unavailable.

    SFace is used only to evaluate a swap, never for training.
    """
    entry = next(entry for entry in _REGISTRY if entry.name == _SFACE)
    user_directory = _get_user_model_directory()
    path = user_directory / entry.cache_path.name if user_directory else entry.cache_path
    if not user_directory and not path.is_file():
        _fetch_default_models({entry.role})
    return path if path.is_file() else None


def resolve_speech_model(name: str | None) -> tuple[str, bool]:
    """Return the wav2vec 2.0 model to load (a directory or a Hugging Face name) and whether it must be local."""
    if name or not (user_directory := _get_user_model_directory()):
        return name or DEFAULT_SPEECH_MODEL, _is_offline()
    return str(user_directory / "wav2vec2") if (user_directory / "wav2vec2").is_dir() else DEFAULT_SPEECH_MODEL, True


def list_models() -> list[ModelInfo]:
    """List every supported network, installed or not, without downloading anything."""
    models = [
        ModelInfo("mediapipe-face", "landmarks", "Apache-2.0", True, "embedded"),
        ModelInfo("mediapipe-selfie", "matte", "Apache-2.0", True, "embedded"),
        ModelInfo("mediapipe-hands", "holdout", "Apache-2.0", True, "embedded"),
        ModelInfo("dlib", "dlib", "CC0-1.0", True, "embedded"),
    ]
    for entry in _REGISTRY:
        location = str(entry.cache_path) if entry.cache_path.is_file() else "absent"
        models.append(ModelInfo(entry.name, entry.role, entry.license, entry.allows_commercial_use, location))
    if user_directory := _get_user_model_directory():
        models += [
            ModelInfo(path.name, role, "unknown", None, str(path))
            for role, path in _find_user_models(user_directory).items()
        ]
    return models


def fetch_model(name: str) -> Path:
    """Return the cached file of the network `name`, downloading it first if it is missing."""
    entries = {entry.name: entry for entry in _REGISTRY}
    if name not in entries:
        raise UserError(f"unknown network {name!r}; the downloadable networks are {', '.join(entries)}")
    entry = entries[name]
    if not entry.allows_commercial_use:
        progress.log_message(f"{name} is not licensed for commercial use (license: {entry.license})")
    if _get_user_model_directory():
        progress.log_message(f"{name} is stored in the cache, which is ignored while GSWAP_MODELS is set")
    if not entry.cache_path.is_file():
        if _is_offline():
            raise UserError(f"cannot download {name}: GSWAP_OFFLINE is set")
        _download_entry(entry, find_reachable_urls([entry.source.url]))
    return entry.cache_path


def _fetch_default_models(roles: set[str]) -> None:
    default_entries = [
        entry for entry in _REGISTRY if entry.allows_commercial_use and entry.role in roles and not _is_offline()
    ]
    reachable_urls = find_reachable_urls(entry.source.url for entry in default_entries)
    for entry in default_entries:
        try:
            _download_entry(entry, reachable_urls)
        except UserError as error:
            progress.log_message(format_message("Continuing without {}: {}", entry.name, error.message))


def _download_entry(entry: _RegistryEntry, reachable_urls: set[str]) -> None:
    if entry.source.url not in reachable_urls:
        raise UserError(f"cannot download {entry.name}: {urlsplit(entry.source.url).netloc} is unreachable")
    download_file(entry.source, entry.cache_path, f"Downloading {entry.name}")


def _find_cached_models() -> dict[str, Path]:
    cached_entries = (
        entry for entry in reversed(_REGISTRY) if entry.role in _ROLE_FILES and entry.cache_path.is_file()
    )
    return {entry.role: entry.cache_path for entry in cached_entries}


def _is_offline() -> bool:
    return os.environ.get("GSWAP_OFFLINE", "") not in ("", "0")


def _get_user_model_directory() -> Path | None:
    environment_value = os.environ.get("GSWAP_MODELS")
    if not environment_value:
        return None
    user_directory = Path(environment_value).expanduser().resolve()
    if not user_directory.is_dir():
        raise UserError(f"GSWAP_MODELS is {environment_value}, which is not a directory")
    return user_directory


def _find_user_models(user_directory: Path) -> dict[str, Path]:
    return {
        role: user_directory / file_name
        for role, file_name in _ROLE_FILES.items()
        if (user_directory / file_name).is_file()
    }


def _format_model_label(role: str, path: Path) -> str:
    for entry in _REGISTRY:
        if entry.cache_path == path:
            return _format_entry_name(entry)
    return f"{role} ({path})"


def _format_entry_name(entry: _RegistryEntry) -> str:
    return entry.name if entry.allows_commercial_use else f"{entry.name} (non-commercial)"


def _format_install_hint(roles: list[str]) -> str:
    if user_directory := _get_user_model_directory():
        return f"put {', '.join(_ROLE_FILES[role] for role in roles)} in {user_directory}"
    default_by_role = {entry.role: entry for entry in _REGISTRY}
    names = ", ".join(_format_entry_name(default_by_role[role]) for role in roles)
    return format_message("run {list_models()} with {fetch} to download {}", names)

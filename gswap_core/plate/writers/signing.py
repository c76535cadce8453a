"""Offline signing of outputs with C2PA Content Credentials, using a studio's certificate."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gswap_core import __version__
from gswap_core.errors import UserError, format_install_hint
from gswap_core.plate.provenance import CONSENT_ID_KEY, SOURCE_TYPE_KEY, generate_consent_id, make_provenance_tags
from gswap_core.plate.validation import wrap_io_errors
from gswap_core.plate.writers.simple_writers import write_png

_CERTIFICATE_VARIABLE, _KEY_VARIABLE = "GSWAP_C2PA_CERT", "GSWAP_C2PA_KEY"
_EMBEDDABLE_FORMATS = {".mp4": "mp4", ".mov": "mov", ".png": "png", ".tif": "tif", ".tiff": "tif"}
_ALGORITHMS_BY_CURVE = {"secp256r1": "es256", "secp384r1": "es384", "secp521r1": "es512"}
# Thumbnails are disabled, since a thumbnail would publish the performer's face.
_C2PA_SETTINGS = {"builder": {"thumbnail": {"enabled": False}}, "verify": {"remote_manifest_fetch": False}}


def get_sidecar_path(media_path: Path) -> Path | None:
    """Return the path of the sidecar manifest for `media_path`, or None if its format can embed the manifest."""
    return None if media_path.suffix.lower() in _EMBEDDABLE_FORMATS else media_path.with_suffix(".c2pa")


def load_configured_signer() -> Signer | None:
    """Return the signer that the environment variables configure, or None, after verifying it on a test image."""
    certificate_path, key_path = os.environ.get(_CERTIFICATE_VARIABLE), os.environ.get(_KEY_VARIABLE)
    if not (certificate_path or key_path):
        return None
    if not (certificate_path and key_path):
        raise UserError(f"signing requires both {_CERTIFICATE_VARIABLE} and {_KEY_VARIABLE}")
    try:
        signer = Signer(Path(certificate_path), Path(key_path))
    except ImportError as error:
        raise UserError(
            f"{_CERTIFICATE_VARIABLE} is set, but c2pa is not installed: {format_install_hint('c2pa')}"
        ) from error
    with tempfile.TemporaryDirectory() as directory:
        test_image_path = Path(directory, "test.png")
        write_png(test_image_path, np.zeros((1, 1, 3), np.uint8))
        signer.sign_file(test_image_path, make_provenance_tags(generate_consent_id()))
        signer.verify_signature(test_image_path)
    return signer


class Signer:
    def __init__(self, certificate_path: Path, key_path: Path) -> None:
        import c2pa

        self._certificate_path = certificate_path
        with wrap_io_errors(certificate_path, "cannot be read"):
            certificate_chain = certificate_path.read_bytes()
        algorithm, private_key = _load_private_key(key_path)
        try:
            signer = c2pa.Signer.from_info(c2pa.C2paSignerInfo(algorithm, certificate_chain, private_key, None))
            self._context = c2pa.Context.from_dict(_C2PA_SETTINGS, signer)
        except c2pa.C2paError as error:
            raise self._make_signing_error(error) from error

    def sign_file(self, media_path: Path, provenance_tags: Mapping[str, str]) -> None:
        """Embed a signed manifest in `media_path`, or write it to the sidecar file.

        The file is not signed if `provenance_tags` contain no source type.
        """
        import c2pa

        if SOURCE_TYPE_KEY not in provenance_tags:
            return
        signed_path, sidecar_path = media_path.with_name(".signed"), get_sidecar_path(media_path)
        try:
            with (
                c2pa.Builder(_build_manifest(provenance_tags), self._context) as builder,
                media_path.open("rb") as source,
                signed_path.open("w+b") as target,
            ):
                if sidecar_path:
                    builder.set_no_embed()
                manifest = builder.sign(
                    _EMBEDDABLE_FORMATS.get(media_path.suffix.lower(), "application/octet-stream"), source, target
                )
        except c2pa.C2paError as error:
            raise self._make_signing_error(error) from error
        if sidecar_path:
            sidecar_path.write_bytes(manifest)
        else:
            signed_path.replace(media_path)

    def verify_signature(self, media_path: Path) -> None:
        """Raise `UserError` if the signature is invalid: signing succeeds even with a mismatched key."""
        import c2pa

        with media_path.open("rb") as file, c2pa.Reader(media_path.suffix[1:], file, None, self._context) as reader:
            if reader.get_validation_state() == "Invalid":
                failure_codes = {
                    failure["code"] for failure in reader.get_validation_results()["activeManifest"]["failure"]
                }
                raise self._make_signing_error(", ".join(sorted(failure_codes - {"signingCredential.untrusted"})))

    def _make_signing_error(self, cause: object) -> UserError:
        return UserError(
            f"{self._certificate_path}: cannot sign with this certificate ({' '.join(str(cause).split())})"
        )


def _load_private_key(path: Path) -> tuple[str, bytes]:
    """Return the signing algorithm and the key at `path` as PKCS #8, the only format that `c2pa` accepts."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519

    try:
        with wrap_io_errors(path, "cannot be read"):
            private_key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError) as error:
        raise UserError(f"{path}: not an unencrypted PEM private key") from error
    algorithm = "ed25519" if isinstance(private_key, ed25519.Ed25519PrivateKey) else "ps256"
    if isinstance(private_key, ec.EllipticCurvePrivateKey):
        algorithm = _ALGORITHMS_BY_CURVE.get(private_key.curve.name, "es256")
    serialization_options = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return algorithm, private_key.private_bytes(*serialization_options)


def _build_manifest(provenance_tags: Mapping[str, str]) -> dict[str, object]:
    """Return the C2PA manifest. It lists no ingredients, since they would identify the plate and the source photos."""
    software_agent = {"name": "GaussianSwap", "version": __version__}
    action = {
        "action": "c2pa.created",
        "digitalSourceType": provenance_tags[SOURCE_TYPE_KEY],
        "softwareAgent": software_agent,
    }
    return {
        "claim_generator_info": [software_agent],
        "assertions": [
            {"label": "c2pa.actions", "data": {"actions": [action]}},
            {"label": "org.gaussianswap.consent", "data": {"id": provenance_tags.get(CONSENT_ID_KEY, "")}},
        ],
    }

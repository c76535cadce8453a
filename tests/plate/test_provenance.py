import datetime
import json
import re
from xml.etree import ElementTree

import av
import pytest
from PIL import Image

from gswap_core import __version__
from gswap_core.errors import UserError
from gswap_core.plate import generate_consent_id, make_provenance_tags, open_plate, plan_output

COMPOSITE_SOURCE_TYPE = "http://cv.iptc.org/newscodes/digitalsourcetype/compositeWithTrainedAlgorithmicMedia"
OUTPUT_NAMES = ["b.mp4", "b.mov", "b.mkv", "b.png", "b.tif", "b.exr", "b.dpx"]


@pytest.fixture
def plate(tmp_path, media):
    return open_plate(media.make_video(tmp_path / "a.mp4", 1, audio_codecs=["aac"]))


def test_consent_id_is_random_and_consent_text_is_rejected():
    assert generate_consent_id() != generate_consent_id()
    with pytest.raises(ValueError, match="UUID"):
        make_provenance_tags("Jane Doe agreed on 1 May")


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_every_output_format_contains_provenance_tags(tmp_path, media, plate, name):
    previous_consent_id, consent_id = generate_consent_id(), generate_consent_id()
    first_output = media.write_plate(
        plate, tmp_path / "first" / name, provenance_tags=make_provenance_tags(previous_consent_id)
    )
    result = media.write_plate(
        open_plate(first_output), tmp_path / name, provenance_tags=make_provenance_tags(consent_id)
    )
    data = result.read_bytes()
    assert tmp_path.name.encode() not in data
    assert previous_consent_id.encode() not in data
    assert len(media.decode_video_frames(result)) == 1
    expected = {COMPOSITE_SOURCE_TYPE, f"GaussianSwap {__version__}", consent_id}
    if name.endswith(".mkv"):
        with av.open(result) as container:
            assert expected <= set(container.metadata.values())
        return
    packet = Image.open(result).info["xmp"] if name.endswith(("png", "tif")) else data
    tree = ElementTree.fromstring(re.search(rb"<x:xmpmeta.*</x:xmpmeta>", packet, re.DOTALL)[0])
    assert tree.findtext(".//{http://iptc.org/std/Iptc4xmpExt/2008-02-29/}DigitalSourceType") == COMPOSITE_SOURCE_TYPE
    assert set(tree.itertext()) == expected


def configure_signing(directory, monkeypatch, key_type="ec", validity_days=30):
    """Create a signing certificate issued by a test root key, and set the signing environment variables."""
    pytest.importorskip("c2pa", reason="requires the c2pa extra")
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec, rsa

    root_key = ec.generate_private_key(ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1()) if key_type == "ec" else rsa.generate_private_key(65537, 2048)
    now = datetime.datetime.now(datetime.UTC)
    issuer, subject = (x509.Name.from_rfc4514_string(f"CN={name},O=Studio") for name in ("Root", "Signer"))
    certificate = (
        x509.CertificateBuilder(
            issuer, subject, key.public_key(), 1, now - datetime.timedelta(9), now + datetime.timedelta(validity_days)
        )
        .add_extension(x509.BasicConstraints(False, None), True)
        .add_extension(x509.KeyUsage(True, *[False] * 8), True)
        .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.EMAIL_PROTECTION]), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(root_key.public_key()), False)
        .sign(root_key, hashes.SHA256())
    )
    pem, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    directory.mkdir(exist_ok=True)
    (directory / "chain.pem").write_bytes(certificate.public_bytes(pem))
    (directory / "key.pem").write_bytes(key.private_bytes(pem, key_format, serialization.NoEncryption()))
    monkeypatch.setenv("GSWAP_C2PA_CERT", str(directory / "chain.pem"))
    monkeypatch.setenv("GSWAP_C2PA_KEY", str(directory / "key.pem"))


def read_credentials(path):
    import c2pa

    sidecar = path.with_suffix(".c2pa")
    manifest, media_format = (
        (sidecar.read_bytes(), "application/octet-stream") if sidecar.exists() else (None, path.suffix[1:])
    )
    context = c2pa.Context.from_dict({"verify": {"remote_manifest_fetch": False}})
    with path.open("rb") as file, c2pa.Reader(media_format, file, manifest, context) as reader:
        return reader.get_validation_state(), json.dumps(reader.get_active_manifest())


@pytest.mark.parametrize(("name", "key_type"), [*((name, "ec") for name in OUTPUT_NAMES), ("b.png", "rsa")])
def test_signature_is_valid_until_output_is_modified(tmp_path, media, monkeypatch, plate, name, key_type):
    unsigned_output = media.write_plate(plate, tmp_path / name)
    configure_signing(tmp_path, monkeypatch, key_type)
    consent_id = generate_consent_id()
    result = media.write_plate(plate, tmp_path / "out" / name, provenance_tags=make_provenance_tags(consent_id))
    assert set(result.parent.iterdir()) == set(plan_output(result, plate).files)
    assert (
        media.frame_to_rgb(media.decode_video_frames(result)[0])
        == media.frame_to_rgb(media.decode_video_frames(unsigned_output)[0])
    ).all()
    state, manifest = read_credentials(result)
    assert state == "Valid"
    assert COMPOSITE_SOURCE_TYPE in manifest and consent_id in manifest
    assert "thumbnail" not in manifest and tmp_path.name not in manifest
    result.write_bytes(
        result.read_bytes().replace(b"DigitalSourceType", b"DigitalSourceTyqe").replace(b"DIGITAL", b"DIGITAM")
    )
    assert read_credentials(result)[0] == "Invalid"


def test_plan_output_rejects_invalid_signing_credentials(tmp_path, monkeypatch, plate):
    def capture_error_message():
        with pytest.raises(UserError) as exception_info:
            plan_output(tmp_path / "b.mp4", plate)
        return str(exception_info.value)

    configure_signing(tmp_path / "expired", monkeypatch, validity_days=-1)
    assert "cannot sign" in capture_error_message()
    configure_signing(tmp_path, monkeypatch)
    monkeypatch.setenv("GSWAP_C2PA_KEY", str(tmp_path / "expired" / "key.pem"))
    assert "cannot sign" in capture_error_message()
    monkeypatch.setenv("GSWAP_C2PA_KEY", str(tmp_path / "chain.pem"))
    assert "not an unencrypted PEM private key" in capture_error_message()
    monkeypatch.delenv("GSWAP_C2PA_KEY")
    assert "requires both" in capture_error_message()

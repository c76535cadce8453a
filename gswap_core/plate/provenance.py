"""Provenance metadata of outputs: the digital source type, the software version and the consent ID."""

from __future__ import annotations

import io
import struct
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO
from xml.etree import ElementTree

from gswap_core import __version__

SOURCE_TYPE_KEY, SOFTWARE_KEY, CONSENT_ID_KEY = "DigitalSourceType", "Software", "ConsentID"

_IPTC_SOURCE_TYPE_PREFIX = "http://cv.iptc.org/newscodes/digitalsourcetype/"
_XMP_NAMESPACES = {
    "x": "adobe:ns:meta/",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "gswap": "urn:gaussianswap:provenance:1:",
}
_XMP_PROPERTIES = {
    SOURCE_TYPE_KEY: "Iptc4xmpExt:DigitalSourceType",
    SOFTWARE_KEY: "xmp:CreatorTool",
    CONSENT_ID_KEY: "gswap:ConsentID",
}
# Type of the ISO base media file box that stores an XMP packet (XMP Specification Part 3).
_XMP_BOX_TYPE = b"uuid" + uuid.UUID("be7acfcb-97a9-42e8-9c71-999491e3afac").bytes
_XMP_TIFF_TAG, _TIFF_BYTE_TYPE = 700, 1


def generate_consent_id() -> str:
    """Return a random ID to store with a consent text. A hash would allow a guessed text to be verified."""
    return str(uuid.uuid4())


def make_provenance_tags(consent_id: str, over_plate: bool = True) -> dict[str, str]:
    """Return the provenance tags of an output. `over_plate` is false for a render of the avatar alone."""
    source_type = "compositeWithTrainedAlgorithmicMedia" if over_plate else "trainedAlgorithmicMedia"
    # `uuid.UUID` raises ValueError if `consent_id` is not a UUID, so the consent text cannot be published by mistake.
    return {
        SOURCE_TYPE_KEY: _IPTC_SOURCE_TYPE_PREFIX + source_type,
        SOFTWARE_KEY: f"GaussianSwap {__version__}",
        CONSENT_ID_KEY: str(uuid.UUID(consent_id)),
    }


def build_xmp_packet(provenance_tags: Mapping[str, str]) -> str:
    """Serialize `provenance_tags` as an XMP packet, or return an empty string if they contain no source type."""
    if SOURCE_TYPE_KEY not in provenance_tags:
        return ""
    root = ElementTree.Element("x:xmpmeta", {f"xmlns:{prefix}": uri for prefix, uri in _XMP_NAMESPACES.items()})
    description = ElementTree.SubElement(ElementTree.SubElement(root, "rdf:RDF"), "rdf:Description", {"rdf:about": ""})
    for key, property_name in _XMP_PROPERTIES.items():
        if key in provenance_tags:
            ElementTree.SubElement(description, property_name).text = provenance_tags[key]
    body = ElementTree.tostring(root, "unicode")
    return f'<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>{body}<?xpacket end="w"?>'


def append_xmp_box(video_path: Path, provenance_tags: Mapping[str, str]) -> None:
    """Append an XMP box to an MP4 or QuickTime file, since FFmpeg cannot write XMP together with its metadata tags."""
    if packet := build_xmp_packet(provenance_tags).encode():
        with video_path.open("ab") as file:
            file.write((4 + len(_XMP_BOX_TYPE) + len(packet)).to_bytes(4) + _XMP_BOX_TYPE + packet)


def append_xmp_tag(tiff_path: Path, provenance_tags: Mapping[str, str]) -> None:
    """Append an XMP packet, and an image file directory that references it, to a newly written TIFF.

    OpenImageIO writes only the XMP properties that it supports.
    """
    if not (packet := build_xmp_packet(provenance_tags).encode()):
        return
    with tiff_path.open("r+b") as file:
        byte_order = "<" if file.read(4).startswith(b"II") else ">"
        file.seek(*struct.unpack(f"{byte_order}I", file.read(4)))
        [entry_count], entry_struct = struct.unpack(f"{byte_order}H", file.read(2)), struct.Struct(f"{byte_order}HHII")
        entries = {fields[0]: fields for fields in entry_struct.iter_unpack(file.read(entry_count * entry_struct.size))}
        entries[_XMP_TIFF_TAG] = _XMP_TIFF_TAG, _TIFF_BYTE_TYPE, len(packet), _append_word_aligned_data(file, packet)
        table = b"".join(entry_struct.pack(*fields) for fields in sorted(entries.values()))
        ifd_offset = _append_word_aligned_data(file, struct.pack(f"{byte_order}H", len(entries)) + table + bytes(4))
        file.seek(4)
        file.write(struct.pack(f"{byte_order}I", ifd_offset))


def _append_word_aligned_data(file: BinaryIO, data: bytes) -> int:
    file_size = file.seek(0, io.SEEK_END)
    file.write(bytes(file_size % 2) + data)
    return file_size + file_size % 2

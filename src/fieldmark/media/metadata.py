"""Extracts the XMP, EXIF and IPTC blocks from photo and raw files.

A CR3 file keeps them, and a HEIC file its orientation, in nested boxes (ISO 14496-12 and
ISO 23008-12). Pixels are decoded only for a PNG whose metadata follows them.
"""

import io
import re
import struct
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

from PIL import ExifTags, Image, JpegImagePlugin, TiffImagePlugin, TiffTags
from pillow_heif import open_heif

from fieldmark.errors import PhotoError
from fieldmark.media.image import open_with_metadata

type Ifd = MutableMapping[int, Any]  # a TIFF image file directory: values by tag

JPEG_XMP = b"http://ns.adobe.com/xap/1.0/\0"
JPEG_EXTENDED_XMP = b"http://ns.adobe.com/xmp/extension/\0"
JPEG_RESOURCES = b"Photoshop 3.0\0"
EXIF_PREFIX = b"Exif\0\0"
IPTC_RESOURCE, XMP_RESOURCE, IPTC_DIGEST_RESOURCE = 0x0404, 0x0424, 0x0425
XMP_TAG, IPTC_TAG, RESOURCES_TAG, RW2_PREVIEW_TAG = 700, 33723, 34377, 46
CR3_EXIF_BOX = bytes.fromhex("85c0b687820f11e08111f4ce462b6a48")
CR3_XMP_BOX = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
# A RAF file stores the offset and length of its JPEG preview at this offset.
RAF_PREVIEW_POINTER = 84

_EXTENSION_GUID = re.compile(rb"HasExtendedXMP\W{1,20}([0-9A-Fa-f]{32})")
# XMP is UTF-8, which has no byte 0xFF, and the trailer after it starts with 0x01 0xFF.
_GIF_XMP = re.compile(rb"\x21\xff\x0bXMP DataXMP([^\xff]*)\x01\xff")
# The EXIF orientation by whether the image is mirrored left to right, and then by the number of
# counterclockwise 90-degree rotations that follow.
_EXIF_ORIENTATIONS = {False: (1, 8, 3, 6), True: (2, 5, 4, 7)}


@dataclass
class MetadataBlocks:
    """One file's metadata. EXIF values are read lazily, so the file must stay open.

    Attributes:
        xmp_packets: Serialized packets, the main one first.
        exif: The tags of IFD0 and of the EXIF IFD.
        gps: The tags of the GPS IFD.
        iptc: The IPTC-IIM datasets.
        iptc_digest: The MD5 digest of `iptc` when a program last synchronized the XMP with it.
    """

    xmp_packets: list[bytes] = field(default_factory=list)
    exif: ChainMap[int, Any] = field(default_factory=ChainMap)
    gps: ChainMap[int, Any] = field(default_factory=ChainMap)
    iptc: bytes = b""
    iptc_digest: bytes = b""


def read_photo_blocks(file: IO[bytes]) -> MetadataBlocks:
    """Return the metadata of a photo. Call it within `translate_decoder_errors`."""
    image, blocks = open_with_metadata(file), MetadataBlocks()
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        _add_jpeg_blocks(blocks, image)
    elif image.format == "TIFF":
        _add_tiff_blocks(blocks, file)
    elif image.format == "PNG":
        _add_png_blocks(blocks, image)
    elif image.format == "GIF":
        file.seek(0)
        blocks.xmp_packets += _GIF_XMP.findall(file.read())
    else:
        blocks.xmp_packets.append(image.info.get("xmp", b""))
        # Pillow re-encodes a rotated AVIF's EXIF, and replaces non-ASCII text with "?".
        info = open_heif(file).info if image.format == "AVIF" else image.info
        _add_exif_block(blocks, info.get("exif") or b"")
    return blocks


def read_raw_blocks(file: IO[bytes]) -> MetadataBlocks:
    """Return the metadata of a raw file. Call it within `translate_decoder_errors`.

    Raises:
        PhotoError: The file is not TIFF-based, CR3 or RAF.
    """
    blocks, header = MetadataBlocks(), file.read(16)
    if header.startswith(b"FUJIFILM"):
        file.seek(RAF_PREVIEW_POINTER)
        offset, length = struct.unpack(">II", file.read(8))
        file.seek(offset)
        _add_jpeg_blocks(blocks, JpegImagePlugin.JpegImageFile(io.BytesIO(file.read(length))))
    elif header[4:12] == b"ftypcrx ":
        blocks.xmp_packets.append(_read_box(file, CR3_XMP_BOX).read())
        exif_box = _read_box(file, b"moov", CR3_EXIF_BOX)
        blocks.exif.maps += [_read_ifd(_read_box(exif_box, name)) for name in (b"CMT1", b"CMT2")]
        blocks.gps.maps.append(_read_ifd(_read_box(exif_box, b"CMT4"), ExifTags.IFD.GPSInfo))
    elif header.startswith((*TiffImagePlugin.PREFIXES, b"IIRO", b"IIRS", b"MMOR", b"IIU\0")):
        _add_tiff_blocks(blocks, file)
        if header.startswith(b"IIU") and (preview := blocks.exif.get(RW2_PREVIEW_TAG)):
            _add_jpeg_blocks(blocks, JpegImagePlugin.JpegImageFile(io.BytesIO(preview)))
    else:
        raise PhotoError("it is not a TIFF-based, CR3 or RAF raw file")
    return blocks


def read_heif_orientation(file: IO[bytes]) -> int:
    """Return the EXIF orientation that equals the primary item's `irot` and `imir` properties."""
    meta = _read_box(file, b"meta")
    container = _read_box(meta, b"iprp", b"ipco")
    properties = {
        index: (box_type, _read_integer(container, 1))
        for index, (box_type, _) in enumerate(_iter_boxes(container), 1)
    }
    is_mirrored, rotation_count = False, 0
    for index in _read_primary_property_indices(meta):
        match properties.get(index):
            case (b"irot", angle):
                rotation_count += angle
            case (b"imir", axis):
                # Axis 1 swaps left and right. Axis 0 equals that plus a rotation by 180 degrees.
                is_mirrored = not is_mirrored
                rotation_count = (0 if axis & 1 else 2) - rotation_count
    return _EXIF_ORIENTATIONS[is_mirrored][rotation_count % 4]


def _add_jpeg_blocks(blocks: MetadataBlocks, image: JpegImagePlugin.JpegImageFile) -> None:
    def get_payloads(prefix: bytes) -> list[bytes]:
        return [data[len(prefix) :] for _, data in image.applist if data.startswith(prefix)]

    packets = get_payloads(JPEG_XMP)
    blocks.xmp_packets += packets
    for guid in dict.fromkeys(_EXTENSION_GUID.findall(b"".join(packets))):
        # An editor that strips the extension may keep its GUID.
        if segments := get_payloads(JPEG_EXTENDED_XMP + guid):
            # Each segment starts with the total length and its own offset, both big-endian.
            extension = b"".join(segment[8:] for segment in sorted(set(segments)))
            if len(extension) != int.from_bytes(segments[0][:4]):
                raise PhotoError("its extended XMP is incomplete")
            blocks.xmp_packets.append(extension)
    _add_exif_block(blocks, b"".join(get_payloads(EXIF_PREFIX)))
    _add_resources(blocks, b"".join(get_payloads(JPEG_RESOURCES)))


def _add_png_blocks(blocks: MetadataBlocks, image: Image.Image) -> None:
    def get_profile(name: str) -> bytes:
        """Decode ImageMagick's text chunk: an empty line, a name, a length, then hex digits."""
        lines = image.info.get(f"Raw profile type {name}", "").split("\n")
        return bytes.fromhex("".join(lines[3:]))

    packet = image.info.get("xmp") or image.info.get("XML:com.adobe.xmp", "").encode("latin-1")
    blocks.xmp_packets += [packet, get_profile("xmp")]
    app1 = get_profile("APP1")
    if app1.startswith(JPEG_XMP):
        blocks.xmp_packets.append(app1.removeprefix(JPEG_XMP))
    _add_exif_block(blocks, image.info.get("exif") or get_profile("exif") or app1)
    if (iptc := get_profile("iptc")).startswith(b"\x1c"):
        blocks.iptc = iptc
    _add_resources(blocks, iptc)
    _add_resources(blocks, get_profile("8bim"))


def _add_exif_block(blocks: MetadataBlocks, exif: bytes) -> None:
    _add_tiff_blocks(blocks, io.BytesIO(exif.removeprefix(EXIF_PREFIX).removeprefix(EXIF_PREFIX)))


def _add_tiff_blocks(blocks: MetadataBlocks, file: IO[bytes]) -> None:
    root = _read_ifd(file)
    blocks.exif.maps.append(root)
    for group, tags in [(ExifTags.IFD.Exif, blocks.exif), (ExifTags.IFD.GPSInfo, blocks.gps)]:
        if isinstance(offset := root.get(group), int):
            tags.maps.append(_read_ifd(file, group, offset))

    def get_bytes(tag: int) -> bytes:
        if not isinstance(root, TiffImagePlugin.ImageFileDirectory_v2) or tag not in root:
            return b""
        root.tagtype[tag] = TiffTags.BYTE  # writers also declare these as LONG or ASCII
        return root[tag]

    blocks.xmp_packets.append(get_bytes(XMP_TAG))
    blocks.iptc = blocks.iptc or get_bytes(IPTC_TAG)
    _add_resources(blocks, get_bytes(RESOURCES_TAG))


def _read_ifd(file: IO[bytes], group: int | None = None, offset: int = 0) -> Ifd:
    """Return the IFD at `offset`, or else the first. Without a TIFF header it is empty."""
    file.seek(0)
    header = file.read(16)
    if len(header) < 16 or header[:2] not in (b"II", b"MM"):
        return {}
    if header[:4] not in (b"II+\0", b"MM\0+"):  # ORF and RW2 have their own magic numbers
        header = (b"II*\0" if header[:2] == b"II" else b"MM\0*") + header[4:8]
    ifd = TiffImagePlugin.ImageFileDirectory_v2(header, group=group)
    file.seek(offset or ifd.next)
    ifd.load(file)
    return ifd


def _add_resources(blocks: MetadataBlocks, content: bytes) -> None:
    resources = dict(_iter_resources(content))
    blocks.xmp_packets.append(resources.get(XMP_RESOURCE, b""))
    blocks.iptc = blocks.iptc or resources.get(IPTC_RESOURCE, b"")
    blocks.iptc_digest = blocks.iptc_digest or resources.get(IPTC_DIGEST_RESOURCE, b"")


def _iter_resources(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield Photoshop's image resources. Names and payloads are padded to even lengths."""
    file = io.BytesIO(content)
    with suppress(struct.error):
        while file.read(4) in (b"8BIM", b"AgHg", b"DCSR", b"MeSa", b"PHUT"):
            resource_id, name_length = struct.unpack(">HB", file.read(3))
            file.read(name_length | 1)
            (length,) = struct.unpack(">I", file.read(4))
            yield resource_id, file.read(length)
            file.read(length % 2)


def _iter_boxes(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield each box's type and payload length, with `file` positioned at the payload.

    The type of a `uuid` box is its 16-byte UUID.
    """
    file_end, start = file.seek(0, io.SEEK_END), 0
    while start + 8 <= file_end:
        file.seek(start)
        length, box_type = _read_integer(file, 4), file.read(4)
        length = _read_integer(file, 8) if length == 1 else length or file_end - start
        if box_type == b"uuid":
            box_type = file.read(16)
        start += length
        if not file.tell() <= start <= file_end:
            return
        yield box_type, start - file.tell()


def _read_box(file: IO[bytes], *path: bytes) -> io.BytesIO:
    """Return the payload of the first box at `path`, which is empty if there is none."""
    for box_type, length in _iter_boxes(file):
        if box_type == path[0]:
            # The children of `meta` follow a version and flags.
            payload = io.BytesIO(file.read(length)[4 if box_type == b"meta" else 0 :])
            return _read_box(payload, *path[1:]) if path[1:] else payload
    return io.BytesIO()


def _read_primary_property_indices(meta: IO[bytes]) -> list[int]:
    primary_id = int.from_bytes(_read_box(meta, b"pitm").read()[4:])
    associations = _read_box(meta, b"iprp", b"ipma")
    version, flags = _read_integer(associations, 1), _read_integer(associations, 3)
    index_size, index_mask = (2, 0x7FFF) if flags & 1 else (1, 0x7F)
    for _ in range(_read_integer(associations, 4)):
        item_id = _read_integer(associations, 4 if version else 2)
        count = _read_integer(associations, 1)
        indices = [_read_integer(associations, index_size) & index_mask for _ in range(count)]
        if item_id == primary_id:
            return indices
    return []


def _read_integer(file: IO[bytes], byte_count: int) -> int:
    if len(content := file.read(byte_count)) < byte_count:
        raise EOFError("a box is truncated")
    return int.from_bytes(content)

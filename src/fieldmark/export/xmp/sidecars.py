"""Merges a result into a photo's XMP sidecars: darktable's `a.jpg.xmp`, or Adobe's short `a.xmp`.

A new sidecar starts from the file's embedded metadata, because photo managers read it instead.
"""

import errno
import os
import re
from collections import defaultdict
from functools import lru_cache
from pathlib import Path

from fieldmark.errors import PhotoError
from fieldmark.export.xmp import conversion, fields
from fieldmark.export.xmp.fields import FLAT_KEYWORDS
from fieldmark.export.xmp.packet import Packet, XmpError
from fieldmark.media.image import (
    PHOTO_SUFFIXES,
    PhotoGeometry,
    read_geometry,
    translate_decoder_errors,
)
from fieldmark.media.metadata import (
    MetadataBlocks,
    read_heif_orientation,
    read_photo_blocks,
    read_raw_blocks,
)
from fieldmark.results import Result
from fieldmark.utils.files import read_permissions, write_atomically
from fieldmark.utils.output import TemporaryFiles, translate_write_errors
from fieldmark.utils.progress import log

RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq"}
    | {".kdc", ".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".ori", ".pef", ".raf", ".raw"}
    | {".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"}
)
MAX_SIDECAR_BYTES = 64 << 20
# These would fail every later photo too, so the run stops and can be resumed.
OUT_OF_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
ORIENTATION = "tiff:Orientation"
# These formats store their rotation in the container, and every decoder applies it.
HEIF_FORMATS = ("HEIF", "AVIF")
# darktable embeds the edits of an exported photo as a log, but applies those of a sidecar.
DARKTABLE_EDITS = ("history", "mask", "iop_order", "blendop", "multi_", "raw_params")

_PACKET_TRAILER = re.compile(rb"<\?xpacket\s+end=")
_XML_DECLARATION = re.compile(r"<\?xml\s[^>]*>")
# Adobe's parser, which photo managers use, reads control characters as spaces, and bytes that
# are not UTF-8 as Windows-1252.
_REPAIRS = {code: " " for code in range(32) if chr(code) not in "\t\n\r"} | {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)
}


class SidecarWriter:
    """Finds and updates sidecars. A raw sibling is a raw file with a photo's directory and stem."""

    def __init__(self, temporary_files: TemporaryFiles, lightroom: bool = False) -> None:
        self._temporary_name, self._lightroom = temporary_files.filename, lightroom
        # A directory walk returns to the parent directories, so several listings are cached.
        self._list_directory = lru_cache(maxsize=16)(_list_names_by_stem)

    def write_result(self, photo: Path, result: Result) -> int:
        """Merge `result` into each sidecar of `photo`, and return the number that failed.

        A sidecar that cannot be read, initialized or written is left as it is, with a warning.
        """
        failure_count = 0
        for path in self._get_output_paths(photo):
            raw_siblings = [] if path.stem == photo.name else self._find_raw_siblings(photo)
            with translate_write_errors(path):
                try:
                    _merge_result(path, photo, raw_siblings, result, self._temporary_name)
                except (XmpError, PhotoError, OSError) as error:
                    if isinstance(error, OSError) and error.errno in OUT_OF_SPACE_ERRNOS:
                        raise
                    failure_count += 1
                    cause = getattr(error, "strerror", None) or error
                    log.warning("Did not write %s: %s. Fix that, and run again.", path, cause)
        return failure_count

    def find_existing(self, photo: Path) -> list[Path]:
        """Return the photo's existing sidecars, without those of its raw siblings."""
        short = None if self._find_raw_siblings(photo) else self._get_short_path(photo)
        paths = short, self._get_path(photo, photo.name)
        return [path for path in paths if path and os.path.isfile(path)]

    def _get_output_paths(self, photo: Path) -> list[Path]:
        """Return the sidecars to write. A new one hides an old one, so old ones take precedence."""
        full, short = self._get_path(photo, photo.name), self._get_short_path(photo)
        has_raw_sibling = bool(self._find_raw_siblings(photo))
        if short is None or (has_raw_sibling and not self._lightroom):
            return [full]
        if self._lightroom:
            return [short, full] if has_raw_sibling or os.path.lexists(full) else [short]
        return [path for path in (short, full) if os.path.lexists(path)] or [full]

    def _find_raw_siblings(self, photo: Path) -> list[Path]:
        """Return the raw files with the photo's stem. A DNG, whose XMP is embedded, comes last."""
        siblings = self._find_siblings(photo, photo.stem)
        raw_files = [path for path in siblings if path.suffix.lower() in RAW_SUFFIXES]
        return sorted(raw_files, key=lambda path: path.suffix.lower() == ".dng")

    def _get_short_path(self, photo: Path) -> Path | None:
        """None if it could be another photo's, as with `a.png`, or `a.jpg` for `a.jpg.png`."""
        is_ambiguous = os.path.isfile(photo.parent / photo.stem) or any(
            path.suffix.lower() in PHOTO_SUFFIXES and path.name != photo.name
            for path in self._find_siblings(photo, photo.stem)
        )
        return None if is_ambiguous else self._get_path(photo, photo.stem)

    def _get_path(self, photo: Path, stem: str) -> Path:
        """Return the path of `stem`.xmp, with the suffix in the case of an existing sidecar."""
        siblings = self._find_siblings(photo, stem)
        paths = (path for path in siblings if path.stem == stem and path.suffix.lower() == ".xmp")
        return next(paths, photo.with_name(f"{stem}.xmp"))

    def _find_siblings(self, photo: Path, stem: str) -> list[Path]:
        names = self._list_directory(photo.parent).get(stem.casefold(), [])
        return [photo.with_name(name) for name in names]


def _list_names_by_stem(directory: Path) -> dict[str, list[str]]:
    try:
        names = sorted(os.listdir(directory))
    except OSError:
        return {}
    names_by_stem = defaultdict(list)
    for name in names:
        names_by_stem[os.path.splitext(name)[0].casefold()].append(name)
    return names_by_stem


def _merge_result(
    path: Path, photo: Path, raw_siblings: list[Path], result: Result, temporary_name: str
) -> None:
    """Update the sidecar at `path`, which describes `raw_siblings` or, without any, `photo`."""
    old_content = _read_sidecar(path)
    packet = Packet(old_content) if old_content else Packet()
    # A raw file may have another crop or orientation, so its sidecar gets no regions.
    geometry = None if raw_siblings else read_container_geometry(photo)
    if needs_metadata := not old_content or _has_only_results(packet):
        if old_content:
            fields.remove_own_keywords(packet)
            packet.set_toolkit()
        if geometry:
            _copy_photo_metadata(photo, geometry, packet)
        for raw in raw_siblings:
            _copy_metadata(raw, packet, is_raw=True)
    fields.set_keywords(packet, result)
    if geometry:
        fields.set_regions(packet, result.subjects, geometry)
    if (new_content := bytes(packet)) == old_content:
        return
    if len(new_content) > MAX_SIDECAR_BYTES:
        raise XmpError(f"it would be larger than {MAX_SIDECAR_BYTES >> 20} MB")
    target = path.resolve()  # a symlink is followed, not replaced
    with write_atomically(
        target,
        temporary_path=target.with_name(temporary_name),
        sync=True,  # a power failure must not lose the user's edits
        permissions=None if needs_metadata else read_permissions(target),
        sources=[photo, *raw_siblings, target],
    ) as file:
        file.write(new_content)


def read_container_geometry(photo: Path) -> PhotoGeometry:
    """As `read_geometry`, but with a HEIC's own orientation, which its decoder reports as 1."""
    if (geometry := read_geometry(photo)).format != "HEIF":
        return geometry
    with translate_decoder_errors(), photo.open("rb") as file:
        return geometry._replace(orientation=read_heif_orientation(file))


def _copy_photo_metadata(photo: Path, geometry: PhotoGeometry, sidecar: Packet) -> None:
    """Add the photo's XMP, EXIF and IPTC properties that `sidecar` lacks, or raise `XmpError`."""
    _copy_metadata(photo, sidecar, is_raw=False)
    # The XMP's own value could repeat the container's rotation, or override a newer EXIF tag.
    if geometry.format in HEIF_FORMATS:
        sidecar.delete(ORIENTATION)
    elif geometry.orientation != 1 or sidecar.find(ORIENTATION) is not None:
        sidecar.set_values(ORIENTATION, [str(geometry.orientation)])


def _copy_metadata(source: Path, sidecar: Packet, is_raw: bool) -> None:
    if is_raw and not source.is_file():
        raise XmpError(f"{source.name} is not a file")
    try:
        with translate_decoder_errors(), source.open("rb") as file:
            packet = _reconcile_blocks((read_raw_blocks if is_raw else read_photo_blocks)(file))
    except PhotoError as error:
        cause = error.__cause__ if isinstance(error.__cause__, XmpError) else error
        raise XmpError(
            f"it would hide the metadata in {source.name}, which is unreadable: {cause}"
        ) from error
    packet.delete("xmpNote:HasExtendedXMP")  # it points to segments of the JPEG
    for prefix in DARKTABLE_EDITS:
        packet.delete_matching(f"darktable:{prefix}")
    if packet.get_values("crs:AlreadyApplied") == ["True"]:
        packet.delete_matching("crs:")
    sidecar.add_missing(packet)
    fields.add_keywords(sidecar, packet.get_values(FLAT_KEYWORDS))


def _reconcile_blocks(blocks: MetadataBlocks) -> Packet:
    """Merge in order of precedence: IPTC edited after the XMP, XMP, EXIF, IPTC, Windows tags."""
    packet = _parse_packets(blocks.xmp_packets)
    iptc = {
        name: conversion.restore_truncated(name, values, packet.get_values(name))
        for name, values in conversion.convert_iptc(blocks.iptc).items()
    }
    windows = conversion.convert_windows_tags(blocks.exif)
    fields.add_keywords(packet, iptc.pop(FLAT_KEYWORDS, []) + windows.pop(FLAT_KEYWORDS, []))
    if conversion.is_edited_after_xmp(blocks.iptc, blocks.iptc_digest):
        for name, values in iptc.items():
            packet.set_values(name, values)
    gps = conversion.convert_gps(blocks.gps)
    if packet.get_values("exif:GPSAltitude"):  # its sign must come from the same source
        gps.pop("exif:GPSAltitudeRef", None)
    for name, values in (windows | iptc | conversion.convert_exif(blocks.exif) | gps).items():
        if not packet.get_values(name):
            packet.set_values(name, values)
    return packet


def _parse_packets(contents: list[bytes]) -> Packet:
    merged = Packet()
    for content in contents:
        # Writers leave padding, terminators and remains of a longer packet around the XML.
        document = _PACKET_TRAILER.split(content, 1)[0]
        if b"RDF" in document.replace(b"\0", b""):  # without it there are no properties to hide
            text = document.decode("utf-8", "surrogateescape").translate(_REPAIRS)
            try:
                merged.add_missing(Packet(_XML_DECLARATION.sub("", text, 1).strip().encode()))
            except XmpError as error:
                raise XmpError(f"malformed XMP packet ({error})") from error
    return merged


def _has_only_results(packet: Packet) -> bool:
    """Return whether fieldmark wrote `packet` without the photo's metadata, and nothing resaved it.

    Such a sidecar names no toolkit. Photo managers name theirs, and so does a complete sidecar.
    """
    return (
        not packet.has_toolkit()
        and packet.find(fields.ADDED_KEYWORDS) is not None
        and packet.has_only(*fields.RESULT_PROPERTIES)
    )


def _read_sidecar(path: Path) -> bytes | None:
    if not os.path.lexists(path):
        return None
    if not path.is_file():
        raise XmpError("it is not a file")
    if path.stat().st_size > MAX_SIDECAR_BYTES:
        raise XmpError(f"it is larger than {MAX_SIDECAR_BYTES >> 20} MB")
    if not os.access(path, os.W_OK):
        raise XmpError("it is write-protected")
    return path.read_bytes()

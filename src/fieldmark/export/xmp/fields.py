"""A result as XMP properties: keywords in the three lists that photo managers read, and regions.

Regions follow the Metadata Working Group's Guidelines for Handling Image Metadata 2.0, section 5.9.
"""

from collections.abc import Container, Sequence

import numpy as np

from fieldmark.export.xmp import packet as xmp
from fieldmark.media.image import PhotoGeometry
from fieldmark.results import (
    NO_SUBJECT,
    UNKNOWN,
    Result,
    Subject,
    format_percent,
    get_status,
    get_warnings,
)
from fieldmark.utils.boxes import get_box_center, get_box_size

FLAT_KEYWORDS = "dc:subject"
LIGHTROOM_KEYWORDS = "lr:hierarchicalSubject"
DIGIKAM_KEYWORDS = "digiKam:TagsList"
# The flat keywords that fieldmark added, as opposed to equal ones that a user had assigned.
ADDED_KEYWORDS = "fieldmark:AddedKeywords"
REGIONS, DIMENSIONS = "mwg-rs:Regions", "mwg-rs:AppliedToDimensions"
RESULT_PROPERTIES = (FLAT_KEYWORDS, LIGHTROOM_KEYWORDS, DIGIKAM_KEYWORDS, ADDED_KEYWORDS, REGIONS)

ROOT_KEYWORD = "fieldmark"
REGION_PREFIX = "fieldmark: "  # starts the description of each region that a later run may replace
SEPARATORS = {LIGHTROOM_KEYWORDS: "|", DIGIKAM_KEYWORDS: "/"}
# Neither hierarchy can escape its separator, so homoglyphs replace it within a level.
_HOMOGLYPHS = str.maketrans({"|": "\N{BROKEN BAR}", "/": "\N{DIVISION SLASH}"})


def set_keywords(packet: xmp.Packet, result: Result) -> None:
    """Replace the keywords of an earlier run with those of `result`, and keep the user's."""
    user_paths = [
        text.split(separator)
        for name, separator in SEPARATORS.items()
        for text in packet.get_array_texts(name)
        if not _is_own_path(text, name)
    ]
    levels = {level for path in user_paths for level in path}
    stale = set(packet.get_array_texts(ADDED_KEYWORDS)) - levels
    user_keywords = [text for text in packet.get_array_texts(FLAT_KEYWORDS) if text not in stale]

    keywords = [keyword for subject in result.subjects for keyword in _get_keywords(subject)]
    unique_keywords = dict.fromkeys(map(xmp.sanitize_text, keywords or [NO_SUBJECT]))
    added = [keyword for keyword in unique_keywords if keyword not in user_keywords]
    own_paths = list(map(_get_keyword_path, result.subjects)) or [[ROOT_KEYWORD, NO_SUBJECT]]
    flat_paths = [[keyword] for keyword in user_keywords if keyword not in levels]
    _replace_items(packet, FLAT_KEYWORDS, stale, added)
    for name, separator in SEPARATORS.items():
        texts = packet.get_array_texts(name)
        # A program reads only the first list that it finds, so a new list must hide no keyword.
        new = own_paths if texts else [*user_paths, *flat_paths, *own_paths]
        old = {text for text in texts if _is_own_path(text, name)}
        _replace_items(packet, name, old, [_join_path(path, separator) for path in new])
    _replace_items(packet, ADDED_KEYWORDS, packet.get_array_texts(ADDED_KEYWORDS), added)


def add_keywords(packet: xmp.Packet, keywords: Sequence[str]) -> None:
    """Add plain keywords to the flat list, and to each non-empty hierarchy that lacks them."""
    present = set(packet.get_array_texts(FLAT_KEYWORDS))
    if not (missing := [keyword for keyword in keywords if keyword not in present]):
        return
    _replace_items(packet, FLAT_KEYWORDS, (), missing)
    for name, separator in SEPARATORS.items():
        if texts := packet.get_array_texts(name):
            levels = {level for text in texts for level in text.split(separator)}
            paths = [_join_path([text], separator) for text in missing if text not in levels]
            _replace_items(packet, name, (), paths)


def remove_own_keywords(packet: xmp.Packet) -> None:
    """Remove the plain keywords that fieldmark added, and its record of them."""
    _replace_items(packet, FLAT_KEYWORDS, packet.get_array_texts(ADDED_KEYWORDS), ())
    packet.delete(ADDED_KEYWORDS)


def _get_keywords(subject: Subject) -> list[str]:
    return get_warnings(subject) + [subject.candidates[0].label] * subject.known


def _get_keyword_path(subject: Subject) -> list[str]:
    label = xmp.sanitize_text(subject.candidates[0].label).translate(_HOMOGLYPHS)
    return [ROOT_KEYWORD, get_status(subject)] + [label] * subject.known


def _join_path(path: Sequence[str], separator: str) -> str:
    homoglyph = separator.translate(_HOMOGLYPHS)
    return separator.join(level.replace(separator, homoglyph) for level in path)


def _is_own_path(text: str, name: str) -> bool:
    return text.startswith(ROOT_KEYWORD + SEPARATORS[name])


def _replace_items(packet: xmp.Packet, name: str, old: Container[str], new: Sequence[str]) -> None:
    element = packet.find_or_add(name)
    array = xmp.ensure_array(element, "rdf:Seq" if name == DIGIKAM_KEYWORDS else "rdf:Bag")
    for item in xmp.get_items(array):
        if xmp.get_text(item) in old:
            array.remove(item)
    for text in dict.fromkeys(new):
        xmp.add_element(array, "rdf:li", text)
    xmp.indent_property(element)


def set_regions(packet: xmp.Packet, subjects: Sequence[Subject], geometry: PhotoGeometry) -> None:
    """Replace the regions of an earlier run with those of `subjects`, and keep the user's."""
    if not subjects and packet.find(REGIONS) is None:
        return
    regions = packet.find_or_add(REGIONS)
    struct = xmp.ensure_struct(regions)
    if (region_list := struct.find("mwg-rs:RegionList", xmp.NAMESPACES)) is None:
        region_list = xmp.add_element(struct, "mwg-rs:RegionList")
    array = xmp.ensure_array(region_list)
    for item in xmp.get_items(array):
        if xmp.get_field_text(item, "mwg-rs:Description").startswith(REGION_PREFIX):
            array.remove(item)
    if not xmp.get_items(array):  # otherwise the dimensions belong to the user's regions
        for old in struct.findall(DIMENSIONS, xmp.NAMESPACES):
            struct.remove(old)
        width, height = map(str, geometry.stored_size)
        xmp.add_element(
            struct, DIMENSIONS, {"stDim:w": width, "stDim:h": height, "stDim:unit": "pixel"}
        )
    for subject in subjects:
        xmp.add_element(array, "rdf:li", _make_region(subject, geometry))
    xmp.indent_property(regions)
    if not xmp.get_items(array):
        xmp.remove_element(regions)


def _compute_stored_area(subject: Subject, geometry: PhotoGeometry) -> list[float]:
    """Return center x, center y, width and height as fractions of the stored, unrotated image."""
    box = np.divide(subject.box, geometry.size * 2).clip(0, 1)
    center = get_box_center(box)
    area = np.array([np.where(geometry.flips, 1 - center, center), get_box_size(box)])
    return (area[:, ::-1] if geometry.is_transposed else area).ravel().tolist()


def _make_region(subject: Subject, geometry: PhotoGeometry) -> xmp.Struct:
    """The region has no type, because the standard has only faces, pets, focus and bar codes."""
    best = subject.candidates[0]
    values = _compute_stored_area(subject, geometry)
    area = {f"stArea:{name}": f"{value:.6f}" for name, value in zip("xywh", values, strict=True)}
    notes = get_warnings(subject) + [format_percent(best.probability)] * subject.known
    return {
        "mwg-rs:Name": xmp.sanitize_text(best.label) if subject.known else UNKNOWN,
        "mwg-rs:Description": REGION_PREFIX + ", ".join(notes),
        "mwg-rs:Area": area | {"stArea:unit": "normalized"},
    }

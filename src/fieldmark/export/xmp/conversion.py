"""Converts EXIF tags and IPTC-IIM datasets to XMP properties.

EXIF follows the mappings of the MWG guidelines and CIPA DC-010, and IPTC that of IPTC Core.
"""

import csv
import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

from PIL.ExifTags import GPS, Base
from PIL.TiffImagePlugin import IFDRational

# The values of each XMP property, by qualified name. A simple property has one.
type Properties = dict[str, list[str]]
type Tags = Mapping[int, Any]

PADDING = "\0 \t\r\n"
TEXT_TAGS = {
    "dc:description": Base.ImageDescription,
    "dc:rights": Base.Copyright,
    "xmp:CreatorTool": Base.Software,
    "tiff:Make": Base.Make,
    "tiff:Model": Base.Model,
    "exif:ImageUniqueID": Base.ImageUniqueID,
    "exifEX:CameraOwnerName": Base.CameraOwnerName,
    "exifEX:BodySerialNumber": Base.BodySerialNumber,
    "exifEX:LensMake": Base.LensMake,
    "exifEX:LensModel": Base.LensModel,
    "exifEX:LensSerialNumber": Base.LensSerialNumber,
}
NUMBER_TAGS = {
    "xmp:Rating": Base.Rating,
    "MicrosoftPhoto:Rating": Base.RatingPercent,
    "exif:ExposureTime": Base.ExposureTime,
    "exif:FNumber": Base.FNumber,
    "exif:ExposureProgram": Base.ExposureProgram,
    "exif:ISOSpeedRatings": Base.ISOSpeedRatings,
    "exif:ExposureBiasValue": Base.ExposureBiasValue,
    "exif:SubjectDistance": Base.SubjectDistance,
    "exif:MeteringMode": Base.MeteringMode,
    "exif:FocalLength": Base.FocalLength,
    "exif:ExposureMode": Base.ExposureMode,
    "exif:WhiteBalance": Base.WhiteBalance,
    "exif:FocalLengthIn35mmFilm": Base.FocalLengthIn35mmFilm,
}
# The tags of the time, of its fraction of a second and of its offset from UTC.
TIME_TAGS: dict[str, tuple[int, int, int | None]] = {
    # Given an offset here, Exiv2 shifts the capture time into the reader's time zone.
    "photoshop:DateCreated": (Base.DateTimeOriginal, Base.SubsecTimeOriginal, None),
    "exif:DateTimeOriginal": (
        Base.DateTimeOriginal,
        Base.SubsecTimeOriginal,
        Base.OffsetTimeOriginal,
    ),
    "xmp:CreateDate": (Base.DateTimeDigitized, Base.SubsecTimeDigitized, Base.OffsetTimeDigitized),
    "xmp:ModifyDate": (Base.DateTime, Base.SubsecTime, Base.OffsetTime),
}
WINDOWS_TAGS = {
    "dc:title": Base.XPTitle,
    "dc:description": Base.XPSubject,
    "dc:creator": Base.XPAuthor,
    "dc:subject": Base.XPKeywords,
    "exif:UserComment": Base.XPComment,
}
# What cameras write as the description of every photo.
_DEFAULT_DESCRIPTION = re.compile(r"[A-Z ]*DIGITAL CAMERA|SONY DSC")
# Each dataset's number in the application record, and its length limit in bytes.
DATASETS = {
    "dc:title": (5, 64),
    "photoshop:Urgency": (10, 1),
    "Iptc4xmpCore:SubjectCode": (12, 236),
    "photoshop:Category": (15, 3),
    "photoshop:SupplementalCategories": (20, 32),
    "dc:subject": (25, 64),
    "photoshop:Instructions": (40, 256),
    "dc:creator": (80, 32),
    "photoshop:AuthorsPosition": (85, 32),
    "photoshop:City": (90, 32),
    "Iptc4xmpCore:Location": (92, 32),
    "photoshop:State": (95, 32),
    "Iptc4xmpCore:CountryCode": (100, 3),
    "photoshop:Country": (101, 64),
    "photoshop:TransmissionReference": (103, 32),
    "photoshop:Headline": (105, 256),
    "photoshop:Credit": (110, 32),
    "photoshop:Source": (115, 32),
    "dc:rights": (116, 128),
    "dc:description": (120, 2000),
    "photoshop:CaptionWriter": (122, 32),
}
# The numbers of the date and the time dataset.
DATE_DATASETS = {"photoshop:DateCreated": (55, 60), "xmp:CreateDate": (62, 63)}
APPLICATION_RECORD, CODED_CHARACTER_SET = 2, (1, 90)
# ISO 2022 designates each part of ISO 8859 by the last byte of an escape sequence.
ISO_8859_PARTS = dict(zip(b"ABCDLGFHMb", (1, 2, 3, 4, 5, 6, 7, 8, 9, 15), strict=True))


def _decode_undeclared(content: bytes) -> str:
    """Decode a field without a declared encoding by the MWG rule: UTF-8 if valid, else legacy."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")


def _is_valid_date(text: str) -> bool:
    """Return whether `text` is an ISO 8601 date or time. An unset camera clock writes zeros."""
    try:
        datetime.fromisoformat(text)
    except ValueError:
        return False
    return True


def convert_exif(tags: Tags) -> Properties:
    """Return the XMP equivalents of the valid, non-empty tags of IFD0 and the EXIF IFD."""
    values = {name: _get_text(tags, tag) for name, tag in TEXT_TAGS.items()}
    values |= {name: _format_number(tags, tag) for name, tag in NUMBER_TAGS.items()}
    values |= {name: _format_time(tags, *time_tags) for name, time_tags in TIME_TAGS.items()}
    values["exif:UserComment"] = _decode_user_comment(_get_bytes(tags, Base.UserComment))
    if _DEFAULT_DESCRIPTION.fullmatch(values["dc:description"]):
        del values["dc:description"]
    properties = {name: [value] for name, value in values.items() if value}
    if artists := _split_artists(_get_text(tags, Base.Artist)):
        properties["dc:creator"] = artists
    return properties


def convert_windows_tags(tags: Tags) -> Properties:
    """Return the XMP equivalents of the UTF-16 tags that Windows Explorer writes."""
    properties = {}
    for name, tag in WINDOWS_TAGS.items():
        text = _get_bytes(tags, tag).decode("utf-16-le", "ignore")
        parts = text.split(";") if tag in (Base.XPAuthor, Base.XPKeywords) else [text]
        if values := [value for part in parts if (value := part.strip(PADDING))]:
            properties[name] = values
    return properties


def convert_gps(tags: Tags) -> Properties:
    """Return the XMP equivalents of the position, altitude, direction and time in a GPS IFD."""
    values = {
        "exif:GPSLatitude": _format_coordinate(tags, GPS.GPSLatitude, GPS.GPSLatitudeRef),
        "exif:GPSLongitude": _format_coordinate(tags, GPS.GPSLongitude, GPS.GPSLongitudeRef),
        "exif:GPSMapDatum": _get_text(tags, GPS.GPSMapDatum),
        "exif:GPSImgDirection": _format_number(tags, GPS.GPSImgDirection),
        "exif:GPSImgDirectionRef": _get_text(tags, GPS.GPSImgDirectionRef),
        "exif:GPSHPositioningError": _format_number(tags, GPS.GPSHPositioningError),
    }
    if altitude := _format_number(tags, GPS.GPSAltitude):
        is_below_sea_level = tags.get(GPS.GPSAltitudeRef) in (1, b"\1")
        values |= {"exif:GPSAltitude": altitude, "exif:GPSAltitudeRef": f"{is_below_sea_level:d}"}
    if (seconds := _sum_sexagesimal(tags.get(GPS.GPSTimeStamp))) is not None:
        date, total = _get_text(tags, GPS.GPSDateStamp).replace(":", "-"), int(seconds)
        timestamp = f"{date}T{total // 3600:02}:{total // 60 % 60:02}:{total % 60:02}Z"
        values["exif:GPSTimeStamp"] = timestamp if _is_valid_date(timestamp) else ""
    return {name: [value] for name, value in values.items() if value}


def _get_scalar(tags: Tags, tag: int) -> object:
    """Return a tag's first value. Pillow gives a tuple or a scalar, depending on the tag."""
    value = tags.get(tag)
    return value[0] if isinstance(value, tuple) and value else value


def _get_bytes(tags: Tags, tag: int) -> bytes:
    """Return a text tag's stored bytes. Pillow decodes the ASCII type as Latin-1."""
    value = _get_scalar(tags, tag)
    if isinstance(value, str):
        return value.encode("latin-1")
    return value if isinstance(value, bytes) else b""


def _get_text(tags: Tags, tag: int) -> str:
    """Copyright has two NUL-terminated parts, the photographer's and the editor's."""
    parts = _get_bytes(tags, tag).split(b"\0")[: 2 if tag == Base.Copyright else 1]
    return "\n".join(map(_decode_undeclared, parts)).strip(PADDING)


def _split_artists(text: str) -> list[str]:
    """MWG separates names with a semicolon, and quotes a name that contains one."""
    if len(text) > csv.field_size_limit():
        return [text]
    rows = csv.reader(text.splitlines(), delimiter=";", skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()]


def _decode_user_comment(content: bytes) -> str:
    """The first eight bytes name the encoding."""
    code, text = content[:8], content[8:]
    if code == b"UNICODE\0":
        # Writers disagree on the byte order. High bytes vary less than low bytes in any script.
        is_big_endian = (len(set(text[::2])), text[:1]) < (len(set(text[1::2])), text[1:2])
        encoding = "utf-16-be" if is_big_endian else "utf-16-le"
        has_bom = text.startswith((b"\xff\xfe", b"\xfe\xff"))
        return text.decode("utf-16" if has_bom else encoding, "ignore").strip(PADDING)
    if code.strip(b"\0 ") not in (b"", b"ASCII"):
        return ""
    return _decode_undeclared(text.partition(b"\0")[0]).strip(PADDING)


def _format_number(tags: Tags, tag: int) -> str:
    value = _get_scalar(tags, tag)
    if isinstance(value, IFDRational):
        return f"{value.numerator}/{value.denominator}" if value.denominator else ""
    return str(value) if isinstance(value, int) else ""


def _format_time(tags: Tags, time_tag: int, fraction_tag: int, offset_tag: int | None) -> str:
    timestamp = _get_text(tags, time_tag).replace(" ", "T", 1)
    timestamp = timestamp[:10].replace(":", "-") + timestamp[10:]
    if not _is_valid_date(timestamp):
        return ""
    if re.fullmatch(r".{10}T\d\d:\d\d:\d\d", timestamp):
        if re.fullmatch("[0-9]+", fraction := _get_text(tags, fraction_tag)):
            timestamp += f".{fraction}"
        offset = _get_text(tags, offset_tag) if offset_tag else ""
        if re.fullmatch("[+-][01][0-9]:[0-5][0-9]", offset):
            timestamp += offset
    return timestamp


def _format_coordinate(tags: Tags, value_tag: int, reference_tag: int) -> str:
    """XMP has degrees, decimal minutes and the hemisphere, as in `51,30.25N`."""
    seconds, reference = _sum_sexagesimal(tags.get(value_tag)), _get_text(tags, reference_tag)
    if seconds is None or reference not in ("N", "S", "E", "W"):
        return ""
    degrees, minutes = divmod(round(seconds / 60, 8), 60)
    return f"{degrees:.0f},{minutes:.8f}{reference}"


def _sum_sexagesimal(parts: object) -> float | None:
    """Return degrees or hours, minutes and seconds in seconds. Without a fix they are 0/0."""
    if not isinstance(parts, tuple) or not 1 <= len(parts) <= 3:
        return None
    values = [math.nan if isinstance(part, str | bytes) else abs(float(part)) for part in parts]
    seconds = (value * 60 ** (2 - index) for index, value in enumerate(values))
    return sum(filter(math.isfinite, seconds)) if math.isfinite(values[0]) else None


def convert_iptc(content: bytes) -> Properties:
    """Return the XMP equivalents of the non-empty datasets in `content`."""
    datasets = defaultdict(list)
    for key, value in _iter_datasets(content):
        datasets[key].append(value)
    encoding = _get_encoding(b"".join(datasets[CODED_CHARACTER_SET]))

    def get_texts(number: int) -> list[str]:
        # A length limit can cut a character in two, hence "ignore".
        texts = (
            value.decode(encoding, "ignore") if encoding else _decode_undeclared(value)
            for value in datasets[APPLICATION_RECORD, number]
        )
        return [stripped for text in texts if (stripped := text.strip(PADDING))]

    properties = {name: get_texts(number) for name, (number, _) in DATASETS.items()}
    for name, numbers in DATE_DATASETS.items():
        properties[name] = _convert_date(*("".join(get_texts(number)[:1]) for number in numbers))
    return {name: values for name, values in properties.items() if values}


def is_edited_after_xmp(content: bytes, stored_digest: bytes) -> bool:
    """Return whether a program that ignores XMP changed the datasets (MWG guidelines, 4.2.3)."""
    # TIFF pads the block to a multiple of four bytes, which the digest may or may not cover.
    variants = (content.rstrip(b"\0") + bytes(padding) for padding in range(6))
    digests = (hashlib.md5(variant, usedforsecurity=False).digest() for variant in variants)
    return any(stored_digest) and stored_digest not in digests


def restore_truncated(name: str, values: Iterable[str], xmp_values: Iterable[str]) -> list[str]:
    """Replace each value that the dataset's length limit truncated with its full XMP value."""
    if name in DATE_DATASETS:  # IPTC has no fraction of a second, and may have no time
        originals = {
            shortened: text
            for text in xmp_values
            for shortened in (text[:10], re.sub(r"\.\d+", "", text))
        }
    else:
        _, limit = DATASETS[name]
        originals = {text[:limit].rstrip(): text for text in xmp_values}
        for text in list(originals.values()):
            originals[text.encode()[:limit].decode(errors="ignore").rstrip()] = text
    return [originals.get(value, value) for value in values]


def _iter_datasets(content: bytes) -> Iterator[tuple[tuple[int, int], bytes]]:
    end = 0
    while 0 <= (marker := content.find(b"\x1c", end)) <= len(content) - 5:
        start, length = marker + 5, int.from_bytes(content[marker + 3 : marker + 5])
        if length & 0x8000:  # the low bits give the size of the length field that follows
            field = content[start : start + (length & 0x7FFF)]
            start, length = start + len(field), min(int.from_bytes(field), len(content))
        end = start + length
        yield (content[marker + 1], content[marker + 2]), content[start:end]


def _get_encoding(escape_sequences: bytes) -> str | None:
    if re.search(rb"\x1b%(G|/[GHI])", escape_sequences):
        return "utf-8"
    designation = re.search(rb"\x1b[-./](.)", escape_sequences)
    if designation and (part := ISO_8859_PARTS.get(ord(designation[1]))):
        return "cp1252" if part == 1 else f"iso8859-{part}"
    return None


def _convert_date(date: str, time: str) -> list[str]:
    """Convert CCYYMMDD and HHMMSS±HHMM. An unknown month or day is 00."""
    day = f"{date[:4]}-{date[4:6]}-{date[6:]}"
    offset = f"{time[6:9]}:{time[9:]}" if time[6:] else ""
    if _is_valid_date(timestamp := f"{day}T{time[:2]}:{time[2:4]}:{time[4:6]}{offset}"):
        return [timestamp]
    return [re.sub("-00.*", "", day)] if _is_valid_date(day.replace("-00", "-01")) else []

import hashlib
import io
import json
import os
import struct

import numpy as np
import pytest
from exiftool_client import needs_exiftool, run_exiftool
from file_permissions import default_umask, get_mode, posix_only  # noqa: F401
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import IFDRational
from scripted import make_result

from fieldmark.export.xmp.sidecars import SidecarWriter, read_container_geometry
from fieldmark.media.image import Photo
from fieldmark.utils.output import TemporaryFiles

pytestmark = needs_exiftool

NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "crs": "http://ns.adobe.com/camera-raw-settings/1.0/",
    "darktable": "http://darktable.sf.net/",
    "fieldmark": "urn:fieldmark:xmp:1/",
    "survey": "urn:example:survey/",
}
RESULT_TAGS = {"Subject", "HierarchicalSubject", "TagsList", "RegionInfo", "AddedKeywords"}


def read_tags(path):
    (tags,) = json.loads(run_exiftool("-j", "-n", "-struct", "-xmp:all", "-warning", path))
    return {name: value for name, value in tags.items() if name not in ("SourceFile", "XMPToolkit")}


def get_copied_tags(tags):
    return {name: value for name, value in tags.items() if name not in RESULT_TAGS}


def make_packet(attributes="", elements=""):
    declarations = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in NAMESPACES.items())
    return (
        f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF {declarations}>'
        f'<rdf:Description rdf:about="" {attributes}>{elements}</rdf:Description>'
        "</rdf:RDF></x:xmpmeta>"
    ).encode()


def make_array(name, array_type, *values):
    language = ' xml:lang="x-default"' * (array_type == "Alt")
    items = "".join(f"<rdf:li{language}>{value}</rdf:li>" for value in values)
    return f"<{name}><rdf:{array_type}>{items}</rdf:{array_type}></{name}>"


def make_exif(tags):
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()


def make_iptc(*datasets, character_set=b""):
    records = [(1, 90, character_set)] * bool(character_set) + [
        (2, *dataset) for dataset in datasets
    ]
    return b"".join(
        struct.pack(">BBBH", 0x1C, record, number, len(value)) + value
        for record, number, value in records
    )


def make_resources(iptc, digest=b""):
    return b"".join(
        b"8BIM" + struct.pack(">HHI", key, 0, len(value)) + value + bytes(len(value) % 2)
        for key, value in [(0x0404, iptc), (0x0425, digest)]
    )


def encode_image(image_format="JPEG", **options):
    Image.new("RGB", (64, 48)).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def make_jpeg(iptc=b"", digest=b"", **options):
    resources, content = make_resources(iptc, digest), encode_image(**options)
    parts = [resources[start : start + 60_000] for start in range(0, len(resources), 60_000)]
    segments = [
        b"\xff\xed" + (len(part) + 16).to_bytes(2) + b"Photoshop 3.0\0" + part for part in parts
    ]
    return content[:2] + b"".join(segments) + content[2:]


def make_box(box_type, content):
    return (len(content) + 8).to_bytes(4) + box_type + content


def write_wren_sidecars(photo, lightroom=False):
    """Write the sidecars of a photo that shows a wren, and return the number that failed."""
    return SidecarWriter(TemporaryFiles(), lightroom).write_result(photo, make_result("wren"))


@pytest.fixture
def convert_metadata(tmp_path):
    """Return a function that gives the tags in the new sidecar of a photo file's content."""

    def convert_metadata(content):
        (photo := tmp_path / "a.jpg").write_bytes(content)
        assert write_wren_sidecars(photo) == 0
        return read_tags(tmp_path / "a.jpg.xmp")

    return convert_metadata


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic", "avif", "gif"])
def test_a_new_sidecar_has_all_embedded_xmp(tmp_path, suffix):
    Image.new("RGB", (64, 48)).save(photo := tmp_path / f"a.{suffix}")
    (source := tmp_path / "source.xmp").write_bytes(
        make_packet(
            'xmp:Rating="4" xmp:Label="Red" survey:Plot="two&#10;lines" crs:Exposure2012="0.5"',
            make_array("dc:subject", "Bag", "Été")
            + make_array("dc:creator", "Seq", "Ann", "Bo")
            + '<dc:title><rdf:Alt><rdf:li xml:lang="x-default"> Dawn </rdf:li>'
            '<rdf:li xml:lang="fr">Aube</rdf:li></rdf:Alt></dc:title>'
            '<survey:Site rdf:parseType="Resource"><survey:Code>N7</survey:Code></survey:Site>',
        )
    )
    run_exiftool("-overwrite_original", f"-xmp<={source}", photo)
    assert write_wren_sidecars(photo) == 0
    tags = read_tags(sidecar := tmp_path / f"a.{suffix}.xmp")
    assert get_copied_tags(tags) == get_copied_tags(read_tags(source))
    assert (tags["Rating"], tags["Title-fr"], tags["Subject"]) == (4, "Aube", ["Été", "wren"])
    first_content = sidecar.read_bytes()
    write_wren_sidecars(photo)
    assert sidecar.read_bytes() == first_content


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic", "avif"])
def test_exif_tags_become_xmp(tmp_path, suffix):
    Image.new("RGB", (64, 48)).save(photo := tmp_path / f"a.{suffix}")
    exif = {
        "Artist": 'Zoë; "Smith; Sons"',
        "Copyright": "© Zoë",
        "ImageDescription": "two\nlines",
        "Rating": 3,
        "Model": "Z 9",
        "LensModel": "600mm f/4",
        "ISO": 800,
        "ExposureTime": 0.0005,
        "DateTimeOriginal": "2024:05:06 07:08:09",
        "SubSecTimeOriginal": "05",
        "OffsetTimeOriginal": "-03:30",
        "UserComment": "鷦鷯 in the hedge",
        "XPTitle": "Мой день",
        "XPKeywords": "hedge; Été",
        "GPSLatitude": 33.5125,
        "GPSLatitudeRef": "S",
        "GPSLongitude": 0.25,
        "GPSLongitudeRef": "W",
        "GPSAltitude": 12.5,
        "GPSAltitudeRef": 1,
        "GPSDateStamp": "2024:05:06",
        "GPSTimeStamp": "10:38:09",
    }
    run_exiftool("-n", *(f"-EXIF:{name}={value}" for name, value in exif.items()), photo)
    assert write_wren_sidecars(photo) == 0
    tags = read_tags(tmp_path / f"a.{suffix}.xmp")
    assert tags["Subject"] == ["hedge", "Été", "wren"]
    assert get_copied_tags(tags) == {
        "Creator": ["Zoë", "Smith; Sons"],
        "Rights": "© Zoë",
        "Description": "two\nlines",
        "Rating": 3,
        "Model": "Z 9",
        "LensModel": "600mm f/4",
        "ISO": [800],
        "ExposureTime": 0.0005,
        "DateTimeOriginal": "2024:05:06 07:08:09.05-03:30",
        "DateCreated": "2024:05:06 07:08:09.05",
        "UserComment": "鷦鷯 in the hedge",
        "Title": "Мой день",
        "GPSLatitude": -33.5125,
        "GPSLongitude": -0.25,
        "GPSAltitude": 12.5,
        "GPSAltitudeRef": 1,
        "GPSDateTime": "2024:05:06 10:38:09Z",
    }


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("frame_count", [1, 2])
def test_an_avif_gives_its_stored_exif_text(convert_metadata, mode, frame_count):
    first, *others = (
        Image.new(mode, (64, 48), (level,) * len(mode)) for level in range(frame_count)
    )
    exif = make_exif({Base.Orientation: 6, Base.Artist: "Zo..."})
    first.save(file := io.BytesIO(), "AVIF", exif=exif, save_all=True, append_images=others)
    tags = convert_metadata(file.getvalue().replace(b"Zo...", "Zoë.".encode()))
    assert get_copied_tags(tags) == {"Creator": ["Zoë."]}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_iptc_datasets_become_xmp(tmp_path, suffix):
    Image.new("RGB", (64, 48)).save(photo := tmp_path / f"a.{suffix}")
    datasets = {
        "ObjectName": "Title",
        "Caption-Abstract": "Description",
        "CopyrightNotice": "Rights",
        "By-lineTitle": "AuthorsPosition",
        "Writer-Editor": "CaptionWriter",
        "Sub-location": "Location",
        "Province-State": "State",
        "Country-PrimaryLocationName": "Country",
        "SpecialInstructions": "Instructions",
        "OriginalTransmissionReference": "TransmissionReference",
    } | {name: name for name in ("City", "Headline", "Credit", "Source")}
    arguments = [f"{dataset}=é {name}" for dataset, name in datasets.items()]
    arguments += ["Keywords=hedge", "Keywords=Été", "By-line=Ann", "By-line=Bo"]
    arguments += ["DateCreated=2024:05:06", "TimeCreated=07:08:09+02:00"]
    run_exiftool(*(f"-IPTC:{argument}" for argument in arguments), photo)
    assert write_wren_sidecars(photo) == 0
    tags = read_tags(tmp_path / f"a.{suffix}.xmp")
    assert tags["Subject"] == ["hedge", "Été", "wren"]
    assert get_copied_tags(tags) == {name: f"é {name}" for name in datasets.values()} | {
        "Creator": ["Ann", "Bo"],
        "DateCreated": "2024:05:06 07:08:09+02:00",
    }


@pytest.mark.parametrize(
    ("character_set", "value", "expected"),
    [
        (b"\x1b%G", "Łódź".encode(), "Łódź"),
        (b"\x1b%G", "Łódź".encode()[:-1], "Łód"),
        (b"", "Łódź".encode(), "Łódź"),
        (b"", "Cœur d'Été".encode("cp1252"), "Cœur d'Été"),
        (b"\x1b-A", "Ã©".encode("latin-1"), "Ã©"),
        (b"\x1b(B\x1b-L", "Омск".encode("iso8859-5"), "Омск"),
    ],
)
def test_iptc_text_follows_the_coded_character_set(
    convert_metadata, character_set, value, expected
):
    assert (
        convert_metadata(make_jpeg(make_iptc((90, value), character_set=character_set)))["City"]
        == expected
    )


def test_iptc_may_span_jpeg_segments(convert_metadata):
    iptc = make_iptc(*[(202, bytes(30_000))] * 3, (90, b"Oslo"), (55, b"19870000"))
    assert get_copied_tags(convert_metadata(make_jpeg(iptc))) == {
        "City": "Oslo",
        "DateCreated": 1987,
    }


@pytest.mark.parametrize("is_after_pixels", [False, True])
def test_png_text_profiles_are_read(convert_metadata, is_after_pixels):
    profiles = {
        "xmp": make_packet('xmp:Label="Red"'),
        "exif": make_exif({Base.Artist: "Ann"}),
        "8bim": make_resources(make_iptc((90, b"Oslo"))),
    }
    chunks = io.BytesIO()
    for name, content in profiles.items():
        text = f"Raw profile type {name}\0\n{name}\n{len(content):8}\n{content.hex()}\n"
        PngImagePlugin.putchunk(chunks, b"tEXt", text.encode())
    png, index = encode_image("PNG"), -12 if is_after_pixels else 33
    tags = convert_metadata(png[:index] + chunks.getvalue() + png[index:])
    assert get_copied_tags(tags) == {"Label": "Red", "Creator": ["Ann"], "City": "Oslo"}


@pytest.mark.parametrize("digest_state", ["absent", "current", "stale"])
def test_precedence_depends_on_the_iptc_digest(convert_metadata, digest_state):
    long_name, long_keyword = "Ann " * 9 + "Lee", "k" * 70
    packet = make_packet(
        'photoshop:City="XMP"',
        make_array("dc:description", "Alt", "XMP")
        + make_array("dc:title", "Alt", "")
        + make_array("dc:creator", "Seq", long_name)
        + make_array("dc:subject", "Bag", long_keyword),
    )
    iptc = make_iptc(
        *((number, b"IPTC") for number in (5, 25, 90, 116, 120)),
        (80, long_name[:32].encode()),
        (25, long_keyword[:64].encode()),
    )
    exif = dict.fromkeys([Base.ImageDescription, Base.Copyright, Base.Artist], "EXIF")
    exif[Base.XPTitle] = "Windows".encode("utf-16-le")
    digest = {"absent": b"", "current": hashlib.md5(iptc).digest(), "stale": b"x" * 16}[
        digest_state
    ]
    tags = convert_metadata(make_jpeg(iptc, digest, xmp=packet, exif=make_exif(exif)))
    assert tags["Subject"] == [long_keyword, "IPTC", "wren"]
    expected = {"City": "XMP", "Description": "XMP", "Rights": "EXIF"}
    if digest_state == "stale":
        expected = dict.fromkeys(expected, "IPTC")
    assert get_copied_tags(tags) == expected | {"Title": "IPTC", "Creator": [long_name]}


def test_iptc_keywords_join_an_embedded_hierarchy(convert_metadata):
    packet = make_packet(elements=make_array("lr:hierarchicalSubject", "Bag", "Places|Oslo"))
    tags = convert_metadata(make_jpeg(make_iptc((25, b"Oslo"), (25, b"hedge")), xmp=packet))
    assert tags["HierarchicalSubject"] == ["Places|Oslo", "hedge", "fieldmark|identified|wren"]


def test_a_cameras_placeholders_are_not_copied(convert_metadata):
    no_fix = (IFDRational(0, 0),) * 3
    exif = {
        Base.ImageDescription: "OLYMPUS DIGITAL CAMERA    ",
        Base.Artist: "   ",
        Base.Copyright: "\0\0\0",
        Base.DateTime: "0000:00:00 00:00:00",
        IFD.Exif: {Base.UserComment: bytes(40), Base.FNumber: IFDRational(0, 0)},
        IFD.GPSInfo: {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: no_fix},
    }
    tags = convert_metadata(make_jpeg(make_iptc((120, b"At dawn")), exif=make_exif(exif)))
    assert get_copied_tags(tags) == {"Description": "At dawn"}


def test_extended_xmp_is_copied_without_its_pointer(tmp_path, caplog):
    (photo := tmp_path / "a.jpg").write_bytes(encode_image())
    caption = "long " * 20_000 + "caption"
    run_exiftool("-XMP:Rating=2", f"-XMP:Description={caption}", photo)
    assert "HasExtendedXMP" in read_tags(photo)
    content = photo.read_bytes()
    photo.write_bytes(content.replace(b"xmp/extension/", b"xmp/destroyed/", 1))
    assert write_wren_sidecars(photo) == 1
    assert "extended XMP is incomplete" in caplog.text
    photo.write_bytes(content)
    assert write_wren_sidecars(photo) == 0
    assert get_copied_tags(read_tags(f"{photo}.xmp")) == {"Rating": 2, "Description": caption}


def test_edits_that_the_pixels_already_have_are_not_copied(convert_metadata):
    packet = make_packet(
        'crs:AlreadyApplied="True" crs:CropAngle="3" darktable:xmp_version="5" '
        'darktable:history_end="1" xmp:Rating="1"',
        make_array("darktable:history", "Seq", "flip")
        + make_array("darktable:colorlabels", "Seq", "2"),
    )
    tags = convert_metadata(make_jpeg(xmp=packet))
    assert get_copied_tags(tags) == {"Rating": 1, "Xmp_version": 5, "Colorlabels": [2]}


@pytest.mark.parametrize(
    "packet",
    [
        make_packet('xmp:Label="Été "') + b"\0\0",
        b'\n<?xml version="1.0"?>' + make_packet('xmp:Label="Été "'),
        make_packet('xmp:Label="Été "') + b'<?xpacket end="w"?> remains </rdf:RDF>',
        make_packet('xmp:Label="Été\1"').replace("É".encode(), b"\xc9"),
    ],
    ids=["terminator", "leading whitespace", "remains", "legacy bytes"],
)
def test_defects_that_photo_managers_tolerate_are_tolerated(convert_metadata, packet):
    assert convert_metadata(make_jpeg(xmp=packet))["Label"] == "Été "


def test_a_malformed_packet_gets_no_sidecar(tmp_path, caplog):
    (photo := tmp_path / "a.jpg").write_bytes(make_jpeg(xmp=make_packet('xmp:Rating="4"')[:-30]))
    assert write_wren_sidecars(photo) == 1
    assert os.listdir(tmp_path) == ["a.jpg"]
    assert "it would hide the metadata in a.jpg, which is unreadable: malformed XMP" in caplog.text


@pytest.mark.parametrize(("exif_orientation", "xmp_orientation"), [(1, 6), (8, 6), (6, None)])
def test_the_sidecar_has_the_orientation_of_exif(
    convert_metadata, exif_orientation, xmp_orientation
):
    packet = make_packet(f'tiff:Orientation="{xmp_orientation}"' if xmp_orientation else "")
    exif = make_exif({Base.Orientation: exif_orientation})
    assert convert_metadata(make_jpeg(xmp=packet, exif=exif))["Orientation"] == exif_orientation


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["heic", "avif"])
def test_heif_regions_lie_on_the_stored_pixels(tmp_path, suffix, orientation):
    stored = Image.new("RGB", (200, 100))
    stored.paste("white", (20, 10, 80, 30))
    exif = make_exif({Base.Orientation: orientation, Base.Artist: "Zo..."})
    stored.save(photo := tmp_path / f"a.{suffix}", exif=exif, xmp=make_packet(), quality=95)
    photo.write_bytes(photo.read_bytes().replace(b"Zo...", "Zoë.".encode()))
    # Only the container counts, so the tags contradict it.
    run_exiftool("-n", "-EXIF:Orientation=", f"-XMP:Orientation={orientation % 8 + 1}", photo)
    upright = Photo(photo)
    assert upright.size == ((100, 200) if orientation > 4 else (200, 100))
    box = upright.downscale(200).point(lambda level: 255 * (level > 127)).getbbox()
    (subject,) = (result := make_result("tit")).subjects
    result = result.model_copy(update={"subjects": [subject.model_copy(update={"box": box})]})
    SidecarWriter(TemporaryFiles()).write_result(photo, result)

    tags = read_tags(f"{photo}.xmp")
    assert get_copied_tags(tags) == {"Creator": ["Zoë."]}
    assert tags["RegionInfo"]["AppliedToDimensions"] == {"W": 200, "H": 100, "Unit": "pixel"}
    area = tags["RegionInfo"]["RegionList"][0]["Area"]
    assert np.allclose([float(area[name]) for name in "XYWH"], [0.25, 0.2, 0.3, 0.2])


def test_a_heic_without_container_rotation_is_not_rotated(convert_metadata):
    content = encode_image("HEIF", exif=make_exif({Base.Orientation: 6}))
    tags = convert_metadata(content.replace(b"irot\3", b"irot\0"))
    assert tags["RegionInfo"]["AppliedToDimensions"] == {"W": 64, "H": 48, "Unit": "pixel"}


@pytest.mark.parametrize(("orientation", "expected"), [(5, 7), (7, 5)])
def test_heic_transformations_apply_in_their_order(tmp_path, orientation, expected):
    stored = Image.new("RGB", (64, 48))
    stored.paste("white", (0, 0, 32, 16))
    stored.save(photo := tmp_path / "a.heic", exif=make_exif({Base.Orientation: orientation}))
    content = photo.read_bytes()
    start = content.index(b"irot") - 4
    rotation, mirroring = content[start : start + 9], content[start + 9 : start + 18]
    photo.write_bytes(content.replace(rotation + mirroring, mirroring + rotation))
    white_box = Photo(photo).downscale(64).point(lambda level: 255 * (level > 127)).getbbox()
    assert white_box == {5: (0, 0, 16, 32), 7: (32, 32, 48, 64)}[expected]
    assert read_container_geometry(photo).orientation == expected


def make_raw(suffix):
    """Return the metadata structures of a raw file, with a rating, an artist and an ISO."""
    packet, tags = make_packet('xmp:Rating="5"'), {Base.Artist: "Ann"}
    exposure = {Base.ISOSpeedRatings: 800}
    jpeg = encode_image(xmp=packet, exif=make_exif(tags | {IFD.Exif: exposure}))
    if suffix == "RAF":
        return (
            b"FUJIFILMCCD-RAW 0201".ljust(84, b"\0") + struct.pack(">II56x", 148, len(jpeg)) + jpeg
        )
    if suffix == "RW2":
        return b"IIU\0" + struct.pack("<I16xHHHIII", 24, 1, 46, 7, len(jpeg), 42, 0) + jpeg
    if suffix == "CR3":
        canon = bytes.fromhex("85c0b687820f11e08111f4ce462b6a48")
        canon += make_box(b"CMT1", make_exif(tags)[6:]) + make_box(b"CMT2", make_exif(exposure)[6:])
        return (
            make_box(b"ftyp", b"crx \0\0\0\1crx isom")
            + make_box(b"moov", make_box(b"uuid", canon))
            + make_box(b"uuid", bytes.fromhex("be7acfcb97a942e89c71999491e3afac") + packet)
        )
    tiff = make_exif(tags | {700: packet, IFD.Exif: exposure})[6:]
    return b"MMOR" + tiff[4:] if suffix == "ORF" else tiff


@pytest.mark.parametrize("suffix", ["NEF", "ORF", "RW2", "RAF", "CR3"])
def test_a_raw_siblings_sidecar_starts_from_the_raw_file(tmp_path, suffix):
    (photo := tmp_path / "a.jpg").write_bytes(make_jpeg(xmp=make_packet('xmp:Label="Red"')))
    (raw := tmp_path / f"a.{suffix}").write_bytes(make_raw(suffix))
    assert run_exiftool("-T", "-Rating", "-Artist", "-ISO", raw).split() == [b"5", b"Ann", b"800"]
    assert write_wren_sidecars(photo, lightroom=True) == 0
    tags = read_tags(tmp_path / "a.xmp")
    assert get_copied_tags(tags) == {"Rating": 5, "Creator": ["Ann"], "ISO": [800]}
    assert (tags["Subject"], "RegionInfo" in tags) == (["wren"], False)
    assert get_copied_tags(read_tags(tmp_path / "a.jpg.xmp")) == {"Label": "Red"}


def test_an_unreadable_raw_sibling_gets_no_sidecar(tmp_path, caplog):
    (photo := tmp_path / "a.jpg").write_bytes(make_jpeg())
    (tmp_path / "a.X3F").write_bytes(b"FOVb" + bytes(100))
    assert write_wren_sidecars(photo, lightroom=True) == 1
    assert sorted(os.listdir(tmp_path)) == ["a.X3F", "a.jpg", "a.jpg.xmp"]
    assert "it would hide the metadata in a.X3F" in caplog.text


RESULTS_ONLY = make_packet(
    elements=make_array("dc:subject", "Bag", "own", "tit", "robin")
    + make_array("lr:hierarchicalSubject", "Bag", "own", "fieldmark|identified|tit")
    + make_array("fieldmark:AddedKeywords", "Bag", "tit", "robin")
)


@pytest.mark.parametrize("is_saved_by_a_manager", [False, True])
def test_a_sidecar_with_only_results_is_completed(
    tmp_path, convert_metadata, is_saved_by_a_manager
):
    toolkit = b'x:xmptk="XMP Core" ' * is_saved_by_a_manager
    (tmp_path / "a.jpg.xmp").write_bytes(RESULTS_ONLY.replace(b"xmlns:x=", toolkit + b"xmlns:x="))
    tags = convert_metadata(make_jpeg(make_iptc((25, b"tit")), xmp=make_packet('xmp:Rating="4"')))
    expected = (None, ["own", "wren"]) if is_saved_by_a_manager else (4, ["own", "tit", "wren"])
    assert (tags.get("Rating"), tags["Subject"]) == expected


@posix_only
@pytest.mark.parametrize("old_content", [None, b"", RESULTS_ONLY], ids=["new", "empty", "results"])
@pytest.mark.parametrize(
    ("photo_mode", "raw_mode", "expected"),
    [(0o600, 0o644, [0o600, 0o600]), (0o444, 0o640, [0o644, 0o640])],
)
def test_a_sidecar_is_no_more_readable_than_its_sources(
    tmp_path, old_content, photo_mode, raw_mode, expected
):
    (photo := tmp_path / "a.jpg").write_bytes(make_jpeg())
    (raw := tmp_path / "a.NEF").write_bytes(make_raw("NEF"))
    photo.chmod(photo_mode)
    raw.chmod(raw_mode)
    sidecars = [tmp_path / "a.jpg.xmp", tmp_path / "a.xmp"]
    for sidecar in sidecars if old_content is not None else []:
        sidecar.write_bytes(old_content)
    assert write_wren_sidecars(photo, lightroom=True) == 0
    assert [get_mode(sidecar) for sidecar in sidecars] == expected


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
@given(st.sampled_from(["jpg", "NEF", "CR3", "RW2"]), st.data())
def test_corrupt_metadata_gives_a_stable_sidecar_or_none(tmp_path_factory, suffix, data):
    directory = tmp_path_factory.mktemp("corrupt")
    iptc = make_iptc((25, b"hedge"), (55, b"20240506"), (60, b"070809+0200"))
    jpeg = make_jpeg(iptc, b"x" * 16, exif=b"Exif\0\0" + make_raw("NEF"))
    content = bytearray(jpeg if suffix == "jpg" else make_raw(suffix))
    for index, byte in data.draw(st.lists(st.tuples(st.integers(0, 250), st.integers(0, 255)))):
        content[index] = byte
    (photo := directory / "a.jpg").write_bytes(jpeg)
    (directory / f"a.{suffix}").write_bytes(content)
    failure_count = write_wren_sidecars(photo, lightroom=True)
    sidecars = {path: path.read_bytes() for path in directory.glob("*.xmp")}
    assert len(sidecars) + failure_count == (1 if suffix == "jpg" else 2)
    assert write_wren_sidecars(photo, lightroom=True) == failure_count
    assert {path: path.read_bytes() for path in sidecars} == sidecars

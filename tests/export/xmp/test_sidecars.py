import json
import os
import sys

import numpy as np
import pytest
from exiftool_client import needs_exiftool, run_exiftool
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree
from PIL import ExifTags, Image
from scripted import make_result

from fieldmark.export.xmp.fields import set_keywords, set_regions
from fieldmark.export.xmp.packet import Packet, XmpError
from fieldmark.export.xmp.sidecars import SidecarWriter
from fieldmark.media.image import Photo, PhotoGeometry
from fieldmark.utils.output import TemporaryFiles

pytestmark = needs_exiftool

EDITED_SIDECAR = """<?xml version="1.0" encoding="UTF-8"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="XMP Core 4.4.0-Exiv2">
 <!-- a comment -->
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <rdf:Description rdf:about="" xmlns:xap="http://ns.adobe.com/xap/1.0/"
    xmlns:darktable="http://darktable.sf.net/" xmlns:core="http://purl.org/dc/elements/1.1/"
    xmlns:mwg-rs="http://www.metadataworkinggroup.com/schemas/regions/"
    xmlns:stArea="http://ns.adobe.com/xmp/sType/Area#"
    xmlns:stDim="http://ns.adobe.com/xap/1.0/sType/Dimensions#"
    xap:Rating="4" xap:Label="two&#xA;lines" darktable:history_end="1">
   <darktable:history><rdf:Seq>
     <rdf:li darktable:operation="exposure" darktable:params="0000803f"/>
   </rdf:Seq></darktable:history>
   <core:subject><rdf:Bag><rdf:li>Été</rdf:li><rdf:li>tit</rdf:li></rdf:Bag></core:subject>
   <mwg-rs:Regions><rdf:Description>
     <mwg-rs:AppliedToDimensions stDim:w="1000" stDim:h="120" stDim:unit="pixel"/>
     <mwg-rs:RegionList><rdf:Bag><rdf:li>
       <rdf:Description mwg-rs:Name="Ann" mwg-rs:Type="Face">
        <mwg-rs:Area stArea:x="0.5" stArea:y="0.5" stArea:w="0.1" stArea:h="0.2"/>
       </rdf:Description>
     </rdf:li></rdf:Bag></mwg-rs:RegionList>
   </rdf:Description></mwg-rs:Regions>
  </rdf:Description>
 </rdf:RDF>
</x:xmpmeta>
""".encode()
RESULT_TAGS = {"Subject", "HierarchicalSubject", "TagsList", "RegionInfo", "AddedKeywords"}


def read_tags(sidecar):
    (tags,) = json.loads(
        run_exiftool("-j", "-struct", "-xmp:all", "-validate", "-warning", sidecar)
    )
    assert tags.pop("Validate") == "OK", tags
    return tags


def get_region_names(tags):
    return [region["Name"] for region in tags["RegionInfo"]["RegionList"]]


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (500, 60)).save(tmp_path / "a.jpg")
    return tmp_path / "a.jpg"


@pytest.fixture
def sidecar(tmp_path):
    return tmp_path / "a.jpg.xmp"


def write_photo_sidecars(photo, result, lightroom=False):
    return SidecarWriter(TemporaryFiles(), lightroom).write_result(photo, result)


def test_exiftool_reads_the_keywords_and_regions(photo, sidecar):
    original = photo.read_bytes()
    write_photo_sidecars(photo, make_result("tit", "Mésange <a|b/c> & \0\n"))
    tags = read_tags(sidecar)
    assert tags["Subject"] == get_region_names(tags) == ["tit", "Mésange <a|b/c> & \ufffd\ufffd"]
    for name, separator in [("HierarchicalSubject", "|"), ("TagsList", "/")]:
        assert [path.split(separator) for path in tags[name]] == [
            ["fieldmark", "identified", "tit"],
            ["fieldmark", "identified", "Mésange <a¦b\N{DIVISION SLASH}c> & \ufffd\ufffd"],
        ]
    assert photo.read_bytes() == original
    assert sorted(os.listdir(photo.parent)) == ["a.jpg", "a.jpg.xmp"]


def test_warnings_replace_or_accompany_labels(photo, sidecar):
    write_photo_sidecars(photo, make_result("tit", off_list=True))
    tags = read_tags(sidecar)
    assert tags["Subject"] == ["off list", "tit"]
    assert tags["TagsList"] == ["fieldmark/off list/tit"]
    write_photo_sidecars(photo, make_result("tit", known=False))
    tags = read_tags(sidecar)
    assert tags["Subject"] == get_region_names(tags) == ["unknown"]
    assert b"tit" not in sidecar.read_bytes()
    write_photo_sidecars(photo, make_result())
    tags = read_tags(sidecar)
    assert (tags["Subject"], tags["TagsList"]) == (["no subject"], ["fieldmark/no subject"])
    assert "RegionInfo" not in tags


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_region_lies_on_the_stored_pixels(tmp_path, orientation):
    stored = Image.new("L", (200, 100))
    stored.paste(255, (20, 10, 80, 30))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(photo := tmp_path / "a.png", exif=exif)
    box = Photo(photo).downscale(200).point(lambda level: 255 * (level > 127)).getbbox()
    (subject,) = (result := make_result("tit")).subjects
    write_photo_sidecars(
        photo, result.model_copy(update={"subjects": [subject.model_copy(update={"box": box})]})
    )
    regions = read_tags(tmp_path / "a.png.xmp")["RegionInfo"]
    assert regions["AppliedToDimensions"] == {"W": 200, "H": 100, "Unit": "pixel"}
    area = regions["RegionList"][0]["Area"]
    assert np.allclose([float(area[name]) for name in "XYWH"], [0.25, 0.2, 0.3, 0.2])


def write_with_exiftool(path):
    region = "{Name=Ann,Type=Face,Area={X=0.5,Y=0.5,W=0.1,H=0.2}}"
    regions = f"{{AppliedToDimensions={{W=1000,H=120,Unit=pixel}},RegionList=[{region}]}}"
    keywords = "-Subject=Trip", "-Subject=tit", "-HierarchicalSubject=Years|Trip"
    run_exiftool("-Rating=4", "-Title=Dawn", *keywords, f"-RegionInfo={regions}", path)


@pytest.mark.parametrize(
    "write_sidecar", [write_with_exiftool, lambda path: path.write_bytes(EDITED_SIDECAR)]
)
def test_only_fieldmarks_own_entries_are_replaced(photo, sidecar, write_sidecar):
    write_sidecar(sidecar)
    before = read_tags(sidecar)
    write_photo_sidecars(photo, make_result("tit", "robin"))
    write_photo_sidecars(photo, make_result("wren"))
    after = read_tags(sidecar)
    assert all(after[name] == before[name] for name in before.keys() - RESULT_TAGS)
    assert after["Subject"] == [*before["Subject"], "wren"]
    assert after["RegionInfo"]["AppliedToDimensions"]["W"] == 1000
    assert after["RegionInfo"]["RegionList"][:1] == before["RegionInfo"]["RegionList"]
    assert get_region_names(after) == ["Ann", "wren"]
    assert after["TagsList"][1:] == ["tit", "fieldmark/identified/wren"]
    merged = sidecar.read_bytes()
    write_photo_sidecars(photo, make_result("wren"))
    assert sidecar.read_bytes() == merged


def test_repeated_dimensions_without_regions_are_all_replaced(photo, sidecar):
    sidecar.write_bytes(EDITED_SIDECAR.replace(b"RegionList>", b"AppliedToDimensions>"))
    write_photo_sidecars(photo, make_result("wren"))
    dimensions = etree.parse(sidecar).findall(".//{*}AppliedToDimensions")
    assert [element.findtext("{*}w") for element in dimensions] == ["500"]


def test_a_rerun_does_not_rewrite_a_sidecar_with_an_empty_keyword(photo, sidecar):
    sidecar.write_bytes(EDITED_SIDECAR.replace(b"<rdf:li>tit</rdf:li>", b"<rdf:li/>"))
    write_photo_sidecars(photo, make_result("wren"))
    merged = sidecar.read_bytes()
    write_photo_sidecars(photo, make_result("wren"))
    assert sidecar.read_bytes() == merged


def test_prefixes_comments_and_wrappers_are_preserved(photo, sidecar):
    sidecar.write_bytes(EDITED_SIDECAR)
    write_photo_sidecars(photo, make_result("wren"))
    for text in ["<?xml", "<!-- a comment -->", 'xap:Rating="4"', "<core:subject>", "two&#10;"]:
        assert text in sidecar.read_text("utf-8")
    sidecar.unlink()
    write_with_exiftool(sidecar)
    write_photo_sidecars(photo, make_result("wren"))
    assert sidecar.read_bytes().startswith(b"<?xpacket begin=")
    assert sidecar.read_bytes().endswith(b"<?xpacket end='w'?>\n")


def test_a_rerun_recognizes_its_entries_after_another_program_saved_them(photo, sidecar):
    write_photo_sidecars(photo, make_result("tit", "robin"))
    run_exiftool("-overwrite_original", "-Rating=5", "-HierarchicalSubject+=Birds|robin", sidecar)
    write_photo_sidecars(photo, make_result("wren"))
    tags = read_tags(sidecar)
    assert (tags["Rating"], tags["Subject"]) == (5, ["robin", "wren"])
    assert get_region_names(tags) == ["wren"]


def test_a_new_sidecar_hides_no_embedded_metadata(photo, sidecar):
    Image.new("RGB", (500, 60)).save(photo, xmp=EDITED_SIDECAR)
    write_photo_sidecars(photo, make_result("wren"))
    tags = read_tags(sidecar)
    assert (tags["Subject"], get_region_names(tags)) == (["Été", "tit", "wren"], ["Ann", "wren"])


@pytest.mark.parametrize(
    "content",
    [
        EDITED_SIDECAR[:-40],
        b"<html/>",
        b"\xff\xd8 not text",
        EDITED_SIDECAR.replace(b"<x:xmpmeta", b'<!DOCTYPE x [<!ENTITY e "tit">]><x:xmpmeta', 1),
        EDITED_SIDECAR.replace(b"rdf:Bag>", b"core:odd>", 2),
    ],
    ids=["truncated", "other XML", "binary", "entity", "not a list"],
)
def test_an_unmergeable_sidecar_is_unchanged(photo, sidecar, caplog, content):
    sidecar.write_bytes(content)
    assert write_photo_sidecars(photo, make_result("wren")) == 1
    assert sidecar.read_bytes() == content
    assert f"Did not write {sidecar}" in caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="requires mode bits and symlinks")
def test_permissions_and_symlinks_are_preserved(photo, sidecar, tmp_path):
    (target := tmp_path / "target.xmp").write_bytes(EDITED_SIDECAR)
    target.chmod(0o640)
    sidecar.symlink_to(target)
    write_photo_sidecars(photo, make_result("wren"))
    assert b"wren" in target.read_bytes()
    assert (sidecar.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o640)


@pytest.mark.parametrize(
    ("siblings", "lightroom", "expected"),
    [
        ([], False, {"a.jpg.xmp": True}),
        ([], True, {"a.xmp": True}),
        (["a.XMP", "a.txt"], False, {"a.XMP": True}),
        (["a.xmp", "a.jpg.xmp"], False, {"a.xmp": True, "a.jpg.xmp": True}),
        (["a.xmp", "a.PNG"], False, {"a.jpg.xmp": True}),
        (["a.xmp", "a.png"], True, {"a.jpg.xmp": True}),
        (["a.xmp", "a.CR2"], False, {"a.jpg.xmp": True}),
        (["a.xmp", "a.CR2"], True, {"a.xmp": False, "a.jpg.xmp": True}),
    ],
)
def test_sidecar_paths_depend_on_sibling_files(photo, siblings, lightroom, expected):
    for name in siblings:
        photo.with_name(name).write_bytes(EDITED_SIDECAR)
    write_photo_sidecars(photo, make_result("wren"), lightroom)
    texts = {path.name: path.read_bytes() for path in photo.parent.iterdir()}
    has_regions = {name: b"Name>wren" in text for name, text in texts.items() if b">wren<" in text}
    assert has_regions == expected


@settings(max_examples=300)
@given(st.data(), st.text())
def test_any_sidecar_is_merged_or_rejected(data, label):
    root = etree.fromstring(EDITED_SIDECAR)
    elements = st.sampled_from(list(root.iter(etree.Element))[1:])
    for _ in range(data.draw(st.integers(0, 3))):
        element, other = data.draw(elements), data.draw(elements)
        element.tag = other.tag
        if data.draw(st.booleans()):
            element[:], element.text = [], "text"

    def merge_result(content):
        packet = Packet(content)
        set_keywords(packet, make_result(label))
        set_regions(packet, make_result(label).subjects, PhotoGeometry((500, 60), 1))
        return bytes(packet)

    try:
        merged = merge_result(etree.tostring(root))
    except XmpError:
        return
    assert merge_result(merged) == merged

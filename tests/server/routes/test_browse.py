"""Served images, and guides without photos."""

import base64
import io

from PIL import Image
from server.api import identify_subject
from servers import serve_in_thread

from fieldmark.storage import guide_files


def test_served_images_have_no_exif_data(own_guide, finch_photo):
    exif = Image.Exif()
    exif.get_ifd(0x8825)[2] = (51.0, 30.0, 0.0)
    photo = own_guide.album.photos[0]
    copy = own_guide.directory / "photos" / f"{photo.id}.jpg"
    Image.open(finch_photo).save(copy, exif=exif)
    assert b"Exif" in copy.read_bytes()
    with serve_in_thread(own_guide.directory) as server, server.create_client() as client:
        tile = client.get(f"/api/photos/{photo.id}?side=64").content
        body = client.post("/api/identify?preview=200", content=copy.read_bytes()).json()
    preview = base64.b64decode(body["preview"].partition(",")[2])
    assert [Image.open(io.BytesIO(content)).getexif() for content in (tile, preview)] == [{}, {}]


def test_a_packaged_guide_identifies_and_other_routes_explain_that_it_has_no_photos(
    create_client, packed_guide, finch_photo, monkeypatch
):
    monkeypatch.setattr(guide_files, "PACKAGED_GUIDES_DIRECTORY", packed_guide.directory.parent)
    client, files = create_client(None), set(packed_guide.directory.iterdir())
    assert client.get("/api/site").json()["packaged"] == ["birds"]
    client.post("/api/open", json={"guide": ":birds"}).raise_for_status()
    site = client.get("/api/site").json()
    assert (site["name"], site["guide"]["credit"]) == ("birds", "Drawn for the tests.")
    assert "--parts-from birds" in site["needs_photos"]
    parts = identify_subject(client, finch_photo, explain=True).explanation.parts
    assert {len(part.like_first) for part in parts} == {0}
    responses = [
        *(client.get(f"/api/{path}") for path in ("classes", "regions", "map", "audit")),
        *(client.get(f"/api/{path}") for path in ("survey", "coverage", "study")),
        *(client.post(f"/api/{path}") for path in ("interviews", "learn", "additions/apply")),
        client.post("/api/revise", json={"remove": ["Golden finch"]}),
    ]
    assert {response.json()["detail"] for response in responses} == {site["needs_photos"]}
    assert set(packed_guide.directory.iterdir()) == files

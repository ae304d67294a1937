"""Identification and CSV export through the API."""

import csv
import io
from dataclasses import replace

import pytest
from PIL import Image
from scripted import make_result

import fieldmark
from fieldmark.inference.identifier import Identifier


def test_an_upload_gives_the_result_of_the_python_call(client, finch_guide, finch_photo):
    content = finch_photo.read_bytes()
    body = client.post("/api/identify?explain=true", content=content).json()
    assert fieldmark.Result(**body["result"]) == finch_guide.identify(content, explain=True)
    assert "/api/identify" in client.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"words", "not a photo")])
def test_an_invalid_upload_is_a_400_with_its_cause(client, content, cause):
    response = client.post("/api/identify", content=content)
    assert response.status_code == 400
    assert cause in response.json()["detail"]


@pytest.mark.parametrize("size_px", [11_000, 20_000])
def test_a_small_file_with_too_many_pixels_is_refused(client, size_px):
    content = io.BytesIO()
    Image.new("1", (size_px, size_px)).save(content, "PNG")
    response = client.post("/api/identify", content=content.getvalue())
    assert response.status_code == 413
    assert "megapixels" in response.json()["detail"]


def test_a_photo_without_a_subject_has_a_crop_a_row_and_an_interview(
    create_client, finch_guide, finch_photo, monkeypatch
):
    classify_instance = Identifier.classify_instance

    def reject_instance(*arguments, **options):
        return replace(classify_instance(*arguments, **options), is_subject=False)

    monkeypatch.setattr(Identifier, "classify_instance", reject_instance)
    client, content = create_client(finch_guide.directory), finch_photo.read_bytes()
    body = client.post("/api/identify?crops=64&explain=true", content=content).json()
    assert (body["result"]["subjects"], len(body["crops"])) == ([], 1)
    text = client.post("/api/results.csv", json={"rows": [{"result": body["result"]}]}).text
    assert [row["status"] for row in csv.DictReader(io.StringIO(text))] == ["no subject"]
    state = client.post("/api/interviews", content=content).json()
    assert state["candidates"][0]["label"] == "Golden finch"


def test_the_csv_has_corrections_and_no_formulas(client, finch_photo):
    result = client.post("/api/identify", content=finch_photo.read_bytes()).json()["result"]
    rows = [
        {"result": result | {"photo": "=1+é.jpg"}, "labels": ["Spotted finch"]},
        {"result": result},
    ]
    text = client.post("/api/results.csv", json={"rows": rows}).content.decode("utf-8-sig")
    corrected, unchanged = csv.DictReader(io.StringIO(text))
    assert (corrected["photo"], corrected["label"]) == ("'=1+é.jpg", "Spotted finch")
    assert (corrected["corrected from"], corrected["probability"]) == ("Golden finch", "")
    assert (unchanged["label"], unchanged["corrected from"]) == ("Golden finch", "")


def test_a_correction_applies_to_its_subject_alone(client, finch_photo):
    result = client.post("/api/identify", content=finch_photo.read_bytes()).json()["result"]
    row = {"result": result | {"subjects": result["subjects"] * 2}, "labels": [None, "spotted"]}
    text = client.post("/api/results.csv", json={"rows": [row]}).content.decode("utf-8-sig")
    assert [
        (csv_row["subject"], csv_row["label"], csv_row["corrected from"])
        for csv_row in csv.DictReader(io.StringIO(text))
    ] == [("1", "Golden finch", ""), ("2", "Spotted finch", "Golden finch")]
    response = client.post("/api/results.csv", json={"rows": [row | {"result": result}]})
    assert response.status_code == 400


def test_a_csv_continuation_has_the_same_columns_and_no_header(create_client, keypoint_guide):
    client, result = create_client(keypoint_guide.directory), make_result("tit").model_dump()
    body = {"rows": [{"result": result}], "with_checklist": True}
    first, second = (
        client.post("/api/results.csv", json=body | {"with_header": with_header}).content
        for with_header in (True, False)
    )
    header, row = first.splitlines(keepends=True)
    assert b"label without checklist" in header
    assert second == row

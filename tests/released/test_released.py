import shutil
from pathlib import Path

import pytest

import fieldmark
from fieldmark.storage.manifest import FORMAT_VERSION

RELEASED_FORMATS = [1]


@pytest.mark.parametrize("version", RELEASED_FORMATS)
def test_a_guide_of_each_format_opens_whole(version, finch_photo, tmp_path):
    stored = Path(__file__).parent / f"format-{version}"
    guide = fieldmark.Guide.open(shutil.copytree(stored / "guide", tmp_path / "guide"))

    guide.album.check()
    assert guide.info.classes == {"Golden finch": 3, "Redcap": 4, "Spotted finch": 4}
    assert (guide.info.format, guide.info.photos, guide.info.subjects) == (version, 11, 11)
    assert "côté" in guide.info.regions
    assert guide.manifest.similarity
    fieldmark.write_judgments(guide.judgments, tmp_path / "judgments.jsonl")
    assert (tmp_path / "judgments.jsonl").read_text() == (stored / "judgments.jsonl").read_text()
    assert guide.identify(finch_photo).subjects[0].candidates[0].label == "Golden finch"
    assert guide.interview().question().tiles

    grown = guide.add(finch_photo, label="Red-capped finch", former_names="join")
    assert (grown.info.format, grown.info.photos) == (FORMAT_VERSION, 12)
    assert grown.info.classes["Redcap"] == 5
    assert (grown.learn().judgments, grown.learn().unused) == (123, 0)

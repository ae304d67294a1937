import json
import shutil
from itertools import repeat

import numpy as np
import pytest
from drawn import THREE_SPECIES
from PIL import Image

import fieldmark


def test_unseen_drawings_are_classified(finches, finch_guide):
    photos = sorted(finches.glob("test/*/*.jpg"))
    results = list(finch_guide.identify_all(photos))
    assert [result.photo for result in results] == [str(photo) for photo in photos]
    is_correct = [
        result.subjects[0].candidates[0].label == photo.parent.name
        for result, photo in zip(results, photos, strict=True)
    ]
    assert sum(is_correct) >= len(photos) - 1


def test_candidates_are_probabilities_in_descending_order(finch_guide, finch_photo):
    candidates = finch_guide.identify(finch_photo).subjects[0].candidates
    probabilities = [candidate.probability for candidate in candidates]
    assert {candidate.label for candidate in candidates} == set(THREE_SPECIES)
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1)
    assert finch_guide.identify(finch_photo, top=1).subjects[0].candidates == candidates[:1]


def test_every_source_type_gives_the_same_subject(finch_guide, finch_photo):
    image = Image.open(finch_photo)
    sources = [str(finch_photo), finch_photo.read_bytes(), image, np.asarray(image)]
    expected = finch_guide.identify(finch_photo).subjects
    assert all(result.subjects == expected for result in finch_guide.identify_all(sources))


def test_a_batch_is_lazy(finch_guide, finch_photo):
    assert next(finch_guide.identify_all(repeat(finch_photo))).width == 448


def test_an_unreadable_photo_raises_alone_and_is_a_record_in_a_batch(finch_guide, finch_photo):
    with pytest.raises(fieldmark.PhotoError, match=r"absent\.jpg"):
        finch_guide.identify("absent.jpg")
    bad, good = finch_guide.identify_all([b"junk", finch_photo])
    assert (bad.subjects, good.error) == ([], None)
    assert "not a photo" in bad.error


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (5, 900)])
def test_a_photo_of_any_shape_gets_no_box_or_one_within_it(finch_guide, size, request):
    assert finch_guide.identify(Image.new("RGB", size)).subjects == []
    request.getfixturevalue("accept_any_subject")
    left, top, right, bottom = finch_guide.identify(Image.new("RGB", size)).subjects[0].box
    assert 0 <= left <= right <= size[0]
    assert 0 <= top <= bottom <= size[1]


@pytest.mark.parametrize("name", ["guide", "classifier", "finders"])
def test_a_damaged_guide_names_the_file(finch_guide, tmp_path, name):
    copy = shutil.copytree(finch_guide.directory, tmp_path / "copy")
    (file,) = copy.glob(f"{name}*")
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(fieldmark.GuideError, match=f"damaged: {name}"):
        fieldmark.Guide.open(copy)


def test_a_guide_from_a_later_release_asks_for_an_upgrade(tmp_path):
    (tmp_path / "guide.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(fieldmark.GuideError, match="Upgrade fieldmark"):
        fieldmark.Guide.open(tmp_path)


def test_top_none_returns_every_class(finch_guide, finch_photo):
    single = finch_guide.identify(finch_photo, top=None)
    (batched,) = finch_guide.identify_all([finch_photo], top=None)
    for result in (single, batched):
        labels = [candidate.label for candidate in result.subjects[0].candidates]
        assert sorted(labels) == sorted(finch_guide.info.classes)

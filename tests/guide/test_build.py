import shutil
from functools import partial

import pytest
from drawn import DRAWN_KEYPOINTS, write_class_directories
from PIL import Image

import fieldmark
from fieldmark.backbones.base import Backbone
from fieldmark.guide import build
from fieldmark.utils import extras


@pytest.fixture
def small_collection(tmp_path):
    return write_class_directories(tmp_path / "tiny", 2)


@pytest.fixture
def build_quickly(finch_guide):
    """`build` with a lent detector, for tests that do not depend on its training."""
    return partial(fieldmark.build, parts_from=finch_guide.directory)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


def test_a_second_build_encodes_nothing_and_gives_the_same_guide(
    finches, finch_guide, tmp_path, monkeypatch
):
    moved = shutil.copytree(finches, tmp_path / "moved")
    monkeypatch.delattr(Backbone, "encode")
    assert read_files(fieldmark.build(moved, tmp_path / "again").directory) == read_files(
        finch_guide.directory
    )


def test_a_guide_holds_no_path_and_no_metadata_and_works_when_moved(
    small_collection, build_quickly, tmp_path, finch_photo
):
    exif = Image.Exif()
    exif[0x013B] = "A. Photographer"
    large = Image.open(finch_photo).resize((4000, 3000))
    large.save(
        small_collection / "Golden finch" / "large.jpg", exif=exif, comment="A. Photographer"
    )
    before = build_quickly(small_collection, tmp_path / "first").identify(finch_photo)
    shutil.rmtree(small_collection)
    moved = (tmp_path / "first").rename(tmp_path / "second")

    assert fieldmark.Guide.open(moved).identify(finch_photo) == before
    for content in read_files(moved).values():
        assert str(tmp_path).encode() not in content
        assert b"Photographer" not in content
    sides = [max(Image.open(path).size) for path in moved.glob("photos/*")]
    assert len(sides) == 7
    assert max(sides) <= 1600


def test_only_a_guide_is_replaced_and_only_when_asked(small_collection, build_quickly, tmp_path):
    target = build_quickly(small_collection, tmp_path / "guide").directory
    shutil.rmtree(small_collection / "Spotted finch")
    with pytest.raises(fieldmark.GuideError, match="`overwrite`"):
        fieldmark.build(small_collection, target)
    with pytest.raises(fieldmark.GuideError, match="never replaced"):
        fieldmark.build(small_collection, small_collection, overwrite=True)
    assert len(fieldmark.Guide.open(target).info.classes) == 3
    assert len(build_quickly(small_collection, target, overwrite=True).info.classes) == 2


def test_an_interrupted_build_leaves_the_old_guide_and_nothing_else(
    small_collection, tmp_path, monkeypatch
):
    before = read_files(fieldmark.build(small_collection, tmp_path / "guide").directory)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(build, "fit_classification_head", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fieldmark.build(small_collection, tmp_path / "guide", overwrite=True)
    assert read_files(tmp_path / "guide") == before
    assert {path.name for path in tmp_path.iterdir()} == {"tiny", "guide"}


def test_unreadable_photos_and_copies_are_left_out(small_collection, tmp_path):
    (small_collection / "Golden finch" / "broken.jpg").write_text("not a photo")
    shutil.copy(
        small_collection / "Golden finch" / "0.jpg", small_collection / "Golden finch" / "copy.jpg"
    )
    info = fieldmark.build(small_collection, tmp_path / "guide").info
    assert (info.photos, info.unreadable) == (6, ["Golden finch/broken.jpg"])


def test_one_class_without_keypoints_is_refused(marked_finches, tmp_path):
    with pytest.raises(fieldmark.CollectionError, match="one class"):
        fieldmark.build(marked_finches, tmp_path / "guide", keypoints=False)
    assert not any(tmp_path.iterdir())


def test_keypoints_without_torch_name_the_extra(marked_finches, tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(fieldmark.FieldmarkError, match='"train" extra'):
        fieldmark.build(marked_finches, tmp_path / "guide")


@pytest.mark.slow
def test_keypoints_are_learned_for_any_skeleton_from_one_class(marked_finches, tmp_path):
    guide = fieldmark.build(marked_finches, tmp_path / "guide")
    evaluation = fieldmark.evaluate(guide, marked_finches)
    metrics = evaluation.figures.keypoints

    assert tuple(evaluation.cases[0].subject.keypoints) == DRAWN_KEYPOINTS
    assert metrics.pck["0.1"] > 0.95
    assert max(metrics.fvr, metrics.fir) < 0.15  # tells the left eye from the right
    assert evaluation.figures.boxes["body"] == 1


@pytest.mark.slow
def test_copies_at_another_size_cannot_be_held_out_against_each_other(small_collection, tmp_path):
    original = small_collection / "Golden finch" / "0.jpg"
    (small_collection / "Golden finch" / "1.jpg").unlink()
    for width in (600, 900):
        Image.open(original).resize((width, width * 3 // 4)).save(
            original.with_stem(str(width)), quality=95
        )
    info = fieldmark.build(small_collection, tmp_path / "guide").info
    assert (info.classes["Golden finch"], info.untested) == (3, ["Golden finch"])
    assert not info.calibrated


@pytest.mark.slow
def test_the_weakest_class_is_named(finches, tmp_path):
    photos = shutil.copytree(finches / "train", tmp_path / "photos")
    (photos / "Twin").mkdir()
    for index in range(3):
        (photos / "Golden finch" / f"{index}.jpg").rename(photos / "Twin" / f"{index}.jpg")
    weakest = fieldmark.build(photos, tmp_path / "guide").info.weakest[0]
    assert {weakest.label, weakest.taken_for} == {"Twin", "Golden finch"}


@pytest.mark.slow
def test_negatives_change_the_localizers_and_are_not_stored(finches, finch_guide, tmp_path):
    (tmp_path / "outside").mkdir()
    with pytest.raises(fieldmark.CollectionError, match="no photos"):
        fieldmark.build(finches, tmp_path / "guide", negatives=tmp_path / "outside")
    for index in range(5):
        Image.effect_mandelbrot((300, 200), (-2, -1, index / 4, 1), 50).save(
            tmp_path / "outside" / f"{index}.png"
        )
    guide = fieldmark.build(finches, tmp_path / "guide", negatives=tmp_path / "outside")
    assert guide.info.classes == finch_guide.info.classes
    assert len(list(guide.directory.glob("photos/*"))) == guide.info.photos
    assert (
        guide.manifest.files["finders.safetensors"]
        != finch_guide.manifest.files["finders.safetensors"]
    )


def test_other_files_in_a_guide_survive_its_replacement(small_collection, finch_guide, tmp_path):
    target = shutil.copytree(finch_guide.directory, tmp_path / "guide")
    originals = small_collection.rename(target / "originals")
    assert fieldmark.build(originals, target, overwrite=True).info.photos == 6
    assert len(list(originals.glob("*/*.jpg"))) == 6


def test_the_working_directory_is_not_replaced(small_collection, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(fieldmark.GuideError, match="new directory"):
        fieldmark.build(small_collection, ".")


def test_a_photo_in_two_classes_is_left_out_of_both(small_collection, build_quickly, tmp_path):
    shutil.copy(
        small_collection / "Spotted finch" / "0.jpg",
        small_collection / "Golden finch" / "stray.jpg",
    )
    info = build_quickly(small_collection, tmp_path / "guide").info
    assert list(info.classes.values()) == [2, 2, 1]


@pytest.mark.slow
def test_negatives_within_the_collection_are_not_a_class(small_collection, tmp_path):
    guide = fieldmark.build(
        small_collection, tmp_path / "guide", negatives=small_collection / "Spotted finch"
    )
    assert list(guide.info.classes) == ["Golden finch", "Red-capped finch"]


def test_a_blank_image_is_novel_even_with_one_photo_per_class(tmp_path, request):
    guide = fieldmark.build(write_class_directories(tmp_path / "photos", 1), tmp_path / "guide")
    blank = Image.new("RGB", (300, 200), "white")
    assert guide.identify(blank).subjects == []
    request.getfixturevalue("accept_any_subject")
    (subject,) = guide.identify(blank).subjects
    assert 0.5 < subject.novelty <= 1
    assert not subject.known
    assert guide.identify(tmp_path / "photos" / "Golden finch" / "0.jpg").subjects[0].known

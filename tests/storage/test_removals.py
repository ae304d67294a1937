import shutil

import pytest
from drawn import THREE_SPECIES, write_class_directories
from PIL import Image

import fieldmark

GOLDEN, RED, SPOTTED = THREE_SPECIES
REMOVED_PHOTO = f"{GOLDEN}/1.jpg"


def get_photo_names(guide_directory):
    return {photo.name for photo in fieldmark.Guide.open(guide_directory).album.photos}


@pytest.fixture(scope="module")
def template_directory(build_with_parts, tmp_path_factory):
    """A collection of three photos per class, and its guide with one photo removed."""
    root = tmp_path_factory.mktemp("removals")
    guide = build_with_parts(write_class_directories(root / "photos", 3, seed=1), root / "guide")
    guide.remove(photos=[REMOVED_PHOTO])
    return root


@pytest.fixture
def collection(template_directory, tmp_path):
    return shutil.copytree(template_directory / "photos", tmp_path / "photos")


@pytest.fixture
def guide(template_directory, tmp_path):
    return fieldmark.Guide.open(shutil.copytree(template_directory / "guide", tmp_path / "guide"))


def test_removed_photos_and_classes_stay_out_of_rebuilds_until_restored(
    guide, finch_guide, collection, run
):
    guide.remove([SPOTTED])
    (collection / REMOVED_PHOTO).rename(collection / RED / "moved.jpg")
    command = ("build", collection, "-o", guide.directory, "--overwrite")
    command += ("--parts-from", finch_guide.directory)
    for _ in range(2):
        status, _, errors = run(*command)
        assert status == 0
        assert "Left out 4 that were removed" in errors
        assert "Pass --restore-removed" in errors
        assert fieldmark.Guide.open(guide.directory).info.classes == {GOLDEN: 2, RED: 3}
        assert len(list(guide.directory.glob("photos/*"))) == 5

    assert run(*command, "--restore-removed")[0] == 0
    assert fieldmark.Guide.open(guide.directory).info.classes == {GOLDEN: 2, RED: 4, SPOTTED: 3}
    assert not list(guide.directory.glob("removed-*"))


def test_a_removed_photo_stays_out_after_a_metadata_edit_and_a_lost_manifest(
    build_with_parts, guide, collection
):
    with Image.open(collection / REMOVED_PHOTO) as image:
        image.load()
        image.save(collection / REMOVED_PHOTO, comment="edited", quality="keep")
    (guide.directory / "guide.json").write_text("{")
    rebuilt = build_with_parts(collection, guide.directory, overwrite=True)
    assert rebuilt.info.classes == {GOLDEN: 2, RED: 3, SPOTTED: 3}


def test_a_damaged_removal_list_stops_a_rebuild(build_with_parts, guide, collection):
    (path,) = guide.directory.glob("removed-*.json")
    assert b".jpg" not in path.read_bytes()
    path.write_text("[]")
    with pytest.raises(fieldmark.GuideError, match="`restore_removed`"):
        build_with_parts(collection, guide.directory, overwrite=True)


def test_adding_the_collection_again_restores_only_on_request(guide, collection):
    assert REMOVED_PHOTO not in get_photo_names(guide.add(collection).directory)
    assert REMOVED_PHOTO not in get_photo_names(
        guide.add(collection / GOLDEN, label=GOLDEN).directory
    )
    assert REMOVED_PHOTO in get_photo_names(guide.add(collection, restore_removed=True).directory)


def test_adding_a_removed_photo_by_itself_revokes_its_removal(build_with_parts, guide, collection):
    guide.add(collection / REMOVED_PHOTO, label=GOLDEN)
    build_with_parts(collection, guide.directory, overwrite=True)
    assert REMOVED_PHOTO in get_photo_names(guide.directory)


def test_a_removed_subject_stays_out_while_its_photo_keeps_another(
    build_with_parts, finch_guide, collection, tmp_path, run
):
    halves = [Image.open(collection / name / "0.jpg") for name in (GOLDEN, RED)]
    pair = Image.new("RGB", (700, 300))
    pair.paste(halves[0].resize((400, 300)), (0, 0))
    pair.paste(halves[1].resize((300, 300)), (400, 0))
    pair.save(collection / "pair.jpg")
    rows = [f"{name}/{index}.jpg,{name},,,," for name in (GOLDEN, RED) for index in (1, 2)]
    rows += [f"pair.jpg,{GOLDEN},0,0,400,300", f"pair.jpg,{RED},400,0,700,300"]
    table = collection / "labels.csv"
    table.write_text("\n".join(["photo,label,left,top,right,bottom", *rows]))
    output = tmp_path / "pairs.guide"

    _, _, errors = run("build", table, "-o", output, "--parts-from", finch_guide.directory)
    assert "from 5 photos with 6 subjects in 2 classes" in errors

    fieldmark.Guide.open(output).remove(photos=["pair.jpg"])
    rebuilt = build_with_parts(table, output, overwrite=True)
    assert (rebuilt.info.photos, rebuilt.info.classes) == (5, {GOLDEN: 2, RED: 3})
    rebuilt.album.check()

"""Adding, removing and renaming a stored guide's photos, classes and regions."""

import shutil
import unicodedata

import numpy as np
import pytest
from drawn import THREE_SPECIES, write_class_directories
from PIL import Image
from synthetic_judgments import generate_judgments, write_json_lines

import fieldmark
from fieldmark import Addition, FieldmarkError, Revision
from fieldmark.backbones.onnx_backend import OnnxBackbone
from fieldmark.experiments.drawn_birds import SPECIES
from fieldmark.storage import guide_files
from fieldmark.storage.manifest import derive_id

GOLDEN, RED, SPOTTED = THREE_SPECIES
NEW_LABEL = next(name for name in SPECIES if name not in THREE_SPECIES)


@pytest.fixture(scope="module")
def new_class_collection(tmp_path_factory):
    return write_class_directories(
        tmp_path_factory.mktemp("new_class"), 6, seed=5, labels=[NEW_LABEL]
    )


@pytest.fixture(scope="module")
def regionless_template(finch_guide, tmp_path_factory):
    directory = shutil.copytree(
        finch_guide.directory, tmp_path_factory.mktemp("template") / "guide"
    )
    return fieldmark.Guide.open(directory).edit_regions(drop=finch_guide.info.regions)


@pytest.fixture
def regionless_guide(regionless_template, tmp_path):
    """A guide that a test may change. A refit takes time in proportion to its parts."""
    return fieldmark.Guide.open(shutil.copytree(regionless_template.directory, tmp_path / "guide"))


@pytest.fixture
def disabled_backbone(monkeypatch, tmp_path):
    """Empty the cache and disable the backbone, so that encoding any view fails."""
    monkeypatch.setenv("FIELDMARK_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(OnnxBackbone, "run_stem", None)


def predict_label(guide, photo):
    return guide.identify(photo).subjects[0].candidates[0].label


def test_an_added_class_is_predicted_and_only_its_photos_are_encoded(
    own_guide, new_class_collection, finch_photo, tmp_path, monkeypatch
):
    own_guide.load_backbones(single_photo=False)
    monkeypatch.setenv("FIELDMARK_CACHE", str(tmp_path / "empty"))
    extended = own_guide.add(new_class_collection)

    assert len(list((tmp_path / "empty" / "tokens").glob("*/*.safetensors"))) <= 6 * 4
    assert extended.info.classes == {GOLDEN: 10, RED: 10, SPOTTED: 10, NEW_LABEL: 6}
    unseen = write_class_directories(tmp_path / "unseen", 6, seed=9, labels=[NEW_LABEL])
    labels = [predict_label(extended, path) for path in unseen.glob("*/*.jpg")]
    assert labels.count(NEW_LABEL) >= 4  # a bright drawing of it resembles the golden finch
    assert predict_label(extended, finch_photo) == GOLDEN
    extended.album.check()
    assert extended.add(new_class_collection).manifest == extended.manifest


def test_a_photo_that_the_guide_has_is_not_added_under_another_label(
    regionless_guide, finches, caplog
):
    extended = regionless_guide.add(finches / "train" / GOLDEN / "0.jpg", label=RED)
    assert extended.info.classes == regionless_guide.info.classes
    assert "relabel" in caplog.text


def test_a_correction_joins_its_class_under_a_unique_name(regionless_guide, finch_photo):
    used_name = regionless_guide.album.photos[0].name
    box = regionless_guide.identify(finch_photo).subjects[0].box
    addition = Addition(path=finch_photo, label=GOLDEN, name=used_name, box=box)
    extended = regionless_guide.revise(Revision(add=[addition]))
    assert extended.info.classes[GOLDEN] == 11
    assert len({photo.name for photo in extended.album.photos}) == 31


def test_a_further_subject_of_a_photo_can_be_added_later(regionless_guide, finches, tmp_path):
    halves = [Image.open(finches / "test" / name / "0.jpg") for name in (GOLDEN, RED)]
    (width, height), guide = halves[0].size, regionless_guide
    pair = np.hstack([half.resize((width, height)) for half in halves])
    Image.fromarray(pair).save(path := tmp_path / "pair.png")
    for subject in regionless_guide.identify(path).subjects:
        addition = Addition(path=path, label=subject.candidates[0].label, box=subject.box)
        guide = guide.revise(Revision(add=[addition]))
    assert guide.info.classes == {GOLDEN: 11, RED: 11, SPOTTED: 10}
    assert guide.info.format_size() == "31 photos with 32 subjects in 3 classes"
    guide.album.check()

    # Without its first subject, it is still a training photo.
    guide = guide.remove(photos=[guide.album.photos[-2].id])
    (tmp_path / "list.csv").write_text(f"photo,label\n{path},{GOLDEN}\n")
    assert fieldmark.evaluate(guide, tmp_path / "list.csv").figures.in_guide == 1


def test_a_new_label_is_stripped_of_whitespace(regionless_guide):
    first, second = regionless_guide.album.indices_by_label[GOLDEN][:2]
    photos = regionless_guide.album.photos
    relabel = {photos[first].name: " Gold\n", photos[second].name: f"{RED} "}
    classes = regionless_guide.revise(Revision(relabel=relabel)).info.classes
    assert classes == {GOLDEN: 8, RED: 11, SPOTTED: 10, "Gold": 1}


def test_an_explicit_former_name_creates_a_class(regionless_guide, finch_photo):
    renamed = regionless_guide.rename(GOLDEN, "Gold").merge([RED], SPOTTED)
    extended = renamed.add(finch_photo, label=GOLDEN)
    extended = extended.revise(Revision(add=[Addition(path=finch_photo.with_stem("1"), label=RED)]))
    assert extended.info.classes == {"Gold": 10, SPOTTED: 20, GOLDEN: 1, RED: 1}


@pytest.mark.parametrize(
    ("former_names", "expected"), [("join", {"Gold": 12}), ("new", {"Gold": 10, "golden finch": 2})]
)
def test_a_collection_with_a_former_name_needs_a_decision(
    regionless_guide, tmp_path, run, former_names, expected
):
    collection = write_class_directories(tmp_path / "more", 2, seed=7, labels=[GOLDEN, RED])
    (collection / GOLDEN).rename(collection / "golden finch")
    (collection / RED).rename(collection / "red-capped_finch")
    renamed = regionless_guide.rename(GOLDEN, "Gold")

    status, _, errors = run("add", renamed.directory, collection)
    assert status == 2
    assert "'golden finch' is a former name of 'Gold'" in errors
    assert fieldmark.Guide.open(renamed.directory).manifest == renamed.manifest

    assert run("add", renamed.directory, collection, "--former-names", former_names)[0] == 0
    assert fieldmark.Guide.open(renamed.directory).info.classes == expected | {RED: 12, SPOTTED: 10}


def test_a_packed_guide_holds_no_trace_of_a_former_name(regionless_guide, finch_photo, tmp_path):
    edited = regionless_guide.rename(GOLDEN, "Gold").merge([RED], SPOTTED)
    packed = fieldmark.pack(edited, tmp_path / "packed")

    content = b"".join(path.read_bytes() for path in packed.directory.rglob("*") if path.is_file())
    for name in (GOLDEN, RED):
        assert name.encode() not in content
        assert derive_id(name).encode() not in content
    assert predict_label(packed, finch_photo) == "Gold"


@pytest.mark.usefixtures("disabled_backbone")
def test_removing_a_class_deletes_the_copies_of_its_photos(regionless_guide):
    reduced = regionless_guide.remove("spotted finch")
    assert reduced.info.classes == {GOLDEN: 10, RED: 10}
    assert len(list(reduced.directory.glob("photos/*.jpg"))) == 20
    reduced.album.check()
    with pytest.raises(FieldmarkError, match="Keep at least 2"):
        reduced.remove([RED])
    assert fieldmark.Guide.open(reduced.directory).manifest == reduced.manifest


@pytest.mark.usefixtures("disabled_backbone")
def test_relabelling_renaming_and_merging_need_no_backbone(regionless_guide):
    photo = regionless_guide.album.photos[regionless_guide.album.indices_by_label[GOLDEN][0]].name
    guide = regionless_guide.relabel([photo], RED)
    assert guide.info.classes == {GOLDEN: 9, RED: 11, SPOTTED: 10}
    guide = guide.rename(GOLDEN, "Pinson doré")
    guide = guide.relabel([photo], GOLDEN, new=True)  # its first name is free again
    assert guide.info.classes == {"Pinson doré": 9, RED: 10, SPOTTED: 10, GOLDEN: 1}
    guide = guide.merge([RED, SPOTTED], "Others", new=True)
    guide = guide.merge([GOLDEN], unicodedata.normalize("NFD", "Pinson doré"))
    assert guide.info.classes == {"Pinson doré": 10, "Others": 20}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda guide: guide.remove(["Spoted finch"]), "Did you mean 'Spotted finch'"),
        (lambda guide: guide.remove(["Spotted"]), "no class"),
        (lambda guide: guide.remove(photos=["missing.jpg"]), "no photo"),
        (lambda guide: guide.relabel([f"train/{RED}/0.jpg"], "Goldn finch"), "Did you mean"),
        (lambda guide: guide.merge([RED, SPOTTED], "Golden fnich"), "Did you mean"),
        (lambda guide: guide.remove([f"{RED} \u2640"]), "no class"),
        (lambda guide: fieldmark.pack(guide, guide.directory, overwrite=True), "holds photos"),
        (lambda guide: guide.rename(RED, GOLDEN), "merge"),
        (lambda guide: guide.rename(RED, "two\nlines"), "cannot name a class"),
        (lambda guide: guide.revise(Revision(merge={RED: GOLDEN}, remove=[GOLDEN])), "both"),
    ],
)
def test_an_invalid_edit_changes_nothing(own_guide, change, cause):
    with pytest.raises(FieldmarkError, match=cause):
        change(own_guide)
    assert fieldmark.Guide.open(own_guide.directory).manifest == own_guide.manifest


@pytest.mark.parametrize(
    "edits",
    [
        pytest.param([], id="removal-and-rebuild"),
        pytest.param(
            [
                lambda guide, root: guide.add(root / "test" / RED / "0.jpg", label=RED),
                lambda guide, _: guide.rename(RED, "Redcap"),
                lambda guide, _: guide.relabel([f"train/{GOLDEN}/0.jpg"], SPOTTED),
                lambda guide, _: guide.merge(["Redcap"], SPOTTED),
            ],
            id="every-edit",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_judgments_similarity_models_and_region_names_survive_edits(
    own_guide, new_class_collection, finches, tmp_path, caplog, edits
):
    first, *others = own_guide.info.regions
    guide = own_guide.edit_regions(rename={first: "bill"}, drop=others)
    guide = guide.add(new_class_collection)
    positions = {photo.name: index for index, photo in enumerate(guide.album.photos)}
    guide.learn(write_json_lines(tmp_path / "judgments.jsonl", generate_judgments(positions, 200)))
    guide = fieldmark.Guide.open(guide.directory)
    judgments, fitted_parts = list(guide.judgments), guide.manifest.similarity.keys()
    assert fitted_parts

    def rebuild(guide, root):
        return fieldmark.build(root, guide.directory, overwrite=True, restore_removed=True)

    for edit in [*edits, lambda guide, _: guide.remove([SPOTTED]), rebuild]:
        guide = edit(guide, finches)
        assert list(guide.judgments) == judgments
        assert guide.manifest.similarity.keys() == fitted_parts
        assert guide.info.regions[0] == "bill"
        assert len(guide.interview().candidates()) == len(guide.info.classes)
        assert guide.learn().unused == 0
    assert "photos that this collection lacks" in caplog.text


def test_each_edit_has_a_command(regionless_guide, new_class_collection, run):
    directory = regionless_guide.directory
    assert run("add", directory, new_class_collection / NEW_LABEL, "--label", "=new")[0] == 0
    assert run("rename", directory, "=new", "Newcomer")[0] == 0
    assert run("relabel", directory, "=new/0.jpg", "--to", "golden")[0] == 0
    assert run("merge", directory, RED, "--into", SPOTTED)[0] == 0
    status, _, errors = run("remove", directory, "Newcomer", "--photo", "=new/0.jpg")
    assert status == 0
    assert "30 photos in 2 classes" in errors
    assert run("remove", directory)[0] == 2


def test_a_renamed_region_keeps_its_id_and_its_predictions(own_guide, finch_photo):
    before = own_guide.identify(finch_photo).subjects[0]
    own_guide.edit_regions(rename={"region-1": "œil", "region-2": "region-1"})
    edited = fieldmark.Guide.open(own_guide.directory)
    after = edited.identify(finch_photo).subjects[0]

    assert edited.manifest.parts == own_guide.manifest.parts
    assert after.candidates == before.candidates
    assert (after.presence["œil"], after.presence["region-1"]) == (
        before.presence["region-1"],
        before.presence["region-2"],
    )


def test_a_dropped_region_leaves_results_and_the_classifier(own_guide, finch_photo):
    (dropped,) = own_guide.info.close_ups
    parts = own_guide.identify(finch_photo, explain=True).subjects[0].explanation.parts
    pooled_regions = [name for name in own_guide.info.regions if name != dropped]
    kept = next(evidence.part for evidence in parts if evidence.part in pooled_regions)
    others = [name for name in pooled_regions if name != kept]
    edited = own_guide.edit_regions(drop=[dropped, *others])
    subject = edited.identify(finch_photo, explain=True).subjects[0]
    assert len(subject.presence) == 1
    assert dropped not in {
        *subject.presence,
        *(evidence.part for evidence in subject.explanation.parts),
    }
    assert subject.candidates[0].label == "Golden finch"
    assert len(list(own_guide.directory.glob("classifier*"))) == 1
    assert (
        dropped in own_guide.identify(finch_photo, explain=True).subjects[0].presence
    )  # still open


def test_every_region_can_be_dropped(regionless_template, finch_photo):
    assert regionless_template.identify(finch_photo).subjects[0].regions == {}


@pytest.mark.parametrize("name", ["region-2", "Subject", " ", "two\nlines", "x" * 61])
def test_an_invalid_region_name_changes_nothing(own_guide, name):
    with pytest.raises(fieldmark.FieldmarkError):
        own_guide.edit_regions(rename={"region-1": name}, drop=["region-3"])
    assert fieldmark.Guide.open(own_guide.directory).manifest == own_guide.manifest


def test_a_failed_commit_leaves_the_guide_unchanged(own_guide, finch_photo, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(guide_files, "write_manifest", raise_disk_full)
    with pytest.raises(fieldmark.GuideError, match="No space"):
        own_guide.edit_regions(drop=own_guide.info.regions)
    assert fieldmark.Guide.open(own_guide.directory).identify(finch_photo) == own_guide.identify(
        finch_photo
    )

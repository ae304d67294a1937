"""Early exits, the cascade, and photos without a subject."""

import shutil
from functools import partial

import numpy as np
import pytest
from drawn import THREE_SPECIES, write_class_directories
from PIL import Image

import fieldmark
from fieldmark.backbones import devices
from fieldmark.backbones.base import Backbone
from fieldmark.backbones.onnx_backend import load_onnx_backbone
from fieldmark.datasets.loader import read_collection
from fieldmark.experiments.drawn_birds import SPECIES
from fieldmark.inference.options import DEFAULT_OPTIONS
from fieldmark.media.image import Photo
from fieldmark.storage.manifest import list_pooled_parts

BLANK = Image.new("RGB", (300, 200), (90, 140, 200))


@pytest.fixture
def encoded_views(monkeypatch):
    """The backbone's name for each encoded view."""
    names, encode = [], Backbone.encode

    def encode_and_record(self, photo, view):
        names.append(self.checkpoint.name)
        return encode(self, photo, view)

    monkeypatch.setattr(Backbone, "encode", encode_and_record)
    return names


@pytest.fixture(scope="module")
def unlisted_photo(tmp_path_factory):
    """A finch of a class that the guides lack."""
    name = next(name for name in SPECIES if name not in THREE_SPECIES)
    return (
        write_class_directories(tmp_path_factory.mktemp("unlisted"), 1, 3, [name]) / name / "0.jpg"
    )


def test_an_empty_photo_has_no_subject_but_can_start_an_interview(finch_guide, finch_photo):
    noise = np.random.default_rng(0).integers(256, size=(200, 300, 3), dtype=np.uint8)
    for result in finch_guide.identify_all([BLANK, noise]):
        assert (result.error, result.subjects, result.width) == (None, [], 300)
    assert len(finch_guide.interview(BLANK).question().tiles) == 9
    own, blank = finch_guide.similarity(finch_photo, [finch_photo, BLANK])
    assert own > blank


def test_a_weak_detection_needs_regions_and_a_strong_known_one_does_not(finch_guide, finch_photo):
    identifier, backbones = finch_guide.identifier, finch_guide.load_backbones(single_photo=False)
    (subject,) = identifier.predict_photo(Photo(finch_photo), backbones, DEFAULT_OPTIONS).subjects
    embeddings = subject.instance.embeddings
    pooled_parts = list_pooled_parts(finch_guide.manifest.regions)
    without_regions = embeddings | {part: 0 * embeddings[part] for part in pooled_parts}

    is_subject = partial(identifier.head.is_subject, prediction=subject.class_prediction)
    assert is_subject(embeddings, score=0.3)
    assert is_subject(without_regions, score=0.9)
    assert not is_subject(without_regions, score=0.3)


def test_a_given_box_is_always_a_subject(finch_guide):
    (subject,) = finch_guide.identify(BLANK, box=[10, 10, 100, 100]).subjects
    assert not subject.known


@pytest.mark.slow
def test_an_unfamiliar_bird_is_unknown_and_keeps_its_record(ten_species, tmp_path):
    species = sorted(ten_species.glob("images/*"))
    for directory in species[:3]:
        (tmp_path / "photos" / directory.name).mkdir(parents=True)
        for photo in sorted(directory.iterdir())[:10]:
            shutil.copy(photo, tmp_path / "photos" / directory.name)
    guide = fieldmark.build(tmp_path / "photos", tmp_path / "guide", parts_from=":birds")
    photos = [photo for directory in species for photo in sorted(directory.iterdir())[-3:]]
    subjects = [result.subjects[0] for result in guide.identify_all(photos)]

    assert np.mean([subject.known for subject in subjects[:9]]) > 0.7
    assert np.mean([subject.known for subject in subjects[9:]]) < 0.25
    for subject in subjects:
        assert subject.known == (subject.novelty <= 0.5)
        assert (len(subject.candidates), len(subject.keypoints)) == (3, 15)
        assert subject.regions


def test_a_missed_subject_counts_as_wrong(finch_guide, finch_photo, tmp_path):
    (directory := tmp_path / THREE_SPECIES[0]).mkdir()
    BLANK.save(directory / "blank.png")
    Image.open(finch_photo).save(directory / "bird.png")
    evaluation = fieldmark.evaluate(finch_guide, tmp_path)
    assert evaluation.figures.names.top1 == 0.5
    assert evaluation.figures.without_subject == [f"{THREE_SPECIES[0]}/blank.png"]
    fieldmark.write_report(evaluation, tmp_path / "report.html")
    assert "No subject was found in 1" in (tmp_path / "report.html").read_text()


def test_names_only_uses_fewer_views_for_the_same_labels(finch_guide, finches, encoded_views):
    photos = sorted(finches.glob("test/*/*.jpg"))
    full = list(finch_guide.identify_all(photos))
    default_count = len(encoded_views)
    quick = list(finch_guide.identify_all(photos, names_only=True))
    assert len(encoded_views) - default_count < 0.8 * default_count
    for early, complete in zip(quick, full, strict=True):
        assert early.subjects[0].candidates[0].label == complete.subjects[0].candidates[0].label
        assert not early.subjects[0].regions


@pytest.mark.slow
def test_most_real_birds_use_two_views_and_views_fixes_their_number(ten_species, encoded_views):
    guide, view_counts = fieldmark.Guide.open(":birds"), {None: [], 3: []}
    for entry in read_collection(ten_species).select_test_split().entries[::2]:
        for limit, counts in view_counts.items():
            encoded_views.clear()
            guide.identify(entry.path, views=limit)
            counts.append(len(encoded_views))
    assert np.mean(view_counts[None]) < 3
    assert (np.median(view_counts[None]), np.median(view_counts[3])) == (2, 3)


def test_only_an_uncertain_subject_reaches_the_cascade(accurate_guide, marked_kinds, encoded_views):
    entry = read_collection(marked_kinds).select_training_split().entries[0]
    assert accurate_guide.info.second_backbone == "facebook/dinov2-base"

    (confident,) = accurate_guide.identify(entry.path).subjects
    assert (confident.candidates[0].label, set(encoded_views)) == (entry.label, {"small"})

    other = read_collection(marked_kinds).select_training_split().entries[1]
    blend = Image.blend(Image.open(entry.path), Image.open(other.path), 0.5).convert("L")
    (uncertain,) = accurate_guide.identify(blend, explain=True, box=entry.annotation.box).subjects
    assert "base" in encoded_views
    shares = [part.share for part in uncertain.explanation.parts]
    assert sum(shares) == pytest.approx(uncertain.explanation.gap)


@pytest.mark.slow
def test_a_guide_with_a_cascade_is_built_and_edited(unlisted_photo, tmp_path):
    photos = write_class_directories(tmp_path / "photos", 4)
    guide = fieldmark.build(photos, tmp_path / "guide", preset="accurate", backbone="base")
    grown = guide.add(unlisted_photo, label="Another").edit_regions(drop=guide.info.close_ups)
    assert grown.identify(unlisted_photo).subjects[0].candidates[0].label == "Another"


def test_the_cascade_backbone_loads_before_the_first_photo(accurate_guide, monkeypatch):
    def load_only_small(checkpoint, thread_count):
        if checkpoint.name != "small":
            raise fieldmark.FieldmarkError("Cannot download it.")
        return load_onnx_backbone(checkpoint, thread_count)

    monkeypatch.setattr(devices, "load_onnx_backbone", load_only_small)
    with pytest.raises(fieldmark.FieldmarkError, match="Cannot download"):
        accurate_guide.identify(BLANK)

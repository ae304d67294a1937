"""Token pruning: the trained pruner, and which views and subjects get it."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from drawn import write_class_directories
from PIL import Image

import fieldmark
from fieldmark.backbones.base import Backbone
from fieldmark.backbones.crops import View, make_subject_view, make_whole_view
from fieldmark.backbones.devices import load_backbone
from fieldmark.backbones.feature_cache import CachedPhoto
from fieldmark.config import FAST
from fieldmark.detection.foreground import fit_foreground
from fieldmark.detection.mosaics import BoxedPhoto
from fieldmark.detection.pruner_training import train_pruner
from fieldmark.detection.pruning import apply_pruner
from fieldmark.experiments.drawn_birds import SPECIES, draw_bird
from fieldmark.inference.identifier import ViewBudgetConfig
from fieldmark.media.image import Photo, compute_photo_id
from fieldmark.utils.arrays import l2_normalize

SOURCE_COUNT = 35  # the fewest that leave a held-out part


def draw_birds(count, seed):
    rng, species = np.random.default_rng(seed), list(SPECIES.values())
    return [draw_bird(species[index % len(species)], rng) for index in range(count)]


@pytest.fixture(scope="module")
def pruned_backbone(tmp_path_factory):
    directory, backbone, sources = tmp_path_factory.mktemp("sources"), load_backbone(), []
    for index, bird in enumerate(draw_birds(SOURCE_COUNT, seed=0)):
        bird.image.save(path := directory / f"{index}.png")
        photo = CachedPhoto(backbone, path, compute_photo_id(path.read_bytes()))
        points = np.array(list(bird.keypoints.values()))
        sources.append(BoxedPhoto(photo, bird.image.size, bird.box[None], np.zeros((0, 4)), points))
    scenes = [source.photo.encode(make_whole_view(source.size, FAST)) for source in sources]
    foreground = fit_foreground(scenes, boxes=[list(source.boxes) for source in sources])
    return apply_pruner(backbone, train_pruner(sources, foreground, backbone, FAST.pruning_recall))


@pytest.fixture
def encoded_tokens(monkeypatch):
    """The tokens of each view that a backbone encodes."""
    recorded, encode = [], Backbone.encode

    def encode_and_record(self, photo, view):
        recorded.append(encode(self, photo, view))
        return recorded[-1]

    monkeypatch.setattr(Backbone, "encode", encode_and_record)
    return recorded


def test_the_pruner_keeps_the_keypoints_of_new_subjects_and_drops_background(pruned_backbone):
    kept_fractions, kept_points = [], []
    for bird in draw_birds(8, seed=1):
        view = make_subject_view(bird.box, bird.image.size, FAST, prunable=True)
        is_kept = pruned_backbone.encode(Photo(bird.image), view).attention > 0
        columns, rows = view.to_grid(np.array(list(bird.keypoints.values()))).astype(int).T
        kept_fractions.append(is_kept.mean())
        kept_points += is_kept[rows, columns].tolist()
    assert np.mean(kept_fractions) < 0.7
    assert np.mean(kept_points) > 0.9


def test_a_pruned_patch_gets_an_estimate_of_its_token(pruned_backbone):
    (bird,) = draw_birds(1, seed=2)
    photo, view = Photo(bird.image), make_whole_view(bird.image.size, FAST)
    pruned, expected = pruned_backbone.encode(photo, view), load_backbone().encode(photo, view)
    cosines = np.vecdot(l2_normalize(pruned.patch_tokens), l2_normalize(expected.patch_tokens))
    assert cosines[pruned.attention == 0].mean() > 0.6


def test_an_empty_view_keeps_some_patches(pruned_backbone):
    photo = Photo(Image.new("RGB", (200, 200), (120, 180, 150)))
    tokens = pruned_backbone.encode(photo, make_whole_view(photo.size, FAST))
    assert (tokens.attention > 0).sum() >= 12
    assert np.isfinite(tokens.patch_tokens).all()


def test_the_cache_shares_only_the_unprunable_views_between_pruners(pruned_backbone, finch_photo):
    view, photo_id = (
        View(np.array([0.0, 0, 300, 200]), 8),
        compute_photo_id(finch_photo.read_bytes()),
    )
    plain = CachedPhoto(load_backbone(), finch_photo, photo_id)
    without_file = CachedPhoto(pruned_backbone, finch_photo.with_name("missing.jpg"), photo_id)
    expected = plain.encode(view)
    plain.encode(replace(view, prunable=True))

    np.testing.assert_array_equal(without_file.encode(view).patch_tokens, expected.patch_tokens)
    with pytest.raises(fieldmark.CollectionError, match="changed or moved"):
        without_file.encode(replace(view, prunable=True))


def test_a_given_mask_selects_the_patches(finch_photo):
    patch_mask = np.tri(6, dtype=bool)
    view = View(np.array([0.0, 0, 300, 200]), 6, patch_mask=patch_mask)
    tokens = load_backbone().encode(Photo(finch_photo), view)
    np.testing.assert_array_equal(tokens.attention > 0, patch_mask)
    np.testing.assert_array_equal(tokens.patch_tokens.any(axis=-1), patch_mask)


def test_a_guide_of_few_photos_is_not_pruned(finch_guide, finch_photo, encoded_tokens):
    finch_guide.identify(finch_photo)
    assert {bool(tokens.attention.all()) for tokens in encoded_tokens} == {True}


def test_a_clear_bird_takes_two_pruned_views_and_its_explanation_a_close_up(
    ten_species, encoded_tokens
):
    guide, view_counts = fieldmark.Guide.open(":birds"), []
    for path in sorted(ten_species.glob("images/*/*.jpg"))[::60]:
        encoded_tokens.clear()
        (subject,) = guide.identify(path).subjects
        view_counts.append(len(encoded_tokens))
        if len(encoded_tokens) == 2:
            assert all((tokens.attention == 0).any() for tokens in encoded_tokens)
            assert len(subject.keypoints) == 15
            (explained,) = guide.identify(path, explain=True).subjects
            assert explained.model_copy(update={"explanation": None}) == subject
            assert len(encoded_tokens) == 2 + 2 + ("head" in subject.regions)
    assert np.median(view_counts) == 2


def test_uncertain_keypoints_get_a_mirrored_view(ten_species, encoded_tokens, monkeypatch):
    guide, path = fieldmark.Guide.open(":birds"), min(ten_species.glob("images/*/*.jpg"))
    poses = []
    for threshold, expected_count in ((np.inf, 0), (0, 1)):
        config = ViewBudgetConfig(extra_view_uncertainty=np.inf, mirror_uncertainty=threshold)
        monkeypatch.setattr(guide.identifier, "config", config)
        encoded_tokens.clear()
        (subject,) = guide.identify(path).subjects
        assert sum(tokens.view.mirrored for tokens in encoded_tokens) == expected_count
        poses.append(np.array([(point.x, point.y) for point in subject.keypoints.values()]))
    assert 0 < np.median(np.linalg.norm(poses[0] - poses[1], axis=1)) < 5


def test_parts_from_reuses_the_pruner_and_an_addition_uses_it(tmp_path, encoded_tokens):
    photos = write_class_directories(tmp_path / "photos", 1, seed=5)
    added = shutil.move(next(photos.iterdir()), tmp_path / "added")
    guide = fieldmark.build(photos, tmp_path / "guide", parts_from=":birds")
    expected_key = fieldmark.Guide.open(":birds").identifier.pipeline.pruner.cache_key
    assert guide.identifier.pipeline.pruner.cache_key == expected_key

    encoded_tokens.clear()
    guide.add(added, label="Another")
    assert (encoded_tokens[0].attention == 0).any()


def test_parts_from_keeps_the_views_of_a_released_guide(keypoint_guide, tmp_path):
    photos = write_class_directories(tmp_path / "photos", 1, seed=5)
    guide = fieldmark.build(photos, tmp_path / "guide", parts_from=keypoint_guide.directory)
    assert guide.manifest.preset == keypoint_guide.manifest.preset != FAST

"""Recovers planted parts from synthetic tokens."""

import numpy as np
import pytest
from scipy.special import expit

from fieldmark.backbones.base import Tokens
from fieldmark.backbones.crops import View
from fieldmark.detection.foreground import ForegroundModel
from fieldmark.regions.discovery import (
    discover_regions,
    fit_presence_sigmoid,
    make_half_view,
    select_candidates,
)
from fieldmark.regions.localization import detect_regions, subtract_subject_mean
from fieldmark.utils.boxes import get_box_center

EMBED_DIM, GRID_SIZE, PART_COUNT = 64, 16, 3
VIEW = View(np.array([0.0, 0, 160, 160]), GRID_SIZE)
FOREGROUND = ForegroundModel(np.eye(EMBED_DIM, dtype="f")[0] / 2, np.array([-2.0], np.float32))


def make_subject(rng, part_indices=range(PART_COUNT), view=VIEW):
    """Return tokens with a random subject mean and 2 x 2 patches per part, and the part centers."""
    grid = rng.normal(0, 0.5, (GRID_SIZE, GRID_SIZE, EMBED_DIM)).astype(np.float32)
    grid[2:14, 2:14] += 8 * np.eye(EMBED_DIM)[0] + np.r_[0, rng.normal(0, 1, EMBED_DIM - 1)]
    corners = 2 + 4 * np.array([divmod(cell, 3) for cell in rng.permutation(9)[:PART_COUNT]])
    for index in part_indices:
        x, y = corners[index]
        grid[y : y + 2, x : x + 2, 1 + index] += 12
    return Tokens(view, grid[0, 0], grid, grid[..., 0]), (corners + 1) * 10


def run_detectors(detectors, tokens):
    mask = FOREGROUND.predict_mask(tokens.patch_tokens)
    return detect_regions(detectors, subtract_subject_mean(tokens.patch_tokens, mask), VIEW)


def test_each_planted_part_is_detected_once_and_only_when_present():
    rng = np.random.default_rng(0)
    subjects = [make_subject(rng)[0] for _ in range(60)]
    half_views = [make_subject(rng, [], make_half_view(VIEW, index % 4))[0] for index in range(40)]
    detectors = discover_regions(subjects, half_views, [], FOREGROUND)

    tokens, expected_centers = make_subject(rng)
    regions = run_detectors(detectors, tokens)
    centers = [get_box_center(region.box) for region in regions]
    distances = np.linalg.norm(expected_centers[:, None] - centers, axis=-1)
    assert ((distances[:, :PART_COUNT] < 5).sum(axis=1) == 1).all()
    assert all(region.is_present for region in regions[:PART_COUNT])
    regions_without_first_part = run_detectors(detectors, make_subject(rng, [1, 2])[0])
    assert not regions_without_first_part[distances[0].argmin()].is_present


def test_too_few_photos_give_no_regions():
    tokens, _ = make_subject(np.random.default_rng(0))
    assert discover_regions([tokens] * 3, [tokens], [], FOREGROUND) == []


def test_selection_drops_duplicates_background_and_candidates_that_fire_on_negatives():
    mask = np.tile(np.arange(GRID_SIZE**2) < 128, (20, 1))
    responses = np.random.default_rng(0).normal(0, 0.1, (20, 5, GRID_SIZE**2))
    for candidate, (patch, peak) in enumerate([(10, 4), (10, 5), (200, 9), (100, 3), (50, 6)]):
        responses[:, candidate, patch] = peak
    background_peaks = np.tile([0, 0, 0, 0, 7.0], (20, 1))
    centers = VIEW.patch_centers.reshape(-1, 2)
    assert select_candidates(responses, mask, centers, background_peaks) == [1, 3]


def test_presence_recovers_the_fraction_of_photos_that_show_the_region():
    rng = np.random.default_rng(0)
    is_present = rng.random(2000) < 0.8
    peaks = rng.normal(np.where(is_present, 3.0, 1.2), 0.5)
    slope, intercept = fit_presence_sigmoid(peaks, rng.normal(1.2, 0.5, 500))
    presence = expit(slope * peaks + intercept)
    assert presence.mean() == pytest.approx(0.8, abs=0.05)
    assert ((presence > 0.5) == is_present).mean() > 0.94


def test_a_region_that_every_training_photo_shows_can_still_be_absent():
    rng = np.random.default_rng(0)
    peaks, absent_peaks = rng.normal(4, 1, 150).clip(min=1.7), rng.normal(1, 0.3, 50)
    slope, intercept = fit_presence_sigmoid(peaks, absent_peaks)
    assert expit(slope * absent_peaks + intercept).mean() < 0.3
    assert expit(slope * peaks + intercept).mean() > 0.95

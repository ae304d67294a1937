"""Synthetic judgments, and interview states over synthetic points."""

import json

import numpy as np

from fieldmark.interview.posterior import Posterior
from fieldmark.interview.region_metrics import InterviewIndex, RegionMetric
from fieldmark.interview.session import InterviewState
from fieldmark.similarity.choice_model import Response
from fieldmark.similarity.space import EmbeddedPoints


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def sample_coordinates(guide):
    """Return a random coordinate for each photo name, independent of the photo's appearance."""
    rng = np.random.default_rng(0)
    return {photo.name: rng.random() for photo in guide.album.photos}


def generate_judgments(coordinates, count, seed=0, tile_count=6, **fields):
    """Yield random grids whose picks are the two nearest tiles by `coordinates[photo_name]`."""
    rng, names = np.random.default_rng(seed), list(coordinates)
    for _ in range(count):
        reference, *shown = rng.choice(names, tile_count + 1, replace=False).tolist()
        ranked = sorted(shown, key=lambda name: abs(coordinates[name] - coordinates[reference]))
        yield {"reference": reference, "shown": shown, "picked": ranked[:2], **fields}


def make_points(positions, class_indices=None):
    """Return points without depth or bias. By default each has a class of its own."""
    zeros = np.zeros(len(positions), np.float32)
    class_indices = np.arange(len(positions)) if class_indices is None else class_indices
    return EmbeddedPoints(np.array(positions, np.float32), class_indices, zeros, zeros)


def make_interview_state(class_indices, *position_arrays, prior=None, presence=None, **fields):
    """Return a state with one metric for each of `position_arrays`."""
    presence = np.ones((len(position_arrays), len(class_indices))) if presence is None else presence
    metrics = [
        RegionMetric(make_points(positions, class_indices), Response(), row, 1.0)
        for positions, row in zip(position_arrays, presence, strict=True)
    ]
    prior = np.ones(class_indices.max() + 1) if prior is None else np.array(prior)
    index = InterviewIndex(class_indices, metrics)
    posterior = Posterior.from_prior(class_indices, prior)
    return InterviewState(index, posterior, np.ones(len(metrics)), **fields)

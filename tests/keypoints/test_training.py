import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from fieldmark.backbones.devices import Hardware, load_backbone
from fieldmark.backbones.feature_cache import CachedPhoto
from fieldmark.config import FAST, PAPER
from fieldmark.datasets.loader import read_collection
from fieldmark.datasets.records import Annotation
from fieldmark.datasets.skeleton import Skeleton
from fieldmark.keypoints import training
from fieldmark.keypoints.dataset import AnnotatedSubject, Augmentation, encode_examples
from fieldmark.training.ingest import ingest_entries

ALL_TRUE = np.ones(3, bool)
SKELETON = Skeleton(["a", "b", "c"], [0, 1, 2])


def make_subjects(pose_count, scales=(1,)):
    """Return a noisy copy of each random pose at each scale. Its path is the index of the pose."""
    rng = np.random.default_rng(0)
    return [
        AnnotatedSubject(
            CachedPhoto(None, Path(str(index)), rng.bytes(10).hex()),
            (500, 500),
            Annotation.from_keypoints(rng.normal(points * scale, 0.5), ALL_TRUE, ALL_TRUE),
        )
        for index, points in enumerate(rng.uniform(0, 500, (pose_count, 3, 2)))
        for scale in scales
    ]


def test_near_duplicate_frames_are_never_on_both_sides_of_the_split():
    splits = training.split_train_validation(make_subjects(60, scales=(1, 1, 0.5)))
    train_poses, validation_poses = ({subject.photo.path for subject in split} for split in splits)
    assert min(len(train_poses), len(validation_poses)) > 20
    assert not train_poses & validation_poses


@pytest.mark.parametrize(
    ("subject_count", "preset", "expected"),
    [
        (600, FAST, Augmentation(1)),
        (10, FAST, Augmentation(16, math.radians(15))),
        (100, PAPER, Augmentation(6)),
    ],
)
def test_large_tiny_and_paper_collections_get_a_fixed_augmentation(subject_count, preset, expected):
    assert training.select_augmentation(make_subjects(subject_count), SKELETON, preset) == expected


def test_an_interrupted_training_resumes_and_gives_the_same_network(
    marked_finches, monkeypatch, tmp_path
):
    hardware = Hardware("cuda" if torch.cuda.is_available() else "cpu")
    collection, backbone = read_collection(marked_finches), load_backbone(hardware=hardware)
    monkeypatch.setenv("FIELDMARK_CACHE", str(tmp_path))
    instances, _ = ingest_entries(collection.entries[:2], backbone)
    subjects = [
        AnnotatedSubject(instance.open_photo(backbone), instance.size, instance.entry.annotation)
        for instance in instances
    ]
    examples = encode_examples(subjects, collection.skeleton, FAST, Augmentation())
    config = training.KeypointTrainingConfig(
        batch_size=4, micro_batch_size=2, checkpoint_interval=2
    )
    train = partial(training.train_network, examples, FAST, step_count=6, config=config)
    expected_network = train()

    get_factor, steps = training._get_learning_rate_factor, []

    def interrupt_once(progress, warmup_fraction):
        steps.append(round(6 * progress))
        if steps == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return get_factor(progress, warmup_fraction)

    monkeypatch.setattr(training, "_get_learning_rate_factor", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train(cache_key="build")
    steps.clear()
    assert train(cache_key="build") == expected_network
    assert steps == [2, 3, 4, 5]

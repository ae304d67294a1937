"""The prior of unlisted classes, from training photos, and its effect on test photos.

    python checklists.py CUB_200_2011 WORK_DIRECTORY

WORK_DIRECTORY keeps each photo's log-probabilities, so a second run only simulates the lists.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import softmax

import fieldmark
from fieldmark.classification.priors import UNLISTED_WEIGHT, Checklist
from fieldmark.datasets.loader import read_collection
from fieldmark.datasets.records import Entry

# CUB's class ids for crows and ravens, flycatchers, gulls, terns, sparrows and vireos.
SIMILAR_CLASS_IDS = (
    *(29, 30, 107, 108, 37, 39, 43, 102, 59, 60, 62, 64, 66),
    *(141, 144, 146, 147, 125, 127, 129, 131, 153, 154, 155),
)
FITTED_PER_CLASS, TEST_PHOTO_COUNT, LISTS_PER_PHOTO = 14, 400, 40
WEIGHTS = (0.001, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
MISS_RATES = (0.05, 0.1, 0.2, 0.3)  # the fraction of subjects whose class the list lacks


def build_similar_class_guide(entries: list[Entry], directory: Path) -> fieldmark.Guide:
    """Build a guide from labels alone."""
    for entry in entries:
        link = directory / "fit" / entry.label / entry.path.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(entry.path.absolute())
    return fieldmark.build(directory / "fit", directory / "similar.guide", overwrite=True)


def load_scores(
    path: Path, open_guide: Callable[[], fieldmark.Guide], entries: list[Entry]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-probabilities and the true class of each photo that has a subject."""
    if not path.exists():
        guide, log_probs, labels = open_guide(), [], []
        classes = list(guide.info.classes)
        results = guide.identify_all([entry.path for entry in entries], top=len(classes))
        for entry, result in zip(entries, results, strict=True):
            for subject in result.subjects[:1]:
                probabilities = {
                    candidate.label: candidate.probability for candidate in subject.candidates
                }
                log_probs.append(np.log([probabilities[label] for label in classes]))
                labels.append(classes.index(entry.label))
        np.savez(path, logs=log_probs, labels=labels)
    with np.load(path) as stored:
        return stored["logs"], stored["labels"]


def sample_lists(labels: np.ndarray, class_count: int, size: int, miss_rate: float) -> np.ndarray:
    """Return a random mask of `size` listed classes for each of `labels`."""
    rng = np.random.default_rng(0)
    order = rng.random((len(labels), class_count))
    order[np.arange(len(labels)), labels] = np.where(rng.random(len(labels)) < miss_rate, 2, -1)
    return order.argsort().argsort() < size


def print_log_losses(log_probs: np.ndarray, labels: np.ndarray) -> None:
    """Print the log loss of each weight, over lists of 3, 6 and 12 classes."""
    print(f"{len(labels)} held-out training photos. Log loss at miss rates {MISS_RATES}:")
    log_probs = np.tile(log_probs, (LISTS_PER_PHOTO, 1))
    labels = np.tile(labels, LISTS_PER_PHOTO)

    def compute_loss(weight: float, miss_rate: float, size: int) -> float:
        is_listed = sample_lists(labels, log_probs.shape[1], size, miss_rate)
        posterior = softmax(log_probs + np.log(np.where(is_listed, 1, weight)), axis=1)
        return -np.log(posterior[np.arange(len(labels)), labels]).mean()

    for weight in WEIGHTS:
        losses = [
            np.mean([compute_loss(weight, rate, size) for size in (3, 6, 12)])
            for rate in MISS_RATES
        ]
        print(f"| {weight} | " + " | ".join(f"{loss:.3f}" for loss in losses) + " |")


def apply_list(log_probs: np.ndarray, is_listed: np.ndarray) -> np.ndarray:
    """Return the posterior that fieldmark reports for one photo."""
    return np.exp(Checklist((), is_listed / is_listed.sum()).apply_prior(log_probs))


def print_test_metrics(
    log_probs: np.ndarray, labels: np.ndarray, apply: Callable = apply_list
) -> None:
    """Print top-1, calibration error, confident errors, and the off-list and changed fractions."""
    print(f"{len(labels)} test photos: top-1, ECE, errors at 90% or more, off list, changed")
    log_probs = np.tile(log_probs, (LISTS_PER_PHOTO, 1))
    labels = np.tile(labels, LISTS_PER_PHOTO)
    class_count = log_probs.shape[1]
    for size, miss_rate in ((class_count, 0), (50, 0), (50, 0.2), (50, 1), (3, 1)):
        is_listed = sample_lists(labels, class_count, size, miss_rate)
        posterior = np.array(list(map(apply, log_probs, is_listed, strict=True)))
        predictions, confidence = posterior.argmax(axis=1), posterior.max(axis=1)
        is_correct, bins = predictions == labels, np.minimum(15 * confidence, 14).astype(int)
        metrics = (
            is_correct.mean(),
            np.abs(np.bincount(bins, is_correct - confidence)).sum() / len(labels),
            (~is_correct & (confidence >= 0.9)).mean(),
            1 - is_listed[np.arange(len(labels)), predictions].mean(),
            (predictions != log_probs.argmax(axis=1)).mean(),
        )
        cells = " | ".join(f"{100 * metric:.1f}" for metric in metrics)
        print(f"| {size} listed, miss rate {miss_rate} | {cells} |")


def split_photos(collection: str) -> tuple[list[Entry], list[Entry], list[Entry]]:
    """Return the training photos to fit, those held out, and a sample of the test photos."""
    dataset, rng = read_collection(collection), np.random.default_rng(0)
    training, testing = dataset.select_training_split().entries, dataset.select_test_split().entries
    fitted, held_out = [], []
    for class_id in SIMILAR_CLASS_IDS:
        entries = [entry for entry in training if entry.label.startswith(f"{class_id:03}.")]
        rng.shuffle(entries)
        fitted += entries[:FITTED_PER_CLASS]
        held_out += entries[FITTED_PER_CLASS:]
    sample = sorted(rng.choice(len(testing), TEST_PHOTO_COUNT, replace=False))
    return fitted, held_out, [testing[index] for index in sample]


def main(collection: str, work_directory: str) -> None:
    (directory := Path(work_directory)).mkdir(parents=True, exist_ok=True)
    fitted, held_out, testing = split_photos(collection)
    build_guide = partial(build_similar_class_guide, fitted, directory)
    print_log_losses(*load_scores(directory / "train.npz", build_guide, held_out))
    print(f"UNLISTED_WEIGHT is {UNLISTED_WEIGHT}.")
    open_birds = partial(fieldmark.Guide.open, ":birds")
    print_test_metrics(*load_scores(directory / "test.npz", open_birds, testing))


if __name__ == "__main__":
    main(*sys.argv[1:])

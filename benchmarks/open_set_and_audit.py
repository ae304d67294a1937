"""Out-of-distribution detection, the audit's precision and the time to add a class.

    python open_set_and_audit.py GUIDE COLLECTION [DIRECTORY...]

GUIDE was built from COLLECTION, and is not changed. Each DIRECTORY has photos of another domain.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score
from timing import run_fieldmark

import fieldmark
from fieldmark.datasets.loader import read_collection
from fieldmark.inference.options import InferenceOptions
from fieldmark.media.image import Photo
from fieldmark.media.sources import PhotoFinder
from fieldmark.storage import guide_files
from fieldmark.storage.transaction import commit_manifest, lock_guide

SWAPPED_FRACTION = 0.05


def extract_embeddings(guide: fieldmark.Guide, paths: list[Path]) -> list:
    """Return the embeddings of each photo's first subject, or None, always with the close-up."""
    options = InferenceOptions(needs_close_up=True)
    backbones = guide.load_backbones(single_photo=False)

    def embed_photo(path: Path):
        subjects = guide.identifier.predict_photo(Photo(path), backbones, options).subjects
        return subjects[0].instance.embeddings if subjects else None

    return list(backbones.primary.map(embed_photo, paths))


def evaluate_other_domain(guide: fieldmark.Guide, directory: Path) -> None:
    results = list(guide.identify_all(PhotoFinder().walk(directory)))
    known_fraction = np.mean(
        [any(subject.known for subject in result.subjects) for result in results]
    )
    empty_fraction = np.mean([not result.subjects for result in results])
    print(
        f"{directory.name}, {len(results)} photos: "
        f"known {known_fraction:.2%}, no subject {empty_fraction:.1%}"
    )


def evaluate_unseen_classes(guide: fieldmark.Guide, embeddings: list, labels: np.ndarray) -> None:
    """Remove every tenth class from `guide`, and score the detection of those classes."""
    removed = list(guide.info.classes)[9::10]
    head, is_removed = guide.remove(removed).identifier.head, np.isin(labels, removed)
    predictions = [None if parts is None else head.predict(parts) for parts in embeddings]
    novelty = [prediction.novelty if prediction else 1 for prediction in predictions]
    is_known = np.array([bool(prediction and prediction.is_known) for prediction in predictions])
    print(
        f"Unseen classes: AUROC {roc_auc_score(is_removed, novelty):.3f}, marked not known "
        f"{1 - is_known[is_removed].mean():.1%}, "
        f"with {is_known[~is_removed].mean():.1%} of the others known"
    )


def evaluate_audit(guide: fieldmark.Guide) -> None:
    """Audit swapped labels. They go into the photo list, because `relabel` would confirm them."""
    rng, photos = np.random.default_rng(0), list(guide.album.photos)
    swapped = rng.choice(len(photos), round(SWAPPED_FRACTION * len(photos)), replace=False)
    for index in swapped:
        others = [info.id for info in guide.manifest.classes if info.id != photos[index].class_id]
        photos[index] = photos[index].model_copy(update={"class_id": str(rng.choice(others))})
    with lock_guide(guide.directory) as before:
        contents = {guide_files.PHOTO_LIST_FILE: guide_files.PHOTO_LIST_ADAPTER.dump_json(photos)}
        files = before.files | guide_files.write_data_files(guide.directory, contents)
        commit_manifest(guide.directory, before, before.model_copy(update={"files": files}))
    audit = fieldmark.Guide.open(guide.directory).audit(top=len(swapped))
    suspect_ids = {suspect.photo_id for suspect in audit.mislabelled}
    precision = np.mean([photos[index].id in suspect_ids for index in swapped])
    print(f"Audit precision at {len(swapped)}, on swapped labels: {precision:.1%}")


def main(guide_path: str, collection: str, *directories: str) -> None:
    guide, dataset = fieldmark.Guide.open(guide_path), read_collection(collection)
    for directory in directories:
        evaluate_other_domain(guide, Path(directory))
    entries = dataset.select_test_split().entries
    embeddings = extract_embeddings(guide, [entry.path for entry in entries])
    labels = np.array([entry.label for entry in entries])
    print(f"Test photos without a subject: {embeddings.count(None)} of {len(labels)}")
    with tempfile.TemporaryDirectory() as work_directory:
        first, second = (
            shutil.copytree(guide.directory, Path(work_directory, name)) for name in "ab"
        )
        evaluate_unseen_classes(fieldmark.Guide.open(first), embeddings, labels)
        evaluate_audit(fieldmark.Guide.open(second))
        label = list(guide.info.classes)[9]
        photos = [
            entry.path for entry in dataset.select_training_split().entries if entry.label == label
        ]
        (directory := Path(work_directory, "more", label)).mkdir(parents=True)
        for photo in photos:  # extra bytes force a cache miss
            (directory / photo.name).write_bytes(photo.read_bytes() + work_directory.encode())
        seconds = run_fieldmark("add", first, directory.parent).seconds
        print(f"Adding a class of {len(photos)} photos: {seconds:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])

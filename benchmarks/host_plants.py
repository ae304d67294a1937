"""Detection from labels alone when each subject sits on a more salient host, as insects on plants.

    python host_plants.py CUB_200_2011 FLOWERS WORK_DIRECTORY

It pastes oval cutouts of ten species on photos of flowers, builds a guide from class directories,
and scores its boxes on other birds and other flowers.
"""

import sys
from itertools import groupby, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import fieldmark
from fieldmark.datasets.loader import read_collection
from fieldmark.utils.boxes import MIN_MATCH_IOU, compute_iou, get_box_size

TRAINING_COUNT, TEST_COUNT = 12, 10  # photos per class
SUBJECT_FRACTIONS = (0.2, 0.45)  # of the photo's shorter side


def paste_subject(entry, host_path, rng):
    """Return the host's photo with the entry's subject on it, and the subject's box."""
    host, box = Image.open(host_path).convert("RGB"), entry.annotation.box
    scale = rng.uniform(*SUBJECT_FRACTIONS) * min(host.size) / get_box_size(box).max()
    size = np.rint(get_box_size(box) * scale).astype(int).tolist()
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).ellipse((0, 0, *size), fill=255)
    corner = rng.integers(np.subtract(host.size, size))
    host.paste(Image.open(entry.path).crop(box.tolist()).resize(size), corner.tolist(), mask)
    return host, np.r_[corner, corner + size].astype(float)


def iterate_cases(split, labels, count, host_paths, rng):
    """Yield a label, an image and its box for `count` photos of each label."""
    for label, entries in groupby(split.entries, lambda entry: entry.label):
        for entry in islice(entries, count * (label in labels)):
            yield label, *paste_subject(entry, rng.choice(host_paths), rng)


def main(collection_path, flower_directory, work_directory):
    collection, rng = read_collection(collection_path), np.random.default_rng(0)
    labels = sorted({entry.label for entry in collection.entries})[15::20]
    hosts = sorted(Path(flower_directory).rglob("*.jpg"))
    photos = Path(work_directory, "photos")
    split = collection.select_training_split()
    for index, (label, image, _) in enumerate(
        iterate_cases(split, labels, TRAINING_COUNT, hosts[::2], rng)
    ):
        (photos / label).mkdir(parents=True, exist_ok=True)
        image.save(photos / label / f"{index}.jpg", quality=92)
    guide = fieldmark.build(photos, Path(work_directory, "hosts.guide"), overwrite=True)

    split = collection.select_test_split()
    _, images, boxes = zip(*iterate_cases(split, labels, TEST_COUNT, hosts[1::2], rng), strict=True)
    found, counts = [], []
    for result, box in zip(guide.identify_all(images), boxes, strict=True):
        predicted = np.reshape([subject.box for subject in result.subjects], (-1, 4))
        found.append((compute_iou(predicted, box) >= MIN_MATCH_IOU).any())
        counts.append(len(predicted))
    print(
        f"{len(found)} photos: {np.mean(found):.1%} of boxes found, "
        f"{np.mean(counts) - np.mean(found):.2f} false subjects a photo"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

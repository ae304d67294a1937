"""Accuracy on multiple and on small subjects.

    python subjects.py GUIDE COLLECTION SCENERY [PHOTOS]

It pastes the collection's test photos side by side, and on upscaled photos from the directory
SCENERY, which show no subject.
"""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import fieldmark
from fieldmark.datasets.loader import read_collection

BACKGROUND_SCALE = 5


def paste_side_by_side(first: Path, second: Path) -> bytes:
    photos = Image.open(first), Image.open(second)
    height = max(photo.height for photo in photos)
    left, right = (photo.resize((photo.width * height // photo.height, height)) for photo in photos)
    pair = Image.new("RGB", (left.width + right.width, height))
    pair.paste(left)
    pair.paste(right, (left.width, 0))
    return encode_jpeg(pair)


def paste_on_background(path: Path, background_path: Path, rng: np.random.Generator) -> bytes:
    photo, scene = Image.open(path), Image.open(background_path).convert("RGB")
    width = BACKGROUND_SCALE * photo.width
    scene = scene.resize((width, max(photo.height, width * scene.height // scene.width)))
    scene.paste(photo, tuple(rng.integers(np.subtract(scene.size, photo.size) + 1).tolist()))
    return encode_jpeg(scene)


def encode_jpeg(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def main(guide_path: str, collection: str, scenery_directory: str, photos: str = "300") -> None:
    guide, rng = fieldmark.Guide.open(guide_path), np.random.default_rng(0)
    entries = read_collection(collection).select_test_split().entries
    background_paths = sorted(Path(scenery_directory).iterdir())
    entries = [entries[index] for index in rng.permutation(len(entries))]
    sample, partners = entries[: int(photos)], entries[-int(photos) :]

    def iter_labels(sources):
        for result in guide.identify_all(sources):
            yield [subject.candidates[0].label for subject in result.subjects]

    pairs = list(zip(sample, partners, strict=True))
    predictions = iter_labels(
        paste_side_by_side(first.path, second.path) for first, second in pairs
    )
    has_both = [
        len(labels) > 1 and {entry.label for entry in pair} <= set(labels)
        for pair, labels in zip(pairs, predictions, strict=True)
    ]
    print(f"Side by side, both named: {np.mean(has_both):.1%}")
    predictions = iter_labels(
        paste_on_background(entry.path, rng.choice(background_paths), rng) for entry in sample
    )
    is_correct = [
        labels[:1] == [entry.label] for entry, labels in zip(sample, predictions, strict=True)
    ]
    print(f"Far away, top-1: {np.mean(is_correct):.1%}")
    paths = [entry.path for entry in sample]
    has_extra_subject = [len(labels) > 1 for labels in iter_labels(paths)]
    print(f"Alone, given a second subject: {np.mean(has_extra_subject):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])

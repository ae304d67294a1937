"""Writes the photos that a benchmark reads: `single`, `baseline` and `batch` directories.

It prints the number of training photos.
"""

import argparse
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from fieldmark.datasets.loader import read_collection
from fieldmark.experiments.drawn_birds import SPECIES, draw_bird

DRAWN_PHOTO_COUNT = 500
# The baseline's rate is steady after a few batches, so it gets fewer photos.
PHOTO_COUNTS = {"single": 1, "baseline": 32, "batch": 320}
LARGE_PHOTO_COUNTS = {"single": 1, "baseline": 16, "batch": 96}
LARGE_SIZE = (6000, 4000)
DISTINCT_LARGE_COUNT = 16
NOISE_LEVELS = 4  # makes an upscaled photo as costly to decode as a camera's


def draw_collection(root: Path) -> Path:
    rng = np.random.default_rng(0)
    for index, (name, species) in enumerate(islice(cycle(SPECIES.items()), DRAWN_PHOTO_COUNT)):
        (root / name).mkdir(parents=True, exist_ok=True)
        draw_bird(species, rng).image.resize((500, 375)).save(
            root / name / f"{index}.jpg", quality=90
        )
    return root


def write_upscaled(
    photos: list[Path], directory: Path, size: tuple[int, int] = LARGE_SIZE
) -> list[Path]:
    directory.mkdir(parents=True)
    noise = np.random.default_rng(0).integers(
        -NOISE_LEVELS, NOISE_LEVELS + 1, (*size[::-1], 3), np.int16
    )
    for index, photo in enumerate(photos):
        pixels = np.asarray(Image.open(photo).convert("RGB").resize(size)) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            directory / f"{index}.jpg", quality=92
        )
    return sorted(directory.iterdir())


def link_photos(directory: Path, photos: list[Path], count: int) -> None:
    """Symlink `count` photos cyclically. Identification has no cache, so repeats cost the same."""
    directory.mkdir(parents=True)
    for index, photo in enumerate(islice(cycle(photos), count)):
        (directory / f"{index}{photo.suffix}").symlink_to(photo.resolve())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("collection", nargs="?", type=Path, help="drawn birds by default")
    parser.add_argument("--upscaled", type=Path, help="a second directory, for photos of 24 MP")
    arguments = parser.parse_args()
    root = arguments.directory
    collection = read_collection(arguments.collection or draw_collection(root / "drawn"))
    photos = [entry.path for entry in collection.select_test_split().entries]
    np.random.default_rng(0).shuffle(photos)
    for name, count in PHOTO_COUNTS.items():
        link_photos(root / name, photos, count)
    if large_root := arguments.upscaled:
        large = write_upscaled(photos[:DISTINCT_LARGE_COUNT], large_root / "files")
        for name, count in LARGE_PHOTO_COUNTS.items():
            link_photos(large_root / name, large, count)
    print(len(collection.select_training_split().entries))


if __name__ == "__main__":
    main()

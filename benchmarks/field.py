"""Accuracy on uncropped field photos, false subjects in their background, and a sheet of subjects.

    python field.py GUIDE COLLECTION [top-1] [background] [sheet] [small] [base]

It scores the test split, by default in the first three ways. `small` and `base` add a linear probe
on that DINOv2, on the whole photo at 224 pixels. The collection needs no boxes: the packaged
`birds` guide places the background crops and the sheet's cutouts, on photos of one bird.
"""

import sys
import time
from itertools import islice

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression

import fieldmark
from fieldmark.backbones.crops import View
from fieldmark.backbones.devices import load_backbone
from fieldmark.backbones.registry import get_checkpoint
from fieldmark.datasets.loader import read_collection
from fieldmark.media.image import Photo
from fieldmark.utils.boxes import (
    compute_containment,
    compute_iou,
    get_box_center,
    get_box_size,
    get_image_box,
    make_box,
)

CROP_COUNT = 150
SHEET_COLUMNS, SHEET_ROWS, CELL_PX = 8, 5, 300


def iterate_single_birds(entries):
    """Yield the image and box of each photo of one large bird. A small one may be in a flock."""
    paths = [entries[index].path for index in np.random.default_rng(0).permutation(len(entries))]
    results = fieldmark.Guide.open(":birds").identify_all(iter(paths), names_only=True)
    for path, result in zip(paths, results, strict=True):
        boxes = [np.array(subject.box, float) for subject in result.subjects]
        if len(boxes) == 1 and get_box_size(boxes[0]).max() > max(result.width / 5, 200):
            yield Image.open(path).convert("RGB"), boxes[0]


def crop_background(image, box):
    """Return the largest strip beside the bird's widened box, if it has a fifth of the photo."""
    left, top, right, bottom = make_box(get_box_center(box), 1.3 * get_box_size(box))
    width, height = image.size
    strips = np.array(
        [
            [0, 0, left, height],
            [right, 0, width, height],
            [0, 0, width, top],
            [0, bottom, width, height],
        ]
    )
    strip = strips[get_box_size(strips).min(axis=1).argmax()]
    return image.crop(strip.tolist()) if get_box_size(strip).min() > width / 5 else None


def measure_top1(guide, entries):
    start_time = time.perf_counter()
    results = list(guide.identify_all(entry.path for entry in entries))
    rate = len(entries) / (time.perf_counter() - start_time)
    labels = [[subject.candidates[0].label for subject in result.subjects] for result in results]
    pairs = list(zip(labels, entries, strict=True))
    print(
        f"Top-1 {np.mean([found[:1] == [entry.label] for found, entry in pairs]):.1%}, "
        f"any subject {np.mean([entry.label in found for found, entry in pairs]):.1%}, "
        f"no subject {np.mean([not found for found in labels]):.1%}, "
        f"{np.mean(list(map(len, labels))):.1f} subjects a photo, {rate:.2f} photos/s"
    )


def measure_background(guide, entries):
    crops = (crop_background(image, box) for image, box in iterate_single_birds(entries))
    results = list(guide.identify_all(list(islice(filter(None, crops), CROP_COUNT))))
    fraction = np.mean([bool(result.subjects) for result in results])
    print(f"Background crops with a subject: {fraction:.1%} of {len(results)}")


def measure_sheet(guide, entries):
    sheet = Image.new("RGB", (SHEET_COLUMNS * CELL_PX, SHEET_ROWS * CELL_PX), (235, 232, 225))
    birds = iterate_single_birds(entries)
    true_boxes = []
    for index, (image, box) in enumerate(islice(birds, SHEET_COLUMNS * SHEET_ROWS)):
        size = np.rint(get_box_size(box) * 0.75 * CELL_PX / get_box_size(box).max()).astype(int)
        center = (np.array([index % SHEET_COLUMNS, index // SHEET_COLUMNS]) + 0.5) * CELL_PX
        true_boxes.append(make_box(center, size))
        cutout = image.resize(size.tolist(), box=box.tolist())
        sheet.paste(cutout, tuple(true_boxes[-1][:2].astype(int).tolist()))
    boxes = np.reshape([subject.box for subject in guide.identify(sheet).subjects], (-1, 1, 4))
    overlaps = compute_iou(boxes, np.array(true_boxes))
    false_count = (compute_containment(boxes, np.array(true_boxes)).max(axis=1) < 0.3).sum()
    found_count = (overlaps.max(axis=0, initial=0) >= 0.5).sum()
    print(
        f"Sheet of {len(true_boxes)}: {found_count} found, {len(boxes)} boxes, {false_count} false"
    )


def measure_probe(name, collection):
    backbone = load_backbone(get_checkpoint(name))

    def embed(entry):
        photo = Photo(entry.path)
        tokens = backbone.encode(photo, View(get_image_box(photo.size), 16))
        return np.concatenate([tokens.cls_token, tokens.patch_tokens.mean(axis=(0, 1))])

    training, test = (
        (list(backbone.map(embed, split.entries)), [entry.label for entry in split.entries])
        for split in (collection.select_training_split(), collection.select_test_split())
    )
    accuracy = LogisticRegression(max_iter=1000).fit(*training).score(*test)
    print(f"Linear probe on DINOv2 {name}: top-1 {accuracy:.1%}")


def main(guide_path, collection_path, *names):
    guide, collection = fieldmark.Guide.open(guide_path), read_collection(collection_path)
    measures = {"top-1": measure_top1, "background": measure_background, "sheet": measure_sheet}
    for name in names or measures:
        if name in measures:
            measures[name](guide, collection.select_test_split().entries)
        else:
            measure_probe(name, collection)


if __name__ == "__main__":
    main(*sys.argv[1:])

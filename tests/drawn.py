"""Writers of synthetic bird collections."""

from collections import defaultdict

import numpy as np

from fieldmark.datasets.skeleton import CUB_REGIONS
from fieldmark.experiments.drawn_birds import SPECIES, draw_bird

THREE_SPECIES = ("Golden finch", "Red-capped finch", "Spotted finch")
DRAWN_KEYPOINTS = ("beak", "crown", "breast", "leg", "tail", "left eye", "right eye")
# These define the head and torso regions. Only some of them are visible in a drawing.
CUB_KEYPOINTS = sorted({name for names in CUB_REGIONS.values() for name in names})


def write_class_directories(root, photo_count, seed=0, labels=THREE_SPECIES):
    """Write one directory of `photo_count` images per label, and return `root`."""
    rng = np.random.default_rng(seed)
    for label in labels:
        (root / label).mkdir(parents=True)
        for index in range(photo_count):
            draw_bird(SPECIES[label], rng).image.save(root / label / f"{index}.jpg", quality=92)
    return root


def write_cub(
    root, train_count, test_count, labels=("Plain finch",), keypoint_names=DRAWN_KEYPOINTS
):
    """Write images, boxes and keypoints in the CUB-200-2011 layout, and return `root`."""
    rng = np.random.default_rng(0)
    (root / "images" / "finch").mkdir(parents=True)
    (root / "parts").mkdir()
    tables = defaultdict(list)
    for class_id, label in enumerate(labels, 1):
        tables["classes.txt"].append(f"{class_id} {class_id:03}.{label}")
    for part_id, name in enumerate(keypoint_names, 1):
        tables["parts/parts.txt"].append(f"{part_id} {name}")
    for image_id in range(1, train_count + test_count + 1):
        class_index = image_id % len(labels)
        bird = draw_bird(SPECIES[labels[class_index]], rng)
        bird.image.save(root / "images" / "finch" / f"{image_id}.jpg", quality=92)
        left, top, right, bottom = bird.box.round(1)
        points = bird.keypoints | {
            "left leg": bird.keypoints["leg"],
            ("right eye" if bird.faces_right else "left eye"): bird.keypoints["eye"],
        }
        rows = {
            "images.txt": [f"finch/{image_id}.jpg"],
            "image_class_labels.txt": [class_index + 1],
            "train_test_split.txt": [int(image_id <= train_count)],
            "bounding_boxes.txt": [f"{left} {top} {right - left:.1f} {bottom - top:.1f}"],
            "parts/part_locs.txt": [
                "{} {:.1f} {:.1f} {:d}".format(part_id, *points.get(name, (0, 0)), name in points)
                for part_id, name in enumerate(keypoint_names, 1)
            ],
        }
        for filename, lines in rows.items():
            tables[filename].extend(f"{image_id} {line}" for line in lines)
    for filename, lines in tables.items():
        (root / filename).write_text("\n".join(lines) + "\n")
    return root

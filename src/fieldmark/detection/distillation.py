"""Derives a detection head from a linear patch classifier, for guides of format 1.

Those store such a classifier and, if they are packed, no photo to train on. The package therefore
holds a head that reads the classifier's score. It is trained on synthetic score maps alone, by
`python -m fieldmark.detection.distillation`.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from fieldmark.detection.foreground import ForegroundModel
from fieldmark.detection.model import DetectionHead
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import compute_containment, get_bounding_box
from fieldmark.utils.cache import Arrays

HEAD_PATH = Path(__file__).parents[1] / "trained" / "score-map-head.safetensors"
MAP_COUNT = 1500
SAMPLES_PER_PATCH = 4  # on each axis


def distill_head(patch_classifier: ForegroundModel) -> DetectionHead:
    """Return a head that boxes the blobs of `patch_classifier`'s scores."""
    head = DetectionHead(**safetensors.numpy.load_file(HEAD_PATH))
    return replace(
        head,
        input_weights=np.outer(patch_classifier.direction, head.input_weights).astype(np.float32),
        input_bias=head.input_bias + patch_classifier.offset * head.input_weights[0],
    )


def _train_on_score_maps() -> Arrays:
    from fieldmark.detection.training import DetectionExample, DetectorTrainingConfig, train_head

    rng = np.random.default_rng(0)
    examples = [
        DetectionExample(*_draw_score_map((10, 16)[index % 2], rng), is_held_out=index % 7 == 0)
        for index in range(MAP_COUNT)
    ]
    config = DetectorTrainingConfig(channels=16, epochs=5, input_dropout=0)
    return vars(train_head(examples, config))


def _draw_score_map(grid_size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return (grid_size, grid_size, 1) scores, about 1 on subjects and -1 elsewhere, and boxes."""
    size = grid_size * SAMPLES_PER_PATCH
    xy = (np.indices((size, size))[::-1].transpose(1, 2, 0) + 0.5) / SAMPLES_PER_PATCH
    scores, boxes = np.full((size, size), -1.0), np.zeros((0, 4))
    count = rng.choice([0, 1, 1, 1, 1, 2, 3, grid_size])
    for _ in range(count):
        length = np.exp(rng.uniform(np.log(0.7), np.log(0.5 * grid_size / np.sqrt(count))))
        center, mask = rng.uniform(0.1, 0.9, 2) * grid_size, np.zeros((size, size), bool)
        for part in range(3):  # a body, then two thinner parts that leave it
            angle, radii = rng.uniform(0, 2 * np.pi), length * rng.uniform((0.6, 0.3), (1, 0.7))
            axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            radii *= (0.6, 0.4) if part else 1
            offsets = (xy - center) @ axes.T - (radii[0] * bool(part), 0)
            mask |= ((offsets / radii) ** 2).sum(axis=-1) < 1
        if mask.any():
            box = get_bounding_box(xy[mask]) + np.array([-0.3, -0.3, 0.3, 0.3])
            overlaps = np.maximum(compute_containment(boxes, box), compute_containment(box, boxes))
            if overlaps.max(initial=0) < 0.15:
                scores[mask], boxes = rng.uniform(0.6, 1.6), np.vstack([boxes, box])
    blocks = scores.reshape(grid_size, SAMPLES_PER_PATCH, grid_size, SAMPLES_PER_PATCH)
    # A patch scores high if any part of it shows a subject. Clutter adds local and smooth noise.
    pooled = (blocks.mean(axis=(1, 3)) + blocks.max(axis=(1, 3))) / 2
    coarse_noise = np.kron(rng.normal(size=(grid_size // 2,) * 2), np.ones((2, 2)))
    noise = rng.normal(size=pooled.shape) + 0.7 * coarse_noise
    return (pooled + rng.uniform(0.1, 0.35) * noise)[..., None].astype(np.float32), boxes


if __name__ == "__main__":
    HEAD_PATH.write_bytes(safetensors.numpy.save(_train_on_score_maps()))

from dataclasses import replace

import numpy as np
import pytest

from fieldmark.backbones.base import Tokens
from fieldmark.backbones.crops import View
from fieldmark.detection.distillation import distill_head
from fieldmark.detection.foreground import ForegroundModel
from fieldmark.detection.model import DetectionHead, decode_boxes
from fieldmark.detection.training import (
    CONFIG,
    DetectionExample,
    build_targets,
    compute_gradients,
    initialize_head,
    train_head,
)
from fieldmark.utils.boxes import compute_iou

EMBED_DIM = 8
TWO_BOXES = np.array([[1.0, 1, 4, 5], [6, 5, 9, 8]])


def plant_subjects(boxes, rng, noise=0.3):
    """Return 10 x 10 tokens whose first dimension is 1 inside `boxes`, and -1 outside."""
    tokens = rng.normal(scale=noise, size=(10, 10, EMBED_DIM))
    tokens[..., 0] -= 1
    for left, top, right, bottom in boxes.astype(int):
        tokens[top:bottom, left:right, 0] += 2
    return tokens.astype(np.float32)


def predict_confident_boxes(head, patch_tokens, mirrored=False):
    view = View(np.array([0.0, 0, 10, 10]), 10, mirrored)
    found = head.predict_boxes(Tokens(view, None, patch_tokens, None))
    return np.reshape(sorted(entry.box.tolist() for entry in found if entry.score > 0.5), (-1, 4))


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    head = DetectionHead(
        *(array.astype(float) for array in vars(initialize_head(8, 4, rng)).values())
    )
    tokens = plant_subjects(TWO_BOXES, rng)[None].astype(float)
    targets = build_targets(DetectionExample(tokens[0], TWO_BOXES))[None].astype(float)

    def compute_loss(candidate):
        outputs, centers = candidate.forward(tokens)[0], targets[..., 0]
        entropy = np.logaddexp(0, outputs[..., 0]) - centers * outputs[..., 0]
        error = np.abs(outputs[..., 1:] - targets[..., 1:-1])
        huber = np.where(error < 0.1, 5 * error**2, error - 0.05) * targets[..., -1:]
        center_loss = entropy * (1 + CONFIG.positive_weight * centers)
        return (center_loss + CONFIG.box_loss_weight * huber.sum(axis=-1)).mean()

    gradients = compute_gradients(head, tokens, targets)
    assert gradients.keys() == vars(head).keys() - {"calibration"}
    for name, gradient in gradients.items():
        step = 1e-7 * rng.normal(size=gradient.shape)
        losses = [
            compute_loss(replace(head, **{name: getattr(head, name) + sign * step}))
            for sign in (1, -1)
        ]
        assert (losses[0] - losses[1]) / 2 == pytest.approx(
            (gradient * step).sum(), rel=1e-3, abs=0
        )


def test_decoding_inverts_the_targets():
    targets = build_targets(DetectionExample(np.zeros((10, 10, 1)), TWO_BOXES))
    outputs = np.dstack([8 * targets[..., 0] - 6, targets[..., 1:-1]])
    np.testing.assert_allclose(sorted(decode_boxes(outputs)[0].tolist()), TWO_BOXES, atol=1e-4)


def test_a_trained_head_recovers_planted_boxes_and_ignores_background():
    rng, examples = np.random.default_rng(1), []
    for index in range(150):
        corners = rng.integers(0, 6, (index % 2, 2))
        boxes = np.hstack([corners, corners + rng.integers(2, 5, corners.shape)]).astype(float)
        examples.append(DetectionExample(plant_subjects(boxes, rng), boxes, index % 5 == 0))
    head = train_head(examples, replace(CONFIG, channels=16, min_steps=300, input_dropout=0))

    tokens = plant_subjects(TWO_BOXES, rng)
    assert compute_iou(predict_confident_boxes(head, tokens), TWO_BOXES).min() > 0.6
    assert compute_iou(predict_confident_boxes(head, tokens[:, ::-1], True), TWO_BOXES).min() > 0.6
    assert len(predict_confident_boxes(head, plant_subjects(np.zeros((0, 4)), rng))) == 0


def test_a_distilled_head_boxes_the_blobs_of_its_patch_classifier():
    rng = np.random.default_rng(2)
    classifier = ForegroundModel(np.eye(EMBED_DIM, dtype=np.float32)[0] / 2, np.float32([-1.5]))
    tokens = 2 * plant_subjects(TWO_BOXES, rng, noise=0.1) + 3
    boxes = predict_confident_boxes(distill_head(classifier), tokens)
    assert len(boxes) == 2
    assert compute_iou(boxes, TWO_BOXES).min() > 0.5

"""A dense, anchor-free detection head on backbone tokens, in the manner of CenterNet and FCOS.

A linear projection and three residual dilated convolutions give each token a score and a box.
"""

from dataclasses import dataclass

import numpy as np

from fieldmark.backbones.base import Tokens
from fieldmark.utils.arrays import Array, sigmoid
from fieldmark.utils.boxes import Box, clip_box, compute_containment, compute_iou, make_box

DILATIONS = (1, 2, 4)  # of the 3 x 3 convolutions, whose receptive field is 15 patches
# Per token: the center logit, the center's offset in box sizes, and the box's log size in patches.
OUTPUT_COUNT = 5
MAX_LOG_SIZE = 5.0


@dataclass(frozen=True)
class DecodingConfig:
    """Non-maximum suppression."""

    min_center_score: float = 0.08  # below it, a token proposes no box
    merge_iou: float = 0.45  # boxes that overlap the best one this much vote for it
    max_containment: float = 0.75  # a weaker box that lies this much within a kept one is a part


CONFIG = DecodingConfig()


@dataclass(frozen=True)
class ScoredBox:
    """A box in photo pixels, with the probability that it encloses a subject."""

    box: Box
    score: float


@dataclass(frozen=True)
class DetectionHead:
    """The head's parameters. It is convolutional, and takes grids of any size."""

    input_weights: Array  # (embed_dim, channels)
    input_bias: Array  # (channels,)
    conv_weights: Array  # (layers, 9 * channels, channels)
    conv_biases: Array  # (layers, channels)
    output_weights: Array  # (channels, OUTPUT_COUNT)
    output_bias: Array  # (OUTPUT_COUNT,)
    calibration: Array  # (2,): Platt scaling of a peak's center logit, as slope and intercept

    def forward(self, tokens: Array) -> tuple[Array, list[tuple[Array, Array]], Array]:
        """Run the head on tokens of shape (batch, grid_size, grid_size, embed_dim).

        Returns:
            Outputs of shape (batch, grid_size, grid_size, OUTPUT_COUNT) and, for backpropagation,
            each layer's input and activation, and the last hidden state.
        """
        # Each grid row is its own product, which is too small for BLAS to start threads. Those
        # would contend with the threads of other photos.
        hidden = np.maximum(tokens @ self.input_weights + self.input_bias, 0)
        layers = [(tokens, hidden)]
        for dilation, weights, bias in zip(
            DILATIONS, self.conv_weights, self.conv_biases, strict=True
        ):
            columns = gather_neighbors(hidden, dilation)
            activation = np.maximum(columns @ weights + bias, 0)
            layers.append((columns, activation))
            hidden = hidden + activation
        return hidden @ self.output_weights + self.output_bias, layers, hidden

    def predict_boxes(self, tokens: Tokens) -> list[ScoredBox]:
        """Return one view's candidates in photo pixels, best first. There is always one."""
        boxes, logits = decode_boxes(self.forward(tokens.patch_tokens[None])[0][0])
        slope, intercept = self.calibration
        view, scores = tokens.view, sigmoid(slope * logits + intercept)
        corners = np.sort(view.to_photo(boxes.reshape(-1, 2, 2)), axis=1).reshape(-1, 4)
        return list(map(ScoredBox, clip_box(corners, view.box), scores.tolist(), strict=True))


def gather_neighbors(features: Array, dilation: int) -> Array:
    """Concatenate each token's zero-padded 3 x 3 neighborhood: (n, g, g, c) to (n, g, g, 9 * c)."""
    count, size, _, channels = features.shape
    padded_size = size + 2 * dilation
    padded = np.zeros((count, padded_size, padded_size, channels), features.dtype)
    padded[:, dilation:-dilation, dilation:-dilation] = features  # `np.pad` is slower
    offsets = range(0, 3 * dilation, dilation)
    shifted = [padded[:, y : y + size, x : x + size] for y in offsets for x in offsets]
    return np.concatenate(shifted, axis=-1)


def decode_boxes(outputs: Array) -> tuple[Array, Array]:
    """Apply non-maximum suppression with box voting to (grid_size, grid_size, OUTPUT_COUNT).

    Returns:
        Boxes of shape (n, 4) in patches, and their center logits in descending order.
    """
    scores = sigmoid(outputs[..., 0])
    y, x = np.nonzero(scores >= min(CONFIG.min_center_score, scores.max()))
    order = np.argsort(-scores[y, x], kind="stable")
    y, x = y[order], x[order]
    rows, weights = outputs[y, x].astype(float), scores[y, x].astype(float) ** 2 + 1e-12
    sizes = np.exp(rows[:, 3:].clip(-1, MAX_LOG_SIZE))
    centers = np.stack([x, y], axis=1) + 0.5 + rows[:, 1:3] * np.maximum(sizes, 1)
    boxes = make_box(centers.clip(0, len(outputs)), sizes)
    is_peak = scores >= gather_neighbors(scores[None, ..., None], 1)[0].max(axis=-1)
    is_open, kept_boxes, kept_logits = np.ones(len(boxes), bool), [], []
    for best in np.flatnonzero(is_peak[y, x]):
        if not is_open[best]:
            continue
        votes = is_open & (compute_iou(boxes, boxes[best]) >= CONFIG.merge_iou)
        box = np.average(boxes[votes], axis=0, weights=weights[votes])
        is_open &= ~(votes | find_duplicates(boxes, box))
        kept_boxes.append(box)
        kept_logits.append(rows[best, 0])
    return np.array(kept_boxes), np.array(kept_logits)


def find_duplicates(boxes: Array, kept_boxes: Array) -> Array:
    """Return where a box shows a kept box's subject, or a part of it: (..., 4) to (...)."""
    return (compute_iou(boxes, kept_boxes) >= CONFIG.merge_iou) | (
        compute_containment(boxes, kept_boxes) >= CONFIG.max_containment
    )

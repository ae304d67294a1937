"""Trains the detection head with numpy alone: targets, backpropagation, AdamW and calibration."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from fieldmark.detection.model import (
    DILATIONS,
    OUTPUT_COUNT,
    DetectionHead,
    decode_boxes,
)
from fieldmark.utils.arrays import Array, sigmoid
from fieldmark.utils.boxes import MIN_MATCH_IOU, compute_iou, get_box_center, get_box_size


@dataclass(frozen=True)
class DetectorTrainingConfig:
    """Chosen on Kinmen's training photos."""

    channels: int = 40
    epochs: int = 14
    min_steps: int = 200
    batch_tokens: int = 1600
    learning_rate: float = 4e-3
    weight_decay: float = 0.1
    input_dropout: float = 0.15
    center_std: float = 0.25  # of the Gaussian center target, as a fraction of the box's sides
    min_center_std: float = 0.45  # patches
    positive_weight: float = 2.0
    box_loss_weight: float = 2.0


CONFIG = DetectorTrainingConfig()


@dataclass(frozen=True)
class DetectionExample:
    """One view's tokens, with every subject that it shows."""

    tokens: Array  # (grid_size, grid_size, embed_dim)
    boxes: Array  # (subject_count, 4), in patches
    is_held_out: bool = False  # it calibrates the scores, and is not trained on
    mask: Array | None = None  # (grid_size, grid_size): the targets of a patch scorer


def train_head(
    examples: Sequence[DetectionExample],
    config: DetectorTrainingConfig = CONFIG,
    *,
    calibrate: bool = True,
) -> DetectionHead:
    """Fit a head, and calibrate its scores. The result depends only on the arguments."""
    rng = np.random.default_rng(0)
    training = [example for example in examples if not example.is_held_out]
    embed_dim = training[0].tokens.shape[-1]
    sample = np.concatenate([example.tokens.reshape(-1, embed_dim) for example in training[:200]])
    mean, std = sample.mean(axis=0, dtype=np.float32), sample.astype(np.float32).std() + 1e-6
    by_grid_size = defaultdict(list)
    for example in training:
        by_grid_size[len(example.tokens)].append((example.tokens, build_targets(example, config)))
    groups = list(by_grid_size.values())
    token_counts = np.array([len(group) * size**2 for size, group in by_grid_size.items()])
    step_count = max(
        config.min_steps, config.epochs * int(token_counts.sum()) // config.batch_tokens
    )

    head = initialize_head(embed_dim, config.channels, rng)
    moments = {name: np.zeros((2, *array.shape), np.float32) for name, array in vars(head).items()}
    # The matrices are too small for BLAS threads, so two threads each take half of a batch.
    with threadpool_limits(1), ThreadPoolExecutor(2) as pool:
        for step in range(1, step_count + 1):
            group = groups[rng.choice(len(groups), p=token_counts / token_counts.sum())]
            batch_size = 2 * max(config.batch_tokens // len(group[0][0]) ** 2 // 2, 1)
            batch = [group[index] for index in rng.integers(len(group), size=batch_size)]
            tokens, targets = (
                np.stack(rows, dtype=np.float32) for rows in zip(*batch, strict=True)
            )
            kept = rng.random((batch_size, 1, 1, embed_dim)) >= config.input_dropout
            tokens -= mean
            tokens *= kept / np.float32(std * (1 - config.input_dropout))
            if step % 2:  # mirrored
                tokens, targets = np.ascontiguousarray(tokens[:, :, ::-1]), targets[:, :, ::-1]
                targets[..., 1] *= -1
            warmup, decay = step / (0.05 * step_count), 1 - (step - 1) / step_count
            rate = float(config.learning_rate * min(warmup, decay))
            compute = partial(compute_gradients, head, config=config)
            first, second = pool.map(compute, np.split(tokens, 2), np.split(targets, 2))
            for name in first:
                gradient = (first[name] + second[name]) / 2
                weight_decay = config.weight_decay * name.endswith("weights")
                _apply_adamw(getattr(head, name), gradient, moments[name], step, rate, weight_decay)
        input_weights = head.input_weights / np.float32(std)
        input_bias = head.input_bias - mean @ input_weights
        head = replace(head, input_weights=input_weights, input_bias=input_bias)
        if not calibrate:
            return head
        held_out = [example for example in examples if example.is_held_out]
        return replace(head, calibration=_fit_calibration(head, held_out or training))


def initialize_head(embed_dim: int, channels: int, rng: np.random.Generator) -> DetectionHead:
    """Return a random head that predicts few subjects."""

    def draw(*shape: int, gain: float) -> Array:
        return (rng.standard_normal(shape) * gain / shape[-2] ** 0.5).astype(np.float32)

    return DetectionHead(
        input_weights=draw(embed_dim, channels, gain=0.5),
        input_bias=np.full(channels, 0.1, np.float32),
        conv_weights=draw(len(DILATIONS), 9 * channels, channels, gain=0.5),
        conv_biases=np.zeros((len(DILATIONS), channels), np.float32),
        output_weights=draw(channels, OUTPUT_COUNT, gain=0.1),
        output_bias=np.array([-2.5, 0, 0, 1, 1], np.float32),
        calibration=np.array([1, 0], np.float32),
    )


def build_targets(example: DetectionExample, config: DetectorTrainingConfig = CONFIG) -> Array:
    """Return each token's center score, its nearest subject's box, and that box's loss weight."""
    grid_size, boxes = len(example.tokens), example.boxes
    targets = np.zeros((grid_size, grid_size, OUTPUT_COUNT + 1), np.float32)
    positions = np.indices((grid_size, grid_size))[::-1].transpose(1, 2, 0) + 0.5
    for center, size in zip(get_box_center(boxes), get_box_size(boxes), strict=True):
        offsets = center - positions
        stds = np.maximum(config.center_std * size, config.min_center_std)
        scores = np.exp(-0.5 * ((offsets / stds) ** 2).sum(axis=-1))
        scores /= scores.max()
        log_sizes = np.broadcast_to(np.log(size), offsets.shape)
        # The square root keeps large subjects from outweighing small ones.
        weights = 2 * scores * (scores > 0.1) / np.sqrt(scores.sum())
        target = np.dstack([scores, offsets / np.maximum(size, 1), log_sizes, weights])
        is_nearest = scores > targets[..., 0]
        targets[is_nearest] = target[is_nearest]
    if example.mask is not None:
        targets[..., 0] = np.maximum(targets[..., 0] * (targets[..., 0] > 0.9), example.mask)
    return targets


def compute_gradients(
    head: DetectionHead, tokens: Array, targets: Array, config: DetectorTrainingConfig = CONFIG
) -> dict[str, Array]:
    """Backpropagate the mean of a weighted cross-entropy on centers and a Huber loss on boxes.

    Args:
        tokens: Shape (batch, grid_size, grid_size, embed_dim).
        targets: Shape (batch, grid_size, grid_size, OUTPUT_COUNT + 1), from `build_targets`.
    """
    outputs, layers, hidden = head.forward(tokens)
    centers = targets[..., :1]
    center_errors = (sigmoid(outputs[..., :1]) - centers) * (1 + config.positive_weight * centers)
    box_errors = (10 * (outputs[..., 1:] - targets[..., 1:-1])).clip(-1, 1) * targets[..., -1:]
    errors = np.concatenate([center_errors, config.box_loss_weight * box_errors], axis=-1)
    errors = _flatten(errors) / centers.size
    gradients = {"output_weights": _flatten(hidden).T @ errors, "output_bias": errors.sum(axis=0)}
    hidden_errors = (errors @ head.output_weights.T).reshape(hidden.shape)
    conv_weights, conv_biases = np.empty_like(head.conv_weights), np.empty_like(head.conv_biases)
    for index in reversed(range(len(DILATIONS))):
        columns, activation = layers[index + 1]
        errors = _flatten(hidden_errors * (activation > 0))
        conv_weights[index], conv_biases[index] = _flatten(columns).T @ errors, errors.sum(axis=0)
        column_errors = (errors @ head.conv_weights[index].T).reshape(columns.shape)
        hidden_errors = hidden_errors + _scatter_neighbors(column_errors, DILATIONS[index])
    errors = _flatten(hidden_errors * (layers[0][1] > 0))
    return gradients | {
        "conv_weights": conv_weights,
        "conv_biases": conv_biases,
        "input_weights": _flatten(tokens).T @ errors,
        "input_bias": errors.sum(axis=0),
    }


def _flatten(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _scatter_neighbors(columns: Array, dilation: int) -> Array:
    """The adjoint of `gather_neighbors`."""
    count, size, _, width = columns.shape
    padded_size = size + 2 * dilation
    padded = np.zeros((count, padded_size, padded_size, width // 9), columns.dtype)
    for index, part in enumerate(np.split(columns, 9, axis=-1)):
        y, x = dilation * (index // 3), dilation * (index % 3)
        padded[:, y : y + size, x : x + size] += part
    return padded[:, dilation:-dilation, dilation:-dilation]


def _apply_adamw(
    parameter: Array, gradient: Array, moments: Array, step: int, rate: float, weight_decay: float
) -> None:
    moments[0] += 0.1 * (gradient - moments[0])
    moments[1] += 0.01 * (gradient**2 - moments[1])
    update = moments[0] / (1 - 0.9**step) / (np.sqrt(moments[1] / (1 - 0.99**step)) + 1e-8)
    parameter -= rate * (update + weight_decay * parameter)


def _fit_calibration(head: DetectionHead, examples: Sequence[DetectionExample]) -> Array:
    """Fit the probability that a decoded box matches a subject, by its center logit."""
    from sklearn.linear_model import LogisticRegression

    logits, matches = [-2.0, 2.0], [False, True]  # a prior, which also guarantees both outcomes
    for example in examples:
        outputs = head.forward(example.tokens[None].astype(np.float32))[0][0]
        for box, logit in zip(*decode_boxes(outputs), strict=True):
            logits.append(logit)
            matches.append(compute_iou(example.boxes, box).max(initial=0) >= MIN_MATCH_IOU)
    model = LogisticRegression().fit(np.array(logits)[:, None], matches)
    return np.array([model.coef_.item(), model.intercept_.item()], np.float32)

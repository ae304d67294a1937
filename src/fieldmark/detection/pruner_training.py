"""Trains the token pruner to predict, from the stem, where the whole backbone sees a subject."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fieldmark.backbones.base import Backbone
from fieldmark.classification.lda import compute_covariance, compute_principal_axes
from fieldmark.detection import mosaics, training
from fieldmark.detection.foreground import ForegroundModel
from fieldmark.detection.model import DetectionHead
from fieldmark.detection.mosaics import BoxedPhoto, Layout, Mosaic, render_mosaics
from fieldmark.detection.pruning import TokenPruner, TokenRegressor, normalize_stem_tokens
from fieldmark.detection.training import DetectionExample, train_head
from fieldmark.utils.arrays import Array, sigmoid
from fieldmark.utils.boxes import are_inside
from fieldmark.utils.parallel import ordered_map
from fieldmark.utils.progress import track_progress


@dataclass(frozen=True)
class PrunerTrainingConfig:
    """Chosen on CUB's training photos."""

    # A patch's target rises with its foreground score and with the class token's attention, which
    # favors extremities. It is 0 outside the boxes, and 1 at a keypoint.
    attention_weight: float = 0.5
    target_offset: float = 0.1
    target_sharpness: float = 3.0
    keypoint_radius: float = 0.7  # patches
    regressor_rank: int = 40  # a larger product makes BLAS start threads
    regressor_ridge: float = 0.005


CONFIG = PrunerTrainingConfig()
MOSAIC_CONFIG = replace(
    mosaics.CONFIG,
    max_view_count=480,
    degradation_probability=0.2,
    layouts=(
        *(Layout(1, 1, 14, crop_scale=1.15), Layout(1, 1, 10), Layout(1, 1, 14, crop_scale=1.15)),
        *(Layout(2, 2, 16), Layout(1, 1, 10), Layout(1, 1, 14, crop_scale=1.15)),
        *(Layout(1, 1, 16), Layout(2, 1, 10), Layout(1, 1, 14, crop_scale=1.15)),
        *(Layout(1, 1, 10), Layout(4, 3, 16), Layout(1, 1, 10)),
    ),
)
HEAD_CONFIG = replace(training.CONFIG, channels=32, epochs=12, box_loss_weight=0.5)


def train_pruner(
    sources: Sequence[BoxedPhoto], foreground: ForegroundModel, backbone: Backbone, recall: float
) -> TokenPruner:
    """Return a pruner that keeps the fraction `recall` of the subjects of held-out `sources`."""

    def encode(mosaic: Mosaic) -> tuple[DetectionExample, Array]:
        hidden = backbone.run_stem(mosaic.pixels)
        (tokens, attention), stem_tokens = backbone.run_trunk(hidden), normalize_stem_tokens(hidden)
        patch_tokens = tokens[1:].reshape(stem_tokens.shape)
        mask = _build_mask(mosaic, foreground.score_patches(patch_tokens), attention[1:])
        example = DetectionExample(
            stem_tokens.astype(np.float16), mosaic.boxes, mosaic.is_held_out, mask
        )
        return example, patch_tokens.astype(np.float16)

    views = render_mosaics(sources, backbone.checkpoint.spec.patch_size, MOSAIC_CONFIG)
    outputs = track_progress(ordered_map(encode, views), "Training the token pruner", len(views))
    examples, final_tokens = zip(*outputs, strict=True)
    scorer = train_head(examples, HEAD_CONFIG, calibrate=False)
    held_out = [example for example in examples if example.is_held_out]
    threshold = _select_threshold(scorer, held_out, recall)
    scorer = replace(scorer, calibration=np.array([1, -threshold], np.float32))
    return TokenPruner(scorer, _fit_regressor(examples, final_tokens))


def _build_mask(mosaic: Mosaic, foreground_scores: Array, attention: Array) -> Array:
    """Return each patch's target, from 0 to 1, of shape (grid_size, grid_size)."""
    log_attention = np.log(attention + 1e-8).reshape(foreground_scores.shape)
    salience = (log_attention - log_attention.mean()) / (log_attention.std() + 1e-6)
    scores = foreground_scores.clip(-1, 1) + CONFIG.attention_weight * salience
    mask = sigmoid(CONFIG.target_sharpness * (scores + CONFIG.target_offset))
    centers = np.indices(mask.shape)[::-1].transpose(1, 2, 0)[:, :, None] + 0.5
    mask *= are_inside(centers, mosaic.boxes + np.array([-0.5, -0.5, 0.5, 0.5])).any(axis=-1)
    squared_distances = ((centers - mosaic.points) ** 2).sum(axis=-1).min(axis=-1, initial=np.inf)
    return np.maximum(mask, np.exp(-((squared_distances / CONFIG.keypoint_radius**2) ** 2) / 2))


def _select_threshold(
    scorer: DetectionHead, examples: Sequence[DetectionExample], recall: float
) -> float:
    """Return the logit above which the fraction `recall` of the subjects' patches lies."""
    logits = [
        scorer.forward(example.tokens[None].astype(np.float32))[0][0, ..., 0][example.mask > 0.5]
        for example in examples
        if example.mask is not None
    ]
    # The floor keeps every patch if the held-out views show no subject.
    return float(np.quantile(np.concatenate([*logits, [-1e3]]), 1 - recall))


def _fit_regressor(
    examples: Sequence[DetectionExample], final_tokens: Sequence[Array]
) -> TokenRegressor:
    """Fit reduced-rank ridge regression on every third patch."""
    inputs, outputs = (
        np.concatenate([grid.reshape(-1, grid.shape[-1])[::3] for grid in grids], dtype=np.float32)
        for grids in ([example.tokens for example in examples], final_tokens)
    )
    input_mean, covariance = inputs.mean(axis=0), compute_covariance(inputs)
    cross_covariance = (inputs - input_mean).T @ outputs / len(inputs)
    ridge = CONFIG.regressor_ridge * np.eye(len(covariance))
    weights = np.linalg.solve(covariance + ridge, cross_covariance)
    axes = compute_principal_axes(cross_covariance.T @ weights, CONFIG.regressor_rank)
    encoder = weights @ axes
    bias = outputs.mean(axis=0) - input_mean @ encoder @ axes.T
    return TokenRegressor(*(array.astype(np.float32, "C") for array in (encoder, axes.T, bias)))

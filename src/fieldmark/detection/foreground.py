"""Foreground segmentation of patch tokens by a linear discriminant, which needs no boxes to fit.

The backbone's attention gives a few seed patches of the subject, wherever it lies in the frame.
A discriminant fitted on the seeds of the whole collection then finds the other patches.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fieldmark.backbones.base import Tokens
from fieldmark.classification.lda import compute_covariance, solve_lda_directions
from fieldmark.utils.arrays import Array, l2_normalize
from fieldmark.utils.boxes import Box, are_inside, clip_box, get_bounding_box, get_image_box


@dataclass(frozen=True)
class ForegroundConfig:
    """Chosen on CUB's training photos."""

    box_threshold: float = -0.15  # below 0, so that a thin tail stays connected
    min_blob_fraction: float = 0.15  # of the heaviest blob, so that a twig splits no subject
    edge_extension: float = 1.0  # patches added to a box where it touches the edge of the view
    upsampling_factor: int = 3
    refit_min_score: float = 0.3  # of the subject patches in the one round of self-training
    refit_view_count: int = 200
    # Seeds are chosen both by their attention rank, which suits large subjects, and by the
    # attention mass of the patches ranked above them, which suits small ones.
    max_subject_rank: float = 0.12
    max_subject_mass: float = 0.5
    min_background_rank: float = 0.4
    min_background_mass: float = 0.85
    shrinkage: float = 1.0  # relative to the mean variance
    # Birds and flowers get 4 to 20 times the attention of their background. Bark or feathers that
    # fill the frame are split into areas that differ by 2.5 times.
    min_attention_contrast: float = 3.5
    # Patches are clustered. A cluster's lift is how much better than background the patches nearest
    # to it predict their photo's label. Chosen on training photos of CUB and Kinmen, and on five
    # draws of birds pasted on flowers.
    lift_sample_size: int = 16_000  # patches
    cluster_count: int = 32
    pooled_patch_count: int = 4  # per photo and cluster
    lift_ridge: float = 0.3
    min_best_z_score: float = 3.0  # below it, the labels say nothing about patches
    distractor_lift: float = 0.45  # of the best: a perch or a host plant has less
    subject_lift: float = 0.7  # of the best: these are the seeds if most attention is distracted
    distractor_weight: float = 0.3  # relative to all other background patches


CONFIG = ForegroundConfig()


@dataclass(frozen=True)
class ForegroundModel:
    """A linear discriminant that scores the mean subject patch 1 and the mean background -1."""

    direction: Array  # (embed_dim,)
    offset: Array  # (1,)

    @classmethod
    def create_full_frame(cls, embed_dim: int) -> ForegroundModel:
        """Return a model that scores every patch 1, for subjects that fill the frame."""
        return cls(np.zeros(embed_dim, np.float32), np.ones(1, np.float32))

    @property
    def is_full_frame(self) -> bool:
        return not self.direction.any()

    def score_patches(self, patch_tokens: Array) -> Array:
        """Return a score for each of the (..., embed_dim) tokens."""
        return np.einsum("...w,w->...", patch_tokens, self.direction) + self.offset

    def predict_mask(self, patch_tokens: Array) -> Array:
        """Return the (..., grid_size, grid_size) subject mask. It always has the top patch."""
        scores = self.score_patches(patch_tokens)
        return (scores > 0) | (scores == scores.max(axis=(-2, -1), keepdims=True))

    def measure_blobs(self, tokens: Tokens) -> tuple[float, float]:
        """Return the heaviest blob's fraction of the foreground, and the mean foreground score."""
        from scipy import ndimage

        scores, mask = (
            self.score_patches(tokens.patch_tokens),
            self.predict_mask(tokens.patch_tokens),
        )
        weights = np.bincount(
            ndimage.label(mask, np.ones((3, 3)))[0].ravel(), scores.clip(min=0).ravel()
        )
        return float(weights.max() / max(weights.sum(), 1e-6)), float(scores[mask].mean())

    def predict_box(self, tokens: Tokens, size: tuple[int, int]) -> Box:
        """Return the box of the heavy foreground blobs, or that of the view if there is none."""
        from scipy import ndimage  # slow to import, and a guide with keypoints does not need it

        scores, factor = self.score_patches(tokens.patch_tokens), CONFIG.upsampling_factor
        upsampled = ndimage.zoom(scores, factor, order=1, mode="nearest", grid_mode=True)
        margins = upsampled - CONFIG.box_threshold
        blob_indices, blob_count = ndimage.label(margins > 0, np.ones((3, 3)))
        if not blob_count:
            return tokens.view.box
        weights = np.bincount(blob_indices.ravel(), margins.clip(min=0).ravel())
        is_heavy = weights >= CONFIG.min_blob_fraction * weights.max()
        xy = np.argwhere(is_heavy[blob_indices])[:, ::-1]
        box = (get_bounding_box(xy) + np.array([0, 0, 1, 1])) / factor
        box += CONFIG.edge_extension * ((box == tokens.view.grid_size).astype(int) - (box == 0))
        return clip_box(tokens.view.to_photo(box.reshape(2, 2)).ravel(), get_image_box(size))


def fit_foreground(
    scenes: Sequence[Tokens],
    negatives: Sequence[Tokens] = (),
    boxes: Sequence[Sequence[Box]] = (),
    labels: Array | None = None,
) -> ForegroundModel:
    """Fit the discriminant on attention seeds.

    Args:
        scenes: Whole views of photos with a subject.
        negatives: Views of photos without one.
        boxes: The annotated boxes of each scene, if any. Subject seeds lie within them.
        labels: The class index of each scene. Seeds that do not predict it become background.
    """
    patch_tokens, attention = _stack_tokens(scenes)
    embed_dim = patch_tokens.shape[-1]
    in_box = np.ones(attention.shape, bool)
    for mask, scene, scene_boxes in zip(in_box, scenes, boxes, strict=False):
        if scene_boxes:
            mask[:] = np.any([_find_overlapping_patches(scene, box) for box in scene_boxes], axis=0)
    is_subject = _select_seeds(attention * in_box)[0]
    is_background = (_select_seeds(attention)[1] | ~in_box) & ~is_subject
    is_distractor = np.zeros_like(is_subject)
    lifts = None if labels is None else _compute_relative_lifts(patch_tokens, labels, is_background)
    if lifts is not None:
        is_distractor = is_subject & (lifts < CONFIG.distractor_lift)
        is_subject &= ~is_distractor
        if is_distractor.sum() > is_subject.sum():
            is_subject |= lifts >= CONFIG.subject_lift
            is_background &= ~is_subject
    subject, background = patch_tokens[is_subject], patch_tokens[is_background]
    if is_distractor.any():
        repeat_count = max(int(CONFIG.distractor_weight * len(background) / is_distractor.sum()), 1)
        background = np.vstack(
            [background, np.repeat(patch_tokens[is_distractor], repeat_count, 0)]
        )
    if negatives:
        negative_tokens, negative_attention = _stack_tokens(negatives)
        distractors = negative_tokens[_select_seeds(negative_attention)[0]]
        subject = subject[fit_patch_discriminant(subject, distractors).score_patches(subject) > 0]
        background = np.vstack([background, negative_tokens.reshape(-1, embed_dim)])
    model = fit_patch_discriminant(subject, background)
    if _is_full_frame(model.score_patches(patch_tokens) > 0, attention):
        return ForegroundModel.create_full_frame(embed_dim)
    return model


def refit_foreground(model: ForegroundModel, subjects: Sequence[Tokens]) -> ForegroundModel:
    """Fit again on the patches of subject views that `model` is certain of.

    A scene view is too coarse to show where a small subject ends and its perch begins.
    """
    patch_tokens, _ = _stack_tokens(subjects[: CONFIG.refit_view_count])
    scores = model.score_patches(patch_tokens)
    is_subject, is_background = scores > CONFIG.refit_min_score, scores < CONFIG.box_threshold
    if not (is_subject.any() and is_background.any()):
        return model
    return fit_patch_discriminant(patch_tokens[is_subject], patch_tokens[is_background])


def fit_patch_discriminant(
    subject: Array, background: Array, shrinkage: float = CONFIG.shrinkage
) -> ForegroundModel:
    """Fit two-class shrinkage LDA on two sets of (patches, embed_dim) tokens."""
    subject_mean, background_mean = subject.mean(axis=0), background.mean(axis=0)
    difference = subject_mean - background_mean
    pooled = (compute_covariance(subject) + compute_covariance(background)) / 2
    direction = solve_lda_directions(difference, pooled, shrinkage * pooled.diagonal().mean())
    direction *= 2 / (direction @ difference)
    return ForegroundModel(direction, -direction @ (subject_mean + background_mean)[:, None] / 2)


def _stack_tokens(views: Sequence[Tokens]) -> tuple[Array, Array]:
    patch_tokens = np.stack([tokens.patch_tokens for tokens in views])
    return patch_tokens, np.stack([tokens.attention for tokens in views])


def _find_overlapping_patches(scene: Tokens, box: Box) -> Array:
    grid_box = get_bounding_box(scene.view.to_grid(box.reshape(2, 2)))
    return are_inside(scene.view.patch_centers, grid_box + np.array([-0.5, -0.5, 0.5, 0.5]))


def _select_seeds(attention: Array) -> tuple[Array, Array]:
    """Return the subject and background masks for (views, grid_size, grid_size) attention."""
    flat = attention.reshape(len(attention), -1)
    is_higher = flat[:, None, :] > flat[:, :, None]
    rank = is_higher.mean(axis=2)
    mass_above = np.einsum("nij,nj->ni", is_higher, flat / flat.sum(axis=1, keepdims=True))
    is_subject = (rank < CONFIG.max_subject_rank) & (mass_above < CONFIG.max_subject_mass)
    is_background = (rank >= CONFIG.min_background_rank) | (mass_above > CONFIG.min_background_mass)
    return is_subject.reshape(attention.shape), is_background.reshape(attention.shape)


def _compute_relative_lifts(
    patch_tokens: Array, labels: Array, is_background: Array
) -> Array | None:
    """Return how well each patch's cluster predicts the labels: 1 for the best, 0 for background.

    Background is not at chance, because every token carries some of its photo's subject.

    Args:
        patch_tokens: Shape (photo_count, grid_size, grid_size, embed_dim).
        labels: Class indices of shape (photo_count,).
        is_background: The background seeds, of shape (photo_count, grid_size, grid_size).

    Returns:
        Shape (photo_count, grid_size, grid_size), or None if no cluster stands out.
    """
    from sklearn.cluster import KMeans

    if len(np.unique(labels)) < 2 or np.median(np.bincount(labels)[labels]) < 3:
        return None
    tokens = patch_tokens.reshape(len(labels), -1, patch_tokens.shape[-1])
    tokens = l2_normalize(tokens - tokens.mean(axis=(0, 1)))
    rows = tokens.reshape(-1, tokens.shape[-1])
    sample = rows[np.random.default_rng(0).permutation(len(rows))[: CONFIG.lift_sample_size]]
    kmeans = KMeans(CONFIG.cluster_count, n_init=1, max_iter=30, random_state=0).fit(sample)
    cluster_scores = []
    for similarities in np.moveaxis(tokens @ kmeans.cluster_centers_.T, -1, 0):
        nearest = np.argsort(-similarities, axis=1)[:, : CONFIG.pooled_patch_count, None]
        pooled = np.take_along_axis(tokens, nearest, axis=1).mean(axis=1)
        cluster_scores.append(_compute_reciprocal_ranks(pooled, labels))
    scores = np.mean(cluster_scores, axis=1)[kmeans.predict(rows)].reshape(is_background.shape)
    lifts = scores - scores[is_background].mean()
    standard_error = np.std(cluster_scores, axis=1).mean() / np.sqrt(len(labels))
    return lifts / lifts.max() if lifts.max() > CONFIG.min_best_z_score * standard_error else None


def _compute_reciprocal_ranks(features: Array, labels: Array) -> Array:
    """Return 1 / rank of each row's label, by leave-one-out ridge regression in closed form."""
    features = l2_normalize(features - features.mean(axis=0))
    targets = np.eye(labels.max() + 1)[labels]
    inverse = np.linalg.inv(features @ features.T + CONFIG.lift_ridge * np.eye(len(labels)))
    scores = targets - inverse @ targets / inverse.diagonal()[:, None]
    return 1 / (scores >= np.take_along_axis(scores, labels[:, None], axis=1)).sum(axis=1)


def _is_full_frame(mask: Array, attention: Array) -> bool:
    """Return whether the mask neither avoids the borders nor has distinctly high attention."""
    return bool(
        mask[:, 1:-1, 1:-1].mean() <= mask.mean()
        and attention[mask].mean() < CONFIG.min_attention_contrast * attention[~mask].mean()
    )

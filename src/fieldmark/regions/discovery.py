"""Unsupervised discovery of recurring regions (Wah et al. 2015, sections 3.3.1, 3.3.2 and 4.3).

It mines candidate detectors, selects a few diverse ones, and calibrates their presence.
`appearance` has shape (photos, patches, embed_dim), `mask`, which marks the subject, has shape
(photos, patches), and `responses` has shape (photos, candidates, patches).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from scipy.special import expit, logit
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression

from fieldmark.backbones.base import Tokens
from fieldmark.backbones.crops import View
from fieldmark.classification.lda import (
    compute_covariance,
    compute_principal_axes,
    solve_lda_directions,
)
from fieldmark.detection.foreground import ForegroundModel
from fieldmark.regions import localization
from fieldmark.regions.localization import RegionDetector
from fieldmark.utils.arrays import Array, l2_normalize
from fieldmark.utils.boxes import Points, are_inside, get_box_center

MIN_DISCOVERY_PHOTOS = 6  # fewer cannot show that a region recurs
MAX_KMEANS_TOKENS = 20_000
MAX_REGIONS = 10


@dataclass(frozen=True)
class DiscoveryConfig:
    # Mining. Chosen on CUB's training photos, by how well regions follow the keypoints.
    cluster_count: int = 28
    pca_dim: int = 48  # for the initial clustering
    mining_iterations: int = 5
    shrinkage: float = 20.0  # relative to the mean variance
    negative_weight: float = 6.0  # much less lets the detectors of petals drift to the background
    negative_stride: int = 3  # adjacent patches are redundant
    # Singh et al. keep five detections, which here gives class-specific markings. A shared part
    # needs this fraction of the photos, and their patches above this fraction of the peak response.
    member_photo_fraction: float = 0.8
    member_response_fraction: float = 0.7

    # Selection.
    min_subject_overlap: float = 0.5  # as in the paper
    # A less compact candidate is seldom a nameable part, unless several clusters converged on it,
    # as they do on petals.
    min_compactness: float = 0.6
    min_relative_score: float = 0.2  # of the best candidate's
    # Two candidates are duplicates if they fire within this many patches of each other, or if their
    # responses have this correlation, as those of any two petals do.
    duplicate_distance: float = 1.0
    duplicate_correlation: float = 0.9

    # Presence. These fractions of the median peak are added to the measured peaks of absence. They
    # are the only ones for a region that no crop excludes, such as a petal.
    pseudo_absent_peaks: tuple[float, ...] = (0.3, 0.4, 0.5)
    presence_iterations: int = 3
    # Bounds on the prior probability of absence. A lower estimate rests on one or two photos, and
    # would report the region in most crops that exclude it.
    absent_prior_range: tuple[float, float] = (0.05, 0.5)
    min_presence_slope: float = 0.5  # presence rises with the peak, however few the samples


CONFIG = DiscoveryConfig()


def discover_regions(
    subjects: Sequence[Tokens],
    half_views: Sequence[Tokens],
    negatives: Sequence[Tokens],
    foreground: ForegroundModel,
) -> list[RegionDetector]:
    """Return a detector for each recurring region, the best first.

    Args:
        subjects: Subject views.
        half_views: A `make_half_view` crop of each of the first subjects.
        negatives: Views of photos without a subject, added to the subjects' own background.
    """
    subject_count, stride = len(subjects), CONFIG.negative_stride
    if subject_count < MIN_DISCOVERY_PHOTOS:
        return []
    grids, grid_masks = _compute_appearances([*subjects, *negatives], foreground)
    grid_masks[subject_count:] = False
    appearance = grids.reshape(len(grids), -1, grids.shape[-1])
    mask = grid_masks.reshape(len(grids), -1)
    background = appearance[:, ::stride][~mask[:, ::stride]]
    templates, held_out = mine_templates(
        appearance[:subject_count], mask[:subject_count], background
    )

    responses = (appearance @ templates.T).swapaxes(1, 2)
    # Patches next to the mask mix subject and background.
    dilated_mask = ndimage.maximum_filter(grid_masks, (1, 3, 3)).reshape(mask.shape)
    background_peaks = np.where(dilated_mask[:, None], -np.inf, responses).max(axis=-1)
    centers = subjects[0].view.patch_centers.reshape(-1, 2)
    selected = select_candidates(responses[held_out], mask[held_out], centers, background_peaks)

    templates, peaks = templates[selected], responses[held_out][:, selected].max(axis=-1)
    half_peaks = (_compute_appearances(half_views, foreground)[0] @ templates.T).max(axis=(1, 2))
    is_absent = np.array(
        [
            _is_cropped_out(grid @ templates.T, subject.view, half.view)
            for grid, subject, half in zip(grids, subjects, half_views, strict=False)
        ]
    )
    return [
        RegionDetector(template, fit_presence_sigmoid(region_peaks, crop_peaks[absent]))
        for template, region_peaks, crop_peaks, absent in zip(
            templates, peaks.T, half_peaks.T, is_absent.T, strict=True
        )
    ]


def _compute_appearances(
    views: Sequence[Tokens], foreground: ForegroundModel
) -> tuple[Array, Array]:
    """Return the subject-centered token grid and the subject mask of each view."""
    grids = np.stack([tokens.patch_tokens for tokens in views])
    masks = foreground.predict_mask(grids)
    for grid, mask in zip(grids, masks, strict=True):
        grid[:] = localization.subtract_subject_mean(grid, mask)
    return grids, masks


def mine_templates(appearance: Array, mask: Array, negatives: Array) -> tuple[Array, Array]:
    """Mine mid-level discriminative patches (Singh et al. 2012).

    Each iteration fits an LDA detector per cluster, against the rest of the subject and the
    (patches, embed_dim) `negatives`. Its top detections in the other half of the photos form the
    next cluster.

    Returns:
        Templates of shape (clusters, embed_dim), and the indices of the photos that the last
        iteration held out.
    """
    covariance = compute_covariance(appearance[mask])
    negative_scatter = CONFIG.negative_weight * negatives.T @ negatives / max(len(negatives), 1)
    scatter, ridge = covariance + negative_scatter, CONFIG.shrinkage * covariance.diagonal().mean()

    def fit_templates(cluster_means: Array) -> Array:
        templates = solve_lda_directions(cluster_means, scatter, ridge)
        variances = ((templates @ covariance) * templates).sum(axis=1, keepdims=True)
        return templates / np.sqrt(variances.clip(min=1e-12))

    half = slice(0, None, 2)
    templates = fit_templates(_compute_initial_means(appearance[half][mask[half]]))
    for iteration in range(CONFIG.mining_iterations):
        half = slice((iteration + 1) % 2, None, 2)
        templates = fit_templates(_average_top_detections(appearance[half], mask[half], templates))
    return templates, np.delete(np.arange(len(appearance)), half)


def _compute_initial_means(tokens: Array) -> Array:
    tokens = np.unique(tokens[:: len(tokens) // MAX_KMEANS_TOKENS + 1], axis=0)
    reduced = tokens @ compute_principal_axes(compute_covariance(tokens), CONFIG.pca_dim)
    kmeans = KMeans(min(CONFIG.cluster_count, len(tokens)), n_init=1, max_iter=30, random_state=0)
    clusters = kmeans.fit_predict(l2_normalize(reduced))
    return np.stack([tokens[clusters == cluster].mean(axis=0) for cluster in np.unique(clusters)])


def _average_top_detections(appearance: Array, mask: Array, templates: Array) -> Array:
    scores = np.where(mask[..., None], appearance @ templates.T, -np.inf)
    peaks = scores.max(axis=1, keepdims=True)
    is_top_photo = peaks >= np.quantile(peaks, 1 - CONFIG.member_photo_fraction, axis=0)
    members = (scores >= np.minimum(peaks, CONFIG.member_response_fraction * peaks)) & is_top_photo
    weights = members / members.sum(axis=1, keepdims=True).clip(min=1) / is_top_photo.sum(axis=0)
    return (weights.astype(np.float32).swapaxes(1, 2) @ appearance).sum(axis=0)


def select_candidates(
    responses: Array, mask: Array, centers: Points, background_peaks: Array
) -> list[int]:
    """Return the best candidate of each group of duplicates, best first (section 4.3).

    A candidate's score is the product of its purity (the peak that three photos in four reach),
    the fraction of `background_peaks` below that, and its compactness.

    Args:
        responses: On photos that the candidates were not fitted on.
        centers: Patch centers of shape (patches, 2).
        background_peaks: Peak responses away from the subject, of shape (any photos, candidates).
    """
    weights = localization.compute_patch_weights(responses, centers)
    overlap = (weights * mask[:, None]).sum(axis=-1).mean(axis=0)
    compactness = _compute_compactness(responses, centers)
    purity = np.quantile(responses.max(axis=-1), 0.25, axis=0)
    scores = purity * (background_peaks < purity).mean(axis=0) * compactness
    ranked = np.flatnonzero((overlap >= CONFIG.min_subject_overlap) & (scores > 0))
    ranked = ranked[np.argsort(-scores[ranked], kind="stable")]
    groups = _group_duplicates(responses[:, ranked], weights[:, ranked] @ centers)
    _, first_indices, group_sizes = np.unique(groups, return_index=True, return_counts=True)
    is_kept = (group_sizes > 1) | (compactness[ranked[first_indices]] >= CONFIG.min_compactness)
    best = ranked[np.sort(first_indices[is_kept])][:MAX_REGIONS].tolist()
    return [index for index in best if scores[index] >= CONFIG.min_relative_score * scores[best[0]]]


def _compute_compactness(responses: Array, centers: Points) -> Array:
    """Return the median fraction of each candidate's strong response that lies near its peak."""
    margins, squared_distances = localization.measure_around_peak(responses, centers)
    is_near = squared_distances < localization.CONFIG.peak_radius**2
    return np.median((margins * is_near).sum(axis=-1) / margins.sum(axis=-1), axis=0)


def _group_duplicates(responses: Array, xy: Array) -> Array:
    """Return each candidate's group, by agglomerative clustering of location and correlation."""
    candidate_count = responses.shape[1]
    if candidate_count < 2:
        return np.zeros(candidate_count, int)
    offsets = np.median(np.linalg.norm(xy[:, :, None] - xy[:, None], axis=-1), axis=0)
    correlations = np.corrcoef(responses.clip(min=0).swapaxes(0, 1).reshape(candidate_count, -1))
    distances = np.minimum(
        offsets / CONFIG.duplicate_distance, (1 - correlations) / (1 - CONFIG.duplicate_correlation)
    )
    return fcluster(linkage(squareform(distances, checks=False), "average"), 1.0, "distance")


def make_half_view(view: View, edge_index: int) -> View:
    """Return half of `view`, with this edge of its box moved to the center."""
    box = view.box.copy()
    box[edge_index] = get_box_center(view.box)[edge_index % 2]
    return View(box, view.grid_size)


def _is_cropped_out(response_maps: Array, view: View, half_view: View) -> Array:
    """Return which of the (grid_size, grid_size, detectors) maps are weak all over `half_view`."""
    in_half = response_maps[are_inside(view.to_photo(view.patch_centers), half_view.box)]
    return in_half.max(axis=0) < localization.CONFIG.peak_fraction * response_maps.max(axis=(0, 1))


def fit_presence_sigmoid(peaks: Array, absent_peaks: Array) -> Array:
    """Return the slope and intercept from peak response to presence (section 3.3.2).

    Presence is not annotated, so this is Platt scaling of the held-out `peaks` of whole subjects
    against the `absent_peaks` of crops that exclude the region. Half of the photos without the
    region peak below the median of those, and hardly any with it do, which gives the prior
    probability of absence (Storey 2002).
    """
    median_peak = np.median(peaks)
    pseudo_peaks = np.array(CONFIG.pseudo_absent_peaks) * median_peak
    absent_peaks = np.concatenate([absent_peaks, pseudo_peaks])
    estimate = (2 * (peaks <= np.median(absent_peaks)).sum() + 1) / (len(peaks) + 2)
    absent_prior = np.clip(estimate, *CONFIG.absent_prior_range)
    inputs = np.concatenate([peaks, absent_peaks])[:, None]
    is_positive = np.arange(len(inputs)) < len(peaks)
    absent_weights = np.full(len(absent_peaks), len(peaks) / len(absent_peaks))
    presence = np.ones(len(peaks))
    for _ in range(CONFIG.presence_iterations):  # each one downweights likely false positives
        weights = np.concatenate([presence / presence.mean(), absent_weights])
        model = LogisticRegression(alpha=1 / 10).fit(inputs, is_positive, weights)
        slope = max(model.coef_[0, 0], CONFIG.min_presence_slope)
        median_logit = model.decision_function([[median_peak]])[0] + logit(1 - absent_prior)
        intercept = median_logit - slope * median_peak
        presence = expit(slope * peaks + intercept)
    return np.array([slope, intercept], np.float32)

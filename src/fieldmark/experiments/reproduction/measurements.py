"""The localization and classification experiments of Shih et al. 2015, and each preset's cost."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from statistics import fmean

import numpy as np
from pydantic import Field

from fieldmark.classification.svm import fit_linear_svm
from fieldmark.config import ConsensusThresholds
from fieldmark.datasets.skeleton import Skeleton
from fieldmark.evaluation.matching import make_placeholder
from fieldmark.evaluation.metrics import (
    AnnotatedPrediction,
    compute_box_accuracy,
    compute_keypoint_metrics,
    compute_true_region_boxes,
)
from fieldmark.experiments.reproduction.predictions import (
    BoxAndPose,
    Localize,
    PhotoPredictions,
    SamplePredictions,
)
from fieldmark.guide.guide import Guide
from fieldmark.inference.reporting import ResultBuilder
from fieldmark.results import Record, Subject
from fieldmark.storage.manifest import BASE_PARTS
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import MIN_MATCH_IOU, compute_iou
from fieldmark.utils.parallel import get_cpu_count, ordered_map
from fieldmark.utils.progress import track_progress

# Percentages from the paper's tables 1 and 3, and the text of its section 4.2.
PUBLISHED_MEDOID = {"head": 87.8, "torso": 89.0, "body": 84.5, "FVR": 17.1, "FIR": 5.2}
PUBLISHED_SHIFT = PUBLISHED_MEDOID | {"head": 88.0, "torso": 88.7, "body": 84.6}
PUBLISHED_BOX_ONLY = {"head": 75.6, "torso": 90.2}
PUBLISHED_MEDOID_WITH_BOX = {"head": 88.8, "torso": 93.9}
PUBLISHED_SHIFT_WITH_BOX = {"head": 88.9, "torso": 94.3}
PUBLISHED_RECALL = {50: {"head": 17.28, "torso": 62.2}, 600: {"head": 66.36, "torso": 95.12}}
PUBLISHED_ALL_PARTS = {"True parts": 81.5}  # the only value of figure 4 that the text states
LOCALIZATION_CONDITIONS = ("True parts", "Box given", "No box")
RESAMPLE_COUNT = 2000  # of the bootstrap


@dataclass(frozen=True)
class ExperimentConfig:
    """The values that the experiments sweep."""

    visibility_thresholds: tuple[float, ...] = (0.5, 0.6, 0.7, 0.8, 0.9, 0.94, 0.97, 0.99)
    z_score_thresholds: tuple[float, ...] = (0.1, 0.2, 0.3, 0.35, 0.5, 0.7, 1.0)
    proposal_counts: tuple[int, ...] = (10, 25, 50, 100, 200, 400)  # for figure 2
    # The `views` arguments that are timed. None is the preset's default.
    fast_view_budgets: tuple[int | None, ...] = (None, 6, 16)
    paper_view_budgets: tuple[int | None, ...] = (50, None)
    # The `paper` preset is timed on a few photos, and scored on the cached predictions.
    timed_photos_per_cpu: int = 2


CONFIG = ExperimentConfig()


class Estimate(Record):
    """A fraction and its 95% bootstrap confidence interval."""

    fraction: float = Field(alias="share")
    low: float
    high: float

    def __str__(self) -> str:
        return f"{100 * self.fraction:.1f} ({100 * self.low:.1f} to {100 * self.high:.1f})"


class ResultRow(Record):
    """One method's measured values and the paper's percentages, both by column."""

    name: str
    measured: dict[str, Estimate] = Field(alias="ours")
    published: dict[str, float] = Field(default_factory=dict)


class LocalizationResults(Record):
    """Tables 1 to 3, figure 2 and the recall of the proposals."""

    tuned_without_box: ConsensusThresholds
    tuned_with_box: ConsensusThresholds
    without_box: list[ResultRow]
    with_box: list[ResultRow]
    by_proposals: dict[int, dict[str, Estimate]]
    recall: list[ResultRow]
    # With medoid-shift and no box, if the annotators' standard deviation can be estimated.
    pcp: float | None
    ae: float | None


class CostRow(ResultRow):
    """The accuracy and time of one preset at one view budget."""

    preset: str
    milliseconds: float  # per photo, using all CPUs


def bootstrap_mean(fractions: Sequence[float], weights: Sequence[int] | None = None) -> Estimate:
    """Estimate the weighted mean of per-photo `fractions`.

    Whole photos are resampled, because the errors of one photo's keypoints are correlated.
    """
    values, counts = np.array(fractions, float), np.array(weights or [1] * len(fractions))
    indices = np.random.default_rng(0).integers(len(values), size=(RESAMPLE_COUNT, len(values)))
    means = np.average(values[indices], axis=1, weights=counts[indices])
    low, high = np.percentile(means, [2.5, 97.5])
    return Estimate(fraction=np.average(values, weights=counts), low=low, high=high)


def estimate_localization(
    pairs: Sequence[AnnotatedPrediction], skeleton: Skeleton
) -> dict[str, Estimate]:
    """Estimate box accuracy by region name, PCK, FVR, FIR, and "PCK <name>" for each keypoint."""
    samples: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for annotation, subject in pairs:
        metrics = compute_keypoint_metrics([(annotation, subject)], skeleton)
        assert metrics, "the guide was built from this collection"
        accuracies = compute_box_accuracy([(annotation, subject)], skeleton.regions)
        visible_count = int(annotation.visible.sum())
        hidden_count = int((annotation.labelled & ~annotation.visible).sum())
        # Each value is weighted by the count of cases behind it.
        for column, fraction, weight in [
            *((name, accuracy, 1) for name, accuracy in accuracies.items()),
            *((f"PCK@{radius}", pck, visible_count) for radius, pck in metrics.pck.items()),
            *((f"PCK {name}", pck, 1) for name, pck in metrics.pck_by_keypoint.items()),
            ("FVR", metrics.fvr, hidden_count),
            ("FIR", metrics.fir, visible_count),
        ]:
            if fraction is not None:
                samples[column].append((fraction, weight))
    return {column: bootstrap_mean(*zip(*rows, strict=True)) for column, rows in samples.items()}


def measure_localization(
    test: SamplePredictions, validation: SamplePredictions
) -> LocalizationResults:
    """Run sections 4.1 and 4.2, with the paper's thresholds and those tuned on `validation`."""
    config = test.config
    with_box = partial(PhotoPredictions.localize_with_box, thresholds=config.with_box)
    without_box = partial(PhotoPredictions.localize_without_box, thresholds=config.without_box)
    tuned_with_box = _tune_thresholds(validation, config.with_box, with_box)
    tuned_without_box = _tune_thresholds(validation, config.without_box, without_box)

    def estimate_metrics(localize: Localize) -> dict[str, Estimate]:
        return estimate_localization(test.build_pairs(localize), test.skeleton)

    def measure_row(name: str, localize: Localize, published: dict[str, float]) -> ResultRow:
        return ResultRow(name=name, measured=estimate_metrics(localize), published=published)

    pairs = test.build_pairs(without_box)
    shift_estimates = estimate_localization(pairs, test.skeleton)
    keypoint_metrics = compute_keypoint_metrics(pairs, test.skeleton)
    assert keypoint_metrics
    by_proposal_count = {
        count: estimate_metrics(partial(without_box, proposal_count=count))
        for count in CONFIG.proposal_counts
    }
    box_only = partial(with_box, method="medoid", box_only=True)
    tuned_name = "Medoid-shift, tuned thresholds"
    return LocalizationResults(
        tuned_without_box=tuned_without_box,
        tuned_with_box=tuned_with_box,
        without_box=[
            measure_row("Medoid", partial(without_box, method="medoid"), PUBLISHED_MEDOID),
            ResultRow(name="Medoid-shift", measured=shift_estimates, published=PUBLISHED_SHIFT),
            measure_row(tuned_name, partial(without_box, thresholds=tuned_without_box), {}),
        ],
        with_box=[
            measure_row("The true box alone", box_only, PUBLISHED_BOX_ONLY),
            measure_row("Medoid", partial(with_box, method="medoid"), PUBLISHED_MEDOID_WITH_BOX),
            measure_row("Medoid-shift", with_box, PUBLISHED_SHIFT_WITH_BOX),
            measure_row(tuned_name, partial(with_box, thresholds=tuned_with_box), {}),
        ],
        by_proposals=by_proposal_count | {config.count: shift_estimates},
        recall=[
            ResultRow(name=f"Top {count}", measured=_measure_recall(test, count), published=values)
            for count, values in PUBLISHED_RECALL.items()
        ],
        pcp=keypoint_metrics.pcp_estimated,
        ae=keypoint_metrics.ae_estimated,
    )


def _tune_thresholds(
    sample: SamplePredictions, initial: ConsensusThresholds, localize: Callable[..., BoxAndPose]
) -> ConsensusThresholds:
    """Maximize region box accuracy over visibility and then Z-score. Ties keep `initial`."""
    regions = sample.skeleton.regions

    def score_thresholds(thresholds: ConsensusThresholds) -> float:
        pairs = sample.build_pairs(partial(localize, thresholds=thresholds))
        accuracy = compute_box_accuracy(pairs, regions)
        return fmean(accuracy[name] or 0 for name in regions or ["body"])

    candidates = [replace(initial, visibility=value) for value in CONFIG.visibility_thresholds]
    best = max([initial, *candidates], key=score_thresholds)
    candidates = [replace(best, z_score=value) for value in CONFIG.z_score_thresholds]
    return max([best, *candidates], key=score_thresholds)


def _measure_recall(sample: SamplePredictions, proposal_count: int) -> dict[str, Estimate]:
    """Estimate how often one of the top `proposal_count` Edge Boxes matches each region's box."""
    hits: dict[str, list[bool]] = defaultdict(list)
    for photo in sample.photos:
        true_boxes = compute_true_region_boxes(photo.annotation, sample.skeleton.regions)
        for name, true_box in true_boxes.items():
            ious = compute_iou(true_box, photo.edge_boxes[:proposal_count])
            hits[name].append(bool((ious > MIN_MATCH_IOU).any()))
    return {name: bootstrap_mean(region_hits) for name, region_hits in hits.items()}


def measure_classification(test: SamplePredictions) -> list[ResultRow]:
    """Run figure 4: top-1 accuracy of each combination of parts, under each localization.

    Each combination has its own SVMs, fitted to the ground-truth parts of the training photos.
    """
    guide, manifest = test.guide, test.guide.manifest
    config, method = test.config, manifest.preset.consensus

    def extract_features(localize: Localize) -> Array:
        instances = ordered_map(
            lambda photo: photo.extract_features(guide, *localize(photo)), test.photos
        )
        return np.stack([instance.stack_embeddings() for instance in instances])

    test_features = [
        extract_features(PhotoPredictions.get_ground_truth),
        extract_features(lambda photo: photo.localize_with_box(config.with_box, method)),
        extract_features(lambda photo: photo.localize_without_box(config.without_box, method)),
    ]
    part_indices = {
        region.name: index
        for index, region in enumerate(manifest.regions, len(BASE_PARTS))
        if region.close_up
    } | {"body": BASE_PARTS.index("subject")}
    labels = np.array([class_info.name for class_info in manifest.classes])
    true_labels = [photo.entry.label for photo in test.photos]
    train_features = guide.album.get_features()

    def measure_row(names: tuple[str, ...]) -> ResultRow:
        columns = [part_indices[name] for name in names]
        svm = fit_linear_svm(
            train_features[:, columns], guide.album.class_indices, len(labels), np.ones(len(names))
        )
        measured = {}
        for condition, features in zip(LOCALIZATION_CONDITIONS, test_features, strict=True):
            predicted_labels = labels[svm.compute_scores(features[:, columns]).argmax(axis=1)]
            measured[condition] = bootstrap_mean(predicted_labels == true_labels)
        published = PUBLISHED_ALL_PARTS if len(names) == len(part_indices) else {}
        return ResultRow(name=" + ".join(names), measured=measured, published=published)

    sizes = range(1, len(part_indices) + 1)
    subsets = [names for size in sizes for names in combinations(part_indices, size)]
    return [measure_row(names) for names in track_progress(subsets, "Fitting", unit="combination")]


def measure_costs(fast_guide: Guide, test: SamplePredictions) -> list[CostRow]:
    """Measure accuracy and time per photo for the `fast` and `paper` presets, by view budget."""
    paper_guide = test.guide
    thresholds, method = test.config.without_box, paper_guide.manifest.preset.consensus

    def build_row(
        guide: Guide, views: int | None, subjects: list[Subject], milliseconds: float
    ) -> CostRow:
        pairs, is_correct = [], []
        for photo, subject in zip(test.photos, subjects, strict=True):
            pairs.append((photo.annotation, subject))
            is_correct.append(photo.entry.label == subject.candidates[0].label)
        estimates = estimate_localization(pairs, test.skeleton)
        return CostRow(
            name=guide.info.preset + (f" --views {views}" if views else ""),
            measured=estimates | {"Top-1": bootstrap_mean(is_correct)},
            preset=guide.info.preset,
            milliseconds=milliseconds,
        )

    def classify_cached(photo: PhotoPredictions, views: int | None) -> Subject:
        box, pose = photo.localize_without_box(thresholds, method, views)
        instance = photo.extract_features(paper_guide, box, pose)
        prediction = paper_guide.identifier.classify_instance(instance)
        return ResultBuilder(paper_guide.manifest, top=1).build_subject(prediction)

    rows = [
        build_row(fast_guide, views, *_time_identify(fast_guide, test.photos, views))
        for views in CONFIG.fast_view_budgets
    ]
    timed_photos = test.photos[: CONFIG.timed_photos_per_cpu * get_cpu_count()]
    for views in CONFIG.paper_view_budgets:
        _, milliseconds = _time_identify(paper_guide, timed_photos, views)
        subjects = list(ordered_map(partial(classify_cached, views=views), test.photos))
        rows.append(build_row(paper_guide, views, subjects, milliseconds))
    return rows


def _time_identify(
    guide: Guide, photos: Sequence[PhotoPredictions], views: int | None
) -> tuple[list[Subject], float]:
    """Return each photo's first subject, and the milliseconds per photo."""
    start_time = time.perf_counter()
    results = list(guide.identify_all((photo.entry.path for photo in photos), views=views))
    milliseconds = 1000 * (time.perf_counter() - start_time) / len(photos)
    placeholder = make_placeholder(guide.info.keypoints)
    subjects = [(result.subjects or [placeholder])[0] for result in results]
    return subjects, milliseconds

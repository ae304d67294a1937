"""Classification, calibration, keypoint and box metrics, as docs/evaluation.md defines them.

Fractions range from 0 to 1, and are None if there is nothing to count.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fieldmark.datasets.records import Annotation
from fieldmark.datasets.skeleton import Skeleton
from fieldmark.evaluation.average_precision import DetectionMetrics
from fieldmark.evaluation.matching import MatchedSubject, is_placeholder
from fieldmark.regions.localization import compute_region_box
from fieldmark.results import Record, Subject
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import MIN_MATCH_IOU, compute_iou, get_box_center, get_box_size

CALIBRATION_BIN_COUNT = 15  # of equal width, as in Guo et al. 2017
MAX_CONFUSION_PAIRS = 10
PCK_RADII = (0.1, 0.05, 0.02)  # fractions of the longer side of the ground-truth box
# Shih et al. 2015, section 4.1, both in standard deviations of the annotators' clicks.
PCP_RADIUS = 1.5
MAX_NORMALIZED_ERROR = 5.0

AnnotatedPrediction = tuple[Annotation, Subject]


class ReliabilityBin(Record):
    """The count, mean top-1 probability and accuracy of the photos in one probability bin."""

    photos: int
    probability: float
    accuracy: float


class Confusion(Record):
    """Two classes, and the number of photos of either that were classified as the other."""

    labels: tuple[str, str]
    photos: int


class ClassMetrics(Record):
    """The top-1 precision and recall of one class, over the annotated subjects."""

    label: str
    subjects: int  # with this ground-truth label
    missed: int  # of those, the ones that no detection matches
    predicted: int  # annotated subjects of any class whose top-1 label is this one
    correct: int
    precision: float | None
    recall: float | None


class ClassificationMetrics(Record):
    """Accuracy and calibration over the subjects whose label is a class of the guide."""

    photos: int
    top1: float
    top5: float
    calibration_error: float | None  # of the detected subjects, like `reliability`
    known: float  # the fraction that is predicted to be in-distribution
    reliability: list[ReliabilityBin]
    confusions: list[Confusion]
    classes: list[ClassMetrics]  # by ascending F1 score

    def format_class_table(self, max_class_count: int) -> tuple[str, list[list[str]]]:
        """Return a title, and a header followed by the rows of the weakest classes."""
        rows = []
        for metrics in self.classes[:max_class_count]:
            fractions = metrics.precision, metrics.recall
            cells = ["n/a" if value is None else f"{value:.1%}" for value in fractions]
            rows.append([metrics.label, *cells, str(metrics.subjects), str(metrics.missed)])
        title = "Classes, weakest first"
        if len(rows) < len(self.classes):
            title += f": {len(rows)} of {len(self.classes)}"
        return title, [["Class", "Precision", "Recall", "Subjects", "Missed"], *rows]


class KeypointMetrics(Record):
    """Localization and visibility metrics (Shih et al. 2015, section 4.1)."""

    pck: dict[str, float | None]  # by radius
    pck_by_keypoint: dict[str, float | None]  # at the first radius
    mean_error: float | None  # of the visible keypoints of detected subjects, in pixels
    fvr: float | None  # false visibility rate
    fir: float | None  # false invisibility rate
    # These need individual annotators' clicks, from which their standard deviation is estimated.
    pcp_estimated: float | None = None
    ae_estimated: float | None = None


class EvaluationMetrics(Record):
    """The settings and metrics of one evaluation, as `evaluate --json` prints them."""

    photos: int  # readable photos
    subjects: int  # labelled subjects in those
    given_box: bool
    views: int | None  # None for the preset's default
    consensus: str | None
    unreadable: list[str]
    without_subject: list[str]  # photos with no detection, which count as errors
    unknown_labels: dict[str, int]  # the photo count of each label that is not a guide class
    in_guide: int  # photos that are also in the guide's training set
    names: ClassificationMetrics | None
    keypoints: KeypointMetrics | None
    boxes: dict[str, float | None]
    region_nmi: float | None
    oks_ap: float | None
    missed_subjects: int  # labelled subjects that no detection matches, which count as errors
    detection: DetectionMetrics | None
    max_subjects: int
    max_subjects_reached: list[str]  # photos with more detections than `max_subjects`

    def format_rows(self) -> list[tuple[str, str]]:
        """Return the title and formatted value of each available metric."""
        fractions: dict[str, float | None] = {}
        if classification := self.names:
            fractions |= {
                "Top-1": classification.top1,
                "Top-5": classification.top5,
                "Expected calibration error": classification.calibration_error,
                "Called known": classification.known,
            }
        if detection := self.detection:
            fractions |= {
                "Detection precision": detection.precision,
                "Detection recall": detection.recall,
                "Detection average precision, IoU 0.5": detection.average_precision,
            }
        if keypoints := self.keypoints:
            fractions |= {f"PCK@{radius}": value for radius, value in keypoints.pck.items()}
            fractions |= {
                "Hidden keypoints called visible (FVR)": keypoints.fvr,
                "Visible keypoints called hidden (FIR)": keypoints.fir,
                "OKS average precision": self.oks_ap,
                "PCP, with the annotators' spread estimated": keypoints.pcp_estimated,
            }
        for name, accuracy in self.boxes.items():
            fractions[f"Box of the {name}, IoU above 0.5"] = accuracy
        fractions["NMI of regions"] = self.region_nmi
        rows = [("Photos", str(self.photos))]
        if self.subjects > self.photos:
            rows.append(("Subjects", str(self.subjects)))
        if self.missed_subjects:
            rows.append(("Missed subjects", str(self.missed_subjects)))
        rows += [(title, f"{value:.1%}") for title, value in fractions.items() if value is not None]
        if keypoints and keypoints.mean_error is not None:
            rows.append(("Mean error of keypoints", f"{keypoints.mean_error:.1f} pixels"))
        if keypoints and (average_error := keypoints.ae_estimated) is not None:
            rows.append(("AE, with the annotators' spread estimated", f"{average_error:.2f}"))
        return rows

    def list_warnings(self) -> list[str]:
        """Return the settings and data problems that affect how to interpret the metrics."""
        warnings = ["The guide was given each subject's ground-truth box."] * self.given_box
        if self.views:
            warnings.append(f"The view budget was {self.views} per photo, not the preset's.")
        if self.consensus:
            warnings.append(f"Keypoint predictions were aggregated by {self.consensus}.")
        if self.unreadable:
            warnings.append(
                f"{len(self.unreadable)} photos, such as {self.unreadable[0]}, "
                "could not be read and are excluded."
            )
        if self.without_subject:
            warnings.append(
                f"No subject was found in {len(self.without_subject)} photos, such as "
                f"{self.without_subject[0]}. They count as errors."
            )
        if self.max_subjects_reached:
            warnings.append(
                f"{len(self.max_subjects_reached)} photos, such as {self.max_subjects_reached[0]}, "
                f"reached the limit of {self.max_subjects} subjects. "
                "Raise `max_subjects` to score the rest."
            )
        if self.detection and (excluded_count := self.photos - self.detection.photos):
            warnings.append(
                f"{excluded_count} photos have a subject without a ground-truth box. "
                "The detection metrics exclude them."
            )
        if self.unknown_labels:
            warnings.append(
                f"{sum(self.unknown_labels.values())} photos have a label that the guide lacks, "
                f"such as {next(iter(self.unknown_labels))!r}. "
                "The classification metrics exclude them."
            )
        if self.in_guide:
            warnings.append(
                f"{self.in_guide} photos are the guide's own training photos, "
                "which inflates the metrics."
            )
        return warnings


def compute_reliability_bins(probabilities: Array, is_correct: Array) -> list[ReliabilityBin]:
    """Bin top-1 predictions by probability, and return the non-empty bins in ascending order.

    Args:
        probabilities: Top-1 probabilities of shape (photo_count,).
        is_correct: Boolean array of the same shape.
    """
    bin_indices = np.minimum(probabilities * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1)
    masks = (bin_indices.astype(int) == index for index in range(CALIBRATION_BIN_COUNT))
    return [
        ReliabilityBin(
            photos=mask.sum(),
            probability=probabilities[mask].mean(),
            accuracy=is_correct[mask].mean(),
        )
        for mask in masks
        if mask.any()
    ]


def compute_calibration_error(bins: list[ReliabilityBin]) -> float:
    """Return the expected calibration error (Guo et al. 2017)."""
    gaps = [abs(bin_.probability - bin_.accuracy) for bin_ in bins]
    return float(np.average(gaps, weights=[bin_.photos for bin_ in bins]))


def compute_classification_metrics(matches: Sequence[MatchedSubject]) -> ClassificationMetrics:
    """Return top-k accuracy, calibration, confused pairs and the metrics of each class."""
    is_correct = np.array([match.is_correct for match in matches])
    is_detected = np.array([not match.is_missed for match in matches])
    probabilities = np.array([match.top_candidate.probability for match in matches])
    bins = compute_reliability_bins(probabilities[is_detected], is_correct[is_detected])
    is_in_top5 = [
        match.entry.label in [candidate.label for candidate in match.subject.candidates[:5]]
        for match in matches
    ]
    confusion_counts = Counter(
        tuple(sorted([match.entry.label, match.top_candidate.label]))
        for match in matches
        if match.is_misclassified
    )
    return ClassificationMetrics(
        photos=len(matches),
        top1=_mean_or_none(is_correct),
        top5=_mean_or_none(is_in_top5),
        calibration_error=compute_calibration_error(bins) if bins else None,
        known=_mean_or_none([match.subject.known for match in matches]),
        reliability=bins,
        confusions=[
            Confusion(labels=labels, photos=count)
            for labels, count in confusion_counts.most_common(MAX_CONFUSION_PAIRS)
        ],
        classes=compute_class_metrics(matches),
    )


def compute_class_metrics(matches: Sequence[MatchedSubject]) -> list[ClassMetrics]:
    """Return the metrics of each ground-truth or predicted class, by ascending F1 score."""
    subjects = Counter(match.entry.label for match in matches)
    missed = Counter(match.entry.label for match in matches if match.is_missed)
    predicted = Counter(match.top_candidate.label for match in matches if not match.is_missed)
    correct = Counter(match.entry.label for match in matches if match.is_correct)
    totals = subjects + predicted

    def get_sort_key(label: str) -> tuple[float, int, str]:
        return 2 * correct[label] / totals[label], -subjects[label], label

    return [
        ClassMetrics(
            label=label,
            subjects=subjects[label],
            missed=missed[label],
            predicted=predicted[label],
            correct=correct[label],
            precision=correct[label] / predicted[label] if predicted[label] else None,
            recall=correct[label] / subjects[label] if subjects[label] else None,
        )
        for label in sorted(totals, key=get_sort_key)
    ]


def compute_keypoint_metrics(
    pairs: Sequence[AnnotatedPrediction], skeleton: Skeleton
) -> KeypointMetrics | None:
    """Score the keypoints whose names the predictions and `skeleton` share, or return None.

    A missed subject is wrong in PCK, PCP and FIR. The mean errors and FVR exclude it.
    """
    annotations, subjects = zip(*pairs, strict=True)
    names = [name for name in skeleton.keypoint_names if name in subjects[0].keypoints]
    if not names:
        return None
    columns = [skeleton.keypoint_names.index(name) for name in names]
    predictions = [[subject.keypoints[name] for name in names] for subject in subjects]
    predicted_xy = np.array([[(keypoint.x, keypoint.y) for keypoint in row] for row in predictions])
    predicted_visible = np.array([[keypoint.visible for keypoint in row] for row in predictions])
    true_xy = np.array([annotation.points[columns] for annotation in annotations])
    is_visible = np.array([annotation.visible[columns] for annotation in annotations])
    is_hidden = ~is_visible & [annotation.labelled[columns] for annotation in annotations]
    box_sizes = np.array([get_box_size(annotation.box).max() for annotation in annotations])
    is_detected = np.array([[not is_placeholder(subject)] for subject in subjects])

    errors_px = np.where(is_detected, np.linalg.norm(predicted_xy - true_xy, axis=-1), np.inf)
    errors = errors_px / box_sizes[:, None]
    normalized_errors = errors / _estimate_click_std(annotations, box_sizes)[columns]
    has_std = is_visible & ~np.isnan(normalized_errors)
    is_pcp_hit = predicted_visible & (normalized_errors <= PCP_RADIUS)
    return KeypointMetrics(
        pck={str(radius): _mean_or_none(errors[is_visible] < radius) for radius in PCK_RADII},
        pck_by_keypoint={
            name: _mean_or_none(errors[is_visible[:, column], column] < PCK_RADII[0])
            for column, name in enumerate(names)
        },
        mean_error=_mean_or_none(errors_px[is_visible & is_detected]),
        fvr=_mean_or_none(predicted_visible[is_hidden & is_detected]),
        fir=_mean_or_none(~predicted_visible[is_visible]),
        pcp_estimated=_mean_or_none(is_pcp_hit[has_std]),
        ae_estimated=_mean_or_none(
            normalized_errors[has_std & predicted_visible].clip(max=MAX_NORMALIZED_ERROR)
        ),
    )


def compute_box_accuracy(
    pairs: Sequence[AnnotatedPrediction], regions: dict[str, list[int]]
) -> dict[str, float | None]:
    """Return the fraction of boxes with an IoU above 0.5, for each region and for "body".

    `regions` maps names to keypoint indices. A region that is not predicted counts as an error.
    """
    hits: dict[str, list[bool]] = {name: [] for name in [*regions, "body"]}
    for annotation, subject in pairs:
        hits["body"].append(_is_box_match(annotation.box, subject.box))
        for name, true_box in compute_true_region_boxes(annotation, regions).items():
            hits[name].append(_is_box_match(true_box, subject.regions.get(name)))
    return {name: _mean_or_none(region_hits) for name, region_hits in hits.items()}


def compute_true_region_boxes(
    annotation: Annotation, regions: dict[str, list[int]]
) -> dict[str, Array]:
    """Return the ground-truth box of each region that has enough visible keypoints."""
    boxes = {
        name: compute_region_box(annotation.points[indices], annotation.visible[indices])
        for name, indices in regions.items()
    }
    return {name: box for name, box in boxes.items() if box is not None}


def compute_region_nmi(pairs: Sequence[AnnotatedPrediction]) -> float | None:
    """Return the normalized mutual information of visible keypoints and their nearest regions."""
    from sklearn.metrics import normalized_mutual_info_score

    if not any(subject.regions and annotation.visible.any() for annotation, subject in pairs):
        return None
    keypoint_indices, region_names = [], []
    for annotation, subject in pairs:
        boxes = subject.regions or {"": subject.box}
        centers = get_box_center(np.array(list(boxes.values())))
        distances = np.linalg.norm(annotation.points[annotation.visible, None] - centers, axis=-1)
        keypoint_indices += np.flatnonzero(annotation.visible).tolist()
        region_names += [list(boxes)[index] for index in distances.argmin(axis=1)]
    return float(normalized_mutual_info_score(keypoint_indices, region_names))


def _estimate_click_std(annotations: Sequence[Annotation], box_sizes: Array) -> Array:
    """Return the pooled 2-D standard deviation of the annotators' clicks on each keypoint.

    The result has shape (keypoint_count,), in units of `box_sizes`. It is NaN for a keypoint that
    was never clicked twice in one photo.
    """
    squared_sums, degrees_of_freedom = np.zeros((2, len(annotations[0].points)))
    for annotation, box_size in zip(annotations, box_sizes, strict=True):
        if (clicks := annotation.clicks) is None:  # rows of keypoint index, x and y
            continue
        for index in np.unique(clicks[:, 0]).astype(int):
            xy = clicks[clicks[:, 0] == index, 1:] / box_size
            squared_sums[index] += ((xy - xy.mean(axis=0)) ** 2).sum()
            degrees_of_freedom[index] += len(xy) - 1
    variances = np.full_like(squared_sums, np.nan)
    return np.sqrt(np.divide(squared_sums, degrees_of_freedom, variances, where=squared_sums > 0))


def _is_box_match(true_box: Array, box: Sequence[int] | None) -> bool:
    return box is not None and bool(compute_iou(true_box, np.array(box, float)) > MIN_MATCH_IOU)


def _mean_or_none(values: Array | list[bool]) -> float | None:
    return float(np.mean(values)) if np.size(values) else None

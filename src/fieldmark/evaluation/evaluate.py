"""Evaluation of a guide on the test split of a collection."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from fieldmark.config import DEFAULT_MAX_SUBJECTS
from fieldmark.datasets.labels import fold_label, is_case_significant, log_respellings
from fieldmark.datasets.loader import read_collection
from fieldmark.datasets.records import group_by_photo
from fieldmark.datasets.skeleton import Skeleton
from fieldmark.errors import CollectionError
from fieldmark.evaluation.average_precision import compute_detection_metrics, compute_oks_ap
from fieldmark.evaluation.matching import (
    MatchedSubject,
    get_annotated_box,
    make_placeholder,
    match_subjects,
)
from fieldmark.evaluation.metrics import (
    EvaluationMetrics,
    compute_box_accuracy,
    compute_classification_metrics,
    compute_keypoint_metrics,
    compute_region_nmi,
)
from fieldmark.guide.guide import Guide
from fieldmark.media.image import compute_photo_id, read_photo_bytes
from fieldmark.utils.files import AnyPath
from fieldmark.utils.names import find_matching_names
from fieldmark.utils.progress import log, track_progress


@dataclass(frozen=True)
class Evaluation:
    """A guide's prediction for each test subject, and the metrics over them."""

    guide: Guide
    cases: list[MatchedSubject]
    figures: EvaluationMetrics


def evaluate(
    guide: Guide,
    collection: AnyPath,
    *,
    given_box: bool = False,
    views: int | None = None,
    consensus: str | None = None,
    names_only: bool = False,
    max_subjects: int = DEFAULT_MAX_SUBJECTS,
    label_column: str | None = None,
    skip_missing: bool = False,
) -> Evaluation:
    """Evaluate `guide` on the test split of `collection`.

    The guide gets the ground-truth boxes only if `given_box`. `views`, `consensus`, `names_only`
    and `max_subjects` are passed to `Guide.identify_all`. `label_column` names the label column of
    a CSV, and `skip_missing` skips photos that do not exist.
    """
    dataset = read_collection(collection, label_column=label_column, skip_missing=skip_missing)
    dataset, classes = dataset.select_test_split(), guide.info.classes
    class_by_label = match_labels((entry.label for entry in dataset.entries), classes)
    entries = [replace(entry, label=class_by_label[entry.label]) for entry in dataset.entries]
    if not dataset.skeleton and classes.keys().isdisjoint(class_by_label.values()):
        raise CollectionError(
            f"The guide has none of the labels of {dataset.root}, such as {entries[0].label!r}. "
            "Name the class directories as `fieldmark info` lists them."
        )
    true_boxes = [None if box is None else box.tolist() for box in map(get_annotated_box, entries)]
    if given_box and not any(true_boxes):
        raise CollectionError(f"{dataset.root} has no ground-truth boxes. Omit `given_box`.")

    groups = [[entry] for entry in entries] if given_box else group_by_photo(entries)
    results = guide.identify_all(
        (group[0].path for group in groups),
        boxes=true_boxes if given_box else None,
        views=views,
        consensus=consensus,
        names_only=names_only,
        max_subjects=max_subjects,
    )
    outcomes = list(zip(groups, track_progress(results, "Scoring", len(groups)), strict=True))
    readable = [(group, result) for group, result in outcomes if not result.error]
    if not readable:
        raise CollectionError(f"No test photo in {dataset.root} can be read. Check the files.")

    placeholder = make_placeholder([] if names_only else guide.info.keypoints)
    photos = [(group, result.subjects) for group, result in readable]
    if given_box:
        matches = [
            MatchedSubject(group[0], [*subjects, placeholder][0]) for group, subjects in photos
        ]
    else:
        matches = [match for photo in photos for match in match_subjects(*photo, placeholder)]
    known_matches = [match for match in matches if match.entry.label in classes]
    is_classified = bool(known_matches) and len(classes) > 1
    pairs = [(match.entry.annotation, match.subject) for match in matches if match.entry.annotation]
    skeleton = None if names_only else dataset.skeleton
    box_accuracy = compute_box_accuracy(pairs, _map_regions(guide, skeleton)) if pairs else {}
    if given_box:
        box_accuracy.pop("body", None)
    keypoint_metrics = oks_ap = None
    if pairs and skeleton and (keypoint_metrics := compute_keypoint_metrics(pairs, skeleton)):
        oks_ap = compute_oks_ap(photos, skeleton.keypoint_names, by_class=is_classified)

    paths = {match.entry.path for match in matches}
    training_ids = {photo.copy_id for photo in guide.album.photos} if guide.album.has_photos else ()
    metrics = EvaluationMetrics(
        photos=len(paths),
        subjects=len(matches),
        given_box=given_box,
        views=views,
        consensus=consensus,
        unreadable=[group[0].name for group, result in outcomes if result.error],
        without_subject=[group[0].name for group, result in readable if not result.subjects],
        unknown_labels=Counter(
            match.entry.label for match in matches if match.entry.label not in classes
        ),
        in_guide=sum(compute_photo_id(read_photo_bytes(path)) in training_ids for path in paths),
        names=compute_classification_metrics(known_matches) if is_classified else None,
        keypoints=keypoint_metrics,
        boxes=box_accuracy,
        region_nmi=compute_region_nmi(pairs),
        oks_ap=oks_ap,
        missed_subjects=sum(match.is_missed for match in matches),
        detection=None if given_box else compute_detection_metrics(photos),
        max_subjects=max_subjects,
        max_subjects_reached=[
            group[0].name for group, result in readable if result.max_subjects_reached
        ],
    )
    for warning in metrics.list_warnings():
        log.warning(warning)
    return Evaluation(guide, matches, metrics)


def match_labels(labels: Iterable[str], classes: Collection[str]) -> dict[str, str]:
    """Map each label to the only class name that it matches, or else to itself. Log the changes."""
    classes_by_key = defaultdict(list)
    for name in classes:
        classes_by_key[fold_label(name)].append(name)
    class_by_label = {label: label for label in labels}
    for label in class_by_label:
        if label not in classes:
            names = classes_by_key[fold_label(label)] or find_matching_names(label, classes)
            names = [name for name in names if not is_case_significant(label, name)]
            class_by_label[label] = names[0] if len(names) == 1 else label
    log_respellings(class_by_label, "Matched labels to the guide's classes")
    return class_by_label


def _map_regions(guide: Guide, skeleton: Skeleton | None) -> dict[str, list[int]]:
    """Return the guide's regions as keypoint indices of `skeleton`, if it has all of them."""
    dataset_names = skeleton.keypoint_names if skeleton else []
    regions = {}
    for region in guide.manifest.regions:
        names = [guide.manifest.keypoints[index] for index in region.keypoints]
        if names and set(names) <= set(dataset_names):
            regions[region.name] = [dataset_names.index(name) for name in names]
    return regions

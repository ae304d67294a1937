"""Fits a guide's similarity models to its judgments, stores them, and reports what changed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array, vstack

from fieldmark.inference.head import ClassificationHead
from fieldmark.interview.region_metrics import RegionMetrics, read_models
from fieldmark.results import Record
from fieldmark.similarity.choice_model import Response
from fieldmark.similarity.judgments import NO_DATA, StoredJudgment
from fieldmark.similarity.model_selection import (
    GridSplit,
    ModelSelection,
    select_models,
    split_grids,
)
from fieldmark.similarity.objective import Grids
from fieldmark.similarity.space import (
    DEFAULT_ANSWER_RATE,
    FeatureBatch,
    FitMethod,
    SimilarityModel,
    build_initial_space,
)
from fieldmark.storage import guide_files
from fieldmark.storage.gallery import Gallery
from fieldmark.storage.judgments import JudgmentStore, decode_external_features
from fieldmark.storage.manifest import Manifest, SimilarityFit
from fieldmark.storage.transaction import commit_manifest, lock_guide
from fieldmark.utils.arrays import Array
from fieldmark.utils.cache import compute_digest
from fieldmark.utils.progress import track_progress

WHOLE_SUBJECT_LABEL = "whole subject"
ANSWER_RATE_PSEUDOCOUNT = 20  # the weight of DEFAULT_ANSWER_RATE, in judgments


class RegionLesson(Record):
    """The fit report of one region.

    `before`, `after` and `fits` are held-out agreement: how often a pick is more similar than a
    tile ranked after it. With too few judgments to hold any out, nothing is fitted or scored.
    """

    region: str | None  # None for the whole subject
    judgments: int
    held_out: int = 0
    before: float | None = None
    after: float | None = None
    fits: dict[FitMethod, float] = Field(default_factory=dict)  # of each new candidate
    method: FitMethod | None = None  # of the selected model
    response: Response | None = None
    replaced: bool = False


class Lesson(Record):
    """The fit report that `Guide.learn` returns."""

    judgments: int
    unused: int  # judgments of regions or photos that the guide no longer has
    regions: list[RegionLesson]  # only those with judgments

    def to_table(self) -> list[list[str]]:
        """Return rows of formatted cells, starting with the header."""
        methods: list[FitMethod] = ["features", "STE", "t-STE"]
        rows = [["Region", "Judgments", "Held out", "Before", "After", *methods, "Outcome"]]
        for report in self.regions:
            agreements = [report.before, report.after, *map(report.fits.get, methods)]
            outcome = f"now {report.method}" if report.replaced else "unchanged"
            rows.append(
                [
                    report.region or WHOLE_SUBJECT_LABEL,
                    str(report.judgments),
                    str(report.held_out),
                    *(NO_DATA if value is None else f"{value:.1%}" for value in agreements),
                    outcome if report.method else "too few judgments",
                ]
            )
        return rows


def fit_and_commit_similarity(directory: Path, store: JudgmentStore) -> Lesson:
    """Lock the guide, fit its latest version to the judgments in `store`, and commit any change."""
    with lock_guide(directory) as manifest:
        models = read_models(directory, manifest)
        updated, lesson = _fit_and_write_models(directory, manifest, models, store)
        if updated != manifest:
            commit_manifest(directory, manifest, updated)
    return lesson


def refit_similarity(directory: Path, manifest: Manifest, store: JudgmentStore) -> Manifest:
    """Fit from scratch after a change of classes or photos, and return the uncommitted manifest."""
    files = dict(manifest.files)
    files.pop(guide_files.SIMILARITY_FILE, None)
    unfitted = manifest.model_copy(update={"similarity": {}, "files": files})
    return _fit_and_write_models(directory, unfitted, {}, store)[0]


def _fit_and_write_models(
    directory: Path, manifest: Manifest, models: Mapping[str, SimilarityModel], store: JudgmentStore
) -> tuple[Manifest, Lesson]:
    selected, lesson = fit_similarity_models(
        RegionMetrics(manifest, Gallery(directory, manifest), models),
        ClassificationHead(directory, manifest),
        store.read_judgments(),
        store.read_external_features(),
    )
    if not selected:
        return manifest, lesson
    models = {**models, **selected}
    data = guide_files.serialize_models(**{part: model.space for part, model in models.items()})
    manifest = guide_files.add_data_files(directory, manifest, {guide_files.SIMILARITY_FILE: data})
    fits = {
        part: SimilarityFit(
            method=model.method, response=model.response, answer_rate=model.answer_rate
        )
        for part, model in models.items()
    }
    return manifest.model_copy(update={"similarity": fits}), lesson


def fit_similarity_models(
    metrics: RegionMetrics,
    head: ClassificationHead,
    judgments: Sequence[StoredJudgment],
    external_features: Mapping[str, bytes],
) -> tuple[dict[str, SimilarityModel], Lesson]:
    """Return the selected model of each part that has enough judgments, and the fit report.

    The selected model may be the current one in `metrics`. `external_features` holds the serialized
    features of judged photos that are not in the guide, by photo id.
    """
    features, class_indices = _collect_features(metrics, head, external_features)
    index_by_id = {photo_id: index for index, photo_id in enumerate(features.photo_ids)}
    by_part: dict[str, list[StoredJudgment]] = defaultdict(list)
    for judgment in judgments:
        has_features = index_by_id.keys() >= {judgment.reference, *judgment.shown}
        if has_features and judgment.part in metrics.region_names:
            by_part[judgment.part].append(judgment)
    splits = {
        part: split
        for part in metrics.parts
        if (split := _split_judgments(by_part[part], index_by_id, len(judgments)))
        and split.has_enough_grids
    }
    results = select_models(
        features,
        len(metrics.gallery.photos),
        class_indices,
        splits,
        {part: build_initial_space(metrics.gallery_features, part) for part in splits},
        {part: metrics.get_model(part) for part in splits},
    )
    selections = dict(track_progress(results, "Learning", len(splits), "region"))
    models = {
        part: replace(selection.selected.model, answer_rate=_estimate_answer_rate(by_part[part]))
        for part, selection in selections.items()
    }
    reports = [
        _build_report(metrics.region_names[part], len(by_part[part]), selections.get(part))
        for part in metrics.parts
        if by_part[part]
    ]
    unused_count = len(judgments) - sum(map(len, by_part.values()))
    return models, Lesson(judgments=len(judgments), unused=unused_count, regions=reports)


def _collect_features(
    metrics: RegionMetrics, head: ClassificationHead, external_features: Mapping[str, bytes]
) -> tuple[FeatureBatch, Array]:
    """Return the gallery's photos followed by the external ones, and their class indices.

    An external photo has its predicted class, or -1 if it is out of distribution.
    """
    gallery, parts = metrics.gallery, metrics.manifest.parts
    stored = decode_external_features(external_features, metrics.manifest.backbone.embed_dim)
    photo_ids = [photo_id for photo_id in stored if photo_id not in gallery.index_by_id]
    if not photo_ids:
        return metrics.gallery_features, gallery.class_indices
    zeros = np.zeros(metrics.manifest.backbone.embed_dim)
    rows = [[stored[photo_id].get(part, zeros) for part in parts] for photo_id in photo_ids]
    features = np.array(rows, np.float16)
    predictions = [
        head.predict(dict(zip(parts, row, strict=True))) for row in features.astype(np.float32)
    ]
    probabilities = np.exp([prediction.log_probabilities for prediction in predictions])
    blocks = (
        metrics.gallery_features.class_probabilities,
        csr_array(probabilities, dtype=np.float32),
    )
    by_part = {
        part: np.vstack([gallery.features_by_part[part], features[:, index]])
        for index, part in enumerate(parts)
    }
    batch = metrics.build_batch([*gallery.index_by_id, *photo_ids], by_part, vstack(blocks, "csr"))
    predicted = [result.scores.argmax() if result.is_known else -1 for result in predictions]
    return batch, np.array([*gallery.class_indices, *predicted])


def _split_judgments(
    judgments: Sequence[StoredJudgment], index_by_id: Mapping[str, int], total_count: int
) -> GridSplit | None:
    """Split by a hash of the grid, so that answers to one grid cannot leak between the sets."""
    answers, hashes = [], []
    for judgment in judgments:
        if judgment.has_comparison:
            reference = index_by_id[judgment.reference]
            shown = [index_by_id[photo_id] for photo_id in judgment.shown]
            answers.append((reference, shown, judgment.picked, judgment.ordered))
            key = "".join([judgment.reference, *sorted(judgment.shown)]).encode()
            hashes.append(int(compute_digest(key)[:8], 16) / 16**8)
    if not answers:
        return None
    return split_grids(Grids.from_answers(answers), np.array(hashes), total_count)


def _estimate_answer_rate(judgments: Sequence[StoredJudgment]) -> float:
    answered_count = sum(bool(judgment.picked) for judgment in judgments)
    prior_count = DEFAULT_ANSWER_RATE * ANSWER_RATE_PSEUDOCOUNT
    return (answered_count + prior_count) / (len(judgments) + ANSWER_RATE_PSEUDOCOUNT)


def _build_report(
    region: str | None, judgment_count: int, selection: ModelSelection | None
) -> RegionLesson:
    if selection is None:
        return RegionLesson(region=region, judgments=judgment_count)
    return RegionLesson(
        region=region,
        judgments=judgment_count,
        held_out=selection.held_out_count,
        before=selection.previous.agreement,
        after=selection.selected.agreement,
        fits={scored.model.method: scored.agreement for scored in selection.candidates},
        method=selection.selected.model.method,
        response=selection.selected.model.response,
        replaced=selection.selected.model.space is not selection.previous.model.space,
    )

"""A guide's similarity metric for each part, and the surveys that collect judgments for them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from fieldmark.errors import FieldmarkError
from fieldmark.inference.embeddings import Embedding
from fieldmark.results import Question
from fieldmark.similarity import sampling
from fieldmark.similarity.choice_model import Response
from fieldmark.similarity.judgments import StoredJudgment
from fieldmark.similarity.space import (
    DEFAULT_RESPONSE,
    SUBJECT_PART,
    EmbeddedPoints,
    FeatureBatch,
    PerceptualSpace,
    SimilarityModel,
    build_initial_space,
)
from fieldmark.storage import guide_files
from fieldmark.storage.gallery import Gallery
from fieldmark.storage.manifest import Manifest
from fieldmark.storage.models import load_model
from fieldmark.utils.arrays import Array
from fieldmark.utils.names import resolve_name

MIN_SURVEY_PHOTOS = 3  # a reference and two tiles
# A strategy selects the tiles about which the model is most confident, which biases their
# likelihoods. The bias is larger in a region, where one atypical mark has more weight. These were
# tuned in simulated interviews about training photos.
SUBJECT_LIKELIHOOD_EXPONENT, REGION_LIKELIHOOD_EXPONENT = 0.95, 0.75


@dataclass(frozen=True)
class RegionMetric:
    """The metric of a region or of the whole subject: a "configuration" in Wah et al. 2015."""

    points: EmbeddedPoints
    response: Response
    presence: Array  # (photo_count,), 0 where a photo does not show the region
    answer_rate: float
    likelihood_exponent: float = 1.0  # tempers the likelihood of an answer
    is_fitted: bool = False  # to judgments

    def compute_utility(self, photo_indices: Array, references: EmbeddedPoints) -> Array:
        """Return each photo's utility as a tile, of shape (tile_count, reference_count)."""
        tiles = self.points[photo_indices]
        squared_distances = tiles.compute_squared_distances(references)
        return self.response.compute_utility(squared_distances, tiles.bias[:, None])


@dataclass(frozen=True)
class InterviewIndex:
    """The classes of the training photos, and every metric over them."""

    class_indices: Array  # (photo_count,)
    metrics: list[RegionMetric]

    @cached_property
    def photo_indices_by_class(self) -> list[Array]:
        """One array for each class index."""
        order = np.argsort(self.class_indices, kind="stable")
        return np.split(order, np.bincount(self.class_indices).cumsum()[:-1])

    @cached_property
    def mean_presence(self) -> Array:
        """Shape (metric_count,), with 0 where too few photos show the region to fill a grid."""
        min_count = min(sampling.TILES_PER_GRID, len(self.class_indices))
        rows = [metric.presence for metric in self.metrics]
        return np.array([row.mean() * (np.count_nonzero(row) >= min_count) for row in rows])


class RegionMetrics:
    """A guide's metrics, each built on first use.

    `parts` is the whole subject and then the region ids, in the order of `interview_index.metrics`.
    """

    def __init__(
        self, manifest: Manifest, gallery: Gallery, fitted_models: Mapping[str, SimilarityModel]
    ) -> None:
        self.manifest, self.gallery = manifest, gallery
        self.region_names: dict[str, str | None] = {SUBJECT_PART: None}
        self.region_names |= {region.id: region.name for region in manifest.regions}
        self.parts = list(self.region_names)
        self._models = dict(fitted_models)
        self._metrics: dict[str, RegionMetric] = {}

    def resolve_part(self, region: str | None) -> str:
        """Return the part of a region's name. None is the whole subject."""
        if region is None:
            return SUBJECT_PART
        part_by_name = {name: part for part, name in self.region_names.items() if name is not None}
        return part_by_name[resolve_name(region, part_by_name, "region")]

    def get_model(self, part: str) -> SimilarityModel:
        """Return the part's fitted model, or else its initial one."""
        if part not in self._models:
            space = build_initial_space(self.gallery_features, part)
            self._models[part] = SimilarityModel("untaught", space, DEFAULT_RESPONSE)
        return self._models[part]

    def get_metric(self, part: str) -> RegionMetric:
        """Return the gallery's photos embedded under the part's model."""
        if part not in self._metrics:
            model = self.get_model(part)
            self._metrics[part] = RegionMetric(
                model.space.embed(self.gallery_features, part),
                model.response,
                self.gallery.get_presence(part),
                model.answer_rate,
                SUBJECT_LIKELIHOOD_EXPONENT if part == SUBJECT_PART else REGION_LIKELIHOOD_EXPONENT,
                is_fitted=model.method != "untaught",
            )
        return self._metrics[part]

    @cached_property
    def interview_index(self) -> InterviewIndex:
        """The metrics of all parts."""
        return InterviewIndex(self.gallery.class_indices, list(map(self.get_metric, self.parts)))

    @cached_property
    def gallery_features(self) -> FeatureBatch:
        """The guide's own photos, with one-hot class probabilities."""
        gallery = self.gallery
        rows = np.arange(len(gallery.photos))
        one_hot = csr_array((np.ones(len(rows), np.float32), (rows, gallery.class_indices)))
        return self.build_batch(list(gallery.index_by_id), gallery.features_by_part, one_hot)

    def compute_log_similarities(self, embeddings: Sequence[Embedding], part: str) -> Array:
        """Return the logarithm of equation 1 between the first photo and each of the others."""
        model = self.get_model(part)
        features = np.stack([embedding.features for embedding in embeddings], axis=1)
        probabilities = np.stack([embedding.probabilities for embedding in embeddings])
        batch = self.build_batch(
            [embedding.photo_id for embedding in embeddings],
            dict(zip(self.manifest.parts, features, strict=True)),
            csr_array(probabilities, dtype=np.float32),
        )
        points = model.space.embed(batch, part)
        squared_distances = points[:1].compute_squared_distances(points[1:])[0]
        return model.response.compute_log_similarity(squared_distances)

    def build_question(
        self, part: str, tiles: Sequence[int], reference: int | None = None
    ) -> Question:
        """Return the question whose `tiles` and `reference` are these gallery indices."""
        return Question(
            region=self.region_names[part],
            tiles=[self.gallery.get_tile(index, part) for index in tiles],
            reference=None if reference is None else self.gallery.get_tile(reference, part),
            region_id=None if part == SUBJECT_PART else part,
        )

    def build_batch(
        self, photo_ids: Sequence[str], by_part: Mapping[str, Array], probabilities: csr_array
    ) -> FeatureBatch:
        """Return a batch from an array of shape (photo_count, embed_dim) for each part.

        The whole subject's detail embedding is that of the close-up region, if there is one.
        """
        subjects, close_up = by_part[SUBJECT_PART], self.manifest.close_up_region_id
        subject_detail = by_part[close_up] if close_up else np.zeros_like(subjects)
        details = {**by_part, SUBJECT_PART: subject_detail}
        return FeatureBatch(photo_ids, subjects.astype(np.float32), details, probabilities)


def load_region_metrics(directory: Path, opened: Manifest, gallery: Gallery) -> RegionMetrics:
    """Use the newest models, or those of `opened` if the classifier has changed since."""
    gallery.require_photos()
    latest, name = guide_files.read_manifest(directory), guide_files.CLASSIFIER_FILE
    manifest = latest if latest.files.get(name) == opened.files[name] else opened
    return RegionMetrics(opened, gallery, read_models(directory, manifest))


def read_models(directory: Path, manifest: Manifest) -> dict[str, SimilarityModel]:
    """Read the fitted model of each part that has one."""
    if not manifest.similarity:
        return {}
    arrays = guide_files.read_arrays(directory, manifest, guide_files.SIMILARITY_FILE)
    sizes = {"embed_dim": manifest.backbone.embed_dim, "classes": len(manifest.classes)}
    return {
        part: SimilarityModel(
            fit.method,
            load_model(directory, arrays, part, PerceptualSpace, **sizes),
            fit.response,
            fit.answer_rate,
        )
        for part, fit in manifest.similarity.items()
    }


def generate_survey(
    metrics: RegionMetrics,
    judgments: Sequence[StoredJudgment],
    count: int,
    seed: int,
    regions: Sequence[str | None] | None,
    study: bool = False,
) -> Iterator[sampling.SurveyGrid]:
    """Return the grids of `Guide.survey`, given the `judgments` collected so far."""
    if count < 0:
        raise ValueError(f"`count` must be at least 0, got {count}.")
    parts = metrics.parts if regions is None else [metrics.resolve_part(name) for name in regions]
    presence_by_part = {
        part: presence
        for part in parts
        if np.count_nonzero(presence := metrics.gallery.get_presence(part)) >= MIN_SURVEY_PHOTOS
        and not (study and part == SUBJECT_PART)
    }
    if not presence_by_part:
        required = "a region" if study or regions else "a subject"
        raise FieldmarkError(
            f"This survey needs {required} that {MIN_SURVEY_PHOTOS} of the guide's photos show. "
            "Choose other regions, or build the guide from more photos."
        )
    rng = np.random.default_rng(seed)
    if study:
        return sampling.generate_study_grids(presence_by_part, count, rng)

    def generate_grids(part: str) -> Iterator[list[int]]:
        counts = Counter(
            photo_id
            for judgment in judgments
            if judgment.part == part
            for photo_id in (judgment.reference, *judgment.shown)
        )
        judged_counts = np.array([counts[photo_id] for photo_id in metrics.gallery.index_by_id])
        points = metrics.get_metric(part).points
        sampler = sampling.GridSampler(points, presence_by_part[part], judged_counts)
        yield from sampler.generate_grids(rng)

    return islice(sampling.interleave_parts(presence_by_part, generate_grids, rng), count)

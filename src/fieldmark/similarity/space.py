"""The perceptual embedding space of one region, or of the whole subject.

A photo's position is that of its class, plus its scaled feature residual from the class mean, plus
an offset of its own if it has been judged. A new photo's class is predicted by the classifier, so
what is learned about a class generalizes to photos that nobody has judged.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from fieldmark.similarity.choice_model import Response
from fieldmark.utils.arrays import Array

if TYPE_CHECKING:
    from scipy.sparse import csr_array  # slow to import, and identification does not need it

SUBJECT_PART = "subject"  # the part of a question that has no region
DEFAULT_ANSWER_RATE = 0.9  # assumed until there are judgments
DEFAULT_RESPONSE = Response(lapse=0.15)

FitMethod = Literal["untaught", "features", "STE", "t-STE"]


@dataclass(frozen=True)
class InitialSpaceConfig:
    """Settings of a space before any judgments.

    The scales, spread and depth are round values that no nearby setting beat on half of the
    participants of Roads and Mozer 2019.
    """

    subject_dim: int = 44
    detail_dim: int = 20
    subject_part_scales: tuple[float, float] = (2.5, 1.5)  # of the subject and detail embeddings
    region_scales: tuple[float, float] = (1.5, 2.5)
    spread: float = 0.6
    class_depth: float = 0.7
    max_pca_samples: int = 2000


CONFIG = InitialSpaceConfig()


@dataclass(frozen=True)
class EmbeddedPoints:
    """Points in a perceptual space.

    Besides the shared axes, each class has one axis that is orthogonal to all others. A point's
    coordinate on the axis of its class is its depth.
    """

    positions: Array  # (point_count, dim)
    class_indices: Array  # (point_count,)
    depths: Array  # (point_count,)
    bias: Array  # (point_count,), log odds of being picked that distance does not explain

    def __len__(self) -> int:
        return len(self.class_indices)

    def __getitem__(self, index: Array | slice) -> Self:
        return type(self)(
            self.positions[index], self.class_indices[index], self.depths[index], self.bias[index]
        )

    @cached_property
    def squared_norms(self) -> Array:
        """Shape (point_count,), including the depths."""
        return np.einsum("nd,nd->n", self.positions, self.positions) + self.depths**2

    def compute_squared_distances(self, others: EmbeddedPoints) -> Array:
        """Return pairwise squared distances, of shape (len(self), len(others))."""
        products = self.positions @ others.positions.T
        same_class = self.class_indices[:, None] == others.class_indices
        products += same_class * self.depths[:, None] * others.depths
        return np.maximum(self.squared_norms[:, None] + others.squared_norms - 2 * products, 0)


@dataclass(frozen=True)
class FeatureBatch:
    """The backbone embeddings and class probabilities of some photos."""

    photo_ids: Sequence[str]
    subject_embeddings: Array  # (photo_count, embed_dim)
    detail_embeddings: Mapping[str, Array]  # (photo_count, embed_dim) by part; zero where absent
    class_probabilities: csr_array  # (photo_count, class_count)

    @cached_property
    def class_indices(self) -> Array:
        """The most probable class of each photo."""
        return np.ravel(self.class_probabilities.argmax(axis=1))

    @cached_property
    def confidences(self) -> Array:
        """The probability of each photo's most probable class."""
        return np.ravel(self.class_probabilities.max(axis=1).toarray())


@dataclass(frozen=True)
class PerceptualSpace:
    """Parameters of the map from features to points. The field names are stored array keys."""

    # Project the subject's embedding to the first coordinates, and the part's detail to the rest.
    subject_axes: Array  # (embed_dim, subject_dim)
    detail_axes: Array  # (embed_dim, dim - subject_dim)
    class_means: Array  # (class_count, dim), of the projected embeddings
    spread: Array  # (dim,), the scale of a photo's residual from its class mean
    class_positions: Array  # (class_count, dim)
    class_depths: Array  # (class_count,)
    class_bias: Array  # (class_count,)
    photo_ids: Array  # (judged_count, id_length), as ASCII codes
    photo_offsets: Array  # (judged_count, dim)
    photo_bias: Array  # (judged_count,)

    def embed(self, features: FeatureBatch, part: str) -> EmbeddedPoints:
        """Return the point of each photo in `features`."""
        residuals = self.compute_residuals(features, part)
        positions = features.class_probabilities @ self.class_positions + self.spread * residuals
        bias = features.class_probabilities @ self.class_bias
        rows = np.array([self._row_by_id.get(photo_id, -1) for photo_id in features.photo_ids])
        positions[rows >= 0] += self.photo_offsets[rows[rows >= 0]]
        bias[rows >= 0] += self.photo_bias[rows[rows >= 0]]
        depths = self.class_depths[features.class_indices] * features.confidences
        return EmbeddedPoints(positions, features.class_indices, depths, bias)

    def compute_residuals(self, features: FeatureBatch, part: str) -> Array:
        """Return projected embeddings minus their class means, of shape (photo_count, dim).

        The detail coordinates are zero for a photo that lacks `part`.
        """
        detail = features.detail_embeddings[part].astype(np.float32) @ self.detail_axes
        residuals = np.hstack([features.subject_embeddings @ self.subject_axes, detail])
        residuals -= features.class_probabilities @ self.class_means
        residuals[~detail.any(axis=1), self.subject_axes.shape[1] :] = 0
        return residuals

    @cached_property
    def _row_by_id(self) -> dict[str, int]:
        return {codes.tobytes().decode(): row for row, codes in enumerate(self.photo_ids)}


@dataclass(frozen=True)
class SimilarityModel:
    """A model of how people compare one part."""

    method: FitMethod
    space: PerceptualSpace
    response: Response
    answer_rate: float = DEFAULT_ANSWER_RATE  # fraction of answers that are not "can't tell"


def encode_photo_ids(photo_ids: Sequence[str]) -> Array:
    """Return ASCII codes of shape (photo_count, id_length), which safetensors can store."""
    return np.array([list(photo_id.encode()) for photo_id in photo_ids], np.uint8)


def build_initial_space(features: FeatureBatch, part: str) -> PerceptualSpace:
    """Return the space of a part without judgments, by PCA of the gallery's `features`."""
    one_hot, details = features.class_probabilities, features.detail_embeddings[part]
    subject_axes, subject_means = _fit_pca(features.subject_embeddings, one_hot, CONFIG.subject_dim)
    detail_axes, detail_means = _fit_pca(details, one_hot, CONFIG.detail_dim)
    subject_scale, detail_scale = (
        CONFIG.subject_part_scales if part == SUBJECT_PART else CONFIG.region_scales
    )
    means = np.hstack([subject_means * subject_scale, detail_means * detail_scale])
    class_count, dim = means.shape
    return PerceptualSpace(
        subject_axes=subject_axes * subject_scale,
        detail_axes=detail_axes * detail_scale,
        class_means=means,
        spread=np.full(dim, CONFIG.spread, np.float32),
        class_positions=means - means.mean(axis=0),
        class_depths=np.full(class_count, CONFIG.class_depth, np.float32),
        class_bias=np.zeros(class_count, np.float32),
        photo_ids=encode_photo_ids([]),
        photo_offsets=np.zeros((0, dim), np.float32),
        photo_bias=np.zeros(0, np.float32),
    )


def _fit_pca(embeddings: Array, one_hot: csr_array, axis_count: int) -> tuple[Array, Array]:
    """Return the principal axes of embeddings shrunk toward their class means, and projected means.

    A class that never shows the part takes the global mean.
    """
    from fieldmark.classification.lda import compute_principal_axes  # imports scipy

    embeddings = embeddings.astype(np.float32, copy=False)
    is_present = np.asarray(embeddings.any(axis=1))
    center = embeddings.sum(axis=0) / max(int(is_present.sum()), 1)
    class_sizes = one_hot.T @ is_present.astype(np.float32)[:, None]
    means = np.where(class_sizes > 0, one_hot.T @ embeddings / class_sizes.clip(min=1), center)
    rows = np.flatnonzero(is_present)[:: len(embeddings) // CONFIG.max_pca_samples + 1]
    shrunk = CONFIG.spread * embeddings[rows] + (1 - CONFIG.spread) * (one_hot[rows] @ means)
    shrunk -= center
    axes = compute_principal_axes(shrunk.T @ shrunk, axis_count)[:, ::-1]
    return axes, means @ axes

"""The records that a guide stores as JSON. docs/guide-format.md describes the directory.

A field's `alias` is its stored key. A part is "scene", "subject" or the id of a region.
"""

from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from fieldmark.backbones.registry import CHECKPOINTS, Checkpoint
from fieldmark.classification.calibration import Calibration
from fieldmark.classification.open_set import NoveltyScorer
from fieldmark.config import PRESETS, Preset
from fieldmark.results import PixelBox, Record
from fieldmark.similarity.choice_model import Response
from fieldmark.similarity.space import FitMethod
from fieldmark.utils.arrays import Array
from fieldmark.utils.cache import compute_digest

FORMAT_VERSION = 2
BASE_PARTS = ("scene", "subject")  # every guide has these, and one more part per region
CASCADE_PREFIX = "second."  # precedes the stored keys of the cascade stage
# Further views are unlikely to raise a novelty below this past the open-set threshold.
MAX_CONFIDENT_NOVELTY = 0.35

Id = Annotated[str, Field(pattern=r"^[0-9a-f]{20}$")]  # ids become file names


def derive_id(content: str | bytes) -> str:
    """Return the id of a new class, region or file, which is a hash of `content`."""
    return compute_digest(content)[:20]


class GuideClass(Record):
    """A class, with its cross-validation counts."""

    id: Id  # unchanged by a rename
    name: str
    # Its own earlier names, and those of the classes that were merged into it.
    former_names: list[str] = Field(default_factory=list, alias="formerly")
    subject_count: int = Field(default=0, alias="photos")
    held_out_count: int = Field(default=0, alias="held_out")  # subjects scored out of fold
    correct_count: int = Field(default=0, alias="right")  # of the held-out subjects
    # The class most often predicted for its misclassified subjects.
    confused_with: Id | None = Field(default=None, alias="taken_for")


class GuideRegion(Record):
    """A region that is located from its keypoints or, if it has none, by its own detector."""

    id: Id  # unchanged by a rename
    name: str
    keypoints: tuple[int, ...] = ()  # indices into `Manifest.keypoints`
    close_up: bool = False


class ScoreCalibration(Record):
    """Converts one classifier's scores to probabilities and novelty. Fitted out of fold."""

    calibration: Calibration
    novelty: NoveltyScorer

    def is_confident(self, scores: Array, novelty: Array | float, probability: float) -> Array:
        """Return whether `novelty` is low and the top class reaches `probability`.

        `scores` has shape (..., class_count). `novelty` and the result have shape (...).
        """
        log_probabilities = self.calibration.compute_log_probabilities(scores)
        is_probable = log_probabilities.max(axis=-1) >= np.log(probability)
        return is_probable & (novelty <= MAX_CONFIDENT_NOVELTY)


class SimilarityFit(Record):
    """The parameters of one part's fitted similarity model, apart from its arrays."""

    method: FitMethod
    response: Response
    answer_rate: float


class ManifestHeader(Record):
    """The one field that every format version has."""

    format: int


class Manifest(ManifestHeader):
    """The content of `guide.json`."""

    backbone: Checkpoint
    cascade_backbone: Checkpoint | None = Field(default=None, alias="second_backbone")
    preset: Preset
    classes: list[GuideClass] = Field(min_length=1)
    regions: list[GuideRegion]
    keypoints: list[str]
    # The index of each keypoint after a horizontal flip.
    flip_indices: list[int] | None = Field(default=None, alias="mirror")
    main_calibration: ScoreCalibration = Field(alias="usual")
    early_exit_calibration: ScoreCalibration = Field(alias="glimpse")  # for the scene alone
    cascade_calibration: ScoreCalibration | None = Field(default=None, alias="second")
    credit: str | None = None  # attribution and license terms of the training data
    photo_count: int = Field(default=0, ge=0)  # distinct photos, whereas a class counts subjects
    unreadable: list[str]
    similarity: dict[str, SimilarityFit] = Field(default_factory=dict)  # by part
    files: dict[str, Id]  # the checksum of each data file

    @property
    def subject_count(self) -> int:
        """The number of training subjects."""
        return sum(guide_class.subject_count for guide_class in self.classes)

    @property
    def parts(self) -> list[str]:
        """The classifier's parts, in the order of its feature rows."""
        return list_parts(self.regions)

    @property
    def cascade_parts(self) -> list[str]:
        """The feature keys of the cascade stage."""
        return list_cascade_parts(self.parts)

    @property
    def close_up_region_id(self) -> str | None:
        """The region whose close-up view refines the similarity of whole subjects."""
        return next((region.id for region in self.regions if region.close_up), None)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        keypoint_indices = set(range(len(self.keypoints)))
        if not all(keypoint_indices.issuperset(region.keypoints) for region in self.regions):
            raise ValueError("a region has a keypoint index that is out of range")
        if self.flip_indices is not None and sorted(self.flip_indices) != sorted(keypoint_indices):
            raise ValueError("'mirror' is not a permutation of the keypoint indices")
        backbones = {self.backbone, self.cascade_backbone or self.backbone}
        if not backbones <= set(CHECKPOINTS.values()) or self.preset.name not in PRESETS:
            raise ValueError("it names a backbone or preset that fieldmark does not have")
        cascade_fields = (self.cascade_calibration, self.cascade_backbone, self.preset.cascade)
        if any(cascade_fields) and not all(cascade_fields):
            raise ValueError("the cascade stage lacks its calibration, backbone or settings")
        if any(len(region.keypoints) == 1 for region in self.regions):
            raise ValueError("a region has a single keypoint")
        for records in (self.classes, self.regions):
            ids, names = {record.id for record in records}, {record.name for record in records}
            if min(len(ids), len(names)) < len(records):
                raise ValueError("two classes or regions have the same id or name")
        return self


class PhotoRegion(Record):
    """A region that was detected in a training subject."""

    box: PixelBox
    presence: float  # the probability that the region is visible


class GuidePhoto(Record):
    """A subject of a training photo. Sizes are in pixels of the original, not of its copy."""

    id: Id
    name: str
    same_photo_as: Id | None = None  # the photo's first subject, unless this is the first
    class_id: Id
    width: int
    height: int
    box: PixelBox
    regions: dict[Id, PhotoRegion]  # only those that are present
    confirmed: bool = False  # a person has confirmed its label
    distinct_from: list[Id] = Field(default_factory=list)  # marked by a person as no duplicates

    @property
    def copy_id(self) -> str:
        """The id of the stored copy, which the subjects of one photo share."""
        return self.same_photo_as or self.id


def count_photos(subjects: Sequence[GuidePhoto]) -> int:
    """Return the number of distinct photos that contain `subjects`."""
    return len({subject.copy_id for subject in subjects})


def list_parts(regions: Sequence[GuideRegion]) -> list[str]:
    """Return the classifier's parts, in the order of its feature rows."""
    return [*BASE_PARTS, *(region.id for region in regions)]


def list_view_parts(regions: Sequence[GuideRegion]) -> list[str]:
    """Return the parts of the subject that are encoded from a view of their own."""
    return ["subject", *(region.id for region in regions if region.close_up)]


def list_pooled_parts(regions: Sequence[GuideRegion]) -> list[str]:
    """Return the parts that are pooled from patch tokens, or the subject if there are none."""
    return [region.id for region in regions if not region.close_up] or ["subject"]


def list_cascade_parts(parts: Sequence[str]) -> list[str]:
    """Return the feature keys of `parts` in the cascade stage, which omits the scene."""
    return [CASCADE_PREFIX + part for part in parts if part != "scene"]

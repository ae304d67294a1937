"""The public result records, and the text that tables and images show for them.

Coordinates are pixels of the upright photo at full resolution.
"""

import operator
from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field

PixelBox = tuple[int, int, int, int]  # left, top, right, bottom

IDENTIFIED, OFF_LIST, UNKNOWN = "identified", "off list", "unknown"
NO_SUBJECT, UNREADABLE = "no subject", "unreadable"


class Record(BaseModel):
    """An immutable model with finite floats, serialized under its fields' aliases."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, serialize_by_alias=True, validate_by_name=True
    )


class Candidate(Record):
    """A class and its calibrated probability."""

    label: str
    probability: float


class Keypoint(Record):
    """The estimated position of a keypoint, which is given even if it is not visible."""

    x: float
    y: float
    confidence: float
    visible: bool


class Tile(Record):
    """A crop of one of the guide's training photos, in that photo's pixel coordinates."""

    photo: str  # relative to the collection's photo directory
    photo_id: str
    label: str
    box: PixelBox


class Question(Record):
    """Asks which tiles are most similar to the reference or, in an interview, to the subject."""

    region: str | None  # None for the whole subject
    tiles: list[Tile]
    reference: Tile | None = None
    region_id: str | None = None  # identifies the region even if it is renamed before the answer

    def validate_picks(self, picked: Sequence[int]) -> list[int]:
        """Return `picked` as built-in integers, or raise `ValueError` for an invalid index."""
        indices = [operator.index(index) for index in picked]
        if len(set(indices) & set(range(len(self.tiles)))) < len(indices):
            raise ValueError(
                f"expected distinct tile numbers from 0 to {len(self.tiles) - 1}, got {indices}"
            )
        return indices


class Evidence(Record):
    """One part's contribution to the log odds. A positive `share` favours the first candidate."""

    part: str  # "scene", "subject", or the name of a region
    share: float
    like_first: list[Tile]  # the same part in that class's photos, the most similar first
    like_second: list[Tile]


class Explanation(Record):
    """Why the first candidate outranks the second. The shares sum to `gap`, their log odds."""

    first: str
    second: str
    gap: float
    parts: list[Evidence]  # by descending share


class Subject(Record):
    """One animal, plant or object. Candidates are sorted by descending probability."""

    box: PixelBox
    known: bool
    novelty: float
    # Whether the first candidate is absent from the checklist.
    off_list: bool = Field(default=False, exclude_if=operator.not_)
    # The first candidate without the checklist, if the checklist changed it.
    without_checklist: Candidate | None = Field(default=None, exclude_if=operator.not_)
    candidates: list[Candidate]
    keypoints: dict[str, Keypoint]
    regions: dict[str, PixelBox]  # only the regions that are present
    presence: dict[str, float] = Field(default_factory=dict)  # the probability of every region
    # The detector's probability that the box holds a subject. None if no detector placed it.
    score: float | None = Field(default=None, exclude_if=lambda value: value is None)
    explanation: Explanation | None = Field(default=None, exclude_if=lambda value: value is None)


class Result(Record):
    """The result for one photo. An unreadable photo has an `error`, no size and no subjects."""

    photo: str | None
    width: int | None = None
    height: int | None = None
    error: str | None = None
    subjects: list[Subject] = []
    # Whether the photo has more subjects than `max_subjects`, which were left out.
    max_subjects_reached: bool = Field(default=False, exclude_if=operator.not_)


def format_percent(probability: float) -> str:
    """Return a whole percentage, but never "100%" or "0%", which would claim certainty."""
    if probability >= 0.995:
        return ">99%"
    return "<1%" if probability < 0.005 else f"{probability:.0%}"


def number_subjects(subjects: Sequence[Subject]) -> list[tuple[int | None, Subject]]:
    """Pair each subject with its 1-based number, or with None if it is the only one."""
    return [(None, subjects[0])] if len(subjects) == 1 else list(enumerate(subjects, 1))


def get_status(subject: Subject) -> str:
    """Return `UNKNOWN`, `OFF_LIST` or `IDENTIFIED`, in that order of precedence."""
    return next(iter(get_warnings(subject)), IDENTIFIED)


def get_warnings(subject: Subject) -> list[str]:
    """Return those of `UNKNOWN` and `OFF_LIST` that apply. They are shown before any label."""
    return [UNKNOWN] * (not subject.known) + [OFF_LIST] * subject.off_list


def format_prediction(subject: Subject, number: int | None = None) -> str:
    """Return one line with the subject's number, warnings, top label and probability."""
    top = subject.candidates[0]
    text = f"{top.label} {format_percent(top.probability)}"
    if prefix := ", ".join(get_warnings(subject)).capitalize():
        text = f"{prefix}: {text}" if subject.known else f"{prefix}; nearest is {text}"
    if unfiltered := subject.without_checklist:
        text += f" (without list: {unfiltered.label} {format_percent(unfiltered.probability)})"
    return f"{number}: {text}" if number else text

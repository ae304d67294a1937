"""The per-call options of inference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast, get_args

import numpy as np

from fieldmark.config import DEFAULT_MAX_SUBJECTS, MAX_SUBJECTS, ConsensusMethod
from fieldmark.errors import FieldmarkError, PhotoError
from fieldmark.keypoints.proposals import MAX_PROPOSALS
from fieldmark.utils.boxes import Box, clip_box, get_box_size, get_image_box

DEFAULT_VIEW_COUNT = 3  # the scene, the subject and a close-up


@dataclass(frozen=True)
class InferenceOptions:
    """An option that is None takes the default of the guide's preset."""

    box: Box | None = None
    views: int | None = None
    consensus: ConsensusMethod | None = None
    names_only: bool = False
    max_subjects: int = DEFAULT_MAX_SUBJECTS
    needs_close_up: bool = False  # for an explanation or an embedding, at any probability
    min_level: int = 0  # as in `Detector.detect_subjects`

    @property
    def extra_view_budget(self) -> int:
        """The number of views that a subject may use beyond the default ones."""
        return max((self.views or 0) - DEFAULT_VIEW_COUNT, 0)

    def clip_box(self, size: tuple[int, int]) -> Box | None:
        """Return the given box clipped to a photo of this size, or raise `PhotoError`."""
        if self.box is None:
            return None
        if get_box_size(box := clip_box(self.box, get_image_box(size))).min() < 1:
            raise PhotoError(f"the given box lies outside its {size[0]} by {size[1]} pixels")
        return box


DEFAULT_OPTIONS = InferenceOptions()


def validate_options(
    box: Sequence[float] | None,
    views: int | None,
    consensus: str | None,
    names_only: bool = False,
    max_subjects: int = DEFAULT_MAX_SUBJECTS,
    explain: bool = False,
) -> InferenceOptions:
    """Return the options of `Guide.identify` as a record, or raise `FieldmarkError`."""
    if views is not None and not 1 <= views <= MAX_PROPOSALS:
        raise FieldmarkError(f"`views` must be between 1 and {MAX_PROPOSALS}, got {views}.")
    if consensus not in (None, *(methods := get_args(ConsensusMethod))):
        raise FieldmarkError(f"`consensus` must be {' or '.join(methods)}, got {consensus!r}.")
    if not 1 <= max_subjects <= MAX_SUBJECTS:
        raise FieldmarkError(
            f"`max_subjects` must be between 1 and {MAX_SUBJECTS}, got {max_subjects}."
        )
    edges = None if box is None else np.array(box, float)
    if edges is not None and not (
        edges.shape == (4,) and np.isfinite(edges).all() and get_box_size(edges).min() >= 1
    ):
        raise FieldmarkError(
            f"{edges.tolist()} is not a box. `box` takes left, top, right and bottom, in pixels."
        )
    return InferenceOptions(
        edges, views, cast(ConsensusMethod | None, consensus), names_only, max_subjects, explain
    )

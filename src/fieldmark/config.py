"""Presets: frozen values that select the pipeline's views and components."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Literal

from fieldmark.errors import FieldmarkError

if TYPE_CHECKING:
    from fieldmark.utils.arrays import Array  # `--help` does not wait for numpy

ConsensusMethod = Literal["medoid", "medoid-shift"]

# Shih et al. 2015 warp each box to 227 pixels, of which 16 on each side are padding.
PROPOSAL_PADDING = 227 / (227 - 2 * 16)
DEFAULT_MAX_SUBJECTS = 200  # a moth sheet or a museum drawer
MAX_SUBJECTS = 2000
# A guide stores its preset, and an untrusted one must not request unbounded work.
MAX_GRID_SIZE, MAX_MARGIN, MAX_VIEWS = 64, 10, 3000


def _check_range(limit: float, *values: float) -> None:
    if not all(0 < value <= limit for value in values):
        raise ValueError(f"expected values above 0 and up to {limit}, got {values}")


@dataclass(frozen=True)
class ConsensusThresholds:
    cache_name: ClassVar[str] = "Thresholds"

    visibility: float  # below it, a prediction is dropped
    z_score: float  # above it, a prediction is an outlier


@dataclass(frozen=True)
class ProposalConfig:
    """The Edge Box proposals that each predict the keypoints (Shih et al. 2015, section 3.2)."""

    cache_name: ClassVar[str] = "Proposals"

    count: int
    grid_size: int = field(metadata={"alias": "side"})
    with_box: ConsensusThresholds
    without_box: ConsensusThresholds

    def __post_init__(self) -> None:
        _check_range(MAX_VIEWS, self.count)
        _check_range(MAX_GRID_SIZE, self.grid_size)


@dataclass(frozen=True)
class CascadeConfig:
    """The cascade stage: a larger backbone for subjects under `min_probability`."""

    cache_name: ClassVar[str] = "SecondLook"

    min_probability: float = field(metadata={"alias": "sure"})
    extra_view_budget: int = field(metadata={"alias": "views"})  # for the keypoints
    subject_grid_size: int = field(metadata={"alias": "subject_side"})
    close_up_grid_size: int = field(metadata={"alias": "close_up_side"})
    score_weight: float = field(metadata={"alias": "share"})

    def __post_init__(self) -> None:
        _check_range(1, self.min_probability, self.score_weight)
        _check_range(MAX_GRID_SIZE, self.subject_grid_size, self.close_up_grid_size)

    def blend_scores(self, main_scores: Array, cascade_scores: Array) -> Array:
        """Return the weighted mean of both stages' scores."""
        return (1 - self.score_weight) * main_scores + self.score_weight * cascade_scores


@dataclass(frozen=True)
class Preset:
    """The views and components of the pipeline. docs/methods.md has the measurements behind them.

    A grid size is in patches per side, and a margin is a multiple of the box that a view covers.
    An `alias` is the field's key in the manifest and in cache keys.
    """

    cache_name: ClassVar[str] = "Preset"

    name: str
    scene_grid_size: int = field(metadata={"alias": "whole_side"})
    subject_grid_size: int = field(metadata={"alias": "subject_side"})
    subject_margin: float
    close_up_grid_size: int = field(metadata={"alias": "close_up_side"})
    close_up_margin: float
    close_up_min_fraction: float = field(metadata={"alias": "close_up_floor"})  # of the subject
    close_up_max_aspect_ratio: float = field(default=1.0, metadata={"alias": "close_up_squeeze"})
    close_up_count: int = field(default=1, metadata={"alias": "close_ups"})  # of keypoint regions
    consensus: ConsensusMethod = "medoid"
    classifier: Literal["likeness", "svm"] = "likeness"  # the stored name of kernel ridge
    proposals: ProposalConfig | None = None
    cascade: CascadeConfig | None = field(default=None, metadata={"alias": "second_look"})
    # The fraction of a subject's patches that token pruning keeps, or None to prune nothing.
    pruning_recall: float | None = None
    # From this top probability a subject gets no close-up. With None it always gets one.
    close_up_skip_probability: float | None = None

    def __post_init__(self) -> None:
        grid_sizes = self.scene_grid_size, self.subject_grid_size, self.close_up_grid_size
        _check_range(MAX_GRID_SIZE, *grid_sizes)
        _check_range(MAX_MARGIN, self.subject_margin, self.close_up_margin)
        _check_range(MAX_MARGIN, self.close_up_max_aspect_ratio, self.close_up_min_fraction or 1)
        _check_range(1, self.pruning_recall or 1, self.close_up_skip_probability or 1)

    @property
    def localization_config(self) -> Preset:
        """The preset without the fields that localization does not depend on."""
        return replace(self, name="", cascade=None, close_up_skip_probability=None)


FAST = Preset(
    name="fast",
    scene_grid_size=10,
    subject_grid_size=14,
    subject_margin=1.15,
    close_up_grid_size=10,
    close_up_margin=1.7,
    close_up_min_fraction=0.36,
    pruning_recall=0.97,
    close_up_skip_probability=0.8,
)
ACCURATE = replace(
    FAST,
    name="accurate",
    cascade=CascadeConfig(
        min_probability=0.8,
        extra_view_budget=2,
        subject_grid_size=12,
        close_up_grid_size=8,
        score_weight=0.6,
    ),
)
PAPER = Preset(
    name="paper",
    scene_grid_size=10,
    subject_grid_size=16,
    subject_margin=PROPOSAL_PADDING,
    close_up_grid_size=10,
    close_up_margin=PROPOSAL_PADDING,
    close_up_min_fraction=0.0,
    close_up_max_aspect_ratio=4.0,
    close_up_count=2,
    consensus="medoid-shift",
    classifier="svm",
    proposals=ProposalConfig(
        count=600,
        grid_size=8,
        with_box=ConsensusThresholds(0.6, 0.35),
        without_box=ConsensusThresholds(0.94, 0.3),
    ),
)
PRESETS = {preset.name: preset for preset in (FAST, ACCURATE, PAPER)}


def get_preset(name: str) -> Preset:
    """Return the preset of this name, or raise `FieldmarkError`."""
    if name not in PRESETS:
        raise FieldmarkError(f"`preset` must be one of {', '.join(PRESETS)}, got {name!r}.")
    return PRESETS[name]

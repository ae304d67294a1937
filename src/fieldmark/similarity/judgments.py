"""Judgment records, their JSON Lines reader, and the statistics of the user study.

The study compares answers by region with answers for the whole subject (Wah et al. 2015,
section 5.2 and figure 5). A statistic is None where the judgments cannot support it.
"""

import difflib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Annotated, Self

import numpy as np
from pydantic import ConfigDict, Field, ValidationError, model_validator

from fieldmark.errors import CollectionError, JudgmentError
from fieldmark.results import Record
from fieldmark.similarity.sampling import TILES_PER_GRID
from fieldmark.utils.arrays import Array
from fieldmark.utils.text import MB, read_text

MAX_TILES = 36
MAX_LINE_LENGTH = 100_000
MAX_LINE_COUNT = 1_000_000
MAX_FILE_BYTES = 1024 * MB

NO_DATA = "no data"
MIN_PEOPLE_PER_GRID = 3  # for a grid's agreement to be reported
MIN_PICKS_FOR_POSITION_BIAS = 5 * TILES_PER_GRID
MAX_ANSWER_SECONDS = 300  # a slower answer counts as a pause, and is excluded from the times

Person = int | Annotated[str, Field(max_length=200)] | None
Seconds = Annotated[float, Field(ge=0)] | None
GridKey = tuple[str, ...]  # the reference, then the tiles in screen order


class Judgment(Record):
    """One person's answer to "which of these look most like that one?", by photo name."""

    model_config = ConfigDict(extra="allow")

    reference: str
    shown: list[str] = Field(min_length=2, max_length=MAX_TILES)  # in screen order
    picked: list[str]  # empty for "can't tell"
    ordered: bool = True  # whether the most similar pick comes first
    region: str | None = None  # None for the whole subject
    person: Person = None
    seconds: Seconds = None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        for key in self.model_extra or ():
            if matches := difflib.get_close_matches(key.lower(), type(self).model_fields, 1, 0.8):
                raise ValueError(f"{key!r} looks like a misspelling of {matches[0]!r}")
        for key, names in [("shown", self.shown), ("picked", self.picked)]:
            if len(set(names)) < len(names):
                raise ValueError(f"{key} has {max(names, key=names.count)!r} twice")
        if not_shown := [name for name in self.picked if name not in self.shown]:
            raise ValueError(f"{not_shown[0]!r} is picked but not shown")
        return self


@dataclass(frozen=True, slots=True)
class StoredJudgment:
    """A judgment as a guide stores it, by photo id."""

    reference: str
    shown: tuple[str, ...]
    picked: tuple[int, ...]  # indices into `shown`
    ordered: bool
    part: str  # "subject", or a region's id
    person: int | str | None = None
    seconds: float | None = None
    ticket: str | None = field(default=None, compare=False)  # idempotency key

    @property
    def has_comparison(self) -> bool:
        """Whether it ranks any tile above another."""
        return bool(self.picked) and (self.ordered or len(self.picked) < len(self.shown))


def read_judgments(path: Path) -> Iterator[tuple[str, Judgment]]:
    """Yield each judgment of a JSON Lines file, after its location for error messages."""
    try:
        text = read_text(path, MAX_FILE_BYTES)
    except CollectionError as error:
        raise JudgmentError(str(error)) from error
    for line_number, match in enumerate(re.finditer(r".*\n|.+", text), 1):
        location, line = f"{path}, line {line_number}", match[0]
        if line_number > MAX_LINE_COUNT:
            raise JudgmentError(f"{path} has over {MAX_LINE_COUNT:,} lines. Split it.")
        if len(line) >= MAX_LINE_LENGTH:
            raise create_import_error(location, f"too long, at {len(line):,} characters")
        if not line.strip():
            continue
        try:
            judgment = Judgment.model_validate_json(line)
        except ValidationError as error:
            raise create_import_error(location, format_validation_error(error)) from error
        yield location, judgment


def create_import_error(location: str, cause: str) -> JudgmentError:
    """Return the error for an invalid line of a judgments file."""
    cause = cause.rstrip(".")
    return JudgmentError(f"{location}: {cause}. Nothing was imported; correct that line.")


def format_validation_error(error: ValidationError) -> str:
    """Return the most informative failure in `error` as one line."""
    details = error.errors()
    if details[0]["type"] in ("json_invalid", "model_type"):
        return "expected one JSON object on each line"
    # A union field fails once per member type, and the matching type's failure is the useful one.
    detail = next((detail for detail in details if detail["type"] == "string_too_long"), details[0])
    message = detail["msg"].removeprefix("Value error, ")
    return f"{detail['loc'][0]}: {message}" if detail["loc"] else message


class RepeatedGrid(Record):
    """Statistics of a grid that several people answered."""

    people: int
    agreement: float  # the paper's MPA: the largest fraction of people with the same first pick
    seconds: float | None


class Condition(Record):
    """Statistics of one condition of the study: by region, or for the whole subject."""

    judgments: int
    grids: list[RepeatedGrid]
    agreement: float | None  # the mean over `grids`
    timed_answer_count: int  # answers to the study's grids, which give the mean time and its std
    seconds: float | None
    seconds_deviation: float | None
    places: list[float] | None  # the fraction of first picks at each position of a 3 x 3 grid

    def compute_agreement_histogram(self) -> list[float]:
        """Return the fraction of grids with an agreement in (0, 0.1], (0.1, 0.2], and so on."""
        bins = [math.ceil(10 * grid.agreement - 1e-9) for grid in self.grids]
        return [bins.count(index) / max(len(bins), 1) for index in range(1, 11)]

    def to_column(self) -> list[str]:
        """Return this condition's cells of `Study.to_table`."""
        std = "" if self.seconds_deviation is None else f" ± {self.seconds_deviation:.1f}"
        top_position = self.places and f"{np.argmax(self.places) + 1}, {max(self.places):.0%}"
        return [
            str(self.judgments),
            str(len(self.grids)),
            NO_DATA if self.agreement is None else f"{self.agreement:.0%}",
            str(self.timed_answer_count),
            NO_DATA if self.seconds is None else f"{self.seconds:.1f}{std}",
            top_position or NO_DATA,
        ]


class Study(Record):
    """Statistics of the user study."""

    by_region: Condition
    whole: Condition
    paired_grids: int  # answered in both conditions, with the tiles in the same positions
    # Rows are the position picked for the whole subject, and sum to 1. Columns are that by region.
    co_occurrence: list[list[float] | None] | None
    same_pick: float | None

    def to_table(self) -> list[list[str]]:
        """Return rows of formatted cells, starting with the header."""
        titles = ["Judgments", "Repeated grids of nine", "Maximum agreement"]
        titles += ["Timed study answers", "Seconds", "Most picked position"]
        columns = titles, self.by_region.to_column(), self.whole.to_column()
        same_pick = NO_DATA if self.same_pick is None else f"{self.same_pick:.0%}"
        return [
            ["Study", "By region", "Whole subject"],
            *map(list, zip(*columns, strict=True)),
            ["Same pick both ways", same_pick, same_pick],
        ]


def compute_study(judgments: Iterable[Judgment]) -> Study:
    """Return agreement, answer times and position bias: figure 5 of Wah et al. 2015."""
    whole: list[Judgment] = []
    by_region: list[Judgment] = []
    for judgment in judgments:
        (whole if judgment.region is None else by_region).append(judgment)
    whole_counts, region_counts = _count_first_picks(whole), _count_first_picks(by_region)
    # Only the study shows a grid in both conditions. Times on other grids are not comparable.
    study_keys = whole_counts.keys() & region_counts.keys()
    paired = [key for key in study_keys if whole_counts[key].any() and region_counts[key].any()]
    joint = np.zeros((TILES_PER_GRID, TILES_PER_GRID))
    for key in paired:
        joint += np.outer(*(row / row.sum() for row in (whole_counts[key], region_counts[key])))
    rows = [(row / row.sum()).tolist() if row.any() else None for row in joint]
    return Study(
        by_region=_summarize_condition(by_region, region_counts.values(), study_keys),
        whole=_summarize_condition(whole, whole_counts.values(), study_keys),
        paired_grids=len(paired),
        co_occurrence=rows if paired else None,
        same_pick=joint.trace() / len(paired) if paired else None,
    )


def _get_grid_key(judgment: Judgment) -> GridKey:
    return judgment.reference, *judgment.shown


def _has_first_pick(judgment: Judgment) -> bool:
    return len(judgment.picked) == 1 or (judgment.ordered and bool(judgment.picked))


def _count_first_picks(judgments: Sequence[Judgment]) -> dict[GridKey, Array]:
    """Return the count of first picks at each position, for every 3 x 3 grid that was shown.

    Nine names in sorted order were sorted after the answer, so their positions are unknown.
    """
    counts: dict[GridKey, Array] = {}
    for judgment in judgments:
        if len(judgment.shown) == TILES_PER_GRID:
            row = counts.setdefault(_get_grid_key(judgment), np.zeros(TILES_PER_GRID))
            if _has_first_pick(judgment) and judgment.shown != sorted(judgment.shown):
                row[judgment.shown.index(judgment.picked[0])] += 1
    return counts


def _summarize_condition(
    judgments: Sequence[Judgment], pick_counts: Iterable[Array], study_keys: set[GridKey]
) -> Condition:
    grids = _summarize_repeated_grids(judgments)
    times = _collect_times(answer for answer in judgments if _get_grid_key(answer) in study_keys)
    position_counts = sum(pick_counts, np.zeros(TILES_PER_GRID))
    total = position_counts.sum()
    return Condition(
        judgments=len(judgments),
        grids=grids,
        agreement=fmean(grid.agreement for grid in grids) if grids else None,
        timed_answer_count=len(times),
        seconds=fmean(times) if times else None,
        seconds_deviation=stdev(times) if len(times) > 1 else None,
        places=(position_counts / total).tolist() if total >= MIN_PICKS_FOR_POSITION_BIAS else None,
    )


def _summarize_repeated_grids(judgments: Sequence[Judgment]) -> list[RepeatedGrid]:
    """Only grids of nine count, as in the paper, and only each person's first answer."""
    answers_by_grid: dict[object, dict[str, Judgment]] = defaultdict(dict)
    for judgment in filter(_has_first_pick, judgments):
        if len(judgment.shown) == TILES_PER_GRID and judgment.person is not None:
            key = judgment.region, judgment.reference, frozenset(judgment.shown)
            answers_by_grid[key].setdefault(str(judgment.person), judgment)
    return [
        RepeatedGrid(
            people=len(answers),
            agreement=max(Counter(answer.picked[0] for answer in answers).values()) / len(answers),
            seconds=fmean(times) if (times := _collect_times(answers)) else None,
        )
        for by_person in answers_by_grid.values()
        if len(answers := by_person.values()) >= MIN_PEOPLE_PER_GRID
    ]


def _collect_times(judgments: Iterable[Judgment]) -> list[float]:
    times = (judgment.seconds for judgment in judgments)
    return [seconds for seconds in times if seconds is not None and seconds <= MAX_ANSWER_SECONDS]

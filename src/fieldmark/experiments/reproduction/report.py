"""The HTML page that compares the measured results with those of both papers."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from fieldmark.config import ConsensusThresholds
from fieldmark.evaluation.metrics import PCK_RADII, compute_box_accuracy, compute_true_region_boxes
from fieldmark.experiments.reproduction.measurements import (
    LOCALIZATION_CONDITIONS,
    CostRow,
    Estimate,
    LocalizationResults,
    ResultRow,
)
from fieldmark.experiments.reproduction.predictions import PhotoPredictions, SamplePredictions
from fieldmark.experiments.simulation.interviews import Simulation
from fieldmark.experiments.simulation.report import build_template_context
from fieldmark.experiments.simulation.run import (
    DEFAULT_SYSTEM,
    REGIONS_ONLY_SYSTEM,
    SUBJECT_ONLY_SYSTEM,
)
from fieldmark.guide.guide import Guide
from fieldmark.keypoints.consensus import aggregate_keypoint
from fieldmark.media.image import Photo
from fieldmark.results import Record, Subject
from fieldmark.utils.boxes import get_box_size
from fieldmark.visualization.reports import encode_data_url, render_template

PCK_COLUMNS = [f"PCK@{radius}" for radius in PCK_RADII]
IMAGE_SIZE_PX = 400
EXAMPLE_COUNT = 6  # per group of images
MAX_EXAMPLE_CANDIDATES = 100  # the photos that examples are selected from
# The colors of figures 3 and 5 in Shih et al. 2015.
BODY_COLOR, REGION_COLORS = "#ff3030", ("#22dd44", "#3388ff")
INLIER_COLOR, OUTLIER_COLOR, MEDOID_COLOR, SHIFT_COLOR = "#ffd43b", "#22dd44", "#ff3030", "#3388ff"
# Mean question counts from the weak classifier, in section 5.3 of Wah et al. 2015.
PUBLISHED_QUESTIONS = {DEFAULT_SYSTEM: 9.85, REGIONS_ONLY_SYSTEM: 9.99, SUBJECT_ONLY_SYSTEM: 11.53}

CaptionedImage = tuple[str, str]  # a data URL and its caption


class ExperimentResults(Record):
    """The results of all steps of a reproduction."""

    localization: LocalizationResults
    classification: list[ResultRow]
    costs: list[CostRow]
    simulation: Simulation | None  # None for a collection of one class


@dataclass(frozen=True)
class LogPlot:
    """The input of the `log_plot` macro. Coordinates range from 0 to 100, with y pointing down."""

    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: dict[str, list[tuple[float, ...]]]  # x, y and the bounds of y


def render_page(
    results: ExperimentResults, test: SamplePredictions, validation_count: int, fast_guide: Guide
) -> str:
    """Return the page's HTML."""
    localization, costs, simulation = results.localization, results.costs, results.simulation
    methods, regions = localization.without_box, list(test.skeleton.regions)
    by_keypoint = [
        ResultRow(name=name, measured={row.name: row.measured[column] for row in methods})
        for name in test.skeleton.keypoint_names
        if (column := f"PCK {name}") in methods[0].measured
    ]
    by_proposal_count = {
        name: [(count, estimates[name]) for count, estimates in localization.by_proposals.items()]
        for name in [*regions, "body"]
        if name in methods[0].measured
    }
    cost_table = format_table(costs, ["Top-1", *PCK_COLUMNS, *regions, "body"])
    times = ["ms", *(f"{row.milliseconds:.0f}" for row in costs)]
    successes, failures = draw_box_examples(test, test.config.without_box)
    return render_template(
        "reproduction.html",
        test_count=len(test.photos),
        validation_count=validation_count,
        localization=localization,
        config=test.config,
        keypoints=format_table(methods, [*PCK_COLUMNS, "FVR", "FIR"]),
        by_keypoint=format_table(by_keypoint, [row.name for row in methods]),
        without_box=format_table(methods, [*regions, "body"], "No box"),
        with_box=format_table(localization.with_box, regions, "Box given"),
        by_proposal_count=_layout_log_plot(by_proposal_count),
        recall=format_table(localization.recall, regions),
        successes=successes,
        failures=failures,
        consensus_examples=draw_consensus_examples(test, test.config.without_box),
        classification=format_table(results.classification, LOCALIZATION_CONDITIONS),
        costs=[[*row, cell] for row, cell in zip(cost_table, times, strict=True)],
        cost_plots={column: _plot_costs(costs, column) for column in ("Top-1", PCK_COLUMNS[1])},
        simulation_context=simulation and build_template_context(fast_guide, simulation),
        question_counts=simulation and _format_question_counts(simulation),
    )


def format_table(
    rows: Sequence[ResultRow], columns: Sequence[str], title: str = ""
) -> list[list[str]]:
    """Format `rows` under a header row. A "paper" column follows each that has published values."""
    table = [[title], *([row.name] for row in rows)]
    for column in columns:
        if not any(column in row.measured for row in rows):
            continue
        cells: list[list[object]] = [[column, *(row.measured.get(column, "") for row in rows)]]
        if any(column in row.published for row in rows):
            cells.append(["paper", *(row.published.get(column, "") for row in rows)])
        for line, *values in zip(table, *cells, strict=True):
            line.extend(map(str, values))
    return table


def draw_box_examples(
    test: SamplePredictions, thresholds: ConsensusThresholds
) -> tuple[list[CaptionedImage], list[CaptionedImage]]:
    """Draw figure 3: the first photos with no wrong box, and those with the most wrong boxes."""
    regions, scored = test.skeleton.regions, []
    for photo in test.photos[:MAX_EXAMPLE_CANDIDATES]:
        pair = photo.build_pair(test.guide, *photo.localize_without_box(thresholds))
        accuracy = compute_box_accuracy([pair], regions)
        scored.append((photo, pair[1], [name for name in accuracy if accuracy[name] == 0]))
    successes: list[CaptionedImage] = []
    failures: list[CaptionedImage] = []
    for photo, subject, errors in sorted(scored, key=lambda item: -len(item[2])):
        if len(examples := failures if errors else successes) < EXAMPLE_COUNT:
            caption = f"Wrong: {', '.join(errors)}" if errors else photo.entry.label
            examples.append((_draw_boxes(photo, subject, regions), caption))
    return successes, failures


def draw_consensus_examples(
    test: SamplePredictions, thresholds: ConsensusThresholds
) -> list[CaptionedImage]:
    """Draw figure 5: some random keypoints, and then those that medoid-shift moves furthest."""
    candidates = []
    for photo_index, photo in enumerate(test.photos[:MAX_EXAMPLE_CANDIDATES]):
        if not (visible_indices := np.flatnonzero(photo.annotation.visible)).size:
            continue
        index = int(np.random.default_rng(photo_index).choice(visible_indices))
        medoid = aggregate_keypoint(photo.without_box, index, thresholds, "medoid").center
        shifted = aggregate_keypoint(photo.without_box, index, thresholds, "medoid-shift").center
        shift = np.linalg.norm(medoid - shifted) / get_box_size(photo.annotation.box).max()
        candidates.append((shift, photo, index))
    count = EXAMPLE_COUNT // 2
    largest_shifts = sorted(candidates[count:], key=lambda candidate: -candidate[0])[:count]
    return [
        (_draw_consensus(photo, index, thresholds), test.skeleton.keypoint_names[index])
        for _, photo, index in candidates[:count] + largest_shifts
    ]


def _open_canvas(photo: PhotoPredictions) -> tuple[Image.Image, ImageDraw.ImageDraw, float]:
    image = Photo(photo.entry.path).resize(IMAGE_SIZE_PX)
    return image, ImageDraw.Draw(image), IMAGE_SIZE_PX / max(photo.size)


def _draw_boxes(photo: PhotoPredictions, subject: Subject, regions: dict[str, list[int]]) -> str:
    image, draw, scale = _open_canvas(photo)
    true_boxes = compute_true_region_boxes(photo.annotation, regions).values()
    for true_box in [photo.annotation.box, *true_boxes]:
        draw.rectangle((true_box * scale).tolist(), outline="black", width=2)
    boxes = [subject.box, *map(subject.regions.get, regions)]
    for box, color in zip(boxes, [BODY_COLOR, *REGION_COLORS], strict=False):
        if box:
            draw.rectangle([edge * scale for edge in box], outline=color, width=2)
    return encode_data_url(image)


def _draw_consensus(photo: PhotoPredictions, index: int, thresholds: ConsensusThresholds) -> str:
    image, draw, scale = _open_canvas(photo)
    shifted = aggregate_keypoint(photo.without_box, index, thresholds, "medoid-shift")
    for mask, color in ((~shifted.is_inlier, OUTLIER_COLOR), (shifted.is_inlier, INLIER_COLOR)):
        for xy in shifted.points[mask]:
            draw.circle((xy * scale).tolist(), 2, color)
    medoid = aggregate_keypoint(photo.without_box, index, thresholds, "medoid").center
    draw.regular_polygon((*(medoid * scale).tolist(), 7), 3, outline=MEDOID_COLOR, width=2)
    draw.circle((shifted.center * scale).tolist(), 10, outline=SHIFT_COLOR, width=2)
    return encode_data_url(image)


def _plot_costs(costs: Sequence[CostRow], column: str) -> LogPlot:
    series = defaultdict(list)
    for row in costs:
        series[row.preset].append((row.milliseconds, row.measured[column]))
    return _layout_log_plot(series)


def _layout_log_plot(series: Mapping[str, Sequence[tuple[float, Estimate]]]) -> LogPlot:
    """Lay out percentages and their intervals against a logarithmic x axis."""
    all_points = [point for points in series.values() for point in points]
    min_exponent = math.floor(math.log10(min(x for x, _ in all_points)))
    max_exponent = max(math.ceil(math.log10(max(x for x, _ in all_points))), min_exponent + 1)
    y_min = min(math.floor(5 * min(y.low for _, y in all_points)) / 5, 0.8)

    def scale_x(x: float) -> float:
        return 100 * (math.log10(x) - min_exponent) / (max_exponent - min_exponent)

    def scale_y(fraction: float) -> float:
        return 100 * (1 - fraction) / (1 - y_min)

    x_ticks = [10**exponent for exponent in range(min_exponent, max_exponent + 1)]
    return LogPlot(
        [(scale_x(x), f"{x:g}") for x in x_ticks],
        [(25 * step, f"{100 - 25 * step * (1 - y_min):g}") for step in range(5)],
        {
            name: [(scale_x(x), *map(scale_y, (y.fraction, y.low, y.high))) for x, y in points]
            for name, points in series.items()
        },
    )


def _format_question_counts(simulation: Simulation) -> list[list[str]]:
    table = [["Mean questions from the weak classifier", "ours", "paper"]]
    for row in simulation.rows:
        if (row.start, row.group) == ("weak", "comparison") and row.system in PUBLISHED_QUESTIONS:
            published = PUBLISHED_QUESTIONS[row.system]
            table.append([row.title, f"{row.mean_questions:.2f}", str(published)])
    return table

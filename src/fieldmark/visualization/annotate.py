"""Draws a result on its photo: boxes, keypoints, labels, and a panel for each explanation."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched, cycle

import numpy as np
from PIL import Image, ImageDraw

from fieldmark.guide.guide import Guide
from fieldmark.inference.explanations import EXAMPLES_PER_CLASS
from fieldmark.media.image import Photo, PhotoSource
from fieldmark.results import (
    NO_SUBJECT,
    Evidence,
    Explanation,
    Result,
    Subject,
    format_prediction,
    get_warnings,
    number_subjects,
)
from fieldmark.storage.gallery import Gallery
from fieldmark.utils.boxes import make_square_box
from fieldmark.visualization.canvas import (
    FIRST_CLASS_COLOR,
    GAP_PX,
    MARGIN_PX,
    MUTED_COLOR,
    REGION_COLORS,
    SECOND_CLASS_COLOR,
    TEXT_COLOR,
    Canvas,
    LabelPlacer,
    Point,
    get_label_height,
)

MIN_LONG_SIDE_PX, MAX_LONG_SIDE_PX = 1000, 1600  # legible, yet quick to browse
SUBJECT_COLOR = "#ffffff"
MAX_SUBJECTS_NOTICE = "Subject limit reached: further subjects are left out"
# With more subjects, labels would hide the photo, so a legend lists the predictions. Only this
# many get an explanation panel, which also keeps the image within JPEG's 65,500 pixels.
MAX_DETAILED_SUBJECTS = 12
LEGEND_COLUMN_PX, LEGEND_ROW_PX, NOTICE_HEIGHT_PX = 480, 20, 40

# The layout of an explanation panel.
ILLUSTRATED_PART_COUNT = 4  # the other parts get only a bar
TILE_PX, MAX_BAR_PX = 104, 110
TITLE_HEIGHT_PX, HEADER_HEIGHT_PX, BAR_ROW_PX, TILE_ROW_PX = 34, 50, 19, TILE_PX + 10
COLUMN_WIDTH_PX = EXAMPLES_PER_CLASS * (TILE_PX + GAP_PX)
PANEL_WIDTH_PX = 2 * (MARGIN_PX + COLUMN_WIDTH_PX) + TILE_PX + 6 * GAP_PX


def draw(guide: Guide, photo: PhotoSource, result: Result) -> Image.Image:
    """Return the photo with `result` drawn on it. One explanation goes beside it, several below."""
    source = Photo(photo)
    long_side_px = min(max(*source.size, MIN_LONG_SIDE_PX), MAX_LONG_SIDE_PX)
    image = draw_subjects(source, result.subjects, long_side_px)
    panels = [
        draw_explanation(source, subject, subject.explanation, guide.album, number)
        for number, subject in number_subjects(result.subjects)[:MAX_DETAILED_SUBJECTS]
        if subject.explanation
    ]
    rows: list[Sequence[Image.Image]] = []
    if result.max_subjects_reached:
        rows.append([_draw_notice(MAX_SUBJECTS_NOTICE, image.width, guide.album)])
    rows.append([image, *panels] if len(panels) < 2 else [image])
    if len(result.subjects) > MAX_DETAILED_SUBJECTS:
        rows.append([_draw_legend(result.subjects, image.width, guide.album)])
    if len(panels) >= 2:
        rows += batched(panels, max(2, round(image.width / PANEL_WIDTH_PX)), strict=False)
    return _concatenate_images(rows)


def draw_subjects(photo: Photo, subjects: Sequence[Subject], long_side_px: int) -> Image.Image:
    """Return the resized photo with boxes, visible keypoints and labels.

    If a subject has an explanation, only its decisive regions are labeled and drawn at full width.
    Beyond `MAX_DETAILED_SUBJECTS` subjects, lines are thinner and the only labels are numbers.
    """
    image = photo.resize(long_side_px)
    context = ImageDraw.Draw(image)
    scale, line_px = long_side_px / max(photo.size), max(1, round(long_side_px / 400))
    if len(subjects) > MAX_DETAILED_SUBJECTS:
        line_px = 1
    # A region has the same color in every subject.
    names = dict.fromkeys(name for subject in subjects for name in subject.regions)
    colors = dict(zip(names, cycle(REGION_COLORS)))
    for subject in subjects:
        for name, box in subject.regions.items():
            width = line_px if name in _get_decisive_regions(subject) else 1
            context.rectangle([edge * scale for edge in box], outline=colors[name], width=width)
        for keypoint in subject.keypoints.values():
            if keypoint.visible:
                xy = keypoint.x * scale, keypoint.y * scale
                context.circle(xy, 2 * line_px, SUBJECT_COLOR, TEXT_COLOR)
        edges = [edge * scale for edge in subject.box]
        context.rectangle(edges, outline=SUBJECT_COLOR, width=line_px)
    _draw_labels(context, subjects, scale, max(11, long_side_px // 72), colors)
    return image


def draw_explanation(
    photo: Photo, subject: Subject, explanation: Explanation, gallery: Gallery, number: int | None
) -> Image.Image:
    """Return a panel with the subject's parts between examples of the top two classes.

    `number` is the subject's, in a photo that has several.
    """
    illustrated = _get_illustrated_parts(explanation)
    title = _format_title(subject, number)
    top = MARGIN_PX + TITLE_HEIGHT_PX if title else MARGIN_PX
    rows_height = len(illustrated) * TILE_ROW_PX + len(explanation.parts) * BAR_ROW_PX
    canvas = Canvas((PANEL_WIDTH_PX, top + HEADER_HEIGHT_PX + rows_height + MARGIN_PX), gallery)
    left_x, center_x = MARGIN_PX, (PANEL_WIDTH_PX - TILE_PX) // 2
    right_x = PANEL_WIDTH_PX - MARGIN_PX - COLUMN_WIDTH_PX + GAP_PX
    half_width = PANEL_WIDTH_PX / 2 - MARGIN_PX - GAP_PX
    canvas.draw_text(left_x, MARGIN_PX, title, 21, PANEL_WIDTH_PX)
    canvas.draw_text(left_x, top, explanation.first, 16, half_width, FIRST_CLASS_COLOR)
    canvas.draw_text(right_x, top, explanation.second, 16, COLUMN_WIDTH_PX, SECOND_CLASS_COLOR)
    subject_header = f"subject {number}" if number else "this photo"
    has_examples = any(evidence.like_first or evidence.like_second for evidence in illustrated)
    example_header = "most alike" if has_examples else ""
    for x, text in (left_x, example_header), (center_x, subject_header), (right_x, example_header):
        canvas.draw_text(x, top + 24, text, 12, TILE_PX, MUTED_COLOR)

    y, max_contribution = top + HEADER_HEIGHT_PX, max(abs(explanation.parts[0].share), 1e-9)
    for evidence in sorted(explanation.parts, key=lambda evidence: evidence not in illustrated):
        contribution = evidence.share
        color = FIRST_CLASS_COLOR if contribution >= 0 else SECOND_CLASS_COLOR
        bar_length = -MAX_BAR_PX * contribution / max_contribution
        canvas.draw_text(left_x, y, evidence.part, 13, half_width - MAX_BAR_PX)
        canvas.draw_bar(PANEL_WIDTH_PX / 2, y + 3, bar_length, color)
        canvas.draw_text(PANEL_WIDTH_PX - MARGIN_PX - 44, y, f"{contribution:+.2f}", 13, 60, color)
        y += BAR_ROW_PX
        if evidence in illustrated:
            box = np.array(subject.regions.get(evidence.part, subject.box), float)
            crop = photo.crop(make_square_box(box, photo.size), (TILE_PX, TILE_PX))
            canvas.draw_tiles(left_x, y, evidence.like_first, TILE_PX)
            canvas.image.paste(crop, (center_x, y))
            canvas.draw_tiles(right_x, y, evidence.like_second, TILE_PX)
            y += TILE_ROW_PX
    return canvas.image


def _draw_notice(text: str, width_px: int, gallery: Gallery) -> Image.Image:
    canvas = Canvas((max(width_px, PANEL_WIDTH_PX), NOTICE_HEIGHT_PX), gallery)
    canvas.draw_text(MARGIN_PX, 8, text, 18, canvas.image.width - MARGIN_PX, SECOND_CLASS_COLOR)
    return canvas.image


def _draw_legend(subjects: Sequence[Subject], width_px: int, gallery: Gallery) -> Image.Image:
    """Return the numbered predictions, in columns that fill `width_px`."""
    column_count = max(2, width_px // LEGEND_COLUMN_PX)
    row_count = math.ceil(len(subjects) / column_count)
    size = MARGIN_PX + column_count * LEGEND_COLUMN_PX, 2 * MARGIN_PX + row_count * LEGEND_ROW_PX
    canvas = Canvas(size, gallery)
    for index, subject in enumerate(subjects):
        column, row = divmod(index, row_count)
        x, y = MARGIN_PX + column * LEGEND_COLUMN_PX, MARGIN_PX + row * LEGEND_ROW_PX
        text = format_prediction(subject, index + 1)
        canvas.draw_text(x, y, text, 14, LEGEND_COLUMN_PX - MARGIN_PX)
    return canvas.image


def _get_illustrated_parts(explanation: Explanation) -> list[Evidence]:
    """Return the largest contributions, except the scene's, which is too wide to compare."""
    parts = [evidence for evidence in explanation.parts if evidence.part != "scene"]
    return parts[:ILLUSTRATED_PART_COUNT]


def _get_decisive_regions(subject: Subject) -> list[str]:
    if not subject.explanation:
        return list(subject.regions)
    parts = _get_illustrated_parts(subject.explanation)
    return [evidence.part for evidence in parts if evidence.part in subject.regions]


def _format_title(subject: Subject, number: int | None) -> str:
    warnings = ", ".join(get_warnings(subject)) + ("" if subject.known else "; the nearest two")
    return (f"subject {number}: {warnings}".rstrip(": ") if number else warnings).capitalize()


def _draw_labels(
    context: ImageDraw.ImageDraw,
    subjects: Sequence[Subject],
    scale: float,
    font_size: int,
    colors: dict[str, str],
) -> None:
    """Place labels in order of priority: subject numbers, predictions, region names."""
    is_crowded = len(subjects) > MAX_DETAILED_SUBJECTS
    placer, large_size = LabelPlacer(context), round((0.7 if is_crowded else 1.5) * font_size)
    step, row_count = get_label_height(large_size) + 2, context.im.size[1] // large_size
    numbered_subjects = number_subjects(subjects)
    if not subjects:
        placer.place_label([(0, 0)], NO_SUBJECT.capitalize(), large_size, SUBJECT_COLOR)
    # A prediction may be displaced from its box, so the box shows the number too.
    for number, subject in numbered_subjects:
        if number:
            left, top = (edge * scale for edge in subject.box[:2])
            anchors = _iterate_anchors(left, top, step, row_count)
            placer.place_label(anchors, str(number), large_size, SUBJECT_COLOR)
    if is_crowded:
        return
    for number, subject in numbered_subjects:
        left, _, _, bottom = (edge * scale for edge in subject.box)
        anchors = _iterate_anchors(left, bottom + step - 2, step, row_count)
        placer.place_label(anchors, format_prediction(subject, number), large_size, SUBJECT_COLOR)
    offsets = 0, get_label_height(font_size)
    for subject in subjects:
        for name in _get_decisive_regions(subject):
            left, top, _, bottom = (edge * scale for edge in subject.regions[name])
            anchors = ((left, y + offset) for y in (top, bottom) for offset in offsets)
            placer.place_label(anchors, name, font_size, colors[name])


def _iterate_anchors(x: float, y: float, step: int, row_count: int) -> Iterator[Point]:
    """Yield (x, y), then points below and above it at increasing distances."""
    return ((x, y + sign * row * step) for row in range(row_count + 1) for sign in (1, -1))


def _concatenate_images(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    heights = [max(image.height for image in row) for row in rows]
    width = max(sum(image.width for image in row) for row in rows)
    montage, top = Image.new("RGB", (width, sum(heights)), "white"), 0
    for row, height in zip(rows, heights, strict=True):
        left = 0
        for image in row:
            montage.paste(image, (left, top))
            left += image.width
        top += height
    return montage

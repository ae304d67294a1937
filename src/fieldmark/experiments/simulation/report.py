"""The HTML report of a simulation, with plots and examples like the paper's figures 6 and 7."""

from pathlib import Path

from PIL import Image

from fieldmark.experiments.simulation.interviews import (
    LEGEND,
    MAX_SIMULATED_QUESTIONS,
    START_TITLES,
    ExampleInterview,
    ExampleStep,
    Simulation,
)
from fieldmark.guide.guide import Guide
from fieldmark.media.image import Photo
from fieldmark.storage.gallery import list_picture_sources
from fieldmark.utils.files import AnyPath
from fieldmark.utils.output import write_text
from fieldmark.visualization.canvas import GAP_PX, Canvas, draw_label
from fieldmark.visualization.reports import encode_data_url, render_template

TILE_SIZE_PX = 100
PICK_COLOR = "#ffd43b"


def write_simulation(
    guide: Guide, simulation: Simulation, path: AnyPath, *, overwrite: bool = False
) -> None:
    """Write the tables, plots and example interviews of `simulation` as one HTML file."""
    context = build_template_context(guide, simulation)
    page = render_template("simulation.html", title=guide.directory.name, context=context)
    photo_paths = [Path(example.path) for example in simulation.examples]
    write_text(page, path, overwrite, [*photo_paths, *list_picture_sources(guide.directory)])


def build_template_context(guide: Guide, simulation: Simulation) -> dict[str, object]:
    """Return the arguments of the `render_interviews` template macro."""
    return {
        "simulation": simulation,
        "sections": [_build_section(guide, simulation, example) for example in simulation.examples],
        "legend": LEGEND,
        "max_questions": MAX_SIMULATED_QUESTIONS,
    }


def _build_section(
    guide: Guide, simulation: Simulation, example: ExampleInterview
) -> dict[str, object]:
    rows = [row for row in simulation.rows if row.start == example.start]
    return {
        "title": START_TITLES[example.start],
        "table": simulation.format_tables()[START_TITLES[example.start]],
        "solved_by_group": [
            [(row.title, row.solved) for row in rows if row.group == group]
            for group in dict.fromkeys(row.group for row in rows)
        ],
        "headline": rows[0],
        "label": example.label,
        "photo_url": encode_data_url(Photo(example.path).resize(3 * TILE_SIZE_PX)),
        "steps": [(step, encode_data_url(_draw_grid(guide, step))) for step in example.turns],
    }


def _draw_grid(guide: Guide, step: ExampleStep) -> Image.Image:
    """Draw the question's tiles, with the picks outlined and numbered."""
    stride = TILE_SIZE_PX + GAP_PX
    canvas = Canvas((3 * stride - GAP_PX, 3 * stride - GAP_PX), guide.album)
    for index, tile in enumerate(step.question.tiles):
        left, top = index % 3 * stride, index // 3 * stride
        canvas.draw_tiles(left, top, [tile], TILE_SIZE_PX)
        if index in step.picked:
            right, bottom = left + TILE_SIZE_PX - 1, top + TILE_SIZE_PX - 1
            canvas.draw.rectangle((left, top, right, bottom), None, PICK_COLOR, 4)
            rank = step.picked.index(index) + 1
            draw_label(canvas.draw, (left, bottom), str(rank), 18, PICK_COLOR)
    return canvas.image

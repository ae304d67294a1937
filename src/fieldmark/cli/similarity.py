"""The commands that collect, learn from and export similarity judgments."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fieldmark
from fieldmark.cli import common
from fieldmark.cli.common import print_json, print_rows
from fieldmark.utils.progress import log


def survey(
    guide: common.GuidePath,
    count: Annotated[int, Argument(min=0, help="The number of grids.")],
    region: Annotated[
        list[str] | None, Option(metavar="NAME", help="Ask about it alone. May be repeated.")
    ] = None,
    study: Annotated[
        bool, Option("--study", help="Fixed grids, each both by region and whole.")
    ] = False,
    seed: common.Seed = 0,
) -> None:
    """Print questions for collecting judgments, as JSON lines."""
    from fieldmark.export.writers import write_jsonl

    opened_guide = fieldmark.Guide.open(guide)
    questions = opened_guide.survey(count, seed=seed, regions=region or None, study=study)
    write_jsonl(questions, sys.stdout)


def learn(
    guide: common.GuidePath,
    judgments: Annotated[
        Path | None, Argument(metavar="[JUDGMENTS.jsonl]", help="To import first.")
    ] = None,
    photos: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="The directory of the judged photos.")
    ] = None,
    device: common.Device = "auto",
    as_json: common.AsJson = False,
    report: common.ReportPath = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Learn similarity from people's judgments."""
    opened_guide = fieldmark.Guide.open(guide, device=device)
    common.check_report_path(report, overwrite)
    lesson = opened_guide.learn(judgments, photos=photos)
    if lesson.unused:
        log.warning("%d judgments are of regions or photos that the guide lacks.", lesson.unused)
    if as_json:
        print_json(lesson)
    else:
        print_rows(lesson.to_table())
        print()
        print_rows(opened_guide.judgments.study().to_table())
    if report:
        fieldmark.write_lesson(opened_guide, lesson, report, overwrite=overwrite)


def judgments(
    guide: common.GuidePath,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE.jsonl", help="Write them here.")
    ] = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Export a guide's judgments as JSON lines."""
    from fieldmark.export.writers import write_jsonl

    store = fieldmark.Guide.open(guide).judgments
    if output:
        fieldmark.write_judgments(store, output, overwrite=overwrite)
    else:
        write_jsonl(store, sys.stdout)

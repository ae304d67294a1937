"""The commands that evaluate a guide or reproduce the papers' experiments."""

from pathlib import Path
from typing import Annotated

from typer import Option

import fieldmark
from fieldmark.cli import common
from fieldmark.cli.common import EXIT_PARTIAL_FAILURE, print_json, print_rows
from fieldmark.config import DEFAULT_MAX_SUBJECTS
from fieldmark.utils.progress import escape_control_characters

MAX_CLASSES_PRINTED = 10


def evaluate(
    guide: common.GuidePath,
    collection: common.CollectionPath,
    given_box: Annotated[
        bool, Option("--given-box", help="Use each subject's ground-truth box.")
    ] = False,
    views: common.Views = None,
    consensus: common.ConsensusName = None,
    names_only: Annotated[
        bool, Option("--names-only", help="Evaluate classification without parts.")
    ] = False,
    max_subjects: common.MaxSubjects = DEFAULT_MAX_SUBJECTS,
    label_column: common.LabelColumn = None,
    skip_missing: common.SkipMissing = False,
    device: common.Device = "auto",
    as_json: common.AsJson = False,
    report: common.ReportPath = None,
    overwrite: common.Overwrite = False,
) -> int:
    """Score a guide on the test photos of a collection."""
    opened_guide = fieldmark.Guide.open(guide, device=device)
    common.check_report_path(report, overwrite)
    evaluation = fieldmark.evaluate(
        opened_guide,
        collection,
        given_box=given_box,
        views=views,
        consensus=consensus,
        names_only=names_only,
        max_subjects=max_subjects,
        label_column=label_column,
        skip_missing=skip_missing,
    )
    if as_json:
        print_json(evaluation.figures)
    else:
        print_rows(evaluation.figures.format_rows())
        if classification := evaluation.figures.names:
            title, rows = classification.format_class_table(MAX_CLASSES_PRINTED)
            print(f"\n{title}")
            print_rows(rows)
    if report:
        fieldmark.write_report(evaluation, report, overwrite=overwrite)
    return EXIT_PARTIAL_FAILURE if evaluation.figures.unreadable else 0


def simulate(
    guide: common.GuidePath,
    collection: common.CollectionPath,
    start: Annotated[
        list[str] | None,
        Option(help="Only this one of photo, no-photo, weak and fair. May be repeated."),
    ] = None,
    photos: Annotated[
        int | None, Option(min=1, metavar="N", help="A sample of the test photos.")
    ] = None,
    compare: Annotated[
        int, Option(min=0, metavar="N", help="Photos for each baseline strategy.")
    ] = 100,
    teach: Annotated[
        int, Option(metavar="N", help="First learn from N simulated judgments, unsaved.")
    ] = 0,
    picks: Annotated[int, Option(min=1, max=9, help="Tiles that the user picks.")] = 3,
    noise: Annotated[float, Option(help="2 makes the user twice as noisy.")] = 1.0,
    seed: common.Seed = 0,
    label_column: common.LabelColumn = None,
    skip_missing: common.SkipMissing = False,
    device: common.Device = "auto",
    as_json: common.AsJson = False,
    report: common.ReportPath = None,
    overwrite: common.Overwrite = False,
) -> int:
    """Score a guide's interviews with a simulated user."""
    from fieldmark.experiments.simulation.interviews import LEGEND

    opened_guide = fieldmark.Guide.open(guide, device=device)
    common.check_report_path(report, overwrite)
    simulation = fieldmark.simulate(
        opened_guide,
        collection,
        starts=start or None,
        photos=photos,
        compare=compare,
        teach=teach,
        picks=picks,
        noise=noise,
        seed=seed,
        label_column=label_column,
        skip_missing=skip_missing,
    )
    if as_json:
        print_json(simulation)
    else:
        print(simulation.format_summary(), LEGEND, sep="\n")
        for title, table in simulation.format_tables().items():
            print(f"\n{title}")
            print_rows(table)
    if report:
        fieldmark.write_simulation(opened_guide, simulation, report, overwrite=overwrite)
    return EXIT_PARTIAL_FAILURE if simulation.unreadable else 0


def reproduce(
    collection: common.CollectionPath,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIRECTORY", help="For results and the report.")
    ] = Path("reproduction"),
    photos: Annotated[int, Option(min=1, metavar="N", help="Test photos to sample.")] = 300,
    held_out: Annotated[
        int, Option(min=1, metavar="N", help="Training photos on which to tune thresholds.")
    ] = 100,
    teach: Annotated[
        int, Option(min=0, metavar="N", help="Simulated judgments to learn from.")
    ] = 60_000,
    seed: common.Seed = 0,
    label_column: common.LabelColumn = None,
    skip_missing: common.SkipMissing = False,
) -> None:
    """Run the experiments of both papers. An interrupted run resumes."""
    report_path = fieldmark.reproduce(
        collection,
        output,
        photos=photos,
        held_out=held_out,
        teach=teach,
        seed=seed,
        label_column=label_column,
        skip_missing=skip_missing,
    )
    print(escape_control_characters(str(report_path)))

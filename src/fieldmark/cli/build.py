"""The commands that create or describe a guide."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import fieldmark
from fieldmark.cli import common
from fieldmark.cli.common import EXIT_PARTIAL_FAILURE, print_json, print_rows
from fieldmark.config import PRESETS
from fieldmark.utils.progress import escape_control_characters, log


def build(
    collection: common.CollectionPath,
    output: common.GuideOutput,
    preset: Annotated[str, Option(help=f"One of: {', '.join(PRESETS)}.")] = "fast",
    no_keypoints: Annotated[
        bool, Option("--no-keypoints", help="Ignore the collection's keypoints and boxes.")
    ] = False,
    regions: Annotated[
        Path | None, Option(metavar="FILE", help="Groups the keypoints into named regions.")
    ] = None,
    negatives: Annotated[
        Path | None,
        Option(
            metavar="DIRECTORY", help="Photos that show no subject, to learn the background from."
        ),
    ] = None,
    parts_from: Annotated[
        str | None,
        Option(metavar="GUIDE", help="Reuse its keypoint and region models, as of `birds`."),
    ] = None,
    backbone: Annotated[
        str | None,
        Option(metavar="SIZE", help="The DINOv2 used for classification: small, base or large."),
    ] = None,
    device: common.Device = "auto",
    ray: common.Ray = None,
    overwrite: common.Overwrite = False,
    label_column: common.LabelColumn = None,
    skip_missing: common.SkipMissing = False,
    restore_removed: Annotated[
        bool, Option("--restore-removed", help="Include photos removed from the replaced guide.")
    ] = False,
) -> int:
    """Build a guide from labelled photos."""
    guide = fieldmark.build(
        collection,
        output,
        preset=preset,
        keypoints=not no_keypoints,
        regions=regions,
        negatives=negatives,
        parts_from=parts_from,
        backbone=backbone,
        device=device,
        ray=ray,
        overwrite=overwrite,
        label_column=label_column,
        skip_missing=skip_missing,
        restore_removed=restore_removed,
    )
    info = guide.info
    log.info("Built %s from %s.", output, info.format_size())
    return EXIT_PARTIAL_FAILURE if info.unreadable else 0


def pack(
    guide: common.GuidePath,
    output: common.GuideOutput,
    credit: Annotated[
        str | None, Option(metavar="TEXT", help="The source and licence of the training photos.")
    ] = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Make a small copy of a guide, without its photos and judgments."""
    fieldmark.pack(fieldmark.Guide.open(guide), output, credit=credit, overwrite=overwrite)


def info(guide: common.GuidePath, as_json: common.AsJson = False) -> None:
    """Validate a guide, and list its contents."""
    opened_guide = fieldmark.Guide.open(guide)
    opened_guide.album.check()
    summary = opened_guide.info
    if as_json:
        print_json(summary)
        return
    backbones = filter(None, [summary.backbone, summary.second_backbone])
    values = {
        "Format": str(summary.format),
        "Preset": summary.preset,
        "Backbone": " and ".join(backbones),
        "Photos": f"{summary.photos}{'' if summary.has_photos else ', of which it holds none'}",
        "Subjects": str(summary.subjects),
        "Classes": str(len(summary.classes)),
        "Keypoints": ", ".join(summary.keypoints) or "none",
        "Regions": ", ".join(summary.regions) or "none",
        "Close-ups": ", ".join(summary.close_ups) or "none",
    }
    print_rows(list(values.items()))
    notes = filter(None, [summary.credit, *summary.format_accuracy_summary()])
    print("", *map(escape_control_characters, notes), "", sep="\n")
    class_rows = [(label, str(count)) for label, count in summary.classes.items()]
    print_rows([("Class", summary.unit.capitalize()), *class_rows])


def demo(
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIRECTORY", help="Numbered if it exists.")
    ] = Path("fieldmark-demo"),
) -> None:
    """Draw a small collection, build a guide from it and identify new images."""
    from fieldmark.experiments.demo import run_demo
    from fieldmark.export.tables import write_table

    directory, results = run_demo(output)
    write_table(results, sys.stdout, max(len(result.photo or "") for result in results))
    log.info("The annotated images are in %s.", directory / "annotated")

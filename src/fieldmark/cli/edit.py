"""The commands that audit or edit a guide's classes, photos and regions."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

import fieldmark
from fieldmark.cli import common
from fieldmark.cli.common import EXIT_PARTIAL_FAILURE, print_json, print_rows
from fieldmark.utils.progress import log


def add(
    guide: common.GuidePath,
    collection: common.CollectionPath,
    label: Annotated[
        str | None, Option(help="The class of a photo, or of a flat directory of photos.")
    ] = None,
    device: common.Device = "auto",
    ray: common.Ray = None,
    label_column: common.LabelColumn = None,
    skip_missing: common.SkipMissing = False,
    former_names: Annotated[
        str | None,
        Option(
            metavar="join|new",
            help="For a label that a class had before: join that class, or create a new one.",
        ),
    ] = None,
    restore_removed: Annotated[
        bool, Option("--restore-removed", help="Include photos removed from the guide.")
    ] = False,
) -> int:
    """Add photos to a guide, in its own classes or in new ones."""
    updated_guide = fieldmark.Guide.open(guide, device=device, ray=ray).add(
        collection,
        label=label,
        label_column=label_column,
        skip_missing=skip_missing,
        former_names=former_names,
        restore_removed=restore_removed,
    )
    _log_summary(updated_guide)
    return EXIT_PARTIAL_FAILURE if updated_guide.info.unreadable else 0


def remove(
    guide: common.GuidePath,
    labels: Annotated[list[str] | None, Argument(metavar="LABEL...")] = None,
    photo: Annotated[
        list[str] | None, Option(metavar="NAME", help="Remove one photo. May be repeated.")
    ] = None,
) -> None:
    """Remove classes or photos from a guide."""
    if not (labels or photo):
        raise BadParameter("give a label, or --photo.")
    _log_summary(fieldmark.Guide.open(guide).remove(labels or [], photos=photo or []))


def relabel(
    guide: common.GuidePath,
    photos: Annotated[list[str], Argument(metavar="PHOTO...", help="As `audit` names them.")],
    to: Annotated[str, Option(metavar="LABEL", help="Their correct class.")],
    new: Annotated[bool, Option("--new", help="Create that class.")] = False,
) -> None:
    """Move a guide's photos to another class."""
    _log_summary(fieldmark.Guide.open(guide).relabel(photos, to, new=new))


def rename(guide: common.GuidePath, old: str, new: str) -> None:
    """Rename a class."""
    fieldmark.Guide.open(guide).rename(old, new)


def merge(
    guide: common.GuidePath,
    labels: Annotated[list[str], Argument(metavar="LABEL...")],
    into: Annotated[str, Option(metavar="LABEL", help="The target class.")],
    new: Annotated[bool, Option("--new", help="--into is a new name for them.")] = False,
) -> None:
    """Merge classes into one."""
    _log_summary(fieldmark.Guide.open(guide).merge(labels, into, new=new))


def _log_summary(guide: fieldmark.Guide) -> None:
    info = guide.info
    for line in [*info.format_accuracy_summary(), f"It has {info.format_size()}."]:
        log.info("%s", line)


def regions(
    guide: common.GuidePath,
    output: common.ImageOutput = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a region. May be repeated.")
    ] = None,
    drop: Annotated[
        list[str] | None, Option(metavar="NAME", help="Drop a region, and refit. May be repeated.")
    ] = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Draw a sheet of a guide's regions, or rename or drop some."""
    from fieldmark.utils.output import check_image_path

    opened_guide = fieldmark.Guide.open(guide)
    if output:
        check_image_path(output, overwrite)
    if rename or drop:
        new_names = dict(_parse_rename(text, opened_guide.info.regions) for text in rename or [])
        opened_guide = opened_guide.edit_regions(rename=new_names, drop=drop or [])
        print_rows([("Regions", ", ".join(opened_guide.info.regions) or "none")])
        for line in opened_guide.info.format_accuracy_summary() if drop else []:
            log.info("%s", line)
    if output or not (rename or drop):
        sheet = fieldmark.draw_regions(opened_guide)
        print(common.save_sheet(opened_guide, sheet, output, "regions", overwrite))


def _parse_rename(text: str, names: list[str]) -> tuple[str, str]:
    """Split OLD=NEW. Either name may contain "=", so the longest matching region name wins."""
    if "=" not in text:
        raise BadParameter(f"write --rename OLD=NEW, not {text!r}.")
    old = max(
        (name for name in names if text.startswith(f"{name}=")), key=len, default=text.split("=")[0]
    )
    return old, text[len(old) + 1 :]


def audit(
    guide: common.GuidePath,
    top: Annotated[
        int | None,
        Option(min=1, metavar="N", help="List the N least likely labels, flagged or not."),
    ] = None,
    as_json: common.AsJson = False,
    report: common.ReportPath = None,
    overwrite: common.Overwrite = False,
) -> None:
    """List a guide's probably mislabelled photos and near-duplicates.

    Without --json, an HTML report is written too, by default as audit.html.
    """
    from fieldmark.export.tables import format_audit_tables
    from fieldmark.utils.output import iter_numbered_paths

    opened_guide = fieldmark.Guide.open(guide)
    common.check_report_path(report, overwrite)
    findings = opened_guide.audit(top=top)
    if as_json:
        print_json(findings)
    else:
        for title, rows in format_audit_tables(findings).items():
            print(title)
            print_rows(rows if rows[1:] else [])
            print()
        if not report and (findings.mislabelled or findings.duplicates):
            paths = iter_numbered_paths(Path("audit.html"))
            report = next(path for path in paths if not path.exists())
    if report:
        fieldmark.write_audit(opened_guide, findings, report, overwrite=overwrite)
        log.info("The report is %s. To review each finding, use `fieldmark serve`.", report)

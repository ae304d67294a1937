"""The commands that use a guide: identify, compare and serve."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fieldmark
from fieldmark.cli import common
from fieldmark.cli.common import EXIT_PARTIAL_FAILURE, print_json
from fieldmark.config import DEFAULT_MAX_SUBJECTS
from fieldmark.errors import FieldmarkError
from fieldmark.utils.progress import log


def identify(
    guide: common.GuidePath,
    photos: Annotated[list[Path], Argument(metavar="PHOTO_OR_DIRECTORY...", readable=False)],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a .jsonl or .csv file, or COCO's .json.")
    ] = None,
    format: Annotated[
        str | None, Option(metavar="NAME", help="jsonl, csv, coco, or dlc for DeepLabCut's .csv.")
    ] = None,
    ids: Annotated[
        Path | None,
        Option(metavar="ANNOTATIONS.json", help="The COCO file that the results must match."),
    ] = None,
    individuals: Annotated[
        int | None, Option(min=1, metavar="N", help="The subjects that a dlc file has columns for.")
    ] = None,
    top: Annotated[int, Option(min=1, help="Candidates for each subject.")] = 5,
    only: common.Only = None,
    prior: common.Prior = None,
    names_only: Annotated[
        bool, Option("--names-only", help="Faster: no keypoints, regions or explanation.")
    ] = False,
    draw: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="Save each photo with its result and explanation."),
    ] = None,
    sort: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Copy each photo into its class's directory.")
    ] = None,
    xmp: Annotated[
        bool, Option("--xmp", help="Put keywords and regions in a sidecar by each photo.")
    ] = False,
    lightroom: Annotated[
        bool, Option("--lightroom", help="Like --xmp, but as NAME.xmp, also for a raw twin.")
    ] = False,
    explain: Annotated[
        bool, Option("--explain", help="Add each part's contribution to the results.")
    ] = False,
    box: Annotated[
        str | None, Option(metavar="LEFT,TOP,RIGHT,BOTTOM", help="Where the subject is, in pixels.")
    ] = None,
    max_subjects: common.MaxSubjects = DEFAULT_MAX_SUBJECTS,
    views: common.Views = None,
    consensus: common.ConsensusName = None,
    device: common.Device = "auto",
    ray: common.Ray = None,
    as_json: common.AsJson = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace --output. No image or copy is ever replaced.")
    ] = False,
) -> int:
    """Detect and classify the subjects of each photo.

    Without --output, a terminal gets a table and anything else gets JSON lines. With it, an
    interrupted run resumes when its command is repeated.
    """
    from fieldmark.export.tables import write_table
    from fieldmark.export.writers import write_jsonl

    if not output and (format or ids or individuals):
        raise FieldmarkError("--format, --ids and --individuals describe a file. Name it with -o.")
    opened_guide = fieldmark.Guide.open(guide, device=device, ray=ray)
    options = fieldmark.Options(
        top=top,
        explain=explain,
        checklist=opened_guide.checklist(only=only, prior=prior),
        names_only=names_only,
        box=_parse_box(box),
        views=views,
        consensus=consensus,
        max_subjects=max_subjects,
    )
    run = fieldmark.Run(
        opened_guide, photos, options, draw=draw, sort=sort, xmp=xmp, lightroom=lightroom
    )
    stdout = sys.stdout
    with redirect_stdout(sys.stderr):  # Ray prints there when a worker dies
        if output:
            run.write(output, format=format, ids=ids, individuals=individuals, overwrite=overwrite)
        elif stdout.isatty() and not as_json:
            write_table(run.results(), stdout, run.batch.max_path_length)
        else:
            write_jsonl(run.results(), stdout)
    return EXIT_PARTIAL_FAILURE if run.unreadable or run.failed_sidecar_count else 0


def _parse_box(box: str | None) -> list[float] | None:
    """Parse --box. Brackets are allowed, so that a box can be pasted from a result."""
    if box is None:
        return None
    try:
        return [float(edge) for edge in box.strip("[]() ").replace(",", " ").split()]
    except ValueError as error:
        raise FieldmarkError(f"--box {box!r} is not a box. Give one like 60,27,385,331.") from error


def compare(
    guide: common.GuidePath,
    first: Annotated[str, Argument(metavar="A", help="A label, or words that only it has.")],
    second: Annotated[str, Argument(metavar="B")],
    output: common.ImageOutput = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
) -> None:
    """Draw where two classes differ, region by region."""
    opened_guide = fieldmark.Guide.open(guide)
    comparison = opened_guide.compare(first, second)
    sheet = fieldmark.draw_comparison(opened_guide, comparison)
    path = common.save_sheet(opened_guide, sheet, output, "comparison", overwrite)
    if as_json:
        print_json(comparison)
        log.info("The image is %s.", path)
    else:
        print(path)


def serve(
    guide: Annotated[
        Path | None,
        Argument(
            metavar="[GUIDE]",
            help="A directory, or `birds`. Without one, the page offers to build one.",
        ),
    ] = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, metavar="N", help="0 is any free port.")
    ] = None,
    share: Annotated[
        bool, Option("--share", help="Let others on your network identify, ask and teach.")
    ] = False,
    only: common.Only = None,
    prior: common.Prior = None,
    device: common.Device = "auto",
) -> None:
    """Start the web page.

    Open the printed link, which holds a random token. Scripts can set the token with the
    environment variable FIELDMARK_TOKEN, and send it as `Authorization: Bearer TOKEN`.
    """
    fieldmark.serve(guide, port=port, share=share, only=only, prior=prior, device=device)

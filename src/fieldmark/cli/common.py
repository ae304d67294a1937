"""What several commands share: parameters, exit statuses and output.

Commands import their dependencies when they run, which keeps `--help` fast.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import fieldmark
from fieldmark.utils.progress import escape_control_characters

if TYPE_CHECKING:
    from PIL import Image

    from fieldmark.results import Record

EXIT_PARTIAL_FAILURE = 1  # the command finished, but some photos or sidecars failed
EXIT_FAILURE = 2

GuidePath = Annotated[
    Path, Argument(metavar="GUIDE", help="A directory that `build` wrote, or `birds`.")
]
GuideOutput = Annotated[
    Path, Option("--output", "-o", metavar="GUIDE", help="The directory to create.")
]
CollectionPath = Annotated[
    Path,
    Argument(
        metavar="COLLECTION",
        help="One directory per class, a CSV of photos and labels, COCO keypoints, "
        "a DeepLabCut project, a YOLO data.yaml, or the CUB layout.",
    ),
]
LabelColumn = Annotated[
    str | None, Option(metavar="NAME", help="The column of a CSV that holds the labels.")
]
SkipMissing = Annotated[
    bool, Option("--skip-missing", help="Continue without listed photos that do not exist.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
ReportPath = Annotated[Path | None, Option(metavar="FILE.html", help="Also write an HTML report.")]
Views = Annotated[
    int | None,
    Option(
        metavar="N",
        help="The maximum views per subject: 3 or more, or the proposal count under `paper`.",
    ),
]
ConsensusName = Annotated[
    str | None, Option(metavar="METHOD", help="Keypoint aggregation: medoid or medoid-shift.")
]
MaxSubjects = Annotated[int, Option(metavar="N", help="The maximum number of subjects in a photo.")]
Only = Annotated[
    list[str] | None,
    Option(
        metavar="FILE_OR_NAMES",
        help="The classes to expect: a file of them, or names with commas. May be repeated.",
    ),
]
Prior = Annotated[
    Path | None, Option(metavar="FILE", help="Names with weights: how common each class is.")
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu or cuda.")]
Ray = Annotated[
    str | None,
    Option(metavar="[ADDRESS]", help="Encode photos on a Ray cluster, or else a local Ray."),
]
Seed = Annotated[int, Option(min=0, help="The random seed.")]
ImageOutput = Annotated[
    Path | None,
    Option(
        "--output", "-o", help="A .png or .jpg file. Default: a new one in the current directory."
    ),
]


def print_json(record: Record) -> None:
    """Print `record` as indented ASCII JSON."""
    print(record.model_dump_json(indent=1, ensure_ascii=True))


def print_rows(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` as left-aligned columns, with control characters escaped."""
    cells = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def check_report_path(path: Path | None, overwrite: bool) -> None:
    """Raise before a command's work if the requested report cannot be written."""
    from fieldmark.utils.output import check_output_path

    if path:
        check_output_path(path, overwrite)


def save_sheet(
    guide: fieldmark.Guide, sheet: Image.Image, path: Path | None, stem: str, overwrite: bool
) -> Path:
    """Save a contact sheet at `path` or else as `stem`.png, no more readable than `guide`."""
    from fieldmark.storage.gallery import list_picture_sources
    from fieldmark.utils.output import save_image

    sources = list_picture_sources(guide.directory)
    return save_image(sheet, path, Path(f"{stem}.png"), overwrite, sources)

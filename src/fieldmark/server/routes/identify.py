"""Routes that identify photos, accept checklists and export results."""

import io
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, Response
from pydantic import Field

from fieldmark.errors import FieldmarkError
from fieldmark.export.tables import CSV_ENCODING, write_csv
from fieldmark.guide.revision import MAX_LABEL_LENGTH
from fieldmark.media.image import Photo
from fieldmark.results import PixelBox, Record, Result
from fieldmark.server import uploads
from fieldmark.server.checklists import convert_file_to_text
from fieldmark.server.state import CheckedState
from fieldmark.server.uploads import Crop, create_crop, process_upload, translate_photo_errors
from fieldmark.utils.names import resolve_name, validate_name
from fieldmark.visualization.reports import encode_data_url

ChecklistKey = Annotated[
    str | None,
    Query(max_length=100, description="An id from `checklists`, or `none` for no default either."),
]

router = APIRouter(tags=["Identify"])


class Listing(Record):
    """The text of a checklist."""

    text: str = Field(description="One name on each line, or a name and a weight.")


class Listed(Record):
    """A checklist, matched to the guide's classes."""

    id: str = Field(description="Pass it as `checklist` to `identify` and `interviews`.")
    labels: list[str]
    unmatched: list[str] = Field(description="The listed names that match no class.")
    suggestions: dict[str, str] = Field(description="A label for each probable typo among those.")


class Identified(Record):
    """The result of one photo, with the requested images."""

    result: Result
    preview: str | None = Field(description="The upright photo without metadata, as a data URL.")
    crops: list[Crop] = Field(description="If requested: each subject, or else the whole photo.")


class Row(Record):
    """The result of one photo, with its corrections."""

    result: Result
    labels: list[str | None] = Field(
        default=[], description="For each subject, the corrected label, or null."
    )


class Batch(Record):
    """Results to export."""

    rows: list[Row] = Field(max_length=uploads.MAX_BATCH_PHOTOS)
    verbatim: bool = Field(default=False, description="Whether labels need not be the guide's.")
    with_header: bool = Field(default=True, description="False continues an earlier response.")
    with_checklist: bool = Field(
        default=False, description="Whether to add the checklist columns even if no row needs them."
    )


@router.post("/checklists")
def add_checklist(body: Listing, state: CheckedState) -> Listed:
    """Register a checklist. It affects only the requests that pass its id."""
    key, checklist = state.checklists.add_text(state.guide.get(), body.text)
    return Listed(
        id=key,
        labels=checklist.listed,
        unmatched=list(checklist.unmatched),
        suggestions=dict(checklist.suggestions),
    )


@router.post("/checklists/text")
def convert_checklist_file(
    state: CheckedState,
    content: Annotated[bytes, Body(media_type="application/octet-stream")] = b"",
) -> Listing:
    """Reduce the file in the body, such as an eBird export, to the text that `checklists` takes."""
    return Listing(text=convert_file_to_text(state.guide.get(), content))


@router.post("/identify", name="identify", openapi_extra=uploads.PHOTO_BODY_SCHEMA)
async def identify_photo(
    request: Request,
    state: CheckedState,
    top: Annotated[int, Query(ge=1)] = 5,
    explain: bool = False,
    preview: Annotated[int, Query(ge=0, le=1600, description="Longer side in pixels, or 0.")] = 0,
    crops: Annotated[int, Query(ge=0, le=800, description="Side of each in pixels, or 0.")] = 0,
    checklist: ChecklistKey = None,
) -> Identified:
    """Identify the photo whose file is the body."""

    def identify_content(content: bytes) -> Identified:
        guide = state.guide.get()
        active_checklist = state.checklists.resolve_key(guide, checklist)
        with translate_photo_errors():
            photo = Photo(content)
            preview_url = encode_data_url(photo.downscale(preview)) if preview else None
        result = guide.identify(photo, top=top, explain=explain, checklist=active_checklist)
        boxes: list[PixelBox | None] = [subject.box for subject in result.subjects]
        subject_crops = [create_crop(photo, box, crops) for box in boxes or [None] if crops]
        return Identified(result=result, preview=preview_url, crops=subject_crops)

    return await process_upload(request, state, identify_content)


@router.post("/results.csv", name="results_as_csv", response_class=Response)
def export_csv(body: Batch, state: CheckedState) -> Response:
    """Return results in the command line's CSV format, with the corrected labels."""
    info, text = state.guide.get().info, io.StringIO(newline="")
    if any(len(row.labels) > len(row.result.subjects) for row in body.rows):
        raise FieldmarkError("A row has more labels than subjects. Give one for each subject.")

    def validate_label(label: str) -> str:
        if body.verbatim:
            return validate_name(label, "class", MAX_LABEL_LENGTH)
        return resolve_name(label, info.classes, "class")

    labels = [[label and validate_label(label) for label in row.labels] for row in body.rows]
    results = [row.result for row in body.rows]
    write_csv(
        results,
        text,
        info,
        top=5,
        explain=False,
        corrections=labels,
        with_checklist=body.with_checklist,
        with_header=body.with_header,
    )
    encoding = CSV_ENCODING if body.with_header else "utf-8"  # one byte order mark per file
    return Response(text.getvalue().encode(encoding), media_type="text/csv")

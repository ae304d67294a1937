"""The owner's routes, which build, open, audit and change guides, and control their jobs."""

import os
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from pydantic import ConfigDict, Field

from fieldmark.errors import FieldmarkError
from fieldmark.guide.audit import Audit
from fieldmark.guide.guide import Guide
from fieldmark.guide.revision import MAX_LABEL_LENGTH, Revision
from fieldmark.media.image import Photo
from fieldmark.media.sources import GUIDE_MANIFEST, format_path, is_hidden_or_system_file
from fieldmark.results import PixelBox, Record
from fieldmark.server import uploads
from fieldmark.server.jobs import JobRequest, Status
from fieldmark.server.state import CheckedState, UncheckedState
from fieldmark.server.upload_queue import PendingPhoto, TargetClass
from fieldmark.server.uploads import create_crop, process_upload, translate_photo_errors
from fieldmark.storage.guide_files import PACKAGED_GUIDE_NAMES
from fieldmark.utils.names import resolve_name, validate_name
from fieldmark.utils.output import iter_numbered_paths
from fieldmark.utils.progress import escape_control_characters

MAX_LISTED_DIRECTORIES = 3000
THUMBNAIL_SIZE_PX = 200
PACKAGED_GUIDE_PATHS = [f":{name}" for name in PACKAGED_GUIDE_NAMES]

PathText = Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=4096)]
RegionName = Annotated[str, Field(max_length=1000)]


async def require_owner(request: Request) -> None:
    """Reject a visitor's request."""
    if not request.state.owner:
        raise HTTPException(403, "Only the person who started fieldmark can do that.")


async def require_path_access(state: UncheckedState) -> None:
    """Reject a request that names a path, unless the server was started without a guide."""
    if not state.can_choose_guide:
        raise HTTPException(403, "To choose directories, start `fieldmark serve` without a guide.")


router = APIRouter(tags=["Owner"], dependencies=[Depends(require_owner)])


class Subfolder(Record):
    """One entry of a directory listing."""

    name: str
    path: str


class Folder(Record):
    """A directory listing."""

    path: str
    parent: str | None
    folders: list[Subfolder]
    is_guide: bool
    free_name: str = Field(description="An unused sibling path, for a guide built from it.")


class Renaming(Record):
    """A region and its new name."""

    region: RegionName
    name: RegionName


class Dropping(Record):
    """A region to drop."""

    region: RegionName


class Opening(Record):
    """The path of a guide."""

    guide: PathText


class Building(Opening):
    """The arguments of a build, whose output path is `guide`."""

    collection: PathText
    keypoints: bool = True
    preset: Literal["fast", "accurate"] = "fast"
    parts_from: PathText | None = Field(default=None, description="A guide, or `:birds`.")


class Changes(Record):
    """A `Revision` without `add`, which would let a request name a file."""

    model_config = ConfigDict(extra="forbid")

    relabel: dict[str, str] = Field(default={}, description="An existing class for each photo.")
    remove_photos: list[str] = Field(default=[])
    remove: list[str] = Field(default=[])
    rename: dict[str, str] = Field(default={})
    merge: dict[str, str] = Field(default={})
    confirm: list[str] = Field(default=[])
    distinct: list[tuple[str, str]] = Field(default=[])


class Queued(Record):
    """A pending photo."""

    id: str
    label: str
    file_name: str
    picture: str = Field(description="A data URL.")


class Discarding(Record):
    """The pending photos to discard."""

    ids: list[str]


class Discarded(Record):
    """The outcome of a discard request."""

    photo_count: int = Field(description="How many of `ids` were pending.")


@router.post("/regions/rename", status_code=204)
def rename_region(body: Renaming, state: CheckedState) -> None:
    """Rename a region."""
    with state.jobs.lock_idle():
        state.guide.open(state.guide.get().edit_regions(rename={body.region: body.name}).directory)


@router.post("/regions/drop", status_code=202)
def drop_region(body: Dropping, state: CheckedState) -> Status:
    """Start a job that drops a region and refits the classifier."""
    directory = state.guide.get_with_photos().directory
    return state.start_job(JobRequest(kind="drop", guide_directory=directory, region=body.region))


@router.post("/learn", name="learn", status_code=202)
def fit_similarity(state: CheckedState) -> Status:
    """Start a job that fits the judgments. Its final status has the agreement before and after."""
    directory = state.guide.get_with_photos().directory
    return state.start_job(JobRequest(kind="learn", guide_directory=directory))


@router.post("/build", name="build", status_code=202, dependencies=[Depends(require_path_access)])
def build_guide(body: Building, state: UncheckedState) -> Status:
    """Start a job that builds a guide, and serve that when it is done. It never overwrites."""
    job_request = JobRequest(
        kind="build",
        guide_directory=_parse_path(body.guide),
        collection=_parse_path(body.collection),
        keypoints=body.keypoints,
        preset=body.preset,
        parts_from=body.parts_from and str(_parse_guide_path(body.parts_from)),
    )
    return state.start_job(job_request)


@router.post("/open", status_code=204, dependencies=[Depends(require_path_access)])
def open_guide(body: Opening, state: UncheckedState) -> None:
    """Serve another guide. `:birds` is the packaged one."""
    state.open_guide(_parse_guide_path(body.guide))


@router.get("/folders", name="folders", dependencies=[Depends(require_path_access)])
def list_directory(path: Annotated[PathText, Query()] = ".") -> Folder:
    """List the subdirectories of `path`, by default the server's working directory."""
    directory = _parse_path(path)
    try:
        names = [entry.name for entry in os.scandir(directory) if os.path.isdir(entry)]
    except OSError as error:
        raise FieldmarkError(
            f"Cannot open {format_path(directory)}: {error.strerror}. Check the path."
        ) from error
    names = sorted((name for name in names if not is_hidden_or_system_file(name)), key=str.casefold)
    outputs = iter_numbered_paths(directory.parent / f"{directory.name or 'new'}.guide")
    return Folder(
        path=format_path(directory),
        parent=format_path(directory.parent) if directory.name else None,
        folders=[
            Subfolder(name=format_path(name), path=format_path(directory / name))
            for name in names[:MAX_LISTED_DIRECTORIES]
        ],
        is_guide=os.path.isfile(directory / GUIDE_MANIFEST),
        free_name=format_path(next(output for output in outputs if not os.path.lexists(output))),
    )


@router.get("/job", name="job")
async def get_job_status(state: UncheckedState) -> Status | None:
    """Return the status of the latest job, unless another guide has been opened since."""
    return job.status if (job := state.jobs.latest) else None


@router.post("/job/cancel", status_code=204)
def cancel_job(state: UncheckedState) -> None:
    """Cancel the running job, and wait until it has stopped."""
    state.jobs.cancel()


@router.get("/audit", name="audit")
def get_audit(state: CheckedState) -> Audit:
    """Return the audit. The first request after a change may take half a minute."""
    return state.get_audit(state.guide.get_with_photos())


@router.post("/revise", name="revise", status_code=202)
def revise_guide(body: Changes, state: CheckedState) -> Status:
    """Start a job that applies the changes atomically."""
    guide = state.guide.get_with_photos()
    if not any(value for _, value in body):
        raise FieldmarkError("There is nothing to change. Give one change or more.")
    relabel = {photo: _resolve_label(guide, label) for photo, label in body.relabel.items()}
    revision = Revision.model_validate(body.model_dump() | {"relabel": relabel})
    job_request = JobRequest(kind="revise", guide_directory=guide.directory, revision=revision)
    return state.start_job(job_request)


@router.post("/additions", openapi_extra=uploads.PHOTO_BODY_SCHEMA)
async def queue_addition(
    request: Request,
    state: CheckedState,
    label: Annotated[str, Query(max_length=1000)],
    new: Annotated[bool, Query(description="Whether the label may create a class.")] = False,
    name: Annotated[str, Query(min_length=1, max_length=255, description="File name.")] = "photo",
    box: Annotated[
        str | None,
        Query(pattern=r"^([0-9]{1,6},){3}[0-9]{1,6}$", description="left,top,right,bottom"),
    ] = None,
) -> Queued:
    """Queue the photo whose file is the body for `additions/apply`. `box` selects its subject."""

    def queue_content(content: bytes) -> Queued:
        guide = state.guide.get_with_photos()
        valid_label = (
            validate_name(label, "class", MAX_LABEL_LENGTH) if new else _resolve_label(guide, label)
        )
        with translate_photo_errors():
            photo = Photo(content)
            subject_box = _parse_box(photo, box) if box else None
            thumbnail = create_crop(photo, subject_box, THUMBNAIL_SIZE_PX).picture
        target = TargetClass.from_label(guide, valid_label)
        queue, file_name = state.upload_queues.get_queue(guide), escape_control_characters(name)
        pending = queue.add_photo(content, file_name, subject_box, thumbnail, target)
        return _describe_pending_photo(pending, guide)

    return await process_upload(request, state, queue_content)


@router.get("/additions", name="additions")
def list_additions(state: CheckedState) -> list[Queued]:
    """Return the pending photos."""
    guide = state.guide.get()
    photos = state.upload_queues.get_queue(guide).list_photos()
    return [_describe_pending_photo(photo, guide) for photo in photos]


@router.post("/additions/discard")
def discard_additions(body: Discarding, state: CheckedState) -> Discarded:
    """Discard pending photos. If one has already been added, discard none and return 410."""
    state.jobs.check_idle()
    queue = state.upload_queues.get_queue(state.guide.get())
    return Discarded(photo_count=queue.discard_photos(body.ids))


@router.post("/additions/apply", status_code=202)
def apply_additions(state: CheckedState) -> Status:
    """Start a job that adds every pending photo. They stay pending if it fails."""
    guide = state.guide.get_with_photos()
    queue = state.upload_queues.get_queue(guide)
    if not (photos := queue.list_photos()):
        raise FieldmarkError("No photo is waiting. Correct one first.")
    revision = Revision(add=[photo.to_addition(guide) for photo in photos])
    job_request = JobRequest(kind="add", guide_directory=guide.directory, revision=revision)
    return state.start_job(job_request, lambda: queue.mark_added(photos))


def _parse_guide_path(text: str) -> Path:
    return Path(text) if text in PACKAGED_GUIDE_PATHS else _parse_path(text)


def _parse_path(text: str) -> Path:
    """Return an absolute path, without the quotes that file managers add to a copied path."""
    return Path(os.path.abspath(os.path.expanduser(text.strip().strip('"'))))


def _resolve_label(guide: Guide, label: str) -> str:
    """Require an existing class, so that a stale page cannot recreate a renamed one."""
    return resolve_name(label, guide.info.classes, "class", whole_name=True)


def _parse_box(photo: Photo, text: str) -> PixelBox:
    left, top, right, bottom = map(int, text.split(","))
    width, height = photo.size
    if not (left < min(right, width) and top < min(bottom, height)):
        raise HTTPException(
            422, f"`box` {text} covers none of the photo. Give left,top,right,bottom."
        )
    return left, top, right, bottom


def _describe_pending_photo(photo: PendingPhoto, guide: Guide) -> Queued:
    label = photo.target.resolve_label(guide)
    return Queued(id=photo.id, label=label, file_name=photo.file_name, picture=photo.thumbnail)

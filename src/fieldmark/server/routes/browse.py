"""Read-only routes that describe the guide and serve its training photos."""

import io
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import Field

from fieldmark.guide.catalogue import (
    ClassPage,
    ClassSummary,
    Comparison,
    RegionSummary,
    SimilarityMap,
)
from fieldmark.guide.info import Info
from fieldmark.media.image import PHOTO_SUFFIXES
from fieldmark.media.sources import format_path
from fieldmark.results import Record
from fieldmark.server.sessions import get_guide_id, get_guide_name
from fieldmark.server.state import CheckedState, UncheckedState
from fieldmark.server.upload_queue import UploadQueue
from fieldmark.server.uploads import MAX_BATCH_PHOTOS, MAX_PHOTO_BYTES
from fieldmark.storage.guide_files import PACKAGED_GUIDE_NAMES, resolve_guide_path
from fieldmark.utils.cache import compute_digest
from fieldmark.visualization.canvas import draw_tile

LabelQuery = Annotated[str, Query(max_length=1000)]
CoordinateQuery = Annotated[int | None, Query(ge=0, le=10**6)]

router = APIRouter(tags=["Browse"])


class PendingPhotos(Record):
    """The upload queue of a guide that is not open."""

    guide_name: str
    guide_path: str = Field(description="Pass it as `guide` to `open`.")
    photo_count: int


class Site(Record):
    """The open guide, the caller's permissions and the server's limits."""

    name: str | None
    guide_id: str | None = Field(description="It changes when another guide is opened.")
    guide: Info | None
    owner: bool
    can_choose: bool
    edition: str | None = Field(description="It changes when the guide does.")
    needs_photos: str | None = Field(description="The error, if the guide has no example photos.")
    checklist: list[str] | None = Field(description="The labels of the default checklist.")
    packaged: list[str] = Field(description="The names of the packaged guides.")
    waiting: int = Field(description="The number of photos in the guide's upload queue.")
    pending_elsewhere: list[PendingPhotos] = Field(description="The same, for other guides.")
    suffixes: list[str] = sorted(PHOTO_SUFFIXES)
    photo_bytes: int = MAX_PHOTO_BYTES
    batch_photos: int = MAX_BATCH_PHOTOS


@router.get("/site", name="site")
def get_site(request: Request, state: UncheckedState) -> Site:
    """Describe the open guide and the caller's permissions."""
    is_owner, guide = request.state.owner, state.guide.get() if state.guide.id else None
    weights = state.checklists.get_default_weights(guide) if guide else None
    other_queues = state.upload_queues.list_other_queues(guide) if guide and is_owner else []
    return Site(
        name=guide and get_guide_name(guide.directory),
        guide_id=guide and get_guide_id(guide.directory),
        guide=guide and guide.info.model_copy(update={} if is_owner else {"unreadable": []}),
        owner=is_owner,
        can_choose=is_owner and state.can_choose_guide,
        edition=guide and compute_digest(guide.manifest.files, list(guide.info.classes)),
        needs_photos=guide and guide.album.describe_missing_photos(),
        checklist=None if weights is None else list(weights),
        packaged=[name for name in PACKAGED_GUIDE_NAMES if resolve_guide_path(f":{name}").is_dir()],
        waiting=len(state.upload_queues.get_queue(guide)) if guide and is_owner else 0,
        pending_elsewhere=[_describe_queue(queue) for queue in other_queues],
    )


@router.get("/classes", name="classes")
def list_classes(state: CheckedState) -> list[ClassSummary]:
    """Return every class with its example tiles."""
    return state.guide.get_with_photos().catalogue.classes


@router.get("/class", name="one_class")
def get_class(label: LabelQuery, state: CheckedState) -> ClassPage:
    """Return the photos of one class, and the classes most similar to it."""
    return state.guide.get_with_photos().catalogue.page(label)


@router.get("/comparison", name="comparison")
def compare_classes(first: LabelQuery, second: LabelQuery, state: CheckedState) -> Comparison:
    """Return how well each part separates two classes."""
    return state.guide.get_with_photos().compare(first, second)


@router.get("/regions", name="regions")
def list_regions(state: CheckedState) -> list[RegionSummary]:
    """Return every region with its example tiles."""
    return state.guide.get_with_photos().catalogue.regions


@router.get("/map", name="similarity_map")
def get_similarity_map(
    state: CheckedState, region: Annotated[str | None, Query(max_length=1000)] = None
) -> SimilarityMap:
    """Return a 2-D layout of photos by similarity in `region`, or in the whole subject."""
    return state.guide.get_with_photos().catalogue.map(region)


@router.get("/photos/{photo_id}", name="photo", response_class=Response)
def get_photo(
    photo_id: str,
    state: CheckedState,
    left: CoordinateQuery = None,
    top: CoordinateQuery = None,
    right: CoordinateQuery = None,
    bottom: CoordinateQuery = None,
    side: Annotated[int, Query(ge=16, le=1000)] = 320,
    marked: bool = False,
) -> Response:
    """Return a square JPEG around a box, by default the subject's. `marked` adds context."""
    gallery = state.guide.get_with_photos().album
    if photo_id not in gallery.index_by_id:
        raise HTTPException(404, "The guide has no such photo.")
    tile = gallery.get_tile(gallery.index_by_id[photo_id], "subject")
    if (box := (left, top, right, bottom)) != (None,) * 4:
        if left is None or top is None or (right or 0) < left or (bottom or 0) < top or None in box:
            raise HTTPException(422, "Give all four edges, with left and top the smaller.")
        tile = tile.model_copy(update={"box": box})
    content = io.BytesIO()
    draw_tile(gallery, tile, side, marked).save(content, "JPEG", quality=85)
    headers = {"Cache-Control": "private, max-age=86400"}
    return Response(content.getvalue(), headers=headers, media_type="image/jpeg")


def _describe_queue(queue: UploadQueue) -> PendingPhotos:
    return PendingPhotos(
        guide_name=get_guide_name(queue.guide_directory),
        guide_path=format_path(queue.guide_directory),
        photo_count=len(queue),
    )

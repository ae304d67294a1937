"""Reading a photo from a request body into memory, and cropping it for a response."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio
import numpy as np
from fastapi import HTTPException, Request
from pydantic import Field
from starlette.requests import ClientDisconnect

from fieldmark.errors import PhotoError
from fieldmark.media.image import Photo, read_pixel_count
from fieldmark.results import PixelBox, Record
from fieldmark.server.state import GUIDE_HEADER, AppState
from fieldmark.utils.boxes import make_square_box, round_box
from fieldmark.visualization.reports import encode_data_url

MAX_PHOTO_BYTES = 50 << 20
MAX_PHOTO_PIXELS = 120_000_000
MAX_BATCH_PHOTOS = 5000
UPLOAD_TIMEOUT_SECONDS = 120
PHOTO_BODY_SCHEMA = {
    "requestBody": {"content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}
}


class Crop(Record):
    """A square crop of an uploaded photo."""

    box: PixelBox = Field(description="The square of the photo that it shows.")
    picture: str = Field(description="A data URL.")


async def process_upload[T](request: Request, state: AppState, handler: Callable[[bytes], T]) -> T:
    """Read the request body, and return the result of `handler` on it.

    Handlers run under their own thread limit, so that a batch does not block other routes.
    """

    def run_handler(content: bytes) -> T:
        # Another guide may have been opened while the upload was queued.
        state.guide.check_id(request.headers.get(GUIDE_HEADER))
        with translate_photo_errors():
            if content and read_pixel_count(content) > MAX_PHOTO_PIXELS:
                limit = f"{MAX_PHOTO_PIXELS // 10**6} megapixels"
                raise HTTPException(413, f"That photo has over {limit}. Save it smaller.")
        return handler(content)

    async with state.upload_semaphore:
        try:
            with anyio.fail_after(UPLOAD_TIMEOUT_SECONDS):
                content = await request.body()
        except (TimeoutError, ClientDisconnect) as error:
            raise HTTPException(408, "The photo did not arrive whole. Send it again.") from error
        return await anyio.to_thread.run_sync(run_handler, content, limiter=state.photo_limiter)


@contextmanager
def translate_photo_errors() -> Iterator[None]:
    """Expand the message of a `PhotoError`, which is only the cause, into a sentence."""
    try:
        yield
    except PhotoError as error:
        raise PhotoError(f"Cannot read the photo: {error}.") from error


def create_crop(photo: Photo, box: PixelBox | None, size_px: int) -> Crop:
    """Crop a square around `box`, or the whole photo. The preview would blur a small subject."""
    square = round_box(make_square_box(np.array(box or (0, 0, *photo.size), float), photo.size))
    image = photo.crop(np.array(square, float), (size_px, size_px))
    return Crop(box=square, picture=encode_data_url(image))

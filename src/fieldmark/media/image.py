"""Reads photos with Pillow, under one size limit and without warnings.

A photo loads as upright 8-bit RGB pixels, decoded at the lowest resolution that its crops need.
"""

import io
import math
import os
import stat
import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, JpegImagePlugin, UnidentifiedImageError
from pillow_heif import register_heif_opener

from fieldmark.errors import PhotoError
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import Box, clip_box, get_box_size, get_image_box
from fieldmark.utils.cache import compute_digest
from fieldmark.utils.files import AnyPath

register_heif_opener()

PhotoSource = AnyPath | bytes | Image.Image | Array

# An allowlist, because some of Pillow's other decoders, such as EPS, run external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM")
PHOTO_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"}
    | {".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm"}
)
# Pixel shift gives the largest photos of any camera, of a little over 400 megapixels.
MAX_PIXELS = 500_000_000
# Pillow stores a pointer per row, so a narrow image needs far more memory than its pixels.
MAX_SIDE_PX = 200_000
# Decoding needs several times the memory of its output, so larger photos are decoded serially.
MAX_CONCURRENT_DECODE_PIXELS = 64_000_000
# A 16-bit TIFF from a 150-megapixel camera takes 900 MB.
MAX_FILE_BYTES = 1 << 30
# A larger file is read only after its header has been validated.
MAX_UNVALIDATED_BYTES = 64 << 20
# A larger photo is kept at half resolution, so that none needs more than 500 MB of pixels.
MAX_FULL_RESOLUTION_PIXELS = MAX_PIXELS // 4
# A JPEG is first decoded with at least this longer side, which suffices except for small subjects.
INITIAL_DECODE_SIZE_PX = 1000
# A crop that needs more upsampling than this makes the JPEG decode again at a higher resolution.
MAX_UPSAMPLING = 1.25
# The mean color of the backbone's training images, which it normalizes to zero.
PADDING_COLOR = (124, 116, 104)
WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation

# The transposition that makes the pixels upright, by EXIF orientation.
ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
AUTO_ORIENTED_FORMATS = ("TIFF", "HEIF")  # their decoders return the upright size and pixels
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # these swap width and height
_PNG_METADATA_KEYWORDS = (b"exif\0", b"Raw profile type ", b"XML:com.adobe.xmp\0")

_large_decode_lock = threading.Lock()
_pillow_limit_lock = threading.Lock()
_is_decoding = ContextVar("is_decoding", default=False)


class TooLargeError(PhotoError):
    """A photo exceeds `MAX_PIXELS` or `MAX_SIDE_PX`."""

    def __init__(self) -> None:
        super().__init__(
            f"the photo has over {MAX_PIXELS // 10**6} megapixels, or a side of over "
            f"{MAX_SIDE_PX:,} pixels; save it smaller"
        )


class PhotoGeometry(NamedTuple):
    """How a photo's stored pixels relate to the upright photo."""

    size: tuple[int, int]  # upright
    orientation: int  # from 1 to 8, as in EXIF
    format: str | None = None  # one of `FORMATS`

    @property
    def is_transposed(self) -> bool:
        """Whether the orientation swaps width and height."""
        return self.orientation in _TRANSPOSED_ORIENTATIONS

    @property
    def flips(self) -> tuple[bool, bool]:
        """Whether the upright x and y axes run opposite to their stored axes."""
        return self.orientation in (2, 3, 6, 7), self.orientation in (3, 4, 7, 8)

    @property
    def stored_size(self) -> tuple[int, int]:
        """The width and height before the orientation is applied."""
        return self.size[::-1] if self.is_transposed else self.size


class Photo:
    """A photo from a path, file content, a PIL image or an RGB array. Not thread-safe.

    Attributes:
        size: The upright width and height at full resolution.

    Raises:
        PhotoError: The source cannot be read or decoded.
    """

    def __init__(self, source: PhotoSource) -> None:
        self._content = _read_source(source)
        self._decode(INITIAL_DECODE_SIZE_PX)

    def crop(self, box: Box, size: tuple[int, int]) -> Image.Image:
        """Return the pixels in `box`, resized to `size`, and padded outside the photo."""
        zoom = size / get_box_size(box)
        edge_zoom, origin = np.tile(zoom, 2), np.tile(box[:2], 2)
        canvas = Image.new("RGB", size, PADDING_COLOR)
        target_box = np.rint((clip_box(box, get_image_box(self.size)) - origin) * edge_zoom)
        width, height = get_box_size(target_box).astype(int).tolist()
        if min(width, height) > 0:
            if self._scale < self._max_scale and zoom.max() > self._scale * MAX_UPSAMPLING:
                self._decode(max(self.size) * zoom.max())
            source_box = (target_box / edge_zoom + origin) * self._scale
            source_box = clip_box(source_box, get_image_box(self._image.size))
            left, top, right, bottom = source_box.tolist()
            resized = self._image.resize(
                (width, height), Image.Resampling.BICUBIC, (left, top, right, bottom), 3.0
            )
            canvas.paste(resized, (int(target_box[0]), int(target_box[1])))
        return canvas

    def downscale(self, longer_side: int) -> Image.Image:
        """Return the whole photo, with a longer side of at most `longer_side` pixels."""
        return self.resize(min(longer_side, max(self.size)))

    def resize(self, longer_side: int) -> Image.Image:
        """Return the whole photo, with a longer side of exactly `longer_side` pixels."""
        width, height = (max(1, round(side * longer_side / max(self.size))) for side in self.size)
        return self.crop(get_image_box(self.size), (width, height))

    def _decode(self, longer_side: float) -> None:
        """Decode to at least `longer_side`. JPEG supports the scales 1/2, 1/4 and 1/8."""
        with translate_decoder_errors():
            if isinstance(self._content, bytes):
                image = open_image(io.BytesIO(self._content))
            else:
                image = self._content.copy()
            self._max_scale = 0.5 if math.prod(image.size) > MAX_FULL_RESOLUTION_PIXELS else 1.0
            decode = partial(_decode_upright, longer_side=longer_side, max_scale=self._max_scale)
            self._image, self._scale, self.size = _run_with_memory_limit(image, decode)


def read_photo_bytes(path: AnyPath) -> bytes:
    """Return the content of a photo file, or raise `PhotoError`."""
    with translate_decoder_errors(), _open_regular_file(path) as file:
        byte_count = os.fstat(file.fileno()).st_size
        if byte_count > MAX_FILE_BYTES:
            raise PhotoError(f"the file is larger than {MAX_FILE_BYTES >> 30} GB; save it smaller")
        if byte_count > MAX_UNVALIDATED_BYTES:
            open_image(file)
            file.seek(0)
        return file.read()


def read_pixel_count(content: bytes) -> float:
    """Return the pixel count in a photo file's header, or infinity if it exceeds the limits."""
    with suppress(TooLargeError), translate_decoder_errors():
        return math.prod(open_image(io.BytesIO(content)).size)
    return math.inf


def read_geometry(path: AnyPath) -> PhotoGeometry:
    """Return a photo file's geometry, if possible without decoding it, or raise `PhotoError`."""
    with translate_decoder_errors(), _open_regular_file(path) as file:
        image = open_with_metadata(file)
        return PhotoGeometry(_get_upright_size(image), _get_orientation(image), image.format)


def compute_photo_id(content: bytes) -> str:
    """Return a hash of a photo file's content, which survives renaming and moving the file."""
    return compute_digest(content)[:20]


class _DecoderWarningMeta(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _is_decoding.get()


class _DecoderWarning(Warning, metaclass=_DecoderWarningMeta):
    """Matches any warning, but only in a thread that is decoding a photo.

    `catch_warnings` is not thread-safe, and a plain filter would silence the calling program.
    """


@contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Convert any exception into a `PhotoError`, and suppress this thread's warnings."""
    warnings.simplefilter("ignore", _DecoderWarning)
    try:
        with _is_decoding.set(True):
            yield
    except PhotoError:
        raise
    except Image.DecompressionBombError as error:
        raise TooLargeError from error
    except Exception as error:  # decoders raise many types on corrupt files
        raise PhotoError(_describe_error(error)) from error


def open_image(file: IO[bytes]) -> Image.Image:
    """Read and validate only the header. Call it within `translate_decoder_errors`."""
    try:
        image = _open_allowed_format(file)
    except Image.DecompressionBombError:
        with _raise_pillow_limit(MAX_PIXELS // 2):  # Pillow fails at twice its limit
            image = _open_allowed_format(file)
    if math.prod(image.size) > MAX_PIXELS or max(image.size) > MAX_SIDE_PX:
        raise TooLargeError
    # Many raw files are TIFFs whose first page is marked as a reduced-resolution copy.
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.NewSubfileType) == 1:
        raise PhotoError("a RAW file, or a TIFF that starts with a preview; export it as a JPEG")
    return image


def open_with_metadata(file: IO[bytes]) -> Image.Image:
    """As `open_image`, but decode a PNG whose metadata follows its pixels, to read that too."""
    image = open_image(file)
    if image.format == "PNG" and _has_trailing_metadata(file):
        _run_with_memory_limit(image, _load_pixels)
    return image


def _has_trailing_metadata(png: IO[bytes]) -> bool:
    """Return whether metadata follows a PNG's pixels, where Pillow finds it only by decoding."""
    png.seek(8)
    is_after_pixels = False
    while len(header := png.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", header)
        prefix = png.read(min(length, 32))
        is_after_pixels |= chunk_type == b"IDAT"
        if is_after_pixels and (chunk_type == b"eXIf" or prefix.startswith(_PNG_METADATA_KEYWORDS)):
            return True
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            break
        png.seek(length - len(prefix) + 4, os.SEEK_CUR)
    return False


def _get_orientation(image: Image.Image) -> int:
    """Return 1 to 8, from the tags read so far. Corrupt tags give 1, as in image viewers."""
    with suppress(Exception):
        if image.format == "AVIF":
            # Pillow stores the container's rotation here. `getexif` would fall back on the XMP.
            (tags := Image.Exif()).load(image.info.get("exif", b""))
        else:
            # PNG's override would decode the pixels, in case the tags follow them.
            tags = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
        if (orientation := tags.get(ExifTags.Base.Orientation)) in ORIENTATION_TRANSPOSES:
            return int(orientation)
    return 1


def _get_pending_orientation(image: Image.Image) -> int:
    """Return the orientation that the decoder has not applied."""
    return 1 if image.format in AUTO_ORIENTED_FORMATS else _get_orientation(image)


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    is_transposed = _get_pending_orientation(image) in _TRANSPOSED_ORIENTATIONS
    return (image.height, image.width) if is_transposed else image.size


def _decode_upright(
    image: Image.Image, longer_side: float, max_scale: float
) -> tuple[Image.Image, float, tuple[int, int]]:
    """Return the upright RGB image, its scale of at most `max_scale`, and the full size."""
    width, height = image.size
    min_scale = longer_side / max(width, height)
    draft_width, draft_height = (
        min(math.ceil(side * min_scale), int(side * max_scale)) for side in image.size
    )
    # A JPEG draft scales the primary image. A HEIF draft substitutes an embedded thumbnail.
    is_jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)
    draft = image.draft(None, (draft_width, draft_height)) if is_jpeg else None
    scale = draft[1][2] / width if draft else 1.0
    _load_pixels(image)
    orientation, size = _get_pending_orientation(image), _get_upright_size(image)
    if draft:
        size = (height, width) if orientation in _TRANSPOSED_ORIENTATIONS else (width, height)
    upright = _convert_to_rgb(image)
    if orientation in ORIENTATION_TRANSPOSES:
        upright = upright.transpose(ORIENTATION_TRANSPOSES[orientation])
    if scale > max_scale:
        upright, scale = upright.reduce(2), max_scale
    if upright is not image:
        image.close()  # frees its memory before the next large photo is decoded
    return upright, scale, size


def _load_pixels(image: Image.Image) -> None:
    # Pillow restricts AVIF to half its limit, which many cameras exceed.
    with (
        _raise_pillow_limit(2 * math.prod(image.size)) if image.format == "AVIF" else nullcontext()
    ):
        image.load()


def _run_with_memory_limit[Output](
    image: Image.Image, function: Callable[[Image.Image], Output]
) -> Output:
    """Return `function(image)`. Calls with large images run one at a time."""
    if math.prod(image.size) <= MAX_CONCURRENT_DECODE_PIXELS:
        return function(image)
    # glibc keeps freed memory in the thread's arena, which is reused once the thread has ended.
    with _large_decode_lock, ThreadPoolExecutor(1) as executor:
        return executor.submit(copy_context().run, function, image).result()


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert any bit depth and color model to 8-bit RGB, composited on white.

    `Image.convert` clips high-bit-depth grayscale, and ignores CMYK profiles and transparency.
    """
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_convert_gray_to_uint8(image))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # the pixels are usable despite a corrupt profile
            srgb = ImageCms.createProfile("sRGB")
            rgb = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
            image = rgb or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _convert_gray_to_uint8(image: Image.Image) -> Array:
    levels = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    if "16" in image.mode or (image.format, image.mode) == ("PPM", "I"):
        # Keep the top eight bits, as Pillow does for 16-bit color.
        bit_depth = tags.get(ExifTags.Base.BitsPerSample, [16])[0]
        gray = (levels >> (bit_depth - 8)).astype(np.uint8)
    else:
        # 32-bit files declare no white level, so use the lowest common one that covers the data.
        levels = np.nan_to_num(levels.astype(np.float32), copy=False, posinf=0).clip(min=0)
        white = next((level for level in (1, 0xFF, 0xFFFF) if levels.max() <= level), levels.max())
        gray = (levels * (255 / white)).round().astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO:
        gray = ~gray
    if "transparency" in image.info:
        gray[levels == image.info["transparency"]] = 255
    return gray


def _open_allowed_format(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError as error:
        file.seek(0)
        magic = file.read(16)
        if not magic:
            cause = "the file is empty; copy it again"
        elif any(accepts and accepts(magic) for _, accepts in map(Image.OPEN.__getitem__, FORMATS)):
            cause = "the file is truncated, corrupt or unsupported; copy or export it again"
        else:
            cause = "not a photo in a format that fieldmark reads; export it as a JPEG"
        raise PhotoError(cause) from error


@contextmanager
def _raise_pillow_limit(pixel_count: int) -> Iterator[None]:
    """The limit is process-wide, so it is changed only if it is too low, and then restored."""
    with _pillow_limit_lock:
        previous_limit = Image.MAX_IMAGE_PIXELS
        if previous_limit is not None and previous_limit < pixel_count:
            Image.MAX_IMAGE_PIXELS = pixel_count
            try:
                yield
            finally:
                Image.MAX_IMAGE_PIXELS = previous_limit
            return
    yield


def _describe_error(error: Exception) -> str:
    detail = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    if isinstance(error, MemoryError) or "out of memory" in detail.lower():
        return "there is not enough memory for the photo; free some, or save it smaller"
    if isinstance(error, OSError) and error.filename:
        return f"{error.strerror}; check the path"
    return f"the file is truncated or corrupt ({detail}); copy it again"


def _open_regular_file(path: AnyPath) -> IO[bytes]:
    if os.path.islink(path) and not os.path.exists(path):
        raise PhotoError("the link is broken; repair or remove it")
    # Reading a pipe or a device may never end. For a directory, `open` raises the right error.
    if stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        raise PhotoError("not a photo, but a pipe or a device; give a file")
    return open(path, "rb")


def _read_source(source: PhotoSource) -> bytes | Image.Image:
    if isinstance(source, str | os.PathLike):
        source = read_photo_bytes(source)
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] != (3,):
            raise PhotoError(
                "expected an RGB array of uint8 with shape (height, width, 3), "
                f"got {source.dtype} with shape {source.shape}"
            )
        source = Image.fromarray(source)
    if not isinstance(source, bytes | Image.Image):
        raise TypeError(
            f"expected a path, bytes, a PIL image or an RGB array, got {type(source).__name__}"
        )
    if not (len(source) if isinstance(source, bytes) else min(source.size)):
        raise PhotoError("the photo is empty; copy it again")
    return source

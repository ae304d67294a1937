"""A guide's training subjects: their records, their features and the copies of their photos."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from fieldmark.errors import FieldmarkError, GuideError, PhotoError
from fieldmark.media.image import Photo
from fieldmark.media.sources import GUIDE_MANIFEST
from fieldmark.results import PixelBox, Tile
from fieldmark.storage import guide_files
from fieldmark.storage.guide_files import FEATURES_FILE, PHOTO_DIRECTORY, get_copy_path, is_regular
from fieldmark.storage.manifest import BASE_PARTS, GuidePhoto, Manifest
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import SQUARE_MARGIN, Box, get_box_size, make_square_box
from fieldmark.utils.cache import Arrays
from fieldmark.utils.progress import escape_control_characters

# A copy shows its subject at this size, provided that its longer side stays within the limits.
COPY_SUBJECT_SIZE_PX = 448
MIN_COPY_SIZE_PX, MAX_COPY_SIZE_PX = 640, 1600
COPY_JPEG_QUALITY = 85
MAX_COPY_BYTES = 16 << 20  # twice the raw pixels of the largest copy


class Gallery:
    """The training subjects of the guide in `directory`. Each file is read on first use.

    An index is a position in `photos`. A part is "scene", "subject" or the id of a region.
    """

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self._directory, self._manifest = directory, manifest
        self._label_by_id = {guide_class.id: guide_class.name for guide_class in manifest.classes}

    @property
    def has_photos(self) -> bool:
        """False for a packed guide."""
        return guide_files.PHOTO_LIST_FILE in self._manifest.files

    def describe_missing_photos(self) -> str | None:
        """Return the error message for a guide without photos, or None if it has photos."""
        if self.has_photos:
            return None
        name = self._directory.name  # the server shows this to visitors, who may see no paths
        return (
            f"This needs example photos, and the guide {name} holds none. Make one that does "
            f"with `fieldmark build YOUR_PHOTOS --parts-from {name} -o my.guide`."
        )

    def require_photos(self) -> None:
        """Raise `FieldmarkError` for a guide without photos."""
        if message := self.describe_missing_photos():
            raise FieldmarkError(message)

    @cached_property
    def photos(self) -> list[GuidePhoto]:
        """One record per training subject."""
        self.require_photos()
        return guide_files.read_photos(self._directory, self._manifest)

    @cached_property
    def indices_by_label(self) -> dict[str, list[int]]:
        """The indices of each class's subjects."""
        indices = defaultdict(list)
        for index, photo in enumerate(self.photos):
            indices[self._label_by_id[photo.class_id]].append(index)
        return dict(indices)

    @cached_property
    def index_by_id(self) -> dict[str, int]:
        """The index of each subject."""
        return {photo.id: index for index, photo in enumerate(self.photos)}

    @cached_property
    def class_indices(self) -> Array:
        """Each subject's index into the manifest's classes, of shape (subject_count,)."""
        class_index_by_id = {class_id: index for index, class_id in enumerate(self._label_by_id)}
        return np.array([class_index_by_id[photo.class_id] for photo in self.photos])

    @cached_property
    def features_by_part(self) -> Arrays:
        """A float16 array of shape (subject_count, embed_dim) for each part."""
        self.require_photos()
        features = guide_files.read_arrays(self._directory, self._manifest, FEATURES_FILE)
        if (row_count := len(features["subject"])) != len(self.photos):
            cause = f"{FEATURES_FILE} has {row_count} rows for {len(self.photos)} subjects"
            raise guide_files.create_damage_error(self._directory, cause)
        return features

    def check(self) -> None:
        """Raise `GuideError` if the features are damaged or a photo's copy is missing."""
        if not self.has_photos:
            return
        guide_files.read_verified_file(self._directory, self._manifest, FEATURES_FILE)
        for photo in self.photos:
            with self._translate_copy_errors(photo):
                if not is_regular(get_copy_path(self._directory, photo.copy_id)):
                    raise PhotoError("it is a link or a special file")

    def get_features(self, indices: list[int] | slice = slice(None)) -> Array:
        """Return float32 features of shape (len(indices), part_count, embed_dim)."""
        features = [self.features_by_part[part][indices] for part in self._manifest.parts]
        return np.stack(features, axis=1, dtype=np.float32)

    def get_presence(self, part: str) -> Array:
        """Return each subject's probability of showing `part`, or 0 where it was not detected."""
        if part in BASE_PARTS:
            return np.ones(len(self.photos))
        regions = (photo.regions.get(part) for photo in self.photos)
        return np.array([region.presence if region else 0.0 for region in regions])

    def get_box(self, index: int, part: str) -> PixelBox:
        """Return the box of `part`, or the subject's box if that region was not detected."""
        photo = self.photos[index]
        if part == "scene":
            return 0, 0, photo.width, photo.height
        return photo.regions[part].box if part in photo.regions else photo.box

    def get_tile(self, index: int, part: str) -> Tile:
        """Return the tile that shows `part` of a subject."""
        photo, box = self.photos[index], self.get_box(index, part)
        label = self._label_by_id[photo.class_id]
        return Tile(photo=photo.name, photo_id=photo.id, label=label, box=box)

    def get_photo(self, tile: Tile) -> GuidePhoto:
        """Return the record of the subject that `tile` shows."""
        return self.photos[self.index_by_id[tile.photo_id]]

    def picture(self, tile: Tile, side: int, margin: float = SQUARE_MARGIN) -> Image.Image:
        """Return a square crop of `side` pixels that covers `margin` times the tile's box."""
        photo = self.get_photo(tile)
        with self._translate_copy_errors(photo):
            path = get_copy_path(self._directory, photo.copy_id)
            content = guide_files.read_regular_file(path, MAX_COPY_BYTES)
            _check_jpeg_header(content)
            copy = Photo(content)
        scale = max(copy.size) / max(photo.width, photo.height)  # a box is in the original's pixels
        square = make_square_box(np.array(tile.box, float), (photo.width, photo.height), margin)
        return copy.crop(square * scale, (side, side))

    def rank_detections(self, region_id: str) -> list[int]:
        """Return the subjects that show a region: each class's most confident, then its next."""
        presence, ranked = self.get_presence(region_id), []
        for indices in self.indices_by_label.values():
            detections = sorted((-presence[index], index) for index in indices if presence[index])
            ranked += [(rank, *detection) for rank, detection in enumerate(detections)]
        return [index for *_, index in sorted(ranked)]

    @contextmanager
    def _translate_copy_errors(self, photo: GuidePhoto) -> Iterator[None]:
        """Report a failed read as denied access, a concurrent removal or damage."""
        directory = self._directory
        try:
            yield
        except PermissionError as error:
            message = (
                f"This account may not read the copy of {photo.name} in the guide {directory}. "
                f"Ask its owner for read access to {directory / PHOTO_DIRECTORY} and its files."
            )
            raise GuideError(escape_control_characters(message)) from error
        except (OSError, PhotoError) as error:
            if isinstance(error, FileNotFoundError):
                paths = guide_files.read_copy_paths(directory, guide_files.read_manifest(directory))
                if get_copy_path(directory, photo.copy_id) not in paths:
                    raise guide_files.GuideChangedError(directory) from error
            detail = getattr(error, "strerror", None) or error
            cause = f"its copy of {photo.name} is missing or unreadable ({detail})"
            raise guide_files.create_damage_error(directory, cause) from error


def stack_features(features_by_part: Arrays, parts: Sequence[str]) -> Array:
    """Return the features of `parts`, of shape (subject_count, len(parts), embed_dim)."""
    return np.stack([features_by_part[part] for part in parts], axis=1)


def write_copy(photo: Photo, subject_box: Box, path: Path, sources: Sequence[Path]) -> None:
    """Write a copy of `photo` that is no more readable than the files in `sources`.

    It is upright, downscaled and without metadata, so that a shared guide reveals no location.
    """
    size_px = COPY_SUBJECT_SIZE_PX * max(photo.size) / max(get_box_size(subject_box).max(), 1)
    image = photo.downscale(int(np.clip(size_px, MIN_COPY_SIZE_PX, MAX_COPY_SIZE_PX)))
    image.save(buffer := io.BytesIO(), "JPEG", quality=COPY_JPEG_QUALITY)
    path.parent.mkdir(exist_ok=True)
    guide_files.write_guide_file(path, buffer.getvalue(), sources)


def list_copies(directory: Path) -> list[Path]:
    """Return the photo copies that are on disk, whether or not the manifest lists them."""
    paths = sorted((directory / PHOTO_DIRECTORY).glob("*.jpg"))
    return [path for path in paths if guide_files.COPY_FILENAME_PATTERN.fullmatch(path.name)]


def list_picture_sources(directory: Path) -> list[Path]:
    """Return the files whose permissions limit those of an image or report drawn from a guide."""
    return [directory / GUIDE_MANIFEST, *list_copies(directory)]


def find_copy_template(directory: Path) -> Path:
    """Return the file whose permissions limit a new copy's: the most readable copy, if any."""
    return max(
        filter(is_regular, list_copies(directory)),
        key=lambda path: path.stat().st_mode & 0o044,
        default=directory / GUIDE_MANIFEST,
    )


def _check_jpeg_header(content: bytes) -> None:
    """Restrict an untrusted file to the JPEG decoder, and to a bounded allocation."""
    try:
        size = JpegImageFile(io.BytesIO(content)).size
    except Exception as error:  # Pillow raises errors of many types on damaged files
        raise PhotoError("it is not a JPEG") from error
    if max(size) > MAX_COPY_SIZE_PX:
        raise PhotoError(f"it is larger than {MAX_COPY_SIZE_PX} pixels")

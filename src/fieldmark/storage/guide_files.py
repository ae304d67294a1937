"""Locates, reads and writes the files in a guide's directory.

Each data file has its checksum in its name, and only the manifest says which are in use, so
replacing the manifest changes a guide atomically. Reads treat every file as untrusted, and writes
survive a crash.
"""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError

from fieldmark.errors import GuideError
from fieldmark.media.sources import GUIDE_MANIFEST
from fieldmark.storage import validation
from fieldmark.storage.manifest import (
    FORMAT_VERSION,
    GuidePhoto,
    Manifest,
    ManifestHeader,
    derive_id,
)
from fieldmark.utils.arrays import quantize_int8
from fieldmark.utils.cache import Arrays, get_stored_key
from fieldmark.utils.files import AnyPath, read_permissions, write_atomically
from fieldmark.utils.progress import escape_control_characters

PACKAGED_GUIDES_DIRECTORY = Path(__file__).parents[1] / "trained"
PACKAGED_GUIDE_NAMES = ("birds",)

# Data files, under their names in the manifest. On disk, the checksum precedes the suffix.
CLASSIFIER_FILE = "classifier.safetensors"
FEATURES_FILE = "features.safetensors"
LOCALIZERS_FILE = "finders.safetensors"
KEYPOINT_NETWORK_FILE = "keypoints.onnx"
PHOTO_LIST_FILE = "photos.json"
REMOVALS_FILE = "removed.json"
SIMILARITY_FILE = "similarity.safetensors"
# Entries that the manifest does not list.
JUDGMENTS_FILE = "judgments.sqlite"
LOCK_FILE = ".lock"
PHOTO_DIRECTORY = "photos"

DATA_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_-]{0,39}\.(safetensors|json|onnx)")
DATA_FILENAME_PATTERN = re.compile(r"[a-z][a-z0-9_-]{0,39}-[0-9a-f]{20}\.(safetensors|json|onnx)")
COPY_FILENAME_PATTERN = re.compile(r"[0-9a-f]{20}\.jpg")
CHECKSUM_PATTERN = re.compile(r"-[0-9a-f]{20}(?=\.\w+$)")
CHECKSUM_GLOB = f"-{'[0-9a-f]' * 20}"

# Enough for about 400,000 photos.
MAX_BYTES_BY_SUFFIX = {".safetensors": 4096 << 20, ".json": 512 << 20, ".onnx": 64 << 20}
MAX_MANIFEST_BYTES = 64 << 20
MAX_CAUSE_LENGTH = 300  # an error's cause may quote untrusted text
MAX_READ_ATTEMPTS = 20

SCALE_KEY_SUFFIX = ":step"  # appended to a quantized array's key, for its per-row scales
MIN_QUANTIZED_SIZE = 4096  # a smaller array saves little, and may be a parameter that must be exact

PHOTO_LIST_ADAPTER = TypeAdapter(list[GuidePhoto])


class GuideChangedError(GuideError):
    """A file that an open guide needs has been replaced since the guide was opened."""

    def __init__(self, directory: Path) -> None:
        super().__init__(f"The guide {directory} was changed while it was open. Open it again.")
        self._directory = directory

    def __reduce__(self) -> tuple[object, ...]:
        return GuideChangedError, (self._directory,)


def create_damage_error(directory: Path, cause: str) -> GuideError:
    """Return the one-line error for a damaged guide. `cause` may quote untrusted text."""
    message = f"The guide {directory} is damaged: {cause[:MAX_CAUSE_LENGTH]}."
    return GuideError(escape_control_characters(f"{message} Copy it again, or build it again."))


def resolve_guide_path(path: AnyPath) -> Path:
    """Return the packaged guide that `path` names, unless `path` exists. `:birds` forces that."""
    text = os.fspath(path)
    if text.removeprefix(":") in PACKAGED_GUIDE_NAMES and not os.path.lexists(text):
        return PACKAGED_GUIDES_DIRECTORY / text.removeprefix(":")
    if text in PACKAGED_GUIDE_NAMES and not os.path.lexists(Path(text, GUIDE_MANIFEST)):
        raise GuideError(f"./{text} is not a guide. For the packaged guide, write :{text}.")
    return Path(path)


def get_copy_path(directory: Path, photo_id: str) -> Path:
    """Return the path of a training photo's downscaled copy."""
    return directory / PHOTO_DIRECTORY / f"{photo_id}.jpg"


def get_data_path(directory: Path, name: str, checksum: str) -> Path:
    """Return the path of the data file that the manifest lists as `name`."""
    return directory / name.replace(".", f"-{checksum}.")


def is_regular(path: Path, *, is_directory: bool = False) -> bool:
    """Return whether `path` is a regular file, or else a real directory. Follows no link."""
    mode = path.lstat().st_mode
    return stat.S_ISDIR(mode) and not path.is_junction() if is_directory else stat.S_ISREG(mode)


def find_irregular_entries(directory: Path) -> list[Path]:
    """Return the lock file and the photo directory, where they are links or special files."""
    irregular = []
    for name in (LOCK_FILE, PHOTO_DIRECTORY):
        with suppress(FileNotFoundError):
            if not is_regular(directory / name, is_directory=name == PHOTO_DIRECTORY):
                irregular.append(directory / name)
    return irregular


def find_predecessor(path: Path) -> Path | None:
    """Return the regular file that `path` supersedes: itself, or its name with another checksum."""
    pattern, checksum_count = CHECKSUM_PATTERN.subn(CHECKSUM_GLOB, path.name)
    versions = path.parent.glob(pattern) if checksum_count else ()
    existing = [file for file in (path, *versions) if os.path.isfile(file) and is_regular(file)]
    # The oldest is in use. A later version is left from an unfinished change.
    return min(existing, key=os.path.getmtime, default=None)


def read_regular_file(path: Path, max_bytes: int) -> bytes:
    """Read `path`, or raise `OSError` for a link, a pipe, a device or more than `max_bytes`."""
    if not is_regular(path):
        raise OSError("it is a link or a special file")
    if path.stat().st_size > max_bytes:
        raise OSError(f"it is larger than {max_bytes >> 20} MB")
    return path.read_bytes()


def read_manifest(directory: Path) -> Manifest:
    """Read, validate and migrate a guide's manifest, or raise `GuideError`."""
    if not os.path.exists(directory):
        raise GuideError(
            f"There is no guide at {directory}. Check the path, or make one with `fieldmark build`."
        )
    if not os.path.lexists(directory / GUIDE_MANIFEST):
        raise GuideError(
            f"{directory} is not a guide: it has no {GUIDE_MANIFEST}. "
            "Give a directory that `fieldmark build` wrote."
        )
    with _translate_read_errors(directory, GUIDE_MANIFEST):
        content = read_regular_file(directory / GUIDE_MANIFEST, MAX_MANIFEST_BYTES)
        if (version := ManifestHeader.model_validate_json(content).format) > FORMAT_VERSION:
            raise GuideError(
                f"{directory} has format {version}, and this fieldmark reads up to "
                f"{FORMAT_VERSION}. Upgrade fieldmark."
            )
        manifest = Manifest.model_validate_json(content)
        for name in manifest.files:
            if not DATA_NAME_PATTERN.fullmatch(name):
                raise ValueError(f"{name!r} cannot name a data file")
        if irregular := find_irregular_entries(directory):
            raise create_damage_error(directory, f"{irregular[0].name} is a link or a special file")
        return _migrate_manifest(directory, manifest)


def read_verified_file(directory: Path, manifest: Manifest, name: str) -> bytes:
    """Read a data file and verify its checksum. The keypoint network is also validated."""
    if name not in manifest.files:
        raise create_damage_error(directory, f"{GUIDE_MANIFEST} lists no {name}")
    checksum = manifest.files[name]
    path = get_data_path(directory, name, checksum)
    with _translate_read_errors(directory, path.name):
        try:
            content = read_regular_file(path, MAX_BYTES_BY_SUFFIX[path.suffix])
        except FileNotFoundError as error:
            # The path exists again if a second change has restored the same file.
            if read_manifest(directory).files.get(name) != checksum or path.exists():
                raise GuideChangedError(directory) from error
            raise
        if derive_id(content) != checksum:
            raise create_damage_error(directory, f"{path.name} does not match its checksum")
        if name == KEYPOINT_NETWORK_FILE:
            validation.check_network(content, manifest)
    return content


def read_arrays(directory: Path, manifest: Manifest, name: str) -> Arrays:
    """Read and validate a safetensors data file. Quantized arrays are returned as float32."""
    content = read_verified_file(directory, manifest, name)
    with _translate_read_errors(directory, name):
        try:
            arrays = _dequantize_arrays(safetensors.numpy.load(content))
        except KeyError as error:
            raise ValueError(f"numpy has no dtype {error}") from error
        validation.check_finite(arrays)
        if name in (CLASSIFIER_FILE, FEATURES_FILE, LOCALIZERS_FILE, SIMILARITY_FILE):
            validation.check_floats(arrays)
        if name == FEATURES_FILE:
            validation.check_features(arrays, manifest)
    return arrays


def read_photos(directory: Path, manifest: Manifest) -> list[GuidePhoto]:
    """Read and validate the list of training subjects."""
    content = read_verified_file(directory, manifest, PHOTO_LIST_FILE)
    with _translate_read_errors(directory, PHOTO_LIST_FILE):
        photos = PHOTO_LIST_ADAPTER.validate_json(content)
        validation.check_photos(photos, manifest)
    return photos


def read_copy_paths(directory: Path, manifest: Manifest) -> set[Path]:
    """Return the files that the photo directory should hold."""
    photos = read_photos(directory, manifest) if PHOTO_LIST_FILE in manifest.files else []
    return {get_copy_path(directory, photo.copy_id) for photo in photos}


def retry_on_change[Value](read: Callable[[], Value]) -> Value:
    """Call `read`, which starts from the manifest, until no concurrent change interrupts it.

    Readers take no lock, so that a guide can be read-only.
    """
    for _ in range(MAX_READ_ATTEMPTS - 1):
        with suppress(GuideChangedError):
            return read()
    return read()


def write_guide_file(path: Path, content: bytes, sources: Iterable[Path] = ()) -> None:
    """Write `path` atomically. Its name is durable once its directory is synced.

    It keeps the permissions of its predecessor. Without one, it is no more readable than
    `sources` and the manifest beside it.
    """
    sources = [*sources, path.with_name(GUIDE_MANIFEST)]
    permissions = read_permissions(find_predecessor(path))
    with write_atomically(path, sync=True, permissions=permissions, sources=sources) as file:
        file.write(content)


def write_data_files(directory: Path, files: dict[str, bytes]) -> dict[str, str]:
    """Write the content of each name in `files`, and return the checksums for the manifest."""
    checksums = {name: derive_id(content) for name, content in files.items()}
    for name, content in files.items():
        if not DATA_NAME_PATTERN.fullmatch(name):
            raise ValueError(f"expected a name like {FEATURES_FILE}, got {name!r}")
        if len(content) > MAX_BYTES_BY_SUFFIX[Path(name).suffix]:
            raise GuideError(f"The guide's {name} would be too large to read. Use fewer photos.")
        write_guide_file(get_data_path(directory, name, checksums[name]), content)
    return checksums


def add_data_files(directory: Path, manifest: Manifest, files: dict[str, bytes]) -> Manifest:
    """Write data files, and return a copy of `manifest` that lists them."""
    checksums = write_data_files(directory, files)
    return manifest.model_copy(update={"files": manifest.files | checksums})


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Write `manifest` in the current format, after every file that it lists is durable."""
    sync_directory(directory / PHOTO_DIRECTORY)
    sync_directory(directory)
    current = manifest.model_copy(update={"format": FORMAT_VERSION})
    write_guide_file(directory / GUIDE_MANIFEST, current.model_dump_json(indent=1).encode())
    sync_directory(directory)


def sync_directory(directory: Path) -> None:
    """Make a directory's entries durable. Windows and some network drives have no way to."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if sys.platform == "darwin":  # its fsync does not flush the drive's cache
                import fcntl

                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        finally:
            os.close(descriptor)


def serialize_models(**models: Any) -> bytes:
    """Serialize dataclasses of arrays as one safetensors file. `storage.models` has the keys."""
    arrays = {
        f"{name}.{get_stored_key(field)}": getattr(model, field.name)
        for name, model in models.items()
        for field in fields(model)
    }
    return _serialize_arrays(arrays)


def serialize_quantized(arrays: Arrays) -> bytes:
    """Serialize `arrays` as safetensors, with large float arrays in int8 and a scale per row."""
    quantized = dict(arrays)
    for name, array in arrays.items():
        if array.dtype.kind == "f" and array.size >= MIN_QUANTIZED_SIZE:
            quantized[name], scales = quantize_int8(array.astype(np.float32))
            quantized[name + SCALE_KEY_SUFFIX] = scales
    return _serialize_arrays(quantized)


def _migrate_manifest(directory: Path, manifest: Manifest) -> Manifest:
    """Add in memory the fields that an earlier format lacks. `format` keeps the stored value."""
    if manifest.format == 1:
        # A guide has one copy per photo. A packed guide has none, and only a subject count.
        copy_count = len(list((directory / PHOTO_DIRECTORY).glob("[!.]*.jpg")))
        photo_count = min(copy_count, manifest.subject_count) or manifest.subject_count
        return manifest.model_copy(update={"photo_count": photo_count})
    return manifest


def _serialize_arrays(arrays: Arrays) -> bytes:
    return safetensors.numpy.save({name: array.copy(order="C") for name, array in arrays.items()})


def _dequantize_arrays(arrays: Arrays) -> Arrays:
    """Invert `serialize_quantized`, or raise `ValueError` if scales do not match their array."""
    dequantized = dict(arrays)
    for scale_key in (key for key in arrays if key.endswith(SCALE_KEY_SUFFIX)):
        name = scale_key.removesuffix(SCALE_KEY_SUFFIX)
        scales, codes = dequantized.pop(scale_key), arrays.get(name)
        if (
            codes is None
            or codes.dtype != np.int8
            or scales.dtype != np.float32
            or scales.shape != (*codes.shape[:-1], 1)
        ):
            raise ValueError(f"{scale_key!r} does not match an int8 array {name!r}")
        with np.errstate(all="ignore"):  # `read_arrays` rejects values that are not finite
            dequantized[name] = codes * scales
    return dequantized


@contextmanager
def _translate_read_errors(directory: Path, name: str) -> Iterator[None]:
    """Report I/O and validation errors as damage to the file `name`."""
    try:
        yield
    except OSError as error:
        cause = f"cannot read {name} ({error.strerror or error})"
        raise create_damage_error(directory, cause) from error
    except ValidationError as error:
        first_error = error.errors()[0]
        detail = " ".join([*map(str, first_error["loc"]), first_error["msg"]])
        raise create_damage_error(directory, f"{name} is not valid ({detail})") from error
    except (ValueError, SafetensorError) as error:
        raise create_damage_error(directory, f"{name} is not valid ({error})") from error

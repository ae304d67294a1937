"""Writes output files, and replaces an existing one only on request."""

import io
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO, TextIO

from PIL import Image

from fieldmark.errors import OutputError
from fieldmark.utils.cache import compute_digest
from fieldmark.utils.files import (
    AnyPath,
    create_file,
    create_if_missing,
    read_permissions,
    write_atomically,
)

JPEG_QUALITY = 90
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` while writing `path` into an `OutputError`."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Free disk space, or choose another path."
        ) from error


def check_output_path(path: Path, overwrite: bool) -> None:
    """Raise `OutputError` if `path` cannot be written, so that a long job fails at its start."""
    if os.path.isdir(path):
        raise OutputError(f"{path} is a directory. Give the path of a file.")
    if os.path.exists(path) and not overwrite:
        raise OutputError(f"{path} exists. Choose another name, or pass `overwrite`.")
    with translate_write_errors(path):
        with suppress(FileNotFoundError):
            path.lstat()  # fails if the name is too long
        ancestor = next(parent for parent in path.absolute().parents if parent.exists())
        tempfile.TemporaryFile(dir=ancestor).close()


def check_image_path(path: Path, overwrite: bool) -> None:
    """As `check_output_path`, and also require the suffix of an image format."""
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        raise OutputError(f"Cannot infer the format of {path}. End its name with .png or .jpg.")
    check_output_path(path, overwrite)


@contextmanager
def open_text_output(
    path: Path, overwrite: bool, encoding: str = "utf-8", sources: Iterable[Path] = ()
) -> Iterator[TextIO]:
    """Open a text output. A new file is no more readable than the files in `sources`."""
    check_output_path(path, overwrite)
    with _open_output(path, sources) as file, io.TextIOWrapper(file, encoding, newline="") as text:
        yield text


def write_text(text: str, path: AnyPath, overwrite: bool, sources: Iterable[Path] = ()) -> None:
    """Write `text` as UTF-8. A new file is no more readable than the files in `sources`."""
    with open_text_output(Path(path), overwrite, sources=sources) as file:
        file.write(text)


def save_image(
    image: Image.Image,
    path: Path | None,
    default_path: Path,
    overwrite: bool,
    sources: Sequence[Path] = (),
) -> Path:
    """Save at `path` or, if that is None, at an unused variant of `default_path`. Return the path.

    A new file is no more readable than the files in `sources`.
    """
    if path is None:
        return save_image_numbered(image, default_path, sources)
    check_image_path(path, overwrite)
    with _open_output(path, sources) as file:
        image.save(file, quality=JPEG_QUALITY)
    return path


def save_image_numbered(image: Image.Image, path: Path, sources: Sequence[Path] = ()) -> Path:
    """Save at the first of `iter_numbered_paths(path)` that does not exist, and return it."""
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        new_path = next(
            filter(partial(create_if_missing, sources=sources), iter_numbered_paths(path))
        )
        try:
            image.save(new_path, quality=JPEG_QUALITY)
        except BaseException:
            new_path.unlink()
            raise
    return new_path


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, and then `path` with -2, -3 and so on appended to its stem."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in count(2))


class TemporaryFiles:
    """Provides the temporary files of one run, one at a time.

    Their name derives from the run's output path, so a resumed run deletes a killed run's file.
    """

    def __init__(self, output: Path | None = None) -> None:
        run_id = compute_digest(os.path.realpath(output)) if output else uuid.uuid4().hex
        self.filename = f".fieldmark-{run_id[:12]}.part"

    @contextmanager
    def reserve_path(self, directory: Path) -> Iterator[Path]:
        """Yield an unused path in `directory`, and delete any file there afterwards."""
        path = directory / self.filename
        directory.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        try:
            yield path
        finally:
            with suppress(OSError):
                path.unlink()


def move_if_absent(source: Path, destination: Path) -> bool:
    """Move `source` to `destination`, or return False if that exists."""
    try:
        os.link(source, destination)  # unlike a rename, this cannot replace a file
    except OSError:
        if os.path.lexists(destination):
            return False
        source.rename(destination)  # memory cards and some network drives have no hard links
    else:
        source.unlink()
    return True


@contextmanager
def _open_output(path: Path, sources: Iterable[Path]) -> Iterator[BinaryIO]:
    """Write a new file in place. Replace an existing one atomically, and keep its permissions."""
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        target = path.resolve()
        if target.exists():
            with write_atomically(
                target,
                # Pillow infers the format from the suffix.
                temporary_path=target.with_name(f".{uuid.uuid4().hex}{path.suffix}"),
                permissions=read_permissions(target),
                sources=sources,
            ) as file:
                yield file
            return
        file = create_file(target, sources=sources)
        try:
            with file:
                yield file
        except BaseException:
            if target.exists() and not target.stat().st_size:
                target.unlink()
            raise

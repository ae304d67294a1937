"""DeepLabCut projects: `config.yaml`, and a `CollectedData` CSV per video in `labeled-data`.

Videos, scorer and body parts are selected as in DeepLabCut's `merge_annotateddatasets`.
"""

import math
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from fieldmark.datasets.annotations import (
    VISIBLE,
    AffineTransform,
    RawAnnotation,
    build_collection,
    try_read_geometry,
    validate_keypoint_names,
)
from fieldmark.datasets.locator import (
    PhotoLocator,
    PhotoReference,
    fold_name,
    join_normalized,
    parse_portable_path,
)
from fieldmark.datasets.records import Collection
from fieldmark.errors import CollectionError
from fieldmark.utils.arrays import Array
from fieldmark.utils.progress import log
from fieldmark.utils.text import DelimitedTable, Row, read_yaml

CONFIG_NAME = "config.yaml"
FRAMES_DIRECTORY_NAME = "labeled-data"
TABLE_GLOB = "CollectedData*"
UNIQUE_INDIVIDUAL = "single"  # has the `uniquebodyparts`, such as an arena's corners
DEFAULT_LABEL = "animal"  # a project has no classes
# The formats that DeepLabCut's labelling GUI opens. It shows them without their EXIF orientation.
GUI_SUFFIXES = (".jpg", ".jpeg", ".png")
YAML_TRUE_VALUES = ("true", "yes", "on")
MAX_LISTED_NAMES = 10  # in one message

type _Pose = tuple[tuple[str, ...], Array]  # body part names, and x, y and flag for each


@dataclass(frozen=True)
class _ProjectConfig:
    """What `config.yaml` selects. An empty field selects everything."""

    scorer: str = ""
    video_names: frozenset[str] = frozenset()  # folded names of directories in `labeled-data`
    bodyparts: tuple[str, ...] = ()
    bodyparts_key: str = "bodyparts"  # the key that lists them, for messages


def is_project(directory: Path) -> bool:
    """Return whether `directory` is a project, or its `labeled-data`."""
    frames = _get_frames_directory(directory)
    has_config = os.path.isfile(directory / CONFIG_NAME)
    return os.path.isdir(frames) and (has_config or any(frames.glob(f"*/{TABLE_GLOB}")))


def is_project_config(settings: dict[str, Any]) -> bool:
    """Return whether a parsed YAML file is a project's config."""
    return bool(settings.keys() & {"bodyparts", "multianimalbodyparts", "video_sets"})


def is_label_table(table: DelimitedTable) -> bool:
    """Return whether `table` has the header of a `CollectedData` CSV."""
    return table.iter_rows_from_header(lambda row: row[0].lower() == "bodyparts") is not None


def read_project(root: Path, keypoints: bool) -> Collection:
    """Read the project whose directory, `labeled-data` or config is `root`.

    The config's `project_path` is ignored, because it is often stale.
    """
    directory = root if root.is_dir() else root.parent
    frames = _get_frames_directory(directory)
    config = _read_config(_get_config_path(frames) if root.is_dir() else root)
    paths = _find_tables(sorted(frames.glob("[!.]*/"))) or _find_tables([directory])
    if not (paths := _select_tables(paths, config)):
        raise CollectionError(
            f"{frames} contains no CollectedData CSV. Label frames in DeepLabCut and save them, "
            "or put that directory beside config.yaml."
        )
    if hdf5_path := next((path for path in paths if path.suffix == ".h5"), None):
        raise create_hdf5_error(hdf5_path)
    return _read_tables(root, map(DelimitedTable, paths), frames, config, keypoints)


def read_label_table(table: DelimitedTable, keypoints: bool) -> Collection:
    """Read one table: a video's, or the merged one in `training-datasets`.

    Within a project, its config selects the body parts.
    """
    ancestors = [join_normalized(table.path.parent, "../" * depth or ".") for depth in range(4)]
    frames = next(filter(os.path.isdir, (path / FRAMES_DIRECTORY_NAME for path in ancestors)), None)
    config = _read_config(_get_config_path(frames)) if frames else _ProjectConfig()
    return _read_tables(table.path, [table], frames or ancestors[0], config, keypoints)


def create_hdf5_error(path: Path) -> CollectionError:
    """Return the error for a table that exists only as HDF5."""
    return CollectionError(
        f"{path} is HDF5, and only the CSV beside it can be read. To write that, save the labels "
        f"in DeepLabCut again, or run pandas.read_hdf({path.name!r}).to_csv('{path.stem}.csv')."
    )


class _LabelTable:
    """Reads the columns of `bodyparts`, or of every body part if that is empty.

    `unique_bodyparts` and `unlisted_bodyparts` name the columns that it skips. Individuals are not
    selected by name, because DeepLabCut selects them by position.
    """

    def __init__(self, table: DelimitedTable, bodyparts: Sequence[str]) -> None:
        self._table = table
        self._rows = table.iter_rows_from_header(_is_header) or iter(())
        header = self._read_header()
        self._coords = header["coords"]
        columns, names = _find_x_columns(header), header["bodyparts"]
        spellings = {_normalize_bodypart(name): name for name in bodyparts}
        selected = {
            x: spellings.get(key, names[x])
            for group in columns.values()
            for x in group
            if (key := _normalize_bodypart(names[x])) in spellings or not bodyparts
        }
        # In a table without animals, the unique body parts are the subject.
        is_subject = len(columns) == 1 and selected
        unique_columns = [] if is_subject else columns.pop(UNIQUE_INDIVIDUAL, [])
        self.unique_bodyparts = [names[x] for x in unique_columns]
        self.unlisted_bodyparts = [
            names[x] for group in columns.values() for x in group if x not in selected
        ]
        # The body parts of each individual, and their x columns. Each y is in the next column.
        self.individuals = [
            (validate_keypoint_names([selected[x] for x in x_columns], names.location), x_columns)
            for group in columns.values()
            if (x_columns := [x for x in group if x in selected])
        ]

    def iter_frames(self) -> Iterator[tuple[Row, str, list[_Pose]]]:
        """Yield each row, its frame's path below `labeled-data`, and its labelled poses."""
        cells = self._coords.cells
        path_column_count = next(index for index, cell in enumerate(cells) if index and cell)
        for row in self._rows:
            row.check_column_count(len(cells))
            poses = [self._parse_pose(row, *individual) for individual in self.individuals]
            path = parse_portable_path("/".join(filter(None, row.cells[:path_column_count])))
            yield row, _strip_project_path(path), [pose for pose in poses if pose[1].any()]

    def _read_header(self) -> dict[str, Row]:
        header = {}
        for row in self._rows:
            header[row[0].lower()] = row
            if not _is_header(row):
                break
        if not {"bodyparts", "coords"} <= header.keys():
            raise CollectionError(
                f"{self._table.path} lacks the header rows 'bodyparts' and 'coords'. "
                "Save the labels in DeepLabCut again."
            )
        return header

    def _parse_pose(self, row: Row, names: tuple[str, ...], x_columns: list[int]) -> _Pose:
        parse_number = self._table.parse_number
        xy = np.array([[parse_number(row, x), parse_number(row, x + 1)] for x in x_columns])
        is_incomplete = np.isnan(xy).sum(axis=1) == 1
        if is_incomplete.any():
            raise CollectionError(
                f"{row.location}: {names[is_incomplete.argmax()]!r} has only one of x and y. "
                "Fill both cells, or clear both."
            )
        is_labelled = np.isfinite(xy).all(axis=1, keepdims=True)
        return names, np.where(is_labelled, np.column_stack([xy, np.full(len(xy), VISIBLE)]), 0.0)


def _get_frames_directory(directory: Path) -> Path:
    is_frames_directory = directory.resolve().name == FRAMES_DIRECTORY_NAME
    return directory if is_frames_directory else directory / FRAMES_DIRECTORY_NAME


def _get_config_path(frames_directory: Path) -> Path:
    return join_normalized(frames_directory, f"../{CONFIG_NAME}")


def _read_config(path: Path) -> _ProjectConfig:
    """Read `path`, or return a config that selects everything if there is no such file."""
    settings = read_yaml(path) if path.is_file() else {}
    scorer, flag = settings.get("scorer"), settings.get("multianimalproject")
    is_multi_animal = isinstance(flag, str) and flag.lower() in YAML_TRUE_VALUES
    has_bodyparts = isinstance(settings.get("bodyparts"), list)
    key = "bodyparts" if has_bodyparts and not is_multi_animal else "multianimalbodyparts"
    # A Windows path splits at either slash, so a project may come from any system.
    videos = [PureWindowsPath(video).stem for video in _get_strings(settings, "video_sets")]
    return _ProjectConfig(
        scorer if isinstance(scorer, str) else "",
        frozenset(map(fold_name, videos)),
        _get_strings(settings, key),
        key,
    )


def _get_strings(settings: dict[str, Any], key: str) -> tuple[str, ...]:
    """Return the strings of a list, or the keys of a mapping."""
    values = settings.get(key)
    if not isinstance(values, list | dict):
        return ()
    return tuple(value for value in values if isinstance(value, str))


def _find_tables(directories: Iterable[Path]) -> list[Path]:
    """Return each table's CSV, or its HDF5 file if it has none."""
    paths: list[Path] = []
    for directory in directories:
        by_name = {
            path.stem.casefold(): path
            for suffix in (".h5", ".csv")
            for path in directory.glob(f"{TABLE_GLOB}{suffix}", case_sensitive=False)
        }
        paths += sorted(by_name.values())
    return paths


def _select_tables(paths: list[Path], config: _ProjectConfig) -> list[Path]:
    """Return the tables that DeepLabCut would train on, and warn of the others.

    If `video_sets` matches no table, every video is read, as DeepLabCut does for a moved project.
    """
    expected_stem = fold_name(f"CollectedData_{config.scorer}")
    selected = [path for path in paths if fold_name(path.stem) == expected_stem] or paths
    others = [f"{path.parent.name}/{path.name}" for path in sorted({*paths} - {*selected})]
    _warn_skipped(f"tables that are not those of 'scorer' {config.scorer!r}", others)
    videos = {path.parent.name for path in selected}
    if listed := {video for video in videos if fold_name(video) in config.video_names}:
        _warn_skipped("labelled videos that 'video_sets' does not list", sorted(videos - listed))
        return [path for path in selected if path.parent.name in listed]
    if config.video_names:
        log.info("'video_sets' lists none of the labelled videos, so it is ignored.")
    derived = {video for video in videos if _is_derived(video, videos)}
    _warn_skipped("directories that DeepLabCut derived from other videos", sorted(derived))
    return [path for path in selected if path.parent.name not in derived]


def _is_derived(video: str, videos: set[str]) -> bool:
    """Return whether the directory has frames with drawn labels, or crops of another's frames."""
    is_crop = video.endswith("_cropped") and video.removesuffix("_cropped") in videos
    return is_crop or video.endswith("_labeled")


def _warn_skipped(description: str, names: list[str]) -> None:
    """Log one warning that lists the first distinct `names`, if there are any."""
    if names := list(dict.fromkeys(names)):
        omitted_count = len(names) - MAX_LISTED_NAMES
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        log.warning("Skipped %s: %s%s.", description, ", ".join(names[:MAX_LISTED_NAMES]), suffix)


def _is_header(row: Row) -> bool:
    return row[0].lower() in ("scorer", "individuals", "bodyparts") and len(row.cells) > 2


def _find_x_columns(header: dict[str, Row]) -> dict[str, list[int]]:
    """Return the indices of the x columns by individual."""
    coords, individuals = header["coords"], header.get("individuals")
    axes = [cell.lower() for cell in coords.cells]
    columns: dict[str, list[int]] = defaultdict(list)
    for column, axis in enumerate(axes):
        if axis == "x" and coords[column + 1].lower() == "y":
            columns[individuals[column] if individuals else ""].append(column)
    pair_count = sum(map(len, columns.values()))
    if not pair_count or not pair_count == axes.count("x") == axes.count("y"):
        raise CollectionError(
            f"{coords.location}: expected a column x, then a column y, for each body part. "
            "Correct that line."
        )
    return columns


def _normalize_bodypart(name: str) -> str:
    """Return a key that ignores the type of whitespace and the Unicode normal form."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def _strip_project_path(path: PurePosixPath) -> str:
    if FRAMES_DIRECTORY_NAME not in path.parts[:-1]:
        return str(path)
    return f"/{path}".rpartition(f"/{FRAMES_DIRECTORY_NAME}/")[2]


def _read_tables(
    root: Path,
    tables: Iterable[DelimitedTable],
    frames_directory: Path,
    config: _ProjectConfig,
    keypoints: bool,
) -> Collection:
    """A frame's labels come from its first row that has any. Frames are sorted by path."""
    by_frame: dict[Path, list[RawAnnotation]] = {}
    unlabelled: dict[str, str] = {}
    unique, unlisted, has_bodyparts = [], [], False
    for table in tables:
        labels = _LabelTable(table, config.bodyparts)
        unique += labels.unique_bodyparts
        unlisted += labels.unlisted_bodyparts
        has_bodyparts |= bool(labels.individuals)
        frames = list(labels.iter_frames())
        references = [PhotoReference(path) for _, path, poses in frames if poses]
        locator = PhotoLocator([frames_directory, table.path.parent], references)
        for row, path, poses in frames:
            if not poses:
                unlabelled[path] = f"{path} ({row.location})"
                continue
            photo = locator.locate(path, row.location)
            if photo.path.is_relative_to(frames_directory):
                photo = replace(photo, base_directory=frames_directory)
            annotations = [
                RawAnnotation(photo, DEFAULT_LABEL, keypoint_names=names, keypoints=values)
                for names, values in poses
            ]
            by_frame.setdefault(photo.path, annotations)
    setting = f"{config.bodyparts_key!r} in the project's config"
    if not has_bodyparts:
        raise CollectionError(
            f"{root}: {setting} lists none of the labelled body parts, such as "
            f"{(unlisted + unique)[0]!r}. Correct that list."
        )
    _warn_skipped(f"body parts that {setting} does not list", unlisted)
    _warn_skipped("'uniquebodyparts', which belong to no animal", unique)
    annotations, empty_frames = _transform_to_upright(by_frame)
    unannotated_photos = [*unlabelled.values(), *empty_frames]
    return build_collection(root, annotations, unannotated_photos, keypoints, config.bodyparts)


def _transform_to_upright(
    by_frame: dict[Path, list[RawAnnotation]],
) -> tuple[list[RawAnnotation], list[str]]:
    """Unlabel the keypoints outside their frame, as DeepLabCut does, and transform the others.

    Returns:
        The annotations that have a keypoint left, and the paths of the frames without any.
    """
    annotations: list[RawAnnotation] = []
    empty_frames, outside = [], []
    for path in sorted(by_frame):
        stored_size, transform = _read_frame_geometry(path)
        previous_count = len(annotations)
        for raw in by_frame[path]:
            xy, is_labelled = raw.keypoints[:, :2], raw.keypoints[:, 2] > 0
            is_inside = ((xy > 0) & (xy < stored_size)).all(axis=1)
            indices = np.flatnonzero(is_labelled & ~is_inside)
            outside += [(raw.keypoint_names[index], path) for index in indices]
            if is_inside.any():
                masked = replace(raw, keypoints=np.where(is_inside[:, None], raw.keypoints, 0.0))
                annotations.append(transform.transform_annotation(masked))
        if len(annotations) == previous_count:
            empty_frames.append(str(path))
    if outside:
        message = "Skipped %d keypoints outside their frame, such as %r in %s."
        log.warning(message, len(outside), *outside[0])
    return annotations, empty_frames


def _read_frame_geometry(path: Path) -> tuple[tuple[float, float], AffineTransform]:
    """Return the size at which a frame was labelled, and the transform to the upright frame."""
    if (photo := try_read_geometry(path)) is None:
        return (math.inf, math.inf), AffineTransform()
    if path.suffix.lower() not in GUI_SUFFIXES:
        return photo.size, AffineTransform()
    return photo.stored_size, AffineTransform.from_orientation(photo)

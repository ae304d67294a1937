"""Writes a guide with ten times the photos and classes of another, for timing only.

python scale_guide.py GUIDE OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

import fieldmark
from fieldmark.classification.kernel_ridge import KernelRidgeClassifier
from fieldmark.classification.open_set import MahalanobisScorer
from fieldmark.storage import guide_files
from fieldmark.storage.manifest import derive_id
from fieldmark.storage.models import STORED_ARRAYS

COPY_INDICES = range(10)
CLASS_AXES = {
    key: axes.split().index("classes")
    for key, axes in (
        STORED_ARRAYS[KernelRidgeClassifier] | STORED_ARRAYS[MahalanobisScorer]
    ).items()
    if "classes" in axes
}


def main(source: Path, output_directory: Path) -> None:
    guide = fieldmark.Guide.open(source)
    manifest = guide.manifest
    classes = [
        record.model_copy(
            update={"id": derive_id(f"{record.id}{index}"), "name": f"{record.name} {index}"}
        )
        for index in COPY_INDICES
        for record in manifest.classes
    ]
    photos = [
        record.model_copy(
            update={
                "id": derive_id(f"{record.id}{index}"),
                "class_id": derive_id(f"{record.class_id}{index}"),
            }
        )
        for index in COPY_INDICES
        for record in guide.album.photos
    ]
    # Rolling the feature dimensions separates each copy's classes from the others'.
    features = {
        part: np.vstack([np.roll(rows, index, axis=1) for index in COPY_INDICES])
        for part, rows in guide.album.features_by_part.items()
    }
    arrays = guide_files.read_arrays(source, manifest, guide_files.CLASSIFIER_FILE)
    for name, array in arrays.items():
        if (axis := CLASS_AXES.get(name.rpartition(".")[2])) is not None:
            arrays[name] = np.concatenate([array] * len(COPY_INDICES), axis)
    files = {
        name: guide_files.read_verified_file(source, manifest, name) for name in manifest.files
    } | {
        guide_files.PHOTO_LIST_FILE: guide_files.PHOTO_LIST_ADAPTER.dump_json(photos),
        guide_files.FEATURES_FILE: safetensors.numpy.save(features),
        guide_files.CLASSIFIER_FILE: safetensors.numpy.save(arrays),
    }
    changes = {
        "classes": classes,
        "photo_count": len(COPY_INDICES) * guide.info.photos,
        "similarity": {},
        "files": guide_files.write_data_files(output_directory, files),
    }
    guide_files.write_manifest(output_directory, manifest.model_copy(update=changes))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

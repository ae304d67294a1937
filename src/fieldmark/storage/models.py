"""The keys and shapes of the models in a guide's safetensors files, and their loader.

An array is stored as `MODEL_NAME.KEY`, such as `classifier.centres`. The key is the `alias` in its
dataclass field's metadata, or else the field's name. Keys are part of the guide format.
"""

from dataclasses import fields
from pathlib import Path
from typing import Any, cast

from fieldmark.classification.kernel_ridge import KernelRidgeClassifier
from fieldmark.classification.open_set import DomainGate, MahalanobisScorer, NearestNeighborScorer
from fieldmark.classification.svm import LinearSvm
from fieldmark.detection.foreground import ForegroundModel
from fieldmark.detection.model import DILATIONS, OUTPUT_COUNT, DetectionHead
from fieldmark.detection.pruning import TokenRegressor
from fieldmark.regions.localization import RegionDetector
from fieldmark.similarity.space import PerceptualSpace
from fieldmark.storage.guide_files import create_damage_error
from fieldmark.utils.cache import Arrays, get_stored_key

ANY_SHAPE = "..."

# Each stored class, its keys, and the axes of each array. Within one model, axes of the same name
# have the same length.
STORED_ARRAYS: dict[type, dict[str, str]] = {
    KernelRidgeClassifier: {
        "part_weights": "parts",
        "centres": "parts embed_dim",
        "projections": "parts embed_dim components",
        "exemplars": "exemplars parts components",
        "coefficients": "exemplars classes",
    },
    LinearSvm: {
        "part_weights": "parts",
        "centres": "parts embed_dim",
        "coefficients": "parts embed_dim classes",
        "biases": "classes",
    },
    NearestNeighborScorer: {"examples": "exemplars embed_dim", "usual": "1"},
    DomainGate: {"typical": "embed_dim", "threshold": "1"},
    MahalanobisScorer: {
        "centres": "parts embed_dim",
        "axes": "parts embed_dim embed_dim",
        "spreads": "parts embed_dim",
        "means": "classes parts embed_dim",
    },
    ForegroundModel: {"direction": "embed_dim", "offset": "1"},
    DetectionHead: {
        "input_weights": "embed_dim channels",
        "input_bias": "channels",
        "conv_weights": "layers neighbors channels",
        "conv_biases": "layers channels",
        "output_weights": "channels outputs",
        "output_bias": "outputs",
        "calibration": "2",
    },
    TokenRegressor: {"encoder": "embed_dim rank", "decoder": "rank embed_dim", "bias": "embed_dim"},
    RegionDetector: {"template": "embed_dim", "sigmoid": "2"},
    PerceptualSpace: {
        "subject_axes": "embed_dim subject_components",
        "detail_axes": "embed_dim detail_components",
        "class_means": "classes coordinates",
        "spread": "coordinates",
        "class_positions": "classes coordinates",
        "class_depths": "classes",
        "class_bias": "classes",
        "photo_ids": ANY_SHAPE,  # (photos, characters), or (0,) without photos
        "photo_offsets": "photos coordinates",
        "photo_bias": "photos",
    },
}


def load_model[Model](
    directory: Path, arrays: Arrays, name: str, model_class: type[Model], **known_lengths: int
) -> Model:
    """Construct the model `name` from the `arrays` of the guide in `directory`.

    Args:
        known_lengths: The lengths that the manifest fixes, by axis name in `STORED_ARRAYS`.

    Raises:
        GuideError: If an array is missing, unexpected or of the wrong shape.
    """
    prefix, axes_by_key = f"{name}.", STORED_ARRAYS[model_class]
    stored = {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
    if mismatched := stored.keys() ^ axes_by_key.keys():
        cause = f"the array {prefix}{min(mismatched)} is missing or unexpected"
        raise create_damage_error(directory, cause)
    lengths = {"1": 1, "2": 2, "layers": len(DILATIONS), "outputs": OUTPUT_COUNT, **known_lengths}
    for key, axes in axes_by_key.items():
        if axes != ANY_SHAPE and not _match_shape(stored[key].shape, axes.split(), lengths):
            cause = f"the array {prefix}{key} has the wrong shape, {stored[key].shape}"
            raise create_damage_error(directory, cause)
    if lengths.get("neighbors", 0) != 9 * lengths.get("channels", 0):
        raise create_damage_error(directory, f"the array {prefix}conv_weights has the wrong shape")
    if lengths.get("exemplars") == 0:
        raise create_damage_error(directory, f"the model {name} has no exemplars")
    model_fields = fields(cast(Any, model_class))
    return model_class(**{field.name: stored[get_stored_key(field)] for field in model_fields})


def _match_shape(shape: tuple[int, ...], axes: list[str], lengths: dict[str, int]) -> bool:
    """Return whether `shape` agrees with `lengths`, to which each new axis is added."""
    return len(shape) == len(axes) and all(
        lengths.setdefault(axis, length) == length for axis, length in zip(axes, shape, strict=True)
    )

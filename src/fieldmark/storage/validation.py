"""Validates the arrays, photo list and keypoint network of an untrusted guide.

Each check raises `ValueError`, which the reader reports as damage to the file.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fieldmark.backbones.onnx_backend import open_session
from fieldmark.errors import FieldmarkError
from fieldmark.storage.manifest import GuidePhoto, Manifest
from fieldmark.utils.cache import Arrays, compute_digest, load_or_compute

MAX_ABSOLUTE_WEIGHT = 1e8  # the product of two, summed over an embedding, still fits float32
MAX_COORDINATE_PX = 10**7  # far above any photo's size, and safe to compute with

NETWORK_CHECK_VERSION = 1  # increment when a check is added, to invalidate the cached passes
SMOKE_TEST_GRID_SIZE = 8
# What torch exports for the two keypoint networks. None of them loops, branches or opens a file.
ALLOWED_OPERATORS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Exp", "Gelu", "Sigmoid", "Softplus"}
    | {"MatMul", "Gemm", "Conv", "AveragePool", "LayerNormalization", "Softmax", "LogSoftmax"}
    | {"ArgMax", "ReduceMean", "ReduceSum", "Gather", "GatherElements", "Slice", "Split", "Concat"}
    | {"Cast", "Constant", "Identity", "Range", "Shape", "Expand", "Flatten", "Reshape"}
    | {"Squeeze", "Unsqueeze", "Transpose"}
)
# By protobuf message. This excludes functions, subgraphs, operator domains and external data.
ALLOWED_FIELDS = {
    "ModelProto": {"ir_version", "producer_name", "producer_version", "opset_import", "graph"},
    "OperatorSetIdProto": {"version"},
    "GraphProto": {"name", "node", "initializer", "input", "output"},
    "NodeProto": {"name", "op_type", "attribute", "input", "output"},
    "AttributeProto": {"name", "type", "f", "i", "s", "ints", "t"},
    "TensorProto": {"name", "dims", "data_type", "raw_data"},
}


def check_finite(arrays: Arrays) -> None:
    """Require finite real values."""
    for name, array in arrays.items():
        if array.dtype.kind == "c" or not np.isfinite(array).all():
            raise ValueError(f"{name!r} holds values that are not finite real numbers")


def check_floats(arrays: Arrays) -> None:
    """Require bounded floats, except for the ids of judged photos, which are ASCII codes."""
    for name, array in arrays.items():
        if name.endswith(".photo_ids"):
            is_valid = array.dtype == np.uint8 and bool((array < 128).all())
        elif array.dtype in (np.float32, np.float64):
            is_valid = np.abs(array).max(initial=0) < MAX_ABSOLUTE_WEIGHT
        else:
            is_valid = array.dtype == np.float16
        if not is_valid:
            raise ValueError(f"{name!r} has the wrong dtype, or values that are out of range")


def check_features(arrays: Arrays, manifest: Manifest) -> None:
    """Require a (subject_count, embed_dim) array per part. Those of dropped regions may remain."""
    embed_dims = dict.fromkeys(manifest.parts, manifest.backbone.embed_dim)
    if manifest.cascade_backbone:
        embed_dims |= dict.fromkeys(manifest.cascade_parts, manifest.cascade_backbone.embed_dim)
    if missing := embed_dims.keys() - arrays.keys():
        raise ValueError(f"the array {min(missing)!r} is missing")
    for part, embed_dim in embed_dims.items():
        if arrays[part].shape != (expected := (*arrays["subject"].shape[:1], embed_dim)):
            raise ValueError(f"{part!r} has shape {arrays[part].shape}, expected {expected}")


def check_photos(photos: Sequence[GuidePhoto], manifest: Manifest) -> None:
    """Require the manifest's classes, unique ids, and valid sizes, boxes and presence values."""
    if {photo.class_id for photo in photos} != {guide_class.id for guide_class in manifest.classes}:
        raise ValueError("its class ids differ from the manifest's")
    if len({photo.id for photo in photos}) < len(photos):
        raise ValueError("it has a duplicate photo id")
    for photo in photos:
        boxes = [photo.box, *(region.box for region in photo.regions.values())]
        if not (
            all(0 < size < MAX_COORDINATE_PX for size in (photo.width, photo.height))
            and all(_is_valid_box(*box) for box in boxes)
            and all(0 <= region.presence <= 1 for region in photo.regions.values())
        ):
            raise ValueError(f"{photo.name!r} has an invalid size, box or presence")


def check_network(model: bytes, manifest: Manifest) -> None:
    """Require an ONNX graph of plain arithmetic, whose outputs fit `manifest`. A pass is cached."""
    keypoint_count, embed_dim = len(manifest.keypoints), manifest.backbone.embed_dim
    output_shapes = {"points": [keypoint_count, 2], "visibility": [keypoint_count]}
    if not manifest.preset.proposals:
        output_shapes |= {"errors": [keypoint_count], "box": [4]}

    def run_checks() -> Arrays:
        _check_graph(model)
        _check_outputs(model, embed_dim, output_shapes)
        return {}

    try:
        cache_key = compute_digest(NETWORK_CHECK_VERSION, model, embed_dim, output_shapes)
        load_or_compute("vetted", cache_key, run_checks)
    except FieldmarkError:  # a full or read-only cache must not prevent opening a guide
        run_checks()


def _is_valid_box(left: int, top: int, right: int, bottom: int) -> bool:
    limit = MAX_COORDINATE_PX
    return -limit < left <= right < limit and -limit < top <= bottom < limit


def _check_graph(model: bytes) -> None:
    import onnx  # takes a tenth of a second

    try:
        model_proto = onnx.ModelProto.FromString(model)
    except Exception as error:  # raised by protobuf, which is not a direct dependency
        raise ValueError("it is not ONNX") from error
    _check_fields(model_proto)
    for node in model_proto.graph.node:
        if node.op_type not in ALLOWED_OPERATORS:
            raise ValueError(f"the operator {node.op_type!r} is not allowed")


def _check_fields(message: Any) -> None:
    for field, value in message.ListFields():
        # Exporters may set the defaults explicitly: an empty domain, and a data location of 0.
        if value and field.name not in ALLOWED_FIELDS[message.DESCRIPTOR.name]:
            raise ValueError(f"{message.DESCRIPTOR.name}.{field.name} is not allowed")
        if field.message_type and field.message_type.name in ALLOWED_FIELDS:
            for child in value if field.is_repeated else [value]:
                _check_fields(child)


def _check_outputs(model: bytes, embed_dim: int, output_shapes: dict[str, list[int]]) -> None:
    """Run the network once on zeros. `output_shapes` omits the batch axis."""
    grid = np.zeros((1, SMOKE_TEST_GRID_SIZE, SMOKE_TEST_GRID_SIZE, embed_dim), np.float32)
    try:
        session = open_session(model)
        outputs = session.run(list(output_shapes), {"grid": grid})
    except Exception as error:  # ONNX Runtime's errors share no other base class
        raise ValueError("it does not run as a keypoint network") from error
    declared = {output.name: (output.type, output.shape[1:]) for output in session.get_outputs()}
    for (name, shape), output in zip(output_shapes.items(), outputs, strict=True):
        if declared[name] != ("tensor(float)", shape) or output.shape != (1, *shape):
            raise ValueError(f"its output {name!r} does not fit the guide's keypoints")
        if not np.isfinite(output).all():
            raise ValueError(f"its output {name!r} is not finite")

"""Runs the backbone on the CPU with onnxruntime, at the lowest precision that is accurate there."""

import math
import os
from functools import cache, partial

# onnxruntime reads this once, at import. Without it, it sends usage telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import safetensors.numpy

from fieldmark.backbones.base import Backbone
from fieldmark.backbones.registry import Checkpoint, fetch_weights_file
from fieldmark.utils.arrays import Array, l2_normalize
from fieldmark.utils.cache import Arrays, compute_digest, load_or_compute
from fieldmark.utils.progress import log

# Covers a program that imported onnxruntime before fieldmark.
onnxruntime.disable_telemetry_events()

# Increment it when the graph or the probe changes, to invalidate cached graphs and tokens.
GRAPH_VERSION = 2
# To the probe's float tokens. `small` measures 0.997 with 8 bits and 0.994 with 7.
MIN_PROBE_COSINE = 0.96
PROBE_GRID_SIZE = 6
LOG_SEVERITY_FATAL = 4  # errors are still raised as exceptions
# Keys's parameter in torch's bicubic interpolation, with which DINOv2 was trained.
BICUBIC_A = -0.75


class OnnxBackbone(Backbone):
    """Has `weight_bits`-bit weights, or float for None. Each view uses `thread_count` threads."""

    def __init__(
        self, checkpoint: Checkpoint, weight_bits: int | None, thread_count: int = 1
    ) -> None:
        self.checkpoint, self.weight_bits = checkpoint, weight_bits
        self.cache_key = compute_digest(checkpoint, weight_bits, GRAPH_VERSION)
        convert = partial(_convert_checkpoint, checkpoint, weight_bits)
        # A float graph is not cached: it is as large as the weights, and as fast to build as load.
        arrays = load_or_compute("backbone", self.cache_key, convert) if weight_bits else convert()
        self._stem = open_session(arrays["stem"].tobytes(), thread_count)
        self._trunk = open_session(arrays["trunk"].tobytes(), thread_count)
        self._get_positions = cache(partial(_resample_positions, arrays["positions"].copy()))

    def __reduce__(self) -> tuple[object, ...]:
        """Unpickle as the receiving process's own backbone, which it loads once."""
        return load_onnx_backbone, (self.checkpoint, 1)

    def run_stem(self, pixels: Array) -> Array:
        patch_size = self.checkpoint.spec.patch_size
        grid_size = len(pixels) // patch_size
        patches = pixels.reshape(grid_size, patch_size, grid_size, -1).swapaxes(1, 2)
        inputs = {
            "patches": patches.reshape(1, grid_size * grid_size, -1),
            "positions": self._get_positions(grid_size),
        }
        return np.asarray(self._stem.run(None, inputs)[0][0])

    def run_trunk(self, hidden: Array) -> tuple[Array, Array]:
        tokens, attention = self._trunk.run(None, {"hidden": hidden[None]})
        return tokens[0], attention


@cache
def load_onnx_backbone(checkpoint: Checkpoint, thread_count: int) -> OnnxBackbone:
    """Return the quantized backbone if it is accurate on this CPU, and otherwise the float one.

    The checks run in every process, because different CPUs may share one cache.
    """
    backbone = OnnxBackbone(checkpoint, _select_weight_bits(), thread_count)
    if measure_probe_cosine(backbone) >= MIN_PROBE_COSINE:
        return backbone
    log.warning("int8 is not accurate on this CPU, so the backbone runs in slower float.")
    return OnnxBackbone(checkpoint, None, thread_count)


def open_session(model: bytes, thread_count: int = 1) -> onnxruntime.InferenceSession:
    """Return a thread-safe session, each call of which uses `thread_count` threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = LOG_SEVERITY_FATAL
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Format detection would accept the ORT format too, which fieldmark does not validate.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return onnxruntime.InferenceSession(
        model,
        options,
        providers=["CPUExecutionProvider"],
        # The fused operator takes ten times as long as the two that it replaces.
        disabled_optimizers=["SkipLayerNormFusion"],
    )


def measure_probe_cosine(backbone: Backbone) -> float:
    """Return the mean cosine between this backbone's tokens and float ones, on a test pattern."""
    checkpoint = backbone.checkpoint
    y, x = np.indices((PROBE_GRID_SIZE * checkpoint.spec.patch_size,) * 2)
    pattern = np.stack([3 * x, 3 * y, (x - 40) ** 2 // 9 + (y - 30) ** 2 // 9], axis=-1)
    probe = (pattern % 256).astype(np.uint8)

    def encode_in_float() -> Arrays:
        return {"tokens": OnnxBackbone(checkpoint, None).encode_pixels(probe)[0]}

    key = compute_digest(checkpoint, "probe", GRAPH_VERSION)
    expected = load_or_compute("backbone", key, encode_in_float)["tokens"]
    actual, _ = backbone.encode_pixels(probe)
    return float((l2_normalize(actual) * l2_normalize(expected)).sum(axis=-1).mean())


def _select_weight_bits() -> int:
    """x86 CPUs without VNNI accumulate products in 16 bits, which 8-bit weights overflow."""

    def build_model() -> Arrays:
        from fieldmark.backbones.dinov2 import build_overflow_graph

        return {"model": np.frombuffer(build_overflow_graph(), np.uint8)}

    entry = load_or_compute("backbone", compute_digest("overflow", GRAPH_VERSION), build_model)
    (means,) = open_session(entry["model"].tobytes()).run(None, {"one": np.ones(1, np.float32)})
    return 8 if np.allclose(means, 1, atol=0.01) else 7


def _convert_checkpoint(checkpoint: Checkpoint, weight_bits: int | None) -> Arrays:
    from fieldmark.backbones.dinov2 import build_dinov2_graphs  # onnx is slow to import

    weights = safetensors.numpy.load_file(fetch_weights_file(checkpoint))
    stem, trunk = build_dinov2_graphs(checkpoint, weights, weight_bits)
    return {
        "stem": np.frombuffer(stem, np.uint8),
        "trunk": np.frombuffer(trunk, np.uint8),
        "positions": weights["embeddings.position_embeddings"][0, 1:],
    }


def _resample_positions(positions: Array, grid_size: int) -> Array:
    """Resize position embeddings from (old_size**2, embed_dim) to (grid_size**2, embed_dim)."""
    old_size = math.isqrt(len(positions))
    weights = _compute_bicubic_weights(old_size, grid_size)
    grid = np.einsum("ry,yxw->rxw", weights, positions.reshape(old_size, old_size, -1))
    return np.einsum("cx,rxw->rcw", weights, grid).reshape(grid_size * grid_size, -1)


def _compute_bicubic_weights(old_size: int, new_size: int) -> Array:
    """Return the (new_size, old_size) cubic convolution matrix (Keys 1981), edges replicated."""
    coordinates = (np.arange(new_size) + 0.5) * old_size / new_size - 0.5
    taps = np.floor(coordinates).astype(int)[:, None] + np.arange(-1, 3)
    distance = np.abs(taps - coordinates[:, None])
    inner = (BICUBIC_A + 2) * distance**3 - (BICUBIC_A + 3) * distance**2 + 1
    outer = BICUBIC_A * (distance**3 - 5 * distance**2 + 8 * distance - 4)
    weights = np.zeros((new_size, old_size), np.float32)
    indices = np.arange(new_size)[:, None], taps.clip(0, old_size - 1)
    np.add.at(weights, indices, np.where(distance < 1, inner, outer))
    return weights

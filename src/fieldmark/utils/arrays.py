"""The array type, the sigmoid, and normalization and quantization along the last axis."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def sigmoid(logits: Array) -> Array:
    """The logistic function, in a form that cannot overflow."""
    return 0.5 + 0.5 * np.tanh(logits / 2)


def l2_normalize(vectors: Array) -> Array:
    """Scale the last axis to unit length. A zero vector stays zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def quantize_int8(array: Array) -> tuple[Array, Array]:
    """Quantize symmetrically, with one scale per row of the last axis.

    Args:
        array: Floats of shape (..., n).

    Returns:
        int8 values of shape (..., n) and scales of shape (..., 1), whose product approximates
        `array`. The scales have its dtype, and are 0 for a row of zeros.
    """
    scales = np.abs(array).max(axis=-1, keepdims=True) / 127
    return np.rint(array / np.where(scales > 0, scales, 1)).astype(np.int8), scales

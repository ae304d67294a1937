import numpy as np

from fieldmark.utils.arrays import quantize_int8


def test_quantization_error_is_at_most_half_of_each_row_scale():
    rows = np.random.default_rng(0).normal(size=(2, 3, 16)) * [[1e-3], [1], [1e3]]
    values, scales = quantize_int8(rows.astype(np.float32))
    assert (values.dtype, scales.dtype, scales.shape) == (np.int8, np.float32, (2, 3, 1))
    assert (np.abs(values).max(axis=-1) == 127).all()
    assert (np.abs(values * scales - rows) <= 0.501 * scales).all()


def test_a_zero_row_is_quantized_without_division_by_zero():
    with np.errstate(all="raise"):
        values, scales = quantize_int8(np.array([[0.0, 0.0], [-254.0, 4.0]]))
    assert values.tolist() == [[0, 0], [-127, 2]]
    assert scales.tolist() == [[0], [2]]

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.backbones.crops import PATCH_SIZE, View, make_subject_view
from fieldmark.config import FAST
from fieldmark.media.image import Photo
from fieldmark.utils.boxes import get_box_size


@given(st.integers(25, 115), st.integers(15, 65), st.booleans())
def test_grid_coordinates_match_the_extracted_pixels(x, y, mirrored):
    pixels = np.zeros((80, 140, 3), np.uint8)
    pixels[y, x] = 255
    view = View(np.array([20.0, 10, 120, 70]), 16, mirrored)
    brightness = view.extract_pixels(Photo(pixels))[..., 0]
    peak_xy = np.array(np.unravel_index(brightness.argmax(), brightness.shape))[::-1] + 0.5
    point = np.array([x, y]) + 0.5

    np.testing.assert_allclose(view.to_grid(point) * PATCH_SIZE, peak_xy, atol=1)
    np.testing.assert_allclose(view.to_photo(view.to_grid(point)), point)


@given(
    st.tuples(*[st.integers(1, 500)] * 2), st.lists(st.floats(-900, 900), min_size=4, max_size=4)
)
def test_any_box_gives_a_subject_view_within_the_photo(size, edges):
    view = make_subject_view(np.sort(np.reshape(edges, (2, 2)), axis=0).ravel(), size, FAST)
    assert (get_box_size(view.box) >= 1).all()
    assert (view.box[:2] >= 0).all()
    assert (view.box[2:] <= size).all()

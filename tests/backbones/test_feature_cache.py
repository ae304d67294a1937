import numpy as np
import pytest

from fieldmark.backbones.crops import View
from fieldmark.backbones.devices import load_backbone
from fieldmark.backbones.feature_cache import CachedPhoto
from fieldmark.errors import CollectionError
from fieldmark.media.image import Photo, compute_photo_id
from fieldmark.utils.arrays import l2_normalize
from fieldmark.utils.boxes import get_image_box


def test_cached_tokens_need_no_photo_and_are_close_to_uncached_ones(finch_photo, tmp_path):
    view = View(np.array([10.0, 10, 200, 200]), 8)
    photo_id = compute_photo_id(finch_photo.read_bytes())
    computed = CachedPhoto(load_backbone(), finch_photo, photo_id).encode(view)
    cached = CachedPhoto(load_backbone(), tmp_path / "missing.jpg", photo_id).encode(view)
    uncached = load_backbone().encode(Photo(finch_photo), view)
    assert np.array_equal(computed.patch_tokens, cached.patch_tokens)
    cosines = np.vecdot(l2_normalize(computed.patch_tokens), l2_normalize(uncached.patch_tokens))
    assert cosines.min() > 0.999


def test_a_file_that_changed_is_not_cached_under_its_old_id(finch_photo):
    with pytest.raises(CollectionError, match="changed"):
        CachedPhoto(load_backbone(), finch_photo, "old").encode(View(get_image_box((99, 99)), 8))

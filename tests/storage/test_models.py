from dataclasses import fields

import pytest

from fieldmark.storage.models import STORED_ARRAYS
from fieldmark.utils.cache import get_stored_key


@pytest.mark.parametrize("model_class", STORED_ARRAYS)
def test_the_key_map_lists_every_field_of_a_stored_model(model_class):
    stored_keys = {get_stored_key(field) for field in fields(model_class)}
    assert stored_keys == STORED_ARRAYS[model_class].keys()

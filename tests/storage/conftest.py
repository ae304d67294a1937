from functools import partial

import pytest

import fieldmark


@pytest.fixture(scope="session")
def build_with_parts(finch_guide):
    """`build` with an existing guide's detector and regions, which spares their training."""
    return partial(fieldmark.build, parts_from=finch_guide.directory)

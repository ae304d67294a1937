import pytest

from fieldmark.guide.info import Info


@pytest.fixture
def info():
    """The fields that the writers read, of a guide with keypoints."""
    return Info.model_construct(
        classes={"tit": 10, "wren": 10, "robin": 10},
        keypoints=["beak", "left eye"],
        regions=["head", "tail"],
    )

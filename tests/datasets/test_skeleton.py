import pytest
from drawn import CUB_KEYPOINTS

from fieldmark.datasets.skeleton import Skeleton, infer_flip_indices, infer_skeleton, read_regions
from fieldmark.errors import CollectionError

MOUSE_SKELETON = Skeleton(["snout", "leftear", "rightear", "1"], None)


@pytest.mark.parametrize(
    "pair",
    [
        ("leftear", "rightear"),
        ("leftEar", "Right_ear"),
        ("L_Eye", "R_Eye"),
        ("LEye", "REye"),
        ("earL", "earR"),
        ("earleft", "earright"),
        ("lelbow", "relbow"),
        ("LF paw", "RF paw"),
        ("paw_FL", "paw_FR"),
        ("legL1", "legR1"),
        ("left bright spot", "right bright spot"),
        ("left lower lip", "right lower lip"),
    ],
)
def test_flip_pair_is_found_among_names_that_resemble_sides(pair):
    names = [*pair, "bright spot", "lip", "rump", "tail", "cleft", "upright fin"]
    assert infer_flip_indices(names) == [1, 0, 2, 3, 4, 5, 6, 7]


def test_r_for_rear_is_not_a_side():
    assert infer_flip_indices(["FL", "FR", "RL", "RR"]) == [1, 0, 3, 2]


@pytest.mark.parametrize(
    "names",
    [
        ["left ear", "nose"],
        ["ear1", "ear2"],
        ["bright spot", "tail"],
        ["leftear", "rightear", "lefthip"],
        ["earL", "earR", "LF paw"],
        ["left ear", "left_ear", "right ear"],
    ],
)
def test_ambiguous_names_give_no_flip_indices(names):
    assert infer_flip_indices(names) is None


def test_cub_keypoint_names_give_head_and_torso_regions():
    assert list(infer_skeleton(CUB_KEYPOINTS).regions) == ["head", "torso"]
    assert infer_skeleton(["beak", "tail"]).regions == {}


def test_regions_keep_file_order(write_file):
    path = write_file(
        "regions.yaml", "\ufeffrear: [1, leftear]\r\nhead:\r\n- snout\r\n- leftear\r\n"
    )
    assert list(read_regions(path, MOUSE_SKELETON).items()) == [("rear", [3, 1]), ("head", [0, 1])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("head:\n- snout\n- Left ear", "line 3: .*Write 'leftear'"),
        ("head: [snout, wing]", "Choose from 'snout'"),
        ("head: [snout, snout]", "needs two keypoints"),
        ("head: snout", "no list of keypoints"),
        ("body: [snout, 1]", "reserved"),
        ("Scene: [snout, 1]", "reserved"),
        ("region-2: [snout, 1]", "reserved"),
        ("head: [snout, 1]\nhead: [snout, 1]", "line 2: .*named twice"),
        ("".join(f"r{number}: [snout, 1]\n" for number in range(13)), "at most 12"),
        ("", "names no regions"),
        ("head: [snout", "not valid YAML"),
    ],
)
def test_invalid_region_file_reports_the_cause(write_file, text, message):
    with pytest.raises(CollectionError, match=message):
        read_regions(write_file("regions.yaml", text), MOUSE_SKELETON)

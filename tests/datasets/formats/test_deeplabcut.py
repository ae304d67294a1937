import logging

import numpy as np
import pytest

from fieldmark.datasets.loader import read_collection
from fieldmark.errors import CollectionError
from fieldmark.media.image import Photo
from fieldmark.utils.boxes import get_box_size

TABLE = "labeled-data/v1/CollectedData_me.csv"
HEADER = "scorer,me,me,me,me\nbodyparts,leftear,leftear,rightear,rightear\ncoords,x,y,x,y\n"
ROWS = "labeled-data/v1/0.png,1.5,2,3,4\nlabeled-data/v1/1.png,,,7,8\n"
EXPECTED = [("v1/0.png", [[1.5, 2], [3, 4]]), ("v1/1.png", [[0, 0], [7, 8]])]


@pytest.fixture(autouse=True)
def write_project(write_file, write_photos):
    write_file("config.yaml", "scorer: me\nproject_path: D:\\gone\nbodyparts: [leftear, rightear]")
    write_photos("labeled-data/v1/0.png", "labeled-data/v1/1.png")
    write_file(TABLE, HEADER + ROWS)


@pytest.fixture
def get_warnings(caplog):
    return lambda: [text for _, level, text in caplog.record_tuples if level == logging.WARNING]


@pytest.fixture
def add_video(write_file, write_photos):
    def add_video(name, scorer="me"):
        write_photos(f"labeled-data/{name}/0.png")
        row = f"labeled-data/{name}/0.png,1,2,3,4\n"
        write_file(f"labeled-data/{name}/CollectedData_{scorer}.csv", HEADER + row)

    return add_video


def read_video_names(path):
    return sorted({entry.path.parent.name for entry in read_collection(path).entries})


def read_keypoints(path):
    return [
        (entry.name, entry.annotation.points.tolist()) for entry in read_collection(path).entries
    ]


@pytest.mark.parametrize("source", ["", "config.yaml", "labeled-data", "labeled-data/v1", TABLE])
def test_every_project_path_gives_the_same_frames(tmp_path, monkeypatch, source):
    assert read_keypoints(tmp_path / source) == EXPECTED
    monkeypatch.chdir((tmp_path / source).parent)
    assert read_keypoints((tmp_path / source).name) == EXPECTED


def test_empty_cell_is_unlabelled(tmp_path):
    collection = read_collection(tmp_path)
    entry = collection.entries[1]
    assert entry.annotation.labelled.tolist() == entry.annotation.visible.tolist() == [False, True]
    assert (entry.label, entry.split) == ("animal", None)
    sizes = [get_box_size(entry.annotation.box).max() for entry in collection.entries]
    assert sizes[1] == pytest.approx(sizes[0])  # a single point gets the median box size
    assert collection.skeleton.flip_indices == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROWS.replace("/", "\\"),
        HEADER + ROWS.replace("labeled-data", "C:/old/labeled-data").replace("v1", "renamed"),
        "".join(line.replace(",", ",,,", 1) for line in HEADER.splitlines(True))
        + ROWS.replace("/", ","),
        "\ufeff" + (HEADER + ",,,,\n\n" + ROWS).replace("\n", "\r\n"),
        (HEADER + ROWS).replace(",", ";").replace("1.5", "1,5"),
        HEADER + ROWS.replace(",,,", ",NaN,NaN,") + "labeled-data/v1/deleted.png,,,,\n",
    ],
)
def test_table_dialects_are_equivalent(tmp_path, write_file, text):
    write_file(TABLE, text)
    assert read_keypoints(tmp_path) == EXPECTED


def test_individuals_are_subjects_and_unique_body_parts_are_skipped(
    tmp_path, write_file, get_warnings
):
    write_file(
        "config.yaml",
        "multianimalproject: true\nindividuals: [renamed, a]\nbodyparts: MULTI!\n"
        "multianimalbodyparts: [nose]\nuniquebodyparts: [corner]",
    )
    write_file(
        TABLE,
        "scorer,me,me,me,me,me,me\nindividuals,a,a,b,b,single,single\n"
        "bodyparts,nose,nose,nose,nose,corner,corner\ncoords,x,y,x,y,x,y\n"
        "labeled-data/v1/0.png,1,2,3,4,9,9\nlabeled-data/v1/1.png,,,5,6,9,9\n",
    )
    assert read_keypoints(tmp_path) == [
        ("v1/0.png", [[1, 2]]),
        ("v1/0.png", [[3, 4]]),
        ("v1/1.png", [[5, 6]]),
    ]
    assert get_warnings() == ["Skipped 'uniquebodyparts', which belong to no animal: corner."]
    labels_only = read_collection(tmp_path, keypoints=False)
    assert [entry.annotation for entry in labels_only.entries] == [None, None]
    assert labels_only.skeleton is None


def test_videos_may_differ_in_body_parts_and_scorer(tmp_path, write_file, write_photos):
    write_file("config.yaml", "scorer: nobody\nbodyparts: [leftear, rightear, tail]")
    write_photos("labeled-data/a/0.png")
    write_file(
        "labeled-data/a/CollectedData_you.csv",
        "scorer,you,you,you,you\nbodyparts,tail,tail,rightear,rightear\ncoords,x,y,x,y\n"
        "labeled-data/a/0.png,1,2,3,4\n",
    )
    assert read_collection(tmp_path).skeleton.keypoint_names == ["leftear", "rightear", "tail"]
    assert read_keypoints(tmp_path)[0] == ("a/0.png", [[0, 0], [3, 4], [1, 2]])


def test_only_the_configured_scorers_labels_are_read(tmp_path, write_file):
    other = HEADER + ROWS.replace("3,4", "9,9")
    write_file("labeled-data/v1/CollectedData_another.csv", other)
    write_file("labeled-data/v1/machinelabels.csv", "broken")
    write_file("labeled-data/v1_labeled/CollectedData_me.csv", "broken")
    assert read_keypoints(tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("labeled-data/v1/2.png,1,2,3,4", "cannot find the photo"),
        ("labeled-data/v1/1.png,1,,3,4", "'leftear' has only one of x and y"),
        ("labeled-data/v1/1.png,1,two,3,4", "expected a number"),
        ("labeled-data/v1/1.png,1,2,3,4,5", "the row has 6 cells"),
    ],
)
def test_invalid_row_is_reported(tmp_path, write_file, row, message):
    write_file(TABLE, HEADER + ROWS + row)
    with pytest.raises(CollectionError, match=f"CollectedData_me.csv, line 6: {message}"):
        read_collection(tmp_path)


def test_hdf5_only_table_reports_how_to_export_csv(tmp_path):
    (tmp_path / TABLE).rename((tmp_path / TABLE).with_suffix(".h5"))
    with pytest.raises(CollectionError, match="to_csv"):
        read_collection(tmp_path)


def test_tables_of_other_scorers_add_no_frames(tmp_path, add_video, get_warnings):
    add_video("v2", scorer="you")
    assert read_keypoints(tmp_path) == EXPECTED
    assert get_warnings() == [
        "Skipped tables that are not those of 'scorer' 'me': v2/CollectedData_you.csv."
    ]


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("/data/videos/v2.mp4", "v2"),
        (r"C:\Users\me\videos\v2.avi", "v2"),
        (r"\\server\share\V2.AVI", "v2"),
        ("videos/2024.05.01_cam.1.mp4", "2024.05.01_cam.1"),
        (f"? /{'long directory/' * 10}day\n    1.mp4\n  ", "day 1"),
        ("videos/caf\u00e9.mp4", "cafe\u0301"),
        ("videos/v1_cropped.mp4", "v1_cropped"),
        ("videos/hand_labeled.mp4", "hand_labeled"),
    ],
)
def test_only_the_videos_of_video_sets_are_read(
    tmp_path, write_file, add_video, get_warnings, key, name
):
    add_video(name)
    write_file("config.yaml", f"video_sets:\n  {key}: {{crop: '0, 9, 0, 9'}}\n  unlabelled.mp4:\n")
    assert read_video_names(tmp_path) == read_video_names(tmp_path / "labeled-data") == [name]
    assert get_warnings() == ["Skipped labelled videos that 'video_sets' does not list: v1."] * 2
    assert read_keypoints(tmp_path / TABLE) == EXPECTED


def test_an_unlisted_video_needs_no_csv(tmp_path, write_file):
    write_file("config.yaml", "video_sets: {v1.mp4: {}}")
    write_file("labeled-data/v2/CollectedData_me.h5", "binary")
    assert read_keypoints(tmp_path) == EXPECTED


def test_video_sets_that_match_nothing_select_every_original_video(
    tmp_path, write_file, add_video, get_warnings
):
    write_file("config.yaml", "video_sets: {placeholder: {}}")
    for name in ("v1_cropped", "v2_cropped"):
        add_video(name)
    assert read_video_names(tmp_path) == ["v1", "v2_cropped"]
    assert get_warnings() == [
        "Skipped directories that DeepLabCut derived from other videos: v1_cropped."
    ]


@pytest.mark.parametrize("source", ["", "labeled-data", TABLE])
@pytest.mark.parametrize(
    ("key", "other_settings"),
    [
        ("bodyparts", "multianimalproject: false\nmultianimalbodyparts: [tail]"),
        ("multianimalbodyparts", "multianimalproject: True\nbodyparts: [tail]"),
    ],
)
def test_config_selects_and_orders_body_parts(
    tmp_path, write_file, get_warnings, source, key, other_settings
):
    write_file("config.yaml", f"{other_settings}\n{key}: [nose, never labelled, ear]")
    write_file(
        TABLE,
        "bodyparts,ear,ear,tail,tail,nose,nose\ncoords,x,y,x,y,x,y\n"
        "labeled-data/v1/0.png,1,2,3,4,5,6\nlabeled-data/v1/1.png,,,3,4,,\n",
    )
    assert read_keypoints(tmp_path / source) == [("v1/0.png", [[5, 6], [1, 2]])]
    assert get_warnings() == [
        f"Skipped body parts that '{key}' in the project's config does not list: tail."
    ]


def test_config_without_any_labelled_body_part_is_rejected(tmp_path, write_file):
    write_file("config.yaml", "bodyparts: [bodypart1]")
    with pytest.raises(CollectionError, match="none of the labelled body parts, such as 'leftear'"):
        read_collection(tmp_path)


def test_unique_body_parts_are_the_subject_only_in_a_project_without_animals(tmp_path, write_file):
    write_file(TABLE, "individuals,single,single\nbodyparts,lamp,lamp\ncoords,x,y\nv1/0.png,1,2\n")
    write_file("config.yaml", "multianimalproject: true\nmultianimalbodyparts: []")
    assert read_keypoints(tmp_path) == [("v1/0.png", [[1, 2]])]
    write_file("config.yaml", "multianimalproject: true\nmultianimalbodyparts: [nose]")
    with pytest.raises(CollectionError, match="none of the labelled body parts, such as 'lamp'"):
        read_collection(tmp_path)


@pytest.mark.parametrize("point", ["-3,5", "5,-0.5", "200,5", "5,100", "0,0", "0,5", "5000,5"])
def test_keypoint_outside_frame_is_unlabelled(tmp_path, write_file, get_warnings, point):
    write_file(TABLE, f"{HEADER}v1/0.png,{point},199.5,99.5\nv1/1.png,{point},,\n")
    (entry,) = read_collection(tmp_path).entries
    assert entry.annotation.points.tolist() == [[0, 0], [199.5, 99.5]]
    assert entry.annotation.labelled.tolist() == entry.annotation.visible.tolist() == [False, True]
    assert get_warnings() == [
        f"Skipped 2 keypoints outside their frame, such as 'leftear' in {entry.path}."
    ]


@pytest.mark.parametrize("name", ["frame.jpg", "frame.png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_keypoints_follow_exif_orientation(tmp_path, write_file, write_photos, name, orientation):
    write_photos(f"labeled-data/v1/{name}", orientation=orientation)
    write_file(TABLE, f"{HEADER}v1/{name},20,10,50,150\n")  # the second is below the stored frame
    (entry,) = read_collection(tmp_path).entries
    rows, columns = np.nonzero(np.array(Photo(entry.path).downscale(200))[..., 0] > 127)
    assert entry.annotation.points.tolist() == [[columns.mean() + 0.5, rows.mean() + 0.5], [0, 0]]
    assert entry.annotation.visible.tolist() == [True, False]


def test_frames_are_sorted_by_path(tmp_path, write_file):
    write_file(TABLE, HEADER + "".join(reversed(ROWS.splitlines(True))))
    assert read_keypoints(tmp_path) == EXPECTED


def test_an_unreadable_frame_keeps_its_labels(tmp_path, write_file):
    write_file("labeled-data/v1/0.png", "corrupt")
    assert read_keypoints(tmp_path) == EXPECTED


def test_body_part_matches_config_regardless_of_whitespace(tmp_path, write_file):
    write_file("config.yaml", "bodyparts: [left ear, rightear]")
    write_file(TABLE, HEADER.replace("leftear", "left\u00a0ear") + ROWS)
    assert read_collection(tmp_path).skeleton.keypoint_names == ["left ear", "rightear"]


def test_a_missing_frame_is_reported_and_can_be_skipped(tmp_path, write_file, add_video):
    add_video("v2")
    write_file(
        "labeled-data/v2/CollectedData_me.csv", f"{HEADER}v2/0.png,1,2,3,4\nv2/1.png,1,2,3,4"
    )
    with pytest.raises(CollectionError, match=r"line 5: .*'v2/1.png'.* 1 of 4"):
        read_collection(tmp_path)
    names = [entry.name for entry in read_collection(tmp_path, skip_missing=True).entries]
    assert names == ["v1/0.png", "v1/1.png", "v2/0.png"]

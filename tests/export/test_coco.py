import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scripted import make_result

import fieldmark
from fieldmark.export.coco import compute_detection_score
from fieldmark.results import Result

TIT = {"id": 7, "name": "tit", "keypoints": ["beak", "left eye"]}


def write_annotations(path, images, categories=(TIT,), annotations=()):
    path.parent.mkdir(parents=True, exist_ok=True)
    image_records = [{"id": key, "file_name": name} for name, key in images.items()]
    content = {"images": image_records, "categories": categories, "annotations": annotations}
    path.write_text(json.dumps(content))
    return path


@pytest.fixture
def export_records(info, tmp_path):
    def export_records(*inputs, **options):
        fieldmark.write_results(inputs, tmp_path / "out.json", info, overwrite=True, **options)
        return json.loads((tmp_path / "out.json").read_text())

    return export_records


@pytest.fixture
def export_image_ids(export_records, tmp_path):
    def export_image_ids(*names, **options):
        photos = [tmp_path / name for name in names]
        records = export_records(
            *(make_result("tit", photo=path) for path in photos), photos=photos, **options
        )
        return [record["image_id"] for record in records]

    return export_image_ids


def test_each_subject_has_a_record(export_records):
    first, second = export_records(
        Result(photo="3.jpg", error="empty"), make_result("tit", "robin")
    )
    assert (first["image_id"], first["category_id"]) == (1, 1)
    assert second == {
        "image_id": 1,
        "category_id": 3,
        "keypoints": [105, 6, 2, 107, -8, 1],
        "bbox": [101, 2, 29, 38],
        "score": pytest.approx(0.9 * 0.5),
        "label": "robin",
        "file_name": "a.jpg",
    }
    assert export_records() == []


def test_unknown_and_off_list_subjects_are_marked_and_empty_results_have_no_record(export_records):
    unknown, off_list = export_records(
        make_result(), make_result("tit", known=False), make_result("tit", off_list=True)
    )
    assert (unknown["label"], unknown["category_id"]) == (None, 1)
    assert (off_list["label"], off_list["off_list"]) == ("tit", True)


def test_records_are_on_disk_before_the_next_photo_is_read(info, tmp_path):
    def iter_results():
        yield make_result("tit")
        assert "keypoints" in (tmp_path / "out.json").read_text()

    fieldmark.write_results(iter_results(), tmp_path / "out.json", info)


def test_pycocotools_gives_exact_keypoints_an_ap_of_1(export_records, tmp_path):
    order = {"keypoints": ["Left_Eye", "beak"]}
    annotations = [
        {"id": index + 1, "image_id": 40, "category_id": category, "iscrowd": 0, "area": 9}
        | {"keypoints": [left + 7, -8, 2, left + 5, 6, 2], "num_keypoints": 2, "bbox": [0, 0, 9, 9]}
        for index, (left, category) in enumerate([(0, 7), (100, 0)])
    ]
    categories = [TIT | order, {"id": 0, "name": "Robin"} | order]
    path = write_annotations(tmp_path / "labels.json", {"a.jpg": 40}, categories, annotations)
    export_records(make_result("tit", "robin"), make_result("tit", photo="unlisted.jpg"), ids=path)
    ground_truth = COCO(path)
    evaluator = COCOeval(
        ground_truth, ground_truth.loadRes(str(tmp_path / "out.json")), "keypoints"
    )
    evaluator.params.kpt_oks_sigmas = np.full(2, 0.05)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert evaluator.stats[0] == pytest.approx(1)


def test_numeric_names_are_ids_and_ids_are_unique(export_image_ids):
    names = "a.jpg", "001.jpg", "COCO_val2014_000000000139.jpg", "more/1.jpg", "0.png"
    assert export_image_ids(*names) == [2, 1, 139, 3, 0]


@pytest.mark.parametrize(
    "names",
    [
        ("a/1.jpg", "b/1.jpg"),
        ("a\\1.jpg", ".\\b\\1.jpg"),
        ("C:\\old\\a\\1.jpg", "C:\\old\\b\\1.jpg"),
    ],
)
def test_photos_of_one_name_are_matched_by_directory(export_image_ids, tmp_path, caplog, names):
    path = write_annotations(tmp_path / "labels.json", dict(zip(names, [0, "x"], strict=True)))
    assert export_image_ids("b/1.jpg", "c/1.jpg", "a/1.jpg", ids=path) == ["x", 0]
    assert "does not list: 1" in caplog.text


def test_two_photos_never_share_an_id(export_image_ids, tmp_path):
    path = write_annotations(tmp_path / "labels.json", {"val/1.jpg": 5})
    assert export_image_ids("train/1.jpg", "val/1.jpg", ids=path) == [5]
    with pytest.raises(fieldmark.OutputError, match="Both"):
        export_image_ids("a/1.jpg", "b/1.jpg", ids=path)


@pytest.mark.parametrize(
    ("directory", "file"),
    [
        ("set/valid", "set/valid/_annotations.coco.json"),
        ("set/val2017", "set/annotations/person_keypoints_val2017.json"),
        ("set/images/val", "set/annotations/val.json"),
    ],
)
def test_annotations_near_the_photo_directory_are_found(
    export_image_ids, tmp_path, directory, file
):
    write_annotations(tmp_path / "set/annotations/keypoints_train.json", {"1.jpg": 1, "2.jpg": 2})
    write_annotations(tmp_path / "set/annotations/instances_val2017.json", {"1.jpg": 3, "2.jpg": 4})
    (tmp_path / directory).mkdir(parents=True)
    (tmp_path / directory / "notes.json").write_text("[")
    write_annotations(tmp_path / file, {"1.jpg": 50, "2.jpg": 60})
    assert export_image_ids(f"{directory}/1.jpg", f"{directory}/2.jpg") == [50, 60]


def test_a_nearby_file_that_lists_only_some_photos_is_not_used(export_image_ids, tmp_path, caplog):
    write_annotations(tmp_path / "set/val.json", {"1.jpg": 50})
    assert export_image_ids("set/images/1.jpg", "set/images/2.jpg") == [1, 2]
    assert "val.json lists only some" in caplog.text


def test_a_single_unmatched_category_gets_every_label(export_records, tmp_path, caplog):
    bird = {"id": 1, "name": "bird", "keypoints": ["tail", "beak"]}
    path = write_annotations(
        tmp_path / "labels.json", {"a.jpg": 1}, [bird, {"id": 0, "name": "bird"}]
    )
    first, second = export_records(make_result("tit", "robin"), ids=path)
    assert (first["category_id"], second["category_id"]) == (1, 1)
    assert first["keypoints"] == [0, 0, 0, 5, 6, 2]
    assert "lacks 1 of the keypoints" in caplog.text


def test_a_label_without_a_category_is_omitted_with_a_warning(export_records, tmp_path, caplog):
    path = write_annotations(tmp_path / "labels.json", {"a.jpg": 1})
    assert [
        record["label"] for record in export_records(make_result("robin", "tit"), ids=path)
    ] == ["tit"]
    assert "such as robin" in caplog.text


@pytest.mark.parametrize(
    ("images", "categories", "cause"),
    [
        ({"b.jpg": 1}, [TIT], "lists none of these photos"),
        ({"a.jpg": 1}, [TIT | {"name": "cat"}, TIT | {"name": "dog"}], "no category"),
        ({"a.jpg": 1}, [TIT | {"keypoints": ["paw"]}], "none of the guide's keypoints"),
        ({"a.jpg": 1}, [], '"categories" is wrong'),
    ],
)
def test_a_mismatched_annotation_file_is_rejected(
    export_image_ids, tmp_path, images, categories, cause
):
    with pytest.raises(fieldmark.CollectionError, match=cause):
        export_image_ids(
            "a.jpg", ids=write_annotations(tmp_path / "labels.json", images, categories)
        )
    assert not (tmp_path / "out.json").exists()


def test_the_annotations_are_never_overwritten(export_image_ids, tmp_path):
    with pytest.raises(fieldmark.OutputError, match="contains the annotations"):
        export_image_ids("a.jpg", ids=write_annotations(tmp_path / "out.json", {"a.jpg": 1}))


@pytest.mark.parametrize(("score", "expected"), [(None, 0.45), (0.5, 0.225), (0, 0)])
def test_the_score_includes_the_detector_score(score, expected):
    subject = make_result("tit").subjects[0].model_copy(update={"score": score})
    assert compute_detection_score(subject) == pytest.approx(expected)

import pytest
from scripted import make_result

import fieldmark


def fail_on_iteration():
    pytest.fail("a photo was identified")
    yield


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("out.txt", {}, "Cannot infer the format"),
        ("out.csv", {"format": "sleap"}, "`format` must be one of .* got 'sleap'"),
        ("out.json", {"format": "dlc"}, r"End its name with \.csv"),
        ("out.csv", {"ids": "a.json"}, "`ids` is for COCO"),
        ("out.csv", {"individuals": 2}, '`format="dlc"`'),
        ("out.json", {"ids": "missing/a.json"}, "Check the path"),
    ],
)
def test_conflicting_options_fail_before_any_work(info, tmp_path, name, options, cause):
    with pytest.raises(fieldmark.FieldmarkError, match=cause):
        fieldmark.write_results(fail_on_iteration(), tmp_path / name, info, **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("name", "format"), [("out.json", None), ("out.csv", "dlc")])
def test_keypoint_formats_need_keypoints_and_replace_nothing(info, tmp_path, name, format):
    info_without_keypoints = info.model_copy(update={"keypoints": []})
    with pytest.raises(fieldmark.OutputError, match="this guide has none"):
        fieldmark.write_results(
            fail_on_iteration(), tmp_path / name, info_without_keypoints, format=format
        )
    (tmp_path / name).write_text("existing")
    with pytest.raises(fieldmark.OutputError, match="exists"):
        fieldmark.write_results(fail_on_iteration(), tmp_path / name, info, format=format)
    assert (tmp_path / name).read_text() == "existing"


@pytest.mark.parametrize(("name", "format"), [("out.json", None), ("out.csv", "dlc")])
def test_an_interrupted_write_leaves_a_valid_file_of_the_finished_results(
    info, tmp_path, name, format
):
    def yield_then_interrupt(*finished):
        yield from finished
        raise KeyboardInterrupt

    fieldmark.write_results([make_result("tit")], tmp_path / f"whole-{name}", info, format=format)
    for finished in ([], [make_result("tit")]):
        assert not (tmp_path / name).exists()
        with pytest.raises(KeyboardInterrupt):
            fieldmark.write_results(
                yield_then_interrupt(*finished), tmp_path / name, info, format=format
            )
    assert (tmp_path / name).read_text() == (tmp_path / f"whole-{name}").read_text()

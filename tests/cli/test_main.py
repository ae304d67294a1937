import pytest

from fieldmark import FieldmarkError, Guide
from fieldmark.cli.main import translate_parameters
from fieldmark.utils.progress import log


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("build empty -o new", "no photos"),
        ("build absent -o new", "no collection"),
        ("build {photos} -o new --preset turbo", "--preset must be one of"),
        ("build {photos}", "--output"),
        ("identify {guide} empty -o new.csv", "no photos"),
        ("identify {guide} absent.jpg", "no photo or directory"),
        ("identify {guide} {photos} -o new.xlsx", ".jsonl, .csv"),
        ("identify {guide} {photos} --top 0", "--top"),
        ("identify {guide} {photos} --draw {photos}", "contains the photos"),
        ("identify empty {photos}", "not a guide"),
        ("evaluate {guide} {guide}", "not a collection"),
        ("info " + "x" * 300, "no guide"),
        ("identify {guide} {photos} -o " + "x" * 300 + ".csv", "too long"),
        ("info absent", "no guide"),
    ],
)
def test_invalid_input_prints_one_line_and_creates_nothing(
    run, finches, finch_guide, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    argv = [word.format(guide=finch_guide.directory, photos=finches) for word in arguments.split()]
    status, out, err = run(*argv)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `overwrite` or `skip_missing`.", "Pass --overwrite or --skip-missing."),
        ("`overwrite=True`", "--overwrite"),
        ('`device="cpu"`', "--device cpu"),
        ("`device='cpu'`", "--device cpu"),
        ("`individuals=1`", "--individuals 1"),
        ("`keypoints=False`", "--no-keypoints"),
        ("`keypoints`, `overwrite=False`, `views`, overwrite, `fieldmark serve`", None),
    ],
)
def test_backticked_parameters_become_flags(message, expected):
    flags = {"--overwrite", "--skip-missing", "--device", "--individuals", "--no-keypoints"}
    assert translate_parameters(message, flags) == (expected or message)


@pytest.mark.parametrize(
    ("command", "expected"),
    [("audit", "--top `credit` `guide`\n"), ("pack -o new", "`top` --credit `guide`\n")],
)
def test_errors_and_logs_name_only_the_running_commands_flags(run, monkeypatch, command, expected):
    def log_and_raise(*_):
        log.warning("`top` `credit` `guide`")
        raise FieldmarkError("`top` `credit` `guide`")

    monkeypatch.setattr(Guide, "open", log_and_raise)
    assert run(*command.split(), "birds") == (2, "", 2 * expected)

import json
import shutil


def test_evaluate_scores_the_test_split(run, finches, finch_guide):
    status, out, err = run("evaluate", finch_guide.directory, finches, "--json")
    figures = json.loads(out)
    assert (status, figures["photos"], figures["in_guide"]) == (0, 12, 0)
    assert figures["names"]["top1"] > 0.9
    assert "test part" in err


def test_evaluate_warns_of_training_photos(run, finches, finch_guide, tmp_path):
    ignore = shutil.ignore_patterns("[1-9].jpg")
    photos = shutil.copytree(finches / "train", tmp_path / "photos", ignore=ignore)
    assert "3 photos are the guide's own" in run("evaluate", finch_guide.directory, photos)[2]


def test_the_report_embeds_its_images_and_escapes_names(run, finches, finch_guide, tmp_path):
    ignore = shutil.ignore_patterns("[2-9].jpg")
    photos = shutil.copytree(finches / "test", tmp_path / "photos", ignore=ignore)
    (photos / "Golden finch" / "0.jpg").rename(photos / "Spotted finch" / "<b onclick=x>.jpg")
    status, out, _ = run(
        "evaluate", finch_guide.directory, photos, "--report", tmp_path / "report.html"
    )
    html = (tmp_path / "report.html").read_text()
    assert status == 0
    assert "Top-1" in out
    assert "Golden finch and Spotted finch" in html
    assert "&lt;b onclick=x&gt;.jpg" in html
    assert html.count('src="') == html.count('src="data:image/jpeg') >= 4


def test_simulate_reports_every_start_and_strategy_and_names_its_user_model(
    run, finch_guide, finches, tmp_path
):
    report = tmp_path / "report.html"
    arguments = "--photos", 3, "--compare", 2, "--report", report
    status, out, err = run("simulate", finch_guide.directory, finches, *arguments)
    assert status == 0
    assert "only the paper's simulated user" in err
    for title in ["With the photo", "Without a photo", "18.9%", "34.8%", "Regions only"]:
        assert title in out
    html = report.read_text()
    for system in ["Whole subject only", "L1 feature distance", "Ranked list", "Only region-1"]:
        assert system in out
        assert system in html

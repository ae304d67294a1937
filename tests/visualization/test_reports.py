import fieldmark


def test_a_lesson_report_without_a_study_marks_its_plots_as_empty(own_guide, tmp_path):
    own_guide.judgments.add(next(own_guide.survey(1)), [0])
    fieldmark.write_lesson(own_guide, own_guide.learn(), tmp_path / "lesson.html")
    assert "No data: no such grid has been timed." in (tmp_path / "lesson.html").read_text()

import lxml.html

import fieldmark


def test_the_report_shows_the_metrics_and_each_error(finch_guide, finches, tmp_path):
    photos = [finches / "test" / "Golden finch" / f"{index}.jpg" for index in range(2)]
    csv_path, report_path = tmp_path / "list.csv", tmp_path / "report.html"
    csv_path.write_text(f"photo,label\n{photos[0]},Golden finch\n{photos[1]},Spotted finch\n")
    fieldmark.write_report(fieldmark.evaluate(finch_guide, csv_path), report_path)
    page = lxml.html.fromstring(report_path.read_text())
    assert page.xpath("//tr[th='Top-1']/td/text()") == ["50.0%"]
    confusion, error = page.xpath("//figure")
    assert "Golden finch and Spotted finch" in confusion.text_content()
    assert "Labelled Spotted finch, predicted Golden finch" in error.text_content()
    assert [len(figure.xpath(".//img")) for figure in (confusion, error)] == [2, 2]

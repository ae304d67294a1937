import pytest
from pydantic import BaseModel

from fieldmark.errors import CollectionError
from fieldmark.utils.text import DelimitedTable, validate_record


def test_a_table_from_text_ignores_a_byte_order_mark_and_detects_the_delimiter():
    table = DelimitedTable.from_text("\ufeffname;weight\r\n\r\nWren;1,5\r\n", "the upload")
    header, row = table.iter_rows_from_header(lambda row: row[0] == "name")
    assert header.cells == ["name", "weight"]
    assert (row.location, row[0], table.parse_number(row, 1)) == ("the upload, line 3", "Wren", 1.5)


def test_a_table_from_empty_text_has_no_rows():
    assert list(DelimitedTable.from_text("", "the upload").iter_rows(",")) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a\0b", "the upload has a NUL"), ('a\n"b', "the upload, line 2: a quote")],
)
def test_an_error_in_a_table_from_text_names_its_source(text, expected):
    with pytest.raises(CollectionError, match=expected):
        list(DelimitedTable.from_text(text, "the upload").iter_rows(","))


@pytest.mark.parametrize(("record", "cause"), [({}, "missing"), ({"keypoints": 1}, "wrong")])
def test_an_invalid_field_is_quoted_so_that_it_is_not_translated_to_a_flag(record, cause):
    class Annotation(BaseModel):
        keypoints: list[float]

    with pytest.raises(CollectionError, match=f'^line 1: "keypoints" is {cause}'):
        validate_record(Annotation, record, "line 1")

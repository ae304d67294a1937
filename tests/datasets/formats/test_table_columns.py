import pytest

from fieldmark.datasets.loader import read_collection
from fieldmark.errors import CollectionError

PHOTOS = ["a.jpg", "b.jpg", "c.jpg", "d.jpg"]
COMMON = "wren wren tit fox"
SCIENTIFIC = "Troglodytes Troglodytes Parus Vulpes"
TAXON_CLASS = "Aves Aves Aves Mammalia"
AGE = "adult young adult young"


@pytest.fixture
def read_table(write_file, write_photos):
    """Read a table given as columns of four space-separated cells, with `~` for an empty one."""
    write_photos(*PHOTOS)

    def read_table(columns, **options):
        cells = [[name, *values.split()] for name, values in columns.items()]
        text = "\n".join(",".join(row) for row in zip(*cells, strict=True)).replace("~", "")
        return read_collection(write_file("list.csv", text), **options).entries

    return read_table


FILES = {"filename": " ".join(PHOTOS)}
LABELS = {"label": COMMON}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"class": TAXON_CLASS, "order": "P P P C", "species": COMMON}, COMMON),
        ({"className": TAXON_CLASS, "scientificName": SCIENTIFIC}, SCIENTIFIC),
        ({"category": AGE, "Common Name": COMMON}, COMMON),
        ({"common name": COMMON, "scientific name": SCIENTIFIC}, SCIENTIFIC),
        ({"common name": "wren Wren tit fox", "species": SCIENTIFIC}, SCIENTIFIC),
        ({"common name": COMMON, "species": "Troglodytes NA Parus Vulpes"}, COMMON),
        ({"species": COMMON, "label": AGE}, AGE),
        ({"label": "~ ~ ~ ~", "species": COMMON}, COMMON),
        ({"label": "0 0 1 2", "label_name": COMMON}, COMMON),
        ({"label": "0 1 0 1", "species": COMMON}, "0 1 0 1"),
        ({"type": AGE, "class": COMMON}, COMMON),
        ({"name": "Ann Bo Cy Di", "species": COMMON}, COMMON),
    ],
)
def test_label_column_is_chosen_by_header_and_values(read_table, columns, expected):
    assert [entry.label for entry in read_table(FILES | columns)] == expected.split()


@pytest.mark.parametrize(
    "columns",
    [
        {"species": "dog dog dog cat", "breed": "pug pug lab manx"},
        {"class": "pug pug lab manx", "species": "dog dog dog cat"},
        {"species": COMMON, "class": "ill well ill well"},
        {"species": "dog dog dog dog", "category": AGE},
        {"class": COMMON, "category": AGE},
        {"class": TAXON_CLASS, "genus": SCIENTIFIC},
        {"kind": COMMON, "type": AGE},
    ],
)
def test_ambiguous_label_columns_require_label_column(read_table, columns):
    first, second = columns
    with pytest.raises(CollectionError, match=f"'{first}', '{second}' could .* `label_column`"):
        read_table(FILES | columns)
    entries = read_table(FILES | columns, label_column=second.upper())
    assert [entry.label for entry in entries] == columns[second].split()


def test_label_column_allows_any_headers(read_table):
    entries = read_table(
        {"Nr": "4 3 2 1", "Bild": FILES["filename"], "Art": AGE}, label_column="Art"
    )
    assert [(entry.name, entry.label) for entry in entries] == [
        *zip(PHOTOS, AGE.split(), strict=True)
    ]


def test_unknown_label_column_lists_the_columns(read_table):
    with pytest.raises(CollectionError, match=r"no column 'age'.* 'filename', 'label'\.$"):
        read_table(FILES | LABELS, label_column="age")


def test_repeated_label_header_is_rejected(read_table):
    with pytest.raises(CollectionError, match="two columns are named 'label'"):
        read_table(FILES | LABELS | {"label ": AGE})


@pytest.mark.parametrize("name", [".", "frames.csv"])
def test_label_column_requires_a_table_of_photos(tmp_path, write_photos, write_file, name):
    write_photos("tit/a.jpg", "wren/a.jpg")
    write_file("frames.csv", "scorer,me,me\nbodyparts,beak,beak\ncoords,x,y\ntit/a.jpg,1,2\n")
    with pytest.raises(CollectionError, match="has no label column"):
        read_collection(tmp_path / name, label_column="species")


@pytest.mark.parametrize(
    "columns",
    [
        {"photo": "Ann Bo Cy Di"} | FILES,
        {"path": "x x y y"} | {"image": FILES["filename"]},
        {"image": " ".join(f"s3://bucket/{index}/large.jpg" for index in range(4))} | FILES,
        {"id": "d c b a"} | FILES,
        {"id": "1 2 3 4", "Foto": FILES["filename"]},
        {"folder": "old old old old"} | FILES,
    ],
)
def test_photo_column_is_the_one_that_names_the_files(read_table, columns):
    assert [entry.name for entry in read_table(columns | LABELS)] == PHOTOS


@pytest.mark.parametrize(
    "columns",
    [
        {"RelativePath": "x y x y", "File": "a.jpg a.jpg b.jpg b.jpg"},
        {"photo": "a.jpg a.jpg b.jpg b.jpg", "path": "x/a.jpg y/a.jpg x/b.jpg y/b.jpg"},
    ],
)
def test_directories_are_used_instead_of_bare_names(read_table, write_photos, columns):
    expected = ["x/a.jpg", "y/a.jpg", "x/b.jpg", "y/b.jpg"]
    write_photos(*expected)
    assert [entry.name for entry in read_table(columns | LABELS)] == expected


def test_columns_that_name_different_photos_are_rejected(read_table, write_photos):
    write_photos("e.jpg")
    with pytest.raises(CollectionError, match="'image', 'filename' could each contain the photos"):
        read_table({"image": "e.jpg b.jpg c.jpg d.jpg"} | FILES | LABELS)


def test_split_column_is_the_one_with_only_split_names(read_table):
    columns = {"set": "test farm farm zoo", "fold": "train train val test"}
    splits = [entry.split for entry in read_table(FILES | LABELS | columns)]
    assert splits == ["training", "training", "validation", "test"]


def test_split_columns_that_disagree_are_rejected(read_table):
    columns = {"set": "train test train test", "fold": "train train val test"}
    with pytest.raises(CollectionError, match="'set', 'fold' could each contain the split"):
        read_table(FILES | LABELS | columns)


def create_box_columns(names, values):
    return {name: f"{value} " * 4 for name, value in zip(names.split(), values, strict=True)}


@pytest.mark.parametrize(
    ("names", "values"),
    [
        ("width height bbox_x bbox_y bbox_width bbox_height", [200, 100, 5, 6, 10, 20]),
        ("width height x y w h", [200, 100, 5, 6, 10, 20]),
        ("x y box_x box_y box_w box_h", [51, 7, 5, 6, 10, 20]),
        ("xmin ymin xmax ymax x1 y1 x2 y2", [5, 6, 15, 26] * 2),
        ("box_left box_top box_right box_bottom left top right bottom", [2, 2, 3, 3, 5, 6, 15, 26]),
    ],
)
def test_box_columns_are_not_confused_with_similar_ones(read_table, names, values):
    entries = read_table(FILES | LABELS | create_box_columns(names, values))
    assert entries[0].annotation.box.tolist() == [5, 6, 15, 26]


def test_box_columns_that_disagree_are_rejected(read_table):
    columns = FILES | LABELS | create_box_columns("x0 y0 x1 y1 x2 y2", [1, 2, 3, 4, 5, 6])
    with pytest.raises(CollectionError, match="could each contain a box"):
        read_table(columns)
    assert len(read_table(columns, keypoints=False)) == 4


def test_chosen_columns_are_logged(read_table, caplog):
    caplog.set_level("INFO", "fieldmark")
    columns = {"Species": COMMON, "Set": "train test train test"}
    read_table(FILES | columns | create_box_columns("x y w h", [5, 6, 10, 20]))
    assert caplog.messages[0].endswith(
        "list.csv: photos from 'filename'; labels from 'Species'; the split from 'Set'; "
        "boxes from 'x', 'y', 'w', 'h'."
    )

import pytest

from fieldmark.datasets.loader import read_collection
from fieldmark.errors import CollectionError
from fieldmark.utils.text import escape_formula


@pytest.fixture
def read_entries(write_file, write_photos):
    write_photos("a.jpg", "day/b.jpg")
    return lambda text, **options: read_collection(write_file("list.csv", text), **options).entries


@pytest.mark.parametrize(
    "text",
    [
        'photo,label\na.jpg,"Tit, blue"\nday/b.jpg,007\n',
        '\ufeffSpecies;File Name\r\n"Tit, blue";a.jpg\r\n;\r\n\r\n007;day\\b.jpg\r\n',
        "sep=;\nid;image_path;class\n1;a.jpg;Tit, blue\n2;day/b.jpg;007",
        "My birds\n\nIMAGE\tLABEL\t\n A.JPG \tTit, blue\t\nD:\\birds\\day\\b.jpg\t007\t",
        'a.jpg,"Tit, blue"\nday/b.jpg,007\n',
        'id,breed,dataset\na,"Tit, blue",mine\nday/b,007,yours\nday/c,,yours\n',
    ],
)
def test_table_dialects_are_equivalent(read_entries, text):
    assert [
        (entry.name, entry.label, entry.split, entry.annotation) for entry in read_entries(text)
    ] == [
        ("a.jpg", "Tit, blue", None, None),
        ("day/b.jpg", "007", None, None),
    ]


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("left;top;right;bottom", "12,5;25;50;75"),
        ("width;height;xmin;ymin;xmax;ymax", "200;100;12.5;25;50;75"),
        ("bbox_x;bbox_y;bbox_width;bbox_height", "12.5;25;37.5;50"),
        ("XMin;XMax;YMin;YMax", "0.0625;0.25;0.25;0.75"),
    ],
)
def test_box_is_read_by_column_names(read_entries, columns, cells):
    (entry,) = read_entries(f"photo;label;{columns}\na.jpg;tit;{cells}")
    assert entry.annotation.box.tolist() == [12.5, 25, 50, 75]
    assert entry.annotation.points.shape == (0, 2)


def test_results_file_is_a_valid_table(read_entries):
    text = (
        "photo,label,probability,error,width,height,left,top,right,bottom,label 2,head left\n"
        "a.jpg,'-tit,0.9,,200,100,1,2,30,40,wren,5\na.jpg,wren,0.8,,200,100,50,2,90,40,tit,55\n"
        "broken.jpg,,,not a photo,,,,,,,,\nday/b.jpg,wren,0.8,,200,100,5,6,7,8,tit,5\n"
    )
    assert [(entry.label, entry.annotation.box.tolist()) for entry in read_entries(text)[:2]] == [
        ("-tit", [1, 2, 30, 40]),
        ("wren", [50, 2, 90, 40]),
    ]
    assert [entry.name for entry in read_entries(text, keypoints=False)] == ["day/b.jpg"]


@pytest.mark.parametrize("label", ["-tit", "tit; -blue", "\uff0btit", "'tit"])
def test_formula_escaping_is_reversed(read_entries, label):
    (entry,) = read_entries(f"photo,label\na.jpg,{escape_formula(label)}")
    assert entry.label == label


def test_split_column_gives_the_split(read_entries):
    entries = read_entries("photo,label,split\na.jpg,tit,Train\nday/b.jpg,tit,test")
    assert [entry.split for entry in entries] == ["training", "test"]


def test_photo_is_found_in_its_class_directory(read_entries):
    assert read_entries("photo,label\nb.jpg,day")[0].name == "day/b.jpg"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("gone.jpg,tit,train", "cannot find the photo 'gone.jpg'"),
        (",tit,train", "the row names no photo"),
        ("a.jpg,tit,soon", "the split is 'soon'"),
        ("a.jpg,tit,train,1,2,3", "the box .* is incomplete"),
        ("a.jpg,tit,train,1,2,3,tall", "expected a number"),
        ('a.jpg,tit,train,"1,234",2,3,4', "the ',' in '1,234' may mark decimals or thousands"),
        ("a.jpg,tit, blue,train,1,2,3,4", "the row has 8 cells"),
        ('a.jpg,"tit,train\nday/b.jpg,wren,train', "a quote is not closed"),
    ],
)
def test_invalid_row_is_reported(read_entries, row, message):
    with pytest.raises(CollectionError, match=f"list.csv, line 4: {message}"):
        read_entries(f"photo,label,split,x,y,w,h\n\nday/b.jpg,tit,test\n{row}")


def test_unrelated_table_reports_the_required_columns(read_entries):
    with pytest.raises(CollectionError, match="'photo' and 'label'"):
        read_entries("day,count\nMonday,3")

import pytest

from fieldmark.utils.names import ClassNameIndex

LABELS = [
    *("106.Horned_Puffin", "087.Mallard", "125.Lincoln_Sparrow", "017.Cardinal", "Sayornis"),
    *("Dark-eyed Junco", "Dark-eyed Junco (Oregon)", "Western Grebe", "Northern Flicker"),
    *("Anser anser", "Boeing 73700", "Mésange"),
]


@pytest.mark.parametrize(
    ("name", "scientific_name", "expected"),
    [
        ("horned  PUFFIN", "", "106.Horned_Puffin"),
        ("Lincoln\u2019s Sparrow", "", "125.Lincoln_Sparrow"),
        ("Me\u0301sange", "", "Mésange"),
        ("Puffin", "", None),
        ("Northern Cardinal", "", None),
        ("Mallard (Domestic type)", "", "087.Mallard"),
        ("Dark-eyed Junco (Oregon)", "", "Dark-eyed Junco (Oregon)"),
        ("Dark-eyed Junco (Oregon) (Junco hyemalis)", "", "Dark-eyed Junco (Oregon)"),
        ("Dark-eyed Junco (Slate-colored/cismontanus)", "", "Dark-eyed Junco"),
        ("Northern Flicker (Yellow-shafted x Red-shafted)", "", "Northern Flicker"),
        ("Mallard x Gadwall (hybrid)", "", None),
        ("Mallard (hybrid)", "", None),
        ("Western/Clark's Grebe", "", None),
        ("Clark's/Western Grebe", "", None),
        ("Sayornis sp.", "Sayornis sp.", None),
        ("Black Phoebe", "Sayornis nigricans", None),
        ("Graylag Goose", "Anser anser", "Anser anser"),
        ("Graylag Goose (European)", "Anser anser anser", "Anser anser"),
        ("Domestic x Canada Goose (hybrid)", "Anser anser (Domestic type) x Branta", None),
        ("Graylag/Swan Goose (Domestic type)", "Anser anser/cygnoides", None),
    ],
)
def test_a_taxon_matches_only_a_whole_class_name(name, scientific_name, expected):
    matches = ClassNameIndex(LABELS).match_taxon(name, scientific_name)
    assert [LABELS[index] for index in matches] == ([expected] if expected else [])


def test_an_exact_label_takes_precedence_over_equivalent_ones():
    index = ClassNameIndex(["01.Wren", "02.Wren", "robin", "Robin"])
    matches = [index.find_classes(name) for name in ("wren", "02.Wren", "Robin", "ROBIN")]
    assert matches == [[0, 1], [1], [3], [2, 3]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Malard", "087.Mallard"),
        ("Horned Pufffin", "106.Horned_Puffin"),
        ("Wetsern Grebe", "Western Grebe"),
        ("Eastern Grebe", None),
        ("Bestern Grebe", None),
        ("Tufted Puffin", None),
        ("Northern Cardinal", None),
        ("Northern Fulmar", None),
        ("Boeing 7370", None),
    ],
)
def test_only_a_typo_gets_a_suggestion(name, expected):
    assert ClassNameIndex(LABELS).suggest_label(name) == expected


def test_a_typo_of_two_classes_gets_no_suggestion():
    assert ClassNameIndex(["Marten", "Martin"]).suggest_label("Martn") is None

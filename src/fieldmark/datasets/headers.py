"""Column header normalization, and the header aliases of photo tables and checklists.

Aliases are written as `normalize_header` returns them, in order of preference.
"""

import re

from fieldmark.datasets.labels import fold_label

_LABEL = ("label", "labels")
_SPECIES = ("species", "speciesname")

# Photo tables
PHOTO_HEADERS = (
    *("photo", "path", "filepath", "filepaths", "imagepath", "imgpath", "photopath"),
    *("relativepath", "filename", "filenames", "file", "imagefile", "imagefilename", "image"),
    *("imagename", "photoname", "photofile", "img", "picture", "photos", "images", "files"),
)
PHOTO_ID_HEADERS = ("imageid", "photoid", "id", "name")
DIRECTORY_HEADERS = ("relativepath", "directory", "folder", "subfolder", "dir", "path", "filepath")
SPLIT_HEADERS = ("split", "subset", "set", "partition", "dataset", "fold")
LABEL_HEADERS = (*_LABEL, "labelname", "classlabel")
SPECIES_HEADERS = (
    *(*_SPECIES, "scientificname", "commonname", "vernacularname", "englishname"),
    *("latinname", "taxon", "taxonname", "breed"),
)
CLASS_HEADERS = ("classname", "class")
CATEGORY_HEADERS = ("categoryname", "category")
CLASS_NAME_HEADERS = LABEL_HEADERS + SPECIES_HEADERS + CLASS_HEADERS + CATEGORY_HEADERS
FALLBACK_LABEL_HEADERS = ("kind", "target", "type")
LABEL_ID_HEADERS = ("name", "classid", "categoryid")
# Beside one of these, `class` is a taxonomic rank too.
RANK_HEADERS = ("kingdom", "phylum", "order", "family", "genus")
BOX_CORNER_HEADERS = (
    ("left", "top", "right", "bottom"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("minx", "miny", "maxx", "maxy"),
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
)
BOX_ORIGIN_HEADERS = (("x", "y"), ("left", "top"), ("xmin", "ymin"))
# Beside `w` and `h`, `width` and `height` are the size of the photo.
BOX_SIZE_HEADERS = (("w", "h"), ("width", "height"))

# Checklists
SCIENTIFIC_NAME_HEADERS = ("scientificname", "sciname")
NAME_HEADERS = (
    *(*_LABEL, *CLASS_HEADERS, "name", "names", "commonname", "englishname", "primarycomname"),
    *("comname", *_SPECIES, *SCIENTIFIC_NAME_HEADERS, "taxon", "category", "breed", "kind"),
)
WEIGHT_HEADERS = (
    *("weight", "weights", "prior", "count", "counts", "frequency", "freq", "probability"),
    *("percent", "percentage", "share", "abundance", "sightings", "observations", "total"),
)
SERIAL_NUMBER_HEADERS = (
    *("", "id", "no", "index", "rank"),
    *("classid", "taxonid", "taxonorder", "taxonomicorder"),
)
TOTAL_ROW_HEADERS = ("total", "grandtotal", "sum")
# One column each of eBird's MyEBirdData.csv, life list, checklist download and taxonomy.
EBIRD_HEADERS = ("submissionid", "subid", "observationtype", "primarycomname")


def normalize_header(cell: str) -> str:
    """Return the case-folded letters and digits of a header, or "percent" for "%"."""
    return "percent" if cell == "%" else re.sub(r"[\W_]", "", fold_label(cell))

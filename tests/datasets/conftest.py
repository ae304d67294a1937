import pytest
from PIL import ExifTags, Image


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes a text file below `tmp_path`."""

    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8", newline="")
        return path

    return write_file


@pytest.fixture
def write_photos(write_file):
    """Return a function that writes black photos with a white square at stored pixel (20, 10)."""

    def write_photos(*names, size=(200, 100), orientation=1):
        image, exif = Image.new("RGB", size), Image.Exif()
        image.paste("white", (17, 7, 23, 13))
        exif[ExifTags.Base.Orientation] = orientation
        for name in names:
            image.save(write_file(name, ""), exif=exif)

    return write_photos

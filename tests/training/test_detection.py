"""The build stage that trains the detector, and chooses each training photo's subject."""

import numpy as np
import pytest
from drawn import THREE_SPECIES, write_class_directories
from PIL import Image, ImageDraw

import fieldmark
from fieldmark.experiments.drawn_birds import IMAGE_SIZE, SPECIES, draw_bird

TEXTURE_SIZE = (320, 240)


def draw_texture(name, rng):
    """Return dots or strokes at random positions over the whole image."""
    image = Image.new("RGB", TEXTURE_SIZE, (200, 190, 160))
    draw = ImageDraw.Draw(image)
    for x, y in (rng.random((250, 2)) * TEXTURE_SIZE).tolist():
        color = tuple(rng.integers(20, 120, 3).tolist())
        if name == "dots":
            draw.circle((x, y), 5, color)
        else:
            draw.line((x, y - 20, x + 4, y + 20), color, 2)
    return image


def test_textures_are_classified_whole_and_get_no_regions(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("dots", "strokes"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(10):
            draw_texture(name, rng).save(tmp_path / "photos" / name / f"{index}.png")
    guide = fieldmark.build(tmp_path / "photos", tmp_path / "guide")

    assert guide.info.regions == []
    for name in ("dots", "strokes"):
        (subject,) = guide.identify(draw_texture(name, rng), explain=True).subjects
        assert (subject.box, subject.candidates[0].label) == ((0, 0, *TEXTURE_SIZE), name)


@pytest.mark.parametrize("labelled_index", [0, 1])
def test_a_training_photo_of_two_species_trains_on_the_labelled_one(
    finch_guide, tmp_path, labelled_index
):
    collection = write_class_directories(tmp_path / "photos", 8, seed=3)
    rng, pair = np.random.default_rng(5), Image.new("RGB", (2 * IMAGE_SIZE[0], IMAGE_SIZE[1]))
    for index, name in enumerate(THREE_SPECIES[:2]):
        pair.paste(draw_bird(SPECIES[name], rng).image, (index * IMAGE_SIZE[0], 0))
    pair.save(collection / THREE_SPECIES[labelled_index] / "pair.png")
    guide = fieldmark.build(collection, tmp_path / "guide", parts_from=finch_guide.directory)

    ((left, _, right, _),) = (photo.box for photo in guide.album.photos if "pair" in photo.name)
    assert (left + right) // 2 // IMAGE_SIZE[0] == labelled_index

"""Synthetic images of finches whose species differ in one or two local features."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import Box, Points, get_bounding_box

Color = tuple[int, int, int]

IMAGE_SIZE = (448, 336)
SUPERSAMPLING = 2  # for anti-aliasing
BROWN, DARK, CREAM = (138, 104, 72), (52, 42, 38), (232, 220, 196)
OFF_WHITE = (244, 244, 240)
RED, GOLD, BLUE = (205, 45, 40), (240, 190, 40), (60, 100, 190)
# In model coordinates, a bird faces right, and its body is centered at 0 with a half-length of 1.
MODEL_KEYPOINTS = {
    "beak": (1.55, -0.72),
    "crown": (0.85, -1.2),
    "eye": (1.0, -0.82),
    "breast": (0.72, 0.05),
    "wing": (-0.25, -0.1),
    "leg": (0.1, 1.0),
    "tail": (-1.75, 0.2),
}


@dataclass(frozen=True)
class Species:
    """The features that distinguish one synthetic class."""

    cap: Color = BROWN
    breast: Color = CREAM
    wing_bars: bool = False
    spots: bool = False


SPECIES = {
    "Plain finch": Species(),
    "Red-capped finch": Species(cap=RED),
    "Barred finch": Species(wing_bars=True),
    "Spotted finch": Species(spots=True),
    "Golden finch": Species(breast=GOLD),
    "Blue-capped finch": Species(cap=BLUE, wing_bars=True),
}


@dataclass(frozen=True)
class Drawing:
    """A synthetic image and its ground truth, in pixels."""

    image: Image.Image
    box: Box
    keypoints: dict[str, Array]
    faces_right: bool


def draw_bird(species: Species, rng: np.random.Generator, background: bool = True) -> Drawing:
    """Draw one bird in a random pose, on foliage or, without `background`, on a uniform color."""
    image = _draw_background(rng) if background else Image.new("RGB", IMAGE_SIZE, OFF_WHITE)
    image = image.resize((IMAGE_SIZE[0] * SUPERSAMPLING, IMAGE_SIZE[1] * SUPERSAMPLING))
    draw = ImageDraw.Draw(image)
    direction, angle, scale = rng.choice([-1, 1]), rng.uniform(-0.35, 0.25), rng.uniform(55, 85)
    transform = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    transform *= np.array([direction, 1]) * scale
    margin = np.array([1.95, 1.6]) * scale
    center, brightness = rng.uniform(margin, IMAGE_SIZE - margin), rng.uniform(0.85, 1.1)
    polygons = []
    for polygon, color in _make_polygons(species, rng):
        polygons.append(polygon @ transform + center)
        fill = tuple(min(255, round(channel * brightness)) for channel in color)
        draw.polygon((polygons[-1] * SUPERSAMPLING).ravel().tolist(), fill)
    keypoints = {name: np.array(xy) @ transform + center for name, xy in MODEL_KEYPOINTS.items()}
    box = get_bounding_box(np.vstack(polygons))
    return Drawing(image.reduce(SUPERSAMPLING), box, keypoints, direction == 1)


def _make_polygons(species: Species, rng: np.random.Generator) -> list[tuple[Points, Color]]:
    """Return the bird's polygons in model coordinates with their colors, from back to front."""
    spots = rng.uniform((0.0, 0.1), (0.65, 0.42), (14 * species.spots, 2))
    bars = (-0.35, -0.05) if species.wing_bars else ()
    return [
        (np.array([(-0.7, -0.2), (-1.8, 0.05), (-1.7, 0.35), (-0.7, 0.25)]), DARK),
        *[(_make_ellipse((x, 0.8), (0.03, 0.3)), DARK) for x in (-0.1, 0.2)],
        (_make_ellipse((0, 0), (1.0, 0.62)), BROWN),
        (_make_ellipse((0.25, 0.18), (0.68, 0.43)), species.breast),
        *[(_make_ellipse(spot, (0.05, 0.05)), DARK) for spot in spots],
        (_make_ellipse((-0.3, -0.15), (0.68, 0.3)), DARK),
        *[(_make_ellipse((x, -0.15), (0.06, 0.27)), CREAM) for x in bars],
        (np.array([(1.2, -0.88), (1.6, -0.72), (1.2, -0.58)]), GOLD),
        (_make_ellipse((0.85, -0.75), (0.45, 0.45)), BROWN),
        (_make_ellipse((0.85, -1.05), (0.35, 0.18)), species.cap),
        (_make_ellipse(MODEL_KEYPOINTS["eye"], (0.09, 0.09)), CREAM),
        (_make_ellipse(MODEL_KEYPOINTS["eye"], (0.06, 0.06)), DARK),
    ]


def _make_ellipse(center: tuple[float, float] | Array, radii: tuple[float, float]) -> Points:
    angles = np.linspace(0, 2 * np.pi, 40)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1) * radii + center


def _draw_background(rng: np.random.Generator) -> Image.Image:
    """Draw random blurred leaves and twigs."""
    size = np.array(IMAGE_SIZE)
    colors = rng.uniform((110, 150, 110), (190, 215, 225)) + rng.normal(0, 14, (6, 8, 3))
    image = Image.fromarray(colors.clip(0, 255).astype(np.uint8))
    image = image.resize(IMAGE_SIZE, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for _ in range(3):
        draw.line((rng.uniform(-0.2, 1.2, (2, 2)) * size).ravel().tolist(), (110, 105, 85), 4)
    for _ in range(14):
        leaf = _make_ellipse(rng.random(2) * size, (rng.uniform(6, 22), rng.uniform(6, 22)))
        draw.polygon(leaf.ravel().tolist(), (70, int(rng.integers(110, 170)), 75))
    return image.filter(ImageFilter.GaussianBlur(2))

"""The demo: draw a synthetic collection, build a guide from it and identify new images."""

from pathlib import Path

import numpy as np

from fieldmark.backbones.devices import load_backbone
from fieldmark.experiments.drawn_birds import SPECIES, draw_bird
from fieldmark.export.run import Run
from fieldmark.export.writers import write_results
from fieldmark.guide.build import build
from fieldmark.media.sources import is_empty_directory
from fieldmark.results import Result
from fieldmark.utils.output import iter_numbered_paths, save_image_numbered
from fieldmark.visualization.contact_sheets import draw_comparison, draw_regions

TRAIN_PHOTOS_PER_CLASS = 20
TEST_PHOTOS_PER_CLASS = 2


def run_demo(output_directory: Path) -> tuple[Path, list[Result]]:
    """Run the demo in `output_directory`, or in a numbered sibling if that is not empty.

    Returns:
        The directory that was used, and the results for its test images.
    """
    load_backbone()  # first, so that a failure leaves no directory behind
    if not output_directory.name:
        output_directory /= "fieldmark-demo"
    candidates = iter_numbered_paths(output_directory)
    root = next(path for path in candidates if not path.exists() or is_empty_directory(path))
    rng = np.random.default_rng(0)
    for label, species in SPECIES.items():
        paths = [root / "collection" / label / "bird.jpg"] * TRAIN_PHOTOS_PER_CLASS
        for path in paths + [root / "new" / f"{label}.jpg"] * TEST_PHOTOS_PER_CLASS:
            save_image_numbered(draw_bird(species, rng).image, path)
    guide = build(root / "collection", root / "birds.guide", device="cpu")
    results = list(Run(guide, root / "new", draw=root / "annotated").results())
    write_results(results, root / "results.jsonl", guide.info)
    if guide.info.regions:
        save_image_numbered(draw_regions(guide), root / "regions.png")
    comparison = guide.compare(*list(SPECIES)[:2])
    save_image_numbered(draw_comparison(guide, comparison), root / "comparison.png")
    return root, results

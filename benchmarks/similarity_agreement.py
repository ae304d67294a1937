"""Agreement with held-out people, before and after `learn`.

    python similarity_agreement.py GUIDE JUDGMENTS.jsonl PHOTOS

It cross-validates over four folds of people, on copies of the guide.
"""

import shutil
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from tables import print_header, print_row

import fieldmark
from fieldmark.similarity.judgments import read_judgments

FOLD_COUNT = 4


def record_hits(guide: fieldmark.Guide, judgments: list, photos: Path, hits: dict) -> None:
    """Record whether the most similar tile is the first pick, or among unordered picks."""
    for judgment in judgments:
        shown = [photos / name for name in judgment.shown]
        best = judgment.shown[
            guide.similarity(photos / judgment.reference, shown, judgment.region).argmax()
        ]
        hits[len(shown)].append(
            best in (judgment.picked[:1] if judgment.ordered else judgment.picked)
        )


def main(guide: Path, judgments_path: Path, photos: Path) -> None:
    judgments = [judgment for _, judgment in read_judgments(judgments_path) if judgment.picked]
    people = sorted({judgment.person for judgment in judgments})
    folds = {person: index % FOLD_COUNT for index, person in enumerate(people)}
    before, after, seconds = defaultdict(list), defaultdict(list), []
    record_hits(fieldmark.Guide.open(guide), judgments, photos, before)
    for fold in range(FOLD_COUNT):
        with tempfile.TemporaryDirectory() as work_directory:
            ignore = shutil.ignore_patterns("*.jpg")
            copy = fieldmark.Guide.open(
                shutil.copytree(guide, Path(work_directory, "guide"), ignore=ignore)
            )
            train = (judgment for judgment in judgments if folds[judgment.person] != fold)
            fieldmark.write_judgments(train, Path(work_directory, "train.jsonl"))
            start_time = time.perf_counter()
            copy.learn(Path(work_directory, "train.jsonl"), photos=photos)
            seconds.append(time.perf_counter() - start_time)
            record_hits(
                copy,
                [judgment for judgment in judgments if folds[judgment.person] == fold],
                photos,
                after,
            )
    print_header("Tiles", "Judgments", "Before, %", "After, %")
    for tile_count in sorted(before):
        print_row(
            tile_count,
            len(before[tile_count]),
            100 * fmean(before[tile_count]),
            100 * fmean(after[tile_count]),
        )
    print(f"\nImporting and learning took {fmean(seconds):.0f} s.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

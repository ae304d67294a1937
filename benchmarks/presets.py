"""Top-1 and speed of each way to identify a collection's test photos, against the baseline.

    python presets.py COLLECTION FAST_GUIDE [ACCURATE_GUIDE]

The baseline runs before and after each case, because a machine's speed drifts.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
from inputs import link_photos
from tables import print_header, print_row
from timing import measure_baseline_rate, run_identify_api

from fieldmark.datasets.loader import read_collection
from fieldmark.evaluation.metrics import compute_calibration_error, compute_reliability_bins

BASELINE_PHOTO_COUNTS = {"base": 32, "large": 16}  # whole batches


def score_results(results: Path, labels: list[str]) -> tuple[float, float]:
    """Top-1 and calibration error, in percent. A photo without a subject counts as wrong."""
    probabilities, is_correct = np.zeros(len(labels)), np.zeros(len(labels), bool)
    for result in map(json.loads, results.read_text().splitlines()):
        if result["subjects"]:
            index = int(Path(result["photo"]).stem)
            top_candidate = result["subjects"][0]["candidates"][0]
            probabilities[index] = top_candidate["probability"]
            is_correct[index] = top_candidate["label"] == labels[index]
    return 100 * is_correct.mean(), 100 * compute_calibration_error(
        compute_reliability_bins(probabilities, is_correct)
    )


def main(collection: str, fast: str, accurate: str | None = None) -> None:
    entries = list(read_collection(Path(collection)).select_test_split().entries)
    random.Random(0).shuffle(entries)
    cases = [
        ("fast", "base", [fast]),
        ("fast, names only", "base", [fast, "--names-only"]),
        ("fast, on Ray", "base", [fast, "--ray"]),
        *([("accurate", "large", [accurate])] if accurate else []),
    ]
    with tempfile.TemporaryDirectory() as directory:
        work_directory, labels = Path(directory), [entry.label for entry in entries]
        for name, count in {"photos": len(entries), **BASELINE_PHOTO_COUNTS}.items():
            link_photos(work_directory / name, [entry.path for entry in entries], count)
        columns = "Top-1", "ECE", "Photos/s", "Baseline", "Baseline's", "Ratio", "Peak MB"
        print_header(f"{len(entries)} photos", *columns)
        for title, size, (guide, *options) in cases:
            initial_rate = measure_baseline_rate(work_directory / size, size)
            run = run_identify_api(guide, work_directory / "photos", *options)
            rate = len(entries) / float(run.output)
            baseline_rate = mean([initial_rate, measure_baseline_rate(work_directory / size, size)])
            accuracy = score_results(work_directory / "out.jsonl", labels)
            print_row(
                title, *accuracy, rate, size, baseline_rate, rate / baseline_rate, run.megabytes
            )


if __name__ == "__main__":
    main(*sys.argv[1:])

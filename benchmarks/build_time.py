"""Times a build from an empty cache and from a full one, beside the baseline's embedding.

python build_time.py COLLECTION GUIDE [OPTION...]
"""

import os
import sys
import tempfile
from pathlib import Path

from tables import print_header, print_row
from timing import SCRIPT_DIRECTORY, measure_baseline_rate, run_fieldmark, run_python


def main(collection, guide, *options):
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FIELDMARK_CACHE"] = str(Path(directory, "cache"))
        run_python("-c", "from fieldmark.backbones.devices import load_backbone; load_backbone()")
        photos = Path(directory, "photos")
        photo_count = int(run_python(SCRIPT_DIRECTORY / "inputs.py", photos, collection).output)
        print_header(f"{photo_count} photos", "Seconds", "Against the baseline", "Peak MB")
        rate = measure_baseline_rate(photos / "baseline")
        for title in ("Empty cache", "Full cache"):
            run = run_fieldmark("build", collection, "-o", guide, "--overwrite", *options)
            previous_rate, rate = rate, measure_baseline_rate(photos / "baseline")
            ratio = run.seconds * (previous_rate + rate) / 2 / photo_count
            print_row(title, round(run.seconds), ratio, run.megabytes)


if __name__ == "__main__":
    main(*sys.argv[1:])

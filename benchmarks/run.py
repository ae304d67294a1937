"""Times identification beside the baseline, and prints the tables of docs/performance.md.

    python run.py [--collection CUB_200_2011] [--field photos.csv [--field-guide GUIDE]]

The collection's test photos go to the packaged `birds`. Those of the field collection go to a guide
of its training photos with the parts of `birds`. A machine's speed drifts, so the baseline runs
before and after each case.
"""

import argparse
import os
import tempfile
from pathlib import Path

from tables import print_header, print_row
from timing import (
    SCRIPT_DIRECTORY,
    measure_baseline_rate,
    run_baseline,
    run_fieldmark,
    run_identify_api,
    run_python,
)


def run_identify(guide, directory, *options):
    output = directory.parent / "out.jsonl"
    return run_fieldmark("identify", guide, directory, "-o", output, "--overwrite", *options)


def time_batches(title, guide, root, option_lists=((),)):
    """`root` is a directory that `inputs.py` wrote."""
    photos, rate = root / "batch", measure_baseline_rate(root / "baseline")
    count = len(list(photos.iterdir()))
    for options in option_lists:
        command = run_identify(guide, photos, *options)
        library = run_identify_api(guide, photos, *options)
        previous_rate, rate = rate, measure_baseline_rate(root / "baseline")
        mean_rate = (previous_rate + rate) / 2
        for interface, run, seconds in [
            ("Command", command, command.seconds),
            ("Python", library, float(library.output)),
        ]:
            case = " ".join([f"{count} of {title}", *options])
            ratio = count / seconds / mean_rate
            print_row(case, interface, count / seconds, mean_rate, ratio, run.megabytes)


def time_single_photo(title, guide, root):
    photo = root / "single"
    command, baseline = run_identify(guide, photo), run_baseline(photo)
    library = run_identify_api(guide, photo)
    print_row(title, "Command, from a cold start", command.seconds, baseline.seconds)
    print_row(title, "Python, once loaded", float(library.output), float(baseline.output))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collection", type=Path, help="drawn birds by default")
    parser.add_argument("--field", type=Path, help="a collection of uncropped photos")
    parser.add_argument("--field-guide", type=Path, help="built if it does not exist")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        small, large, field = (Path(directory, name) for name in ("small", "large", "field"))
        os.environ["FIELDMARK_CACHE"] = str(Path(directory, "cache"))
        run_python("-c", "from fieldmark.backbones.devices import load_backbone; load_backbone()")
        inputs = SCRIPT_DIRECTORY / "inputs.py"
        run_python(inputs, small, *filter(None, [arguments.collection]), "--upscaled", large)
        page_cases = [(":birds", small)]
        if arguments.field:
            run_python(inputs, field, arguments.field)
            field_guide = arguments.field_guide or Path(directory, "field.guide")
            if not field_guide.exists():
                options = "--parts-from", ":birds", "--device", "cpu"
                build = run_fieldmark("build", arguments.field, "-o", field_guide, *options)
                print(f"The field guide took {build.seconds:.0f} seconds to build.")
            page_cases.append((field_guide, field))

        print_header("Photos", "Interface", "Photos/s", "Baseline's", "Ratio", "Peak MB")
        time_batches("the collection", ":birds", small, [(), ("--names-only",)])
        time_batches("24 MP", ":birds", large)
        if arguments.field:
            time_batches("the field collection", field_guide, field)
        print_header("One photo", "Interface", "Seconds", "Baseline's")
        time_single_photo("As it is", ":birds", small)
        time_single_photo("24 MP", ":birds", large)
        for guide, root in page_cases:
            page = run_python(SCRIPT_DIRECTORY / "web_latency.py", guide, root / "batch")
            print(page.output, end="")


if __name__ == "__main__":
    main()

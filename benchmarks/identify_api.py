"""Times identification through the Python API.

    python identify_api.py GUIDE DIRECTORY RESULTS.jsonl [--names-only] [--ray]

It prints the seconds that the photos took, once the guide, the backbone and any workers are ready.
"""

import argparse
import time
from pathlib import Path

import fieldmark

WARM_UP_COUNT = 48  # photos, which give each of two Ray workers a task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("guide", "directory", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--names-only", action="store_true")
    parser.add_argument("--ray", action="store_const", const="local")
    arguments = parser.parse_args()
    # On the CPU, like the baseline.
    guide = fieldmark.Guide.open(arguments.guide, device="cpu", ray=arguments.ray)
    photos = sorted(arguments.directory.iterdir())

    def identify_photos(paths: list[Path]) -> None:
        results = guide.identify_all(paths, names_only=arguments.names_only)
        fieldmark.write_results(results, arguments.output, guide.info, overwrite=True)

    identify_photos(photos[:WARM_UP_COUNT])
    start_time = time.perf_counter()
    identify_photos(photos)
    print(time.perf_counter() - start_time)


if __name__ == "__main__":
    main()

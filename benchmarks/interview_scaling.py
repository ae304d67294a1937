"""Times interviews and surveys on a guide, and on one made ten times as large from it.

python interview_scaling.py GUIDE
"""

import sys
import tempfile
from pathlib import Path

from tables import print_header, print_row
from timing import SCRIPT_DIRECTORY, run_python


def main(guide: Path) -> None:
    titles = "First question, s", "Next, median ms", "95th percentile", "Survey of 1000, s"
    print_header("Photos", "Classes", *titles, "Peak MB")
    with tempfile.TemporaryDirectory() as work_directory:
        run_python(SCRIPT_DIRECTORY / "scale_guide.py", guide, work_directory)
        for directory in (guide, work_directory):
            run = run_python(SCRIPT_DIRECTORY / "interview_latency.py", directory)
            photos, classes, *timings = run.output.split()
            print_row(photos, classes, *map(float, timings), run.megabytes)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

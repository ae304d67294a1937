import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_the_scaled_guide_opens_and_runs_interviews(finch_guide):
    """The script writes the guide file by file, so it must track the storage format."""
    command = [sys.executable, BENCHMARKS / "interview_scaling.py", finch_guide.directory]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "| 300 | 30 |" in process.stdout

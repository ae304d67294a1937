"""Runs a program, and measures its time and peak memory. Needs Linux or macOS."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).parent
RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Measurement:
    seconds: float
    megabytes: int
    output: str


def run_python(*arguments: object) -> Measurement:
    """Run the interpreter. Its peak RSS includes the parent's, so the caller must stay small."""
    with tempfile.TemporaryFile("w+") as stderr_file:
        start_time = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr_file, text=True)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            stderr_file.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{stderr_file.read()}")
    return Measurement(seconds, round(usage.ru_maxrss * RSS_UNIT_BYTES / 1e6), output)


def run_fieldmark(*arguments: object) -> Measurement:
    return run_python("-m", "fieldmark", *arguments)


def run_identify_api(guide: Path | str, directory: Path, *options: str) -> Measurement:
    """Identify through the Python API, and write `out.jsonl` beside `directory`."""
    return run_python(
        SCRIPT_DIRECTORY / "identify_api.py",
        guide,
        directory,
        directory.parent / "out.jsonl",
        *options,
    )


def run_baseline(directory: Path, backbone: str = "base") -> Measurement:
    return run_python(
        SCRIPT_DIRECTORY / "baseline.py", directory, directory.parent / "baseline.jsonl", backbone
    )


def measure_baseline_rate(directory: Path, backbone: str = "base") -> float:
    """Return the baseline's photos per second, excluding its startup."""
    return len(list(directory.iterdir())) / float(run_baseline(directory, backbone).output)

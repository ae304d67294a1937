"""Runs the fault injection script in a subprocess, because it forks and pytest has threads."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "fault_injection.py"


@pytest.mark.parametrize(
    ("options", "trial_count"),
    [
        pytest.param("--only learn --kills 1", 2, id="learn"),
        pytest.param("--kills 6", 12, id="all", marks=pytest.mark.slow),
    ],
)
def test_commands_survive_a_kill_and_a_full_disk(options, trial_count, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, SCRIPT, *options.split(), "--limits", "1"]
    process = subprocess.run(command, capture_output=True, text=True)
    expected = f"{trial_count} of {trial_count} trials passed"
    assert expected in process.stdout, process.stdout + process.stderr

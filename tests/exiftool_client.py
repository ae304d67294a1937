"""Runs exiftool commands in one persistent process, because its startup dominates their time."""

import atexit
import shutil
import subprocess
from functools import cache

import pytest

needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")


@cache
def _start_process():
    command = ["exiftool", "-stay_open", "True", "-@", "-"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(process.communicate, b"-stay_open\nFalse\n")
    return process


def run_exiftool(*arguments):
    """Return the standard output of a command, which must succeed."""
    process = _start_process()
    # Unlike a plain -execute, a numbered one is acknowledged in quiet mode too.
    for argument in (*arguments, "-echo3", "${status}", "-execute1"):
        line = str(argument)
        if "\n" in line:  # the protocol has one argument per line, or an escaped C string
            line = "#[CSTR]" + line.replace("\\", r"\\").replace("\n", r"\n")
        process.stdin.write(f"{line}\n".encode())
    process.stdin.flush()
    lines = []
    while (line := process.stdout.readline()).rstrip() != b"{ready1}":
        assert line, "exiftool exited"
        lines.append(line)
    assert int(lines.pop()) == 0, lines
    return b"".join(lines)

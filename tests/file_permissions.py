"""Helpers for tests of file permissions."""

import os
import stat
import sys

import pytest

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="requires mode bits")


@pytest.fixture(autouse=True)
def default_umask():
    """Set the umask to 022 for each test of a module that imports this fixture."""
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def get_file_modes(directory):
    return {get_mode(path) for path in directory.rglob("*") if path.is_file()}


def create_with_mode(path, mode):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"old")
    path.chmod(mode)
    return path

"""Fixtures that several test packages share."""

import os

# Idle BLAS and OpenMP threads spin, and starve the other test worker. They are read on import.
# Training uses its own threads.
os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from threading import Lock

import pytest
from cachetools import LRUCache, cached
from drawn import CUB_KEYPOINTS, THREE_SPECIES, write_class_directories, write_cub
from filelock import FileLock
from hypothesis import settings

import fieldmark
from fieldmark.backbones.onnx_backend import OnnxBackbone
from fieldmark.cli.main import main
from fieldmark.detection.dense_detector import DenseDetector
from fieldmark.inference.head import ClassificationHead

UNPACK = Path(__file__).parents[2] / "shared" / "data" / "unpack.py"
RELEASED = Path(__file__).parent / "released" / "format-1"
NO_REAL_PHOTOS = "needs the real photos in ../shared/data"

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would skip")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The real photos cannot be installed, so their absence alone is excused."""
    report = yield
    if (
        report.skipped
        and item.config.getoption("--no-skips")
        and NO_REAL_PHOTOS not in str(report.longrepr)
    ):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def run_directory(tmp_path_factory):
    """The directory that all xdist workers share. Each one's base directory lies inside it."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(run_directory):
    persistent = os.environ.get("FIELDMARK_TEST_CACHE")
    os.environ["FIELDMARK_CACHE"] = persistent or str(run_directory / "cache")


@pytest.fixture(scope="session", autouse=True)
def memoized_backbones():
    """Each backbone instance runs once for given pixels, since many tests use the same photos."""
    memoize = cached(
        LRUCache(1000), lambda backbone, array: (backbone, hash(array.tobytes())), Lock()
    )
    with pytest.MonkeyPatch.context() as patch:
        for stage in ("run_stem", "run_trunk"):
            patch.setattr(OnnxBackbone, stage, memoize(getattr(OnnxBackbone, stage)))
        yield


@pytest.fixture(scope="session")
def build_once(run_directory):
    """Builds a named guide in the first worker that asks, and opens it in the others."""

    def build_once(name, collection):
        directory = run_directory / "guides" / name
        with FileLock(run_directory / f"{name}.lock"):
            if not directory.exists():
                fieldmark.build(collection, directory)
        return fieldmark.Guide.open(directory)

    return build_once


@pytest.fixture(scope="session")
def finches(tmp_path_factory):
    """Drawn birds in class directories, under `train` and `test`."""
    root = tmp_path_factory.mktemp("finches")
    write_class_directories(root / "train", 10, seed=3)
    write_class_directories(root / "test", 4, seed=2)
    return root


@pytest.fixture(scope="session")
def finch_guide(finches, build_once):
    return build_once("finches.guide", finches)


@pytest.fixture(scope="session")
def finch_photo(finches):
    return finches / "test" / "Golden finch" / "0.jpg"


@pytest.fixture(scope="session")
def marked_finches(tmp_path_factory):
    """Drawn birds of one class in the CUB layout, with keypoints that are not CUB's."""
    return write_cub(tmp_path_factory.mktemp("marked"), train_count=16, test_count=8)


@pytest.fixture(scope="session")
def marked_kinds(tmp_path_factory):
    """Three classes, with CUB's keypoints."""
    return write_cub(
        tmp_path_factory.mktemp("kinds"),
        train_count=27,
        test_count=6,
        labels=THREE_SPECIES,
        keypoint_names=CUB_KEYPOINTS,
    )


@pytest.fixture(scope="session")
def released_guides(tmp_path_factory):
    """A copy of the stored guides of `marked_kinds`, which spares tests a training run."""
    return shutil.copytree(RELEASED, tmp_path_factory.mktemp("released") / "guides")


@pytest.fixture(scope="session")
def keypoint_guide(released_guides):
    return fieldmark.Guide.open(released_guides / "keypoints")


@pytest.fixture(scope="session")
def paper_guide(released_guides):
    return fieldmark.Guide.open(released_guides / "paper")


@pytest.fixture(scope="session")
def accurate_guide(released_guides):
    return fieldmark.Guide.open(released_guides / "accurate")


@pytest.fixture(scope="session")
def ten_species(tmp_path_factory):
    if not UNPACK.exists():
        pytest.skip(NO_REAL_PHOTOS)
    root = tmp_path_factory.mktemp("real")
    subprocess.run([sys.executable, UNPACK, root, "--only", "cub", "--every", "20"], check=True)
    return root / "CUB_200_2011"


@pytest.fixture(scope="session")
def bird_guide(ten_species, build_once):
    return build_once("birds.guide", ten_species)


@pytest.fixture
def run(capsys):
    """Runs the command line, and returns its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        try:
            status = main([str(argument) for argument in arguments])
        finally:
            signal.signal(signal.SIGTERM, handler)
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def own_guide(finch_guide, tmp_path):
    """A copy that a test may change."""
    return fieldmark.Guide.open(shutil.copytree(finch_guide.directory, tmp_path / "own.guide"))


@pytest.fixture
def accept_any_subject(monkeypatch):
    """Makes every guide keep its best candidate, even in a blank photo."""
    monkeypatch.setattr(DenseDetector, "config", replace(DenseDetector.config, min_first_score=0))
    monkeypatch.setattr(ClassificationHead, "is_subject", lambda *_: True)

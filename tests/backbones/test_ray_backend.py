"""Runs on a real local Ray cluster, which the command line starts in a subprocess."""

import json
import shutil
import subprocess
import sys
import time

import psutil
import pytest

import fieldmark
from fieldmark.cli.main import insert_default_ray_address
from fieldmark.utils import parallel


def start_command(*arguments, cwd=None):
    command = [sys.executable, "-m", "fieldmark", *map(str, arguments)]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=cwd)


def wait_for_busy_worker(driver):
    while driver.poll() is None:
        for child in driver.children(recursive=True):
            try:
                if "".join(child.cmdline()).startswith("ray::Map"):
                    return child
            except psutil.Error:
                continue
        time.sleep(0.05)
    pytest.fail(f"no worker started a task: {driver.communicate()}")


def test_results_match_a_local_run_even_if_a_worker_is_killed(finch_guide, finches, tmp_path, run):
    photo_directory = shutil.copytree(finches / "test", tmp_path / "photos")
    for index in range(parallel.ITEMS_PER_TASK):  # so that there are two tasks
        (photo_directory / f"broken-{index}.jpg").write_bytes(b"no photo")
    driver = start_command(
        "identify", finch_guide.directory, "--ray", "photos", "--explain", cwd=tmp_path
    )

    worker = wait_for_busy_worker(driver)
    process_ids = {driver.pid, *(child.pid for child in driver.children(recursive=True))}
    sockets = [socket for socket in psutil.net_connections() if socket.pid in process_ids]
    worker.kill()
    output, errors = driver.communicate()

    assert driver.returncode == 1, errors
    _, expected, _ = run("identify", finch_guide.directory, photo_directory, "--explain")
    assert output.splitlines() == expected.replace(f"{tmp_path}/", "").splitlines()
    assert sum(json.loads(line)["error"] is None for line in output.splitlines()) == 12
    listen_addresses = {
        socket.laddr.ip.removeprefix("::ffff:") for socket in sockets if socket.status == "LISTEN"
    }
    assert listen_addresses
    assert listen_addresses <= {"127.0.0.1", "::1"}


@pytest.mark.slow
def test_a_build_on_ray_matches_a_local_build(finch_guide, finches, tmp_path, monkeypatch):
    monkeypatch.setenv("FIELDMARK_CACHE", str(tmp_path / "cache"))
    driver = start_command("build", finches, "-o", tmp_path / "ray.guide", "--ray")
    wait_for_busy_worker(driver)
    _, errors = driver.communicate()

    assert driver.returncode == 0, errors
    ray_guide = fieldmark.Guide.open(tmp_path / "ray.guide")
    ray_guide.album.check()
    assert ray_guide.manifest == finch_guide.manifest


@pytest.fixture
def ray_without_init(monkeypatch):
    """The `ray` module, patched to fail the test on any attempt to connect."""
    import ray

    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("ray.init was called"))
    return ray


@pytest.mark.usefixtures("ray_without_init")
@pytest.mark.parametrize(
    ("address", "source"), [("ray://127.0.0.1:10001", "The Ray address"), ("auto", "RAY_ADDRESS")]
)
def test_a_ray_client_address_is_rejected(address, source, finch_photo, run, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    status, output, errors = run("identify", "birds", finch_photo.parent, "--ray", address)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert f"{source} must not start with ray://." in errors
    assert "HOST:PORT" in errors


def test_an_existing_ray_client_connection_is_rejected(ray_without_init, monkeypatch):
    monkeypatch.setattr(ray_without_init.util.client.ray, "is_connected", lambda: True)
    with pytest.raises(fieldmark.FieldmarkError, match="connected through Ray Client"):
        parallel.connect_to_ray("auto")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--ray"], ["--ray=local"]),
        (["--ray", "photos"], ["--ray=local", "photos"]),
        (["--ray", "head.example:6379", "photos"], ["--ray", "head.example:6379", "photos"]),
        (["--ray", "auto"], ["--ray", "auto"]),
    ],
)
def test_the_ray_address_defaults_to_local(arguments, expected):
    assert insert_default_ray_address(arguments) == expected

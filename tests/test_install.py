"""The built wheel, used from outside the checkout."""

import json
import subprocess
import sys
from importlib.metadata import Distribution
from pathlib import Path

import pytest
from servers import serve_in_subprocess

from fieldmark import FieldmarkError
from fieldmark.utils import extras

ROOT = Path(__file__).parents[1]
IDENTIFY_SCRIPT = """
import sys, fieldmark
from fieldmark.cli.main import main
print(fieldmark.Guide.open("birds").directory)
sys.exit(main(["identify", "birds", sys.argv[1]]))
"""


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", directory, ROOT], check=True)
    return directory


def test_the_wheel_has_type_information_and_does_not_require_torch(site_directory):
    assert (site_directory / "fieldmark" / "py.typed").exists()
    assert (site_directory / "fieldmark" / "__init__.pyi").exists()  # the lazy loader reads it too
    (package,) = Distribution.discover(path=[str(site_directory)])
    assert all("extra ==" in line for line in package.requires if "torch" in line)
    assert {"train", "paper", "gpu", "ray"} <= set(package.metadata.get_all("Provides-Extra"))


def test_the_installed_package_identifies_and_serves_with_its_guide(
    site_directory, finch_photo, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(site_directory))
    command = [sys.executable, "-c", IDENTIFY_SCRIPT, finch_photo]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    guide_directory, record = output.splitlines()
    assert Path(guide_directory).is_relative_to(site_directory)
    assert json.loads(record)["error"] is None
    with serve_in_subprocess("birds", cwd=tmp_path) as server, server.create_client() as client:
        assert client.get("/static/main.js").status_code == 200
        assert client.post("/api/identify", content=finch_photo.read_bytes()).status_code == 200


def test_a_missing_extra_names_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(extras.EXTRA_MODULES, "ray", ("no_such_module",))
    with pytest.raises(FieldmarkError) as caught:
        extras.require_extra("ray", "Running on a cluster")
    assert str(caught.value).startswith('Running on a cluster needs the "ray" extra.')
    assert f'-m pip install "fieldmark[ray] @ {ROOT.as_uri()}"' in str(caught.value)

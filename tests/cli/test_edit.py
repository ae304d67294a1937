import json
import shutil

import numpy as np
from PIL import Image

import fieldmark


def test_regions_writes_a_sheet_and_replaces_none(run, finch_guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [run("regions", finch_guide.directory)[1] for _ in range(2)] == [
        "regions.png\n",
        "regions-2.png\n",
    ]
    assert np.array_equal(Image.open("regions.png"), fieldmark.draw_regions(finch_guide))
    assert run("regions", finch_guide.directory, "-o", "regions.png")[0] == 2


def test_regions_renames_and_drops(run, finch_guide, tmp_path):
    copy = shutil.copytree(finch_guide.directory, tmp_path / "copy")
    assert run("regions", copy, "--rename", "region-1=a=b", "--drop", "region-2")[0] == 0
    assert json.loads(run("info", copy, "--json")[1])["regions"][:2] == ["a=b", "region-3"]
    assert run("regions", copy, "--rename", "a=b=eye")[1].split()[1] == "eye,"
    assert run("regions", copy, "--rename", "eye")[0] == 2

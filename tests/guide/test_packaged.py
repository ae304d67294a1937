"""The packaged `birds` guide, and guides that `pack` writes."""

import json
import shutil
import subprocess
import sys

import pytest
from drawn import THREE_SPECIES

import fieldmark
from fieldmark import FieldmarkError

MAIN_WITHOUT_TORCH_SCRIPT = """
import sys
from fieldmark.cli.main import main
sys.exit(main() or 'torch' in sys.modules)
"""


@pytest.fixture(scope="module")
def birds():
    return fieldmark.Guide.open(":birds")


def test_the_packaged_guide_is_small_credits_its_data_and_holds_no_photo(birds, run):
    files = [path for path in birds.directory.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 10 * 2**20
    assert {path.suffix for path in files} == {".json", ".safetensors", ".onnx"}
    status, output, _ = run("info", "birds")
    assert status == 0
    assert "CUB-200-2011" in output
    assert "non-commercial" in output


@pytest.mark.slow
def test_the_packaged_guide_classifies_real_birds_and_localizes_their_keypoints(
    birds, ten_species, tmp_path, run
):
    figures = fieldmark.evaluate(birds, ten_species).figures
    assert figures.names.top1 > 0.85
    assert figures.names.known > 0.88
    assert figures.keypoints.pck["0.1"] > 0.96
    assert not figures.without_subject
    photo = min(ten_species.glob("images/*/*.jpg"))
    assert run("identify", "birds", photo, "--draw", tmp_path)[0] == 0
    assert len(list(tmp_path.glob("*.jpg"))) == 1


def test_an_existing_path_takes_precedence_over_the_packaged_name(
    finch_guide, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finch_guide.directory, "birds")
    assert list(fieldmark.Guide.open("birds").info.classes) == list(THREE_SPECIES)
    assert len(fieldmark.Guide.open(":birds").info.classes) == 200


@pytest.mark.parametrize(
    "operation",
    [
        lambda guide: guide.interview(),
        lambda guide: guide.audit(),
        lambda guide: guide.remove(["Bobolink"]),
        lambda guide: guide.edit_regions(rename={"head": "top"}),
        lambda guide: guide.learn(),
        lambda guide: guide.compare("Bobolink", "Mallard"),
    ],
)
def test_an_operation_that_needs_photos_says_how_to_get_them(birds, operation):
    with pytest.raises(FieldmarkError, match="--parts-from birds"):
        operation(birds)
    assert fieldmark.Guide.open(":birds").manifest == birds.manifest


def test_a_build_reuses_the_packaged_localizers_without_torch(birds, finches, tmp_path):
    for class_directory in sorted(finches.glob("train/*"))[:2]:
        (tmp_path / "own" / class_directory.name).mkdir(parents=True)
        *training_photos, test_photo = sorted(class_directory.iterdir())[:4]
        for photo in training_photos:
            shutil.copy(photo, tmp_path / "own" / class_directory.name)
    for arguments in (
        ["build", "own", "--parts-from", "birds", "-o", "own.guide"],
        ["identify", "own.guide", test_photo],
    ):
        command = [sys.executable, "-c", MAIN_WITHOUT_TORCH_SCRIPT, *arguments]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
    (subject,) = json.loads(process.stdout)["subjects"]
    assert subject["candidates"][0]["label"] == class_directory.name
    assert list(subject["keypoints"]) == birds.info.keypoints
    assert "head" in subject["regions"]
    built = fieldmark.Guide.open(tmp_path / "own.guide")
    assert built.info.credit == birds.info.credit
    packed = fieldmark.pack(built, tmp_path / "packed.guide", credit="My photos.")
    assert packed.info.credit == f"{birds.info.credit} My photos."


def test_a_packed_guide_gives_the_same_predictions(finch_guide, finches, tmp_path):
    packed = fieldmark.pack(finch_guide, tmp_path / "small.guide")
    photos = sorted(finches.glob("test/*/0.jpg"))
    results = (guide.identify_all(photos, explain=True) for guide in (packed, finch_guide))
    for packed_result, full_result in zip(*results, strict=True):
        actual, expected = (
            result.subjects[0].candidates[0] for result in (packed_result, full_result)
        )
        assert actual.label == expected.label
        assert actual.probability == pytest.approx(expected.probability, abs=0.01)
        assert not packed_result.subjects[0].explanation.parts[0].like_first

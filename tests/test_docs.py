import re
import shlex
import shutil
from pathlib import Path
from unittest.mock import create_autospec

import pytest

import fieldmark

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTION = r"--[a-z-]+"


def test_the_map_of_the_papers_names_real_functions_and_tests():
    references = re.findall(r"`(\S+\.py)::(\w+)`", (ROOT / "docs" / "papers.md").read_text())
    assert len(references) > 50
    for file, name in references:
        directory = "tests" if name.startswith("test_") else "src/fieldmark"
        assert re.search(rf"(def|class) {name}\b", (ROOT / directory / file).read_text()), name


def parse_commands(page):
    lines = re.findall(r"^ {4}fieldmark (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def working_directory(finches, finch_photo, tmp_path, monkeypatch):
    """A working directory with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finches, "moths")
    shutil.copytree(finch_photo.parent, "new-photos")
    for name in ("my.jpg", "0041.jpg", "a.jpg", "b.jpg"):
        shutil.copy(finch_photo, name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_option_and_link_exists(page, run):
    for name, *words in parse_commands(page):
        status, usage, _ = run(name, "--help")
        assert status == 0
        assert set(re.findall(OPTION, " ".join(words))) <= set(re.findall(OPTION, usage))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ]


@pytest.mark.usefixtures("working_directory")
def test_the_commands_of_the_readme_run(run):
    commands = [words for words in parse_commands(ROOT / "README.md") if words[0] != "serve"]
    assert len(commands) >= 3
    for words in commands:
        status, _, errors = run(*words)
        assert status == 0, errors


@pytest.mark.usefixtures("working_directory")
def test_the_python_examples_run(finch_guide, capsys, monkeypatch):
    def copy_guide(collection, output):
        """The README's test builds this collection."""
        return fieldmark.Guide.open(shutil.copytree(finch_guide.directory, output))

    monkeypatch.setattr(
        fieldmark, "build", create_autospec(fieldmark.build, side_effect=copy_guide)
    )
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL
    )
    exec("\n".join(blocks), {})
    assert capsys.readouterr().out.splitlines()[-1] == "Golden finch"

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tracemalloc
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest
import scripted
from file_permissions import get_mode, posix_only
from scripted import ScriptedGuide, read_files, write_photo, write_photos

from fieldmark import Guide, OutputError
from fieldmark.export.journal import Journal
from fieldmark.export.run import Options, Run
from fieldmark.inference.checklists import load_checklist
from fieldmark.results import Result

FORMATS = [("out.jsonl", None), ("out.csv", None), ("out.json", None), ("out.csv", "dlc")]
EXPORTS = {"draw": "drawn", "sort": "trip/sorted", "xmp": True}
OUTPUT = Path("out.jsonl")

# Exits without cleanup at the n-th system call that changes a directory.
KILL_SCRIPT = """
import itertools, os, sys
from scripted import ScriptedGuide
from fieldmark.export.run import Run

steps, last = itertools.count(1), int(sys.argv[1])
STEPS = ("os.link", "os.rename", "os.remove", "os.utime")
sys.addaudithook(lambda event, _: event in STEPS and next(steps) == last and os._exit(9))
Run(ScriptedGuide(), "trip", draw="drawn", sort="trip/sorted", xmp=True).write("out.csv")
"""
FILE_SIZE_LIMIT_SCRIPT = """
import resource, sys
from scripted import ScriptedGuide
from fieldmark.export.run import Run

resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
Run(ScriptedGuide(), "trip").write("out.jsonl")
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    write_photos("trip")


def run_to_file(
    output=OUTPUT, *, interrupt_at=None, options=None, exports=None, photos="trip", **write_options
):
    """Run, and return the names of the photos that were identified."""

    def on_photo(index):
        if index == interrupt_at:
            raise KeyboardInterrupt

    run = Run(guide := ScriptedGuide(on_photo), photos, options, **exports or {})
    if interrupt_at is None:
        run.write(output, **write_options)
    else:
        with pytest.raises(KeyboardInterrupt):
            run.write(output, **write_options)
    return guide.identified


def run_uninterrupted(*arguments, **options):
    """Return the files that a run leaves in a copy of the working directory's photos."""
    directory = Path.cwd()
    shutil.copytree("trip", directory.with_name("reference") / "trip")
    os.chdir(directory.with_name("reference"))
    run_to_file(*arguments, **options)
    os.chdir(directory)
    return read_files(directory.with_name("reference"))


def run_script(script, argument):
    environment = os.environ | {"PYTHONPATH": str(Path(scripted.__file__).parent)}
    command = [sys.executable, "-c", script, str(argument)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("name", "format"), FORMATS)
def test_a_resumed_run_equals_an_uninterrupted_one(name, format):
    expected = run_uninterrupted(name, format=format)
    assert len(run_to_file(name, format=format, interrupt_at=3)) == 3
    assert Path(f"{name}.unfinished").exists()
    run_to_file(name, format=format, interrupt_at=2)
    assert len(run_to_file(name, format=format)) == 3
    assert read_files(".") == expected
    assert sorted(os.listdir()) == [name, "trip"]


@pytest.mark.parametrize("steps", [(4, 9), (19, 24), (7, 33)])
def test_kills_leave_no_extra_or_partial_image_sidecar_or_copy(steps):
    expected = run_uninterrupted("out.csv", exports=EXPORTS)
    for step in steps:
        assert run_script(KILL_SCRIPT, step).returncode == 9
    run_to_file("out.csv", exports=EXPORTS)
    assert read_files(".") == expected


@pytest.mark.skipif(sys.platform == "win32", reason="has no limit on file size")
@pytest.mark.parametrize("limit", [2_000, 150_000])
def test_a_run_resumes_after_a_full_disk(limit):
    expected = run_uninterrupted()
    assert "Free disk space" in run_script(FILE_SIZE_LIMIT_SCRIPT, limit).stderr.splitlines()[-1]
    run_to_file()
    assert read_files(".") == expected


@pytest.mark.parametrize("truncate", [lambda text: text[:-20], lambda text: text + b'{"pho'])
def test_a_truncated_line_is_dropped(truncate):
    expected = run_uninterrupted()
    run_to_file(interrupt_at=3)
    OUTPUT.write_bytes(truncate(OUTPUT.read_bytes()))
    assert len(run_to_file()) == 5
    assert read_files(".") == expected


def test_a_run_interrupted_within_a_write_recognizes_its_output(monkeypatch):
    expected, calls, record_lines = run_uninterrupted("out.json"), count(), Journal.record_lines

    def record_or_interrupt(journal, lines):
        if next(calls) == 2:
            raise KeyboardInterrupt
        record_lines(journal, lines)

    monkeypatch.setattr(Journal, "record_lines", record_or_interrupt)
    run_to_file("out.json", interrupt_at=8)
    run_to_file("out.json")
    assert read_files(".") == expected


def test_only_unchanged_readable_photos_keep_their_results():
    Path("trip/day 0/3.png").write_text("corrupt")
    run_to_file(interrupt_at=7)
    write_photo(Path("trip/day 0/0.png"), 77)
    write_photo(Path("trip/day 0/00.png"), 78)
    Path("trip/day 0/1.png").unlink()
    expected = run_uninterrupted()
    assert run_to_file() == ["0.png", "00.png", "3.png", "3.png"]
    assert read_files(".") == expected


def test_a_failed_sidecar_is_counted_and_retried_on_resuming():
    expected = run_uninterrupted(exports={"xmp": True})
    (sidecar := Path("trip/day 0/1.png.xmp")).write_text("<truncated")
    run = Run(ScriptedGuide(), "trip/day 0/1.png", xmp=True)
    assert [result.error for result in run.results()] == [None]
    assert (run.unreadable, run.failed_sidecar_count) == (0, 1)
    run_to_file(interrupt_at=7, exports={"xmp": True})
    sidecar.unlink()
    assert run_to_file(exports={"xmp": True}) == ["1.png", "3.png"]
    assert read_files(".") == expected


def test_a_failed_sidecar_makes_the_exit_status_1(run, monkeypatch):
    (guide := ScriptedGuide()).checklist = lambda **_: None
    monkeypatch.setattr(Guide, "open", lambda *_, **__: guide)
    (sidecar := Path("trip/day 0/1.png.xmp")).mkdir()
    status, output, errors = run("identify", "guide", "trip", "--xmp")
    assert (status, len(output.splitlines())) == (1, 8)
    assert f"Did not write {sidecar}: it is not a file" in errors
    sidecar.rmdir()
    assert run("identify", "guide", "trip", "--xmp")[0] == 0


def test_top_none_gives_a_csv_column_for_every_class():
    run_to_file("out.csv", options=Options(top=None))
    header = Path("out.csv").read_text("utf-8-sig").splitlines()[0].split(",")
    assert [name for name in header if name.startswith("label")] == ["label", "label 2", "label 3"]


@posix_only
def test_a_private_output_stays_private_while_it_is_replaced():
    OUTPUT.write_text("old")
    OUTPUT.chmod(0o600)
    modes = {}

    def record_modes(_):
        modes.update({path.name: get_mode(path) for path in Path().glob("*out*")})

    Run(ScriptedGuide(record_modes), "trip").write(OUTPUT, overwrite=True)
    record_modes(None)
    names = ["out.jsonl", ".out.jsonl.part", "out.jsonl.unfinished", "out.jsonl.unfinished-wal"]
    assert modes == dict.fromkeys(names, 0o600)


@posix_only
def test_the_image_of_a_private_photo_is_private():
    Path("trip/day 0/0.png").chmod(0o600)
    run_to_file(exports={"draw": "drawn"})
    modes = [get_mode(Path(f"drawn/day 0/{name}.jpg")) for name in "01"]
    assert modes == [0o600, get_mode(Path("trip/day 0/1.png"))]


def test_a_run_resumes_with_other_paths_to_the_same_photos():
    run_to_file(interrupt_at=3)
    assert len(run_to_file(photos=Path("trip").absolute())) == 5
    assert all(
        Path(json.loads(line)["photo"]).is_absolute() for line in OUTPUT.read_text().splitlines()
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"options": Options(top=1)}, "differs in `top`"),
        ({"options": Options(max_subjects=1)}, "differs in `max_subjects`"),
        ({"exports": {"xmp": True}}, "differs in `xmp`"),
        ({"photos": "trip/day 1"}, "differs in the photos"),
    ],
)
def test_changed_settings_discard_an_unfinished_run_only_with_overwrite(change, cause, caplog):
    run_to_file(interrupt_at=3)
    partial_output = OUTPUT.read_bytes()
    with pytest.raises(OutputError, match=cause):
        run_to_file(**change)
    assert OUTPUT.read_bytes() == partial_output
    assert len(run_to_file(**change, overwrite=True)) == len(OUTPUT.read_text().splitlines())
    assert cause in caplog.text


def test_only_the_same_checklist_resumes():
    def make_options(*names):
        return Options(checklist=load_checklist(["tit", "wren", "robin"], list(names), None))

    run_to_file(interrupt_at=3, options=make_options("tit", "wren"))
    with pytest.raises(OutputError, match="differs in `only` or `prior`"):
        run_to_file(options=make_options("tit"))
    assert len(run_to_file(options=make_options("wren", "tit"))) == 5


def test_keypoint_formats_reject_names_only():
    with pytest.raises(OutputError, match="Omit `names_only`"):
        run_to_file("out.json", options=Options(names_only=True))


def test_another_guide_does_not_resume():
    run_to_file(interrupt_at=3)
    (guide := ScriptedGuide()).fingerprint = "second"
    with pytest.raises(OutputError, match="differs in the guide"):
        Run(guide, "trip").write(OUTPUT)
    assert len(run_to_file()) == 5


@pytest.mark.parametrize("edit", [lambda _: "existing", lambda text: text + "a note\n"])
def test_an_output_edited_between_runs_is_not_replaced(edit):
    run_to_file(interrupt_at=3)
    OUTPUT.write_text(text := edit(OUTPUT.read_text()))
    with pytest.raises(OutputError, match="exists"):
        run_to_file()
    assert OUTPUT.read_text() == text
    assert len(run_to_file(overwrite=True)) == 5


def test_a_finished_output_stays_until_its_replacement_is_complete():
    run_to_file(photos="trip/day 0")
    old = read_files(".")
    with pytest.raises(OutputError, match="exists"):
        run_to_file()
    assert read_files(".") == old
    for interrupt_at in (5, 1):
        run_to_file(overwrite=True, interrupt_at=interrupt_at)
        assert OUTPUT.read_bytes() == old[OUTPUT.name]
    with pytest.raises(OutputError, match="exists"):
        run_to_file()
    assert len(run_to_file(overwrite=True)) == 2
    assert len(OUTPUT.read_text().splitlines()) == 8
    assert read_files(".").keys() == old.keys()


def test_a_run_without_results_leaves_no_file():
    run_to_file("out.csv", interrupt_at=0)
    assert os.listdir() == ["trip"]


def test_a_foreign_file_at_the_journal_path_is_preserved():
    Path("out.jsonl.unfinished").write_text("existing " * 100)
    with pytest.raises(OutputError, match="not a fieldmark journal"):
        run_to_file(overwrite=True)
    assert Path("out.jsonl.unfinished").read_text() == "existing " * 100


def test_the_output_grows_and_a_second_run_is_refused():
    def on_photo(index):
        assert len(OUTPUT.read_text().splitlines()) == index
        if index == 2:
            assert (
                "Another run is writing"
                in run_script(FILE_SIZE_LIMIT_SCRIPT.replace("resource.set", "#"), 0).stderr
            )
            with pytest.raises(OutputError, match="Another run is writing"):
                run_to_file(overwrite=True)

    Run(ScriptedGuide(on_photo), "trip").write(OUTPUT)
    assert len(OUTPUT.read_text().splitlines()) == 8


@pytest.mark.parametrize("name", ["out.jsonl", "out.json"])
def test_memory_does_not_grow_with_the_photos(name):
    def measure_peak_memory(directory_count):
        for index in range(directory_count * 50):
            photo = Path(f"many-{directory_count}/{index // 50}/photo-{index}.jpg")
            photo.parent.mkdir(parents=True, exist_ok=True)
            photo.touch()
        guide = ScriptedGuide()
        guide.identify_all = lambda photos, **_: (Result(photo=str(photo)) for photo in photos)
        tracemalloc.start()
        Run(guide, f"many-{directory_count}").write(f"{directory_count}-{name}")
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    baseline_bytes = measure_peak_memory(4)
    assert measure_peak_memory(20) < baseline_bytes + 50_000


def test_the_journal_stores_its_settings_under_fixed_keys():
    run_to_file(interrupt_at=1)
    with closing(sqlite3.connect("out.jsonl.unfinished")) as database:
        metadata = dict(database.execute("SELECT name, value FROM facts"))
    assert metadata.keys() == {"settings", "in place"}
    assert json.loads(metadata["settings"]).keys() == {
        *("fieldmark's version", "the guide", "--only or --prior", "--top", "--explain", "--box"),
        *("--names-only", "--views", "--consensus", "--draw", "--sort", "--xmp", "--lightroom"),
        "--max-subjects",
    }

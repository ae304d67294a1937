"""Injects SIGKILL and full-disk faults into the commands that write, and checks recovery.

    python fault_injection.py [--kills 200] [--limits 6] [--seed 0] [--only build learn ...]

After each trial the guide must open in its old or new state, with every acknowledged judgment,
and a rerun must produce the same files as an uninterrupted run. It prints a line for
each trial, and exits with 1 if any failed. It needs `fork`, which makes a trial cheap.
"""

import argparse
import importlib
import itertools
import json
import multiprocessing
import os
import random
import re
import resource
import secrets
import shutil
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# Threads do not survive a fork, and arrays this small gain nothing from them.
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import httpx2
import numpy as np
from tqdm.auto import tqdm

import fieldmark
from fieldmark.backbones.devices import load_backbone
from fieldmark.cli.common import EXIT_FAILURE
from fieldmark.cli.main import main as run_command
from fieldmark.experiments.drawn_birds import SPECIES, draw_bird

tqdm.monitor_interval = 0  # its thread could hold a lock as a child is forked

TOKEN = secrets.token_urlsafe()
COMMANDS = ("build", "overwrite", "add", "learn", "identify", "serve")
FORK = multiprocessing.get_context("fork")
# The audit events that count as steps of writing, besides opening a file to write.
WRITE_EVENTS = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate", "sqlite3.connect"}
STEP_SECONDS = 0.01  # about what one step takes, if it is a synced write or a transaction
POST_COUNT = 8
TIMEOUT_SECONDS = 600  # after which a run counts as hung
MAX_KILL_ATTEMPTS = 20  # to sample a time before the run ends


@dataclass(frozen=True)
class Fault:
    """A kill, `delay` seconds after the writing reaches `step`, or a limit on a file's bytes."""

    step: int | None = None
    delay: float = 0
    file_size_limit: int | None = None

    def __str__(self) -> str:
        if self.file_size_limit is not None:
            return f"files limited to {self.file_size_limit} bytes"
        return f"killed {self.delay:.4f} s after step {self.step}"


@dataclass(frozen=True)
class RunResult:
    status: int
    output: str
    acknowledged_count: int  # of judgments
    step_count: int
    seconds: float  # from the first step to the last


@dataclass(frozen=True)
class Snapshot:
    manifest: bytes | None
    judgments: list
    files: dict[str, bytes]


class FaultInjector:
    """Runs one command with faults, against its states before and after an uninterrupted run."""

    def __init__(self, name: str, inputs: Path) -> None:
        self.name, self.inputs, self.work_directory = name, inputs, inputs.with_name("work")
        self.guide = guide = self.work_directory / "guide"
        results_path = self.work_directory / "results.jsonl"
        self.arguments = {
            "build": ["build", inputs / "first", "-o", guide],
            "overwrite": ["build", inputs / "second", "-o", guide, "--overwrite"],
            "add": ["add", guide, inputs / "addition"],
            "learn": ["learn", guide, inputs / "judgments.jsonl"],
            "identify": ["identify", guide, inputs / "first", "-o", results_path],
            "serve": ["serve", guide, "--port", "0"],
        }[name]
        self.reset()
        self.old = self.take_snapshot()
        self.reference_run = self.run(Fault())
        if self.reference_run.status:
            sys.exit(f"{name} fails without a fault:\n{self.reference_run.output}")
        self.new = self.take_snapshot()
        if self.new == self.old:
            sys.exit(f"{name} changes nothing, so its trials cannot fail.")

    def run_kill_trial(self, rng: random.Random) -> tuple[Fault, str | None]:
        """Kill the command at a random time, just before a write step, or within one."""
        for _ in range(MAX_KILL_ATTEMPTS):
            step = rng.randrange(self.reference_run.step_count)
            fault = rng.choice(
                [
                    Fault(0, rng.uniform(0, self.reference_run.seconds)),
                    Fault(step),
                    Fault(step, rng.uniform(0, STEP_SECONDS)),
                ]
            )
            self.reset()
            if (run := self.run(fault)).status == -signal.SIGKILL:
                return fault, self.check_recovery(run)
        return fault, "every run ended before its kill"

    def run_size_limit_trials(self, count: int) -> list[tuple[Fault, str | None]]:
        """Limit the file size, from just under the largest written file down to 0."""
        written = [
            data for name, data in self.new.files.items() if self.old.files.get(name) != data
        ]
        largest = max([*map(len, written), self.get_database_size()])
        outcomes = []
        for index in range(count):
            fault = Fault(file_size_limit=int((largest - 1) * (1 - index / max(count - 1, 1)) ** 2))
            self.reset()
            run = self.run(fault)
            if "Traceback" in run.output or run.status not in (0, EXIT_FAILURE):
                outcomes.append((fault, f"it exited with {run.status}: {run.output}"))
            else:
                outcomes.append((fault, self.check_recovery(run)))
        return outcomes

    def check_recovery(self, run: RunResult) -> str | None:
        """Return what is wrong with the state after `run` and after a rerun, or None."""
        try:
            after_fault = self.take_snapshot()
            rerun = self.run(Fault())
            final = self.take_snapshot()
        except fieldmark.FieldmarkError as error:
            return str(error)
        if after_fault.manifest not in (self.old.manifest, self.new.manifest):
            return "the guide is in neither its old nor its new state"
        acknowledged_count = len(self.old.judgments) + run.acknowledged_count
        allowed = [
            self.new.judgments[:count] for count in (acknowledged_count, acknowledged_count + 1)
        ]
        if self.name != "serve":
            allowed = [self.old.judgments, self.new.judgments]
        if after_fault.judgments not in allowed:
            count = len(after_fault.judgments)
            return f"it has {count} judgments, after {acknowledged_count} were acknowledged"
        if run.status == 0 and after_fault != self.new:
            return "it exited with 0, but its output is incomplete"
        if final != self.new:
            names = final.files.keys() | self.new.files.keys()
            differing = sorted(
                name for name in names if final.files.get(name) != self.new.files.get(name)
            )
            return f"a rerun differs in {differing or 'its judgments'}: {rerun.output}"
        # A rerun may fail because the killed run had already written its output.
        if rerun.status and not (
            rerun.status == EXIT_FAILURE and self.has_final_files(after_fault)
        ):
            return f"a rerun exited with {rerun.status}: {rerun.output}"
        return None

    def has_final_files(self, state: Snapshot) -> bool:
        return self.new.files.items() <= state.files.items()

    def reset(self) -> None:
        shutil.rmtree(self.work_directory, ignore_errors=True)
        self.work_directory.mkdir()
        if self.name != "build":
            shutil.copytree(self.inputs / "guide", self.guide)

    def get_database_size(self) -> int:
        """SQLite writes the journal and the store, each up to about the store's size."""
        changes = self.new.judgments != self.old.judgments
        return (self.inputs / "guide" / "judgments.sqlite").stat().st_size if changes else 0

    def take_snapshot(self) -> Snapshot:
        """Raises `GuideError` if a guide is there and any part of it cannot be read."""
        manifest, judgments = None, []
        if self.guide.exists():
            guide = fieldmark.Guide.open(self.guide)
            guide.album.check()
            for index in range(len(guide.album.photos)):
                guide.album.picture(guide.album.get_tile(index, "subject"), 16)
            guide.region_metrics.get_model("subject")
            manifest, judgments = (self.guide / "guide.json").read_bytes(), list(guide.judgments)
        files = {
            str(path.relative_to(self.work_directory)): path.read_bytes()
            for path in self.work_directory.rglob("*")
            if path.is_file() and not re.fullmatch(r"\.lock|judgments\.sqlite.*", path.name)
        }
        return Snapshot(manifest, judgments, files)

    def run(self, fault: Fault) -> RunResult:
        reader, writer = os.pipe()  # a file would be subject to the limit
        progress = FORK.RawArray("d", 3)
        process = FORK.Process(target=self.run_child, args=(fault, writer, progress))
        process.start()
        os.close(writer)
        with open(reader, errors="replace") as pipe:
            output, acknowledged = "", 0
            if self.name == "serve":
                while "http://" not in output and (line := pipe.readline()):
                    output += line
                acknowledged = post_judgments(output, self.inputs / "posts.json")
                process.terminate()
            output += pipe.read()
        process.join()
        status = process.exitcode
        if self.name == "serve" and status in (-signal.SIGTERM, 128 + signal.SIGTERM):
            status = 0 if acknowledged == POST_COUNT else EXIT_FAILURE
        return RunResult(status, output, acknowledged, int(progress[0]), progress[2] - progress[1])

    def run_child(self, fault: Fault, output: int, progress) -> None:
        steps = itertools.count()

        def kill_self() -> None:
            os.kill(os.getpid(), signal.SIGKILL)

        def audit_hook(event: str, arguments: tuple) -> None:
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            is_write = writes or event in WRITE_EVENTS
            if not is_write or str(self.work_directory) not in str(arguments[0]):
                return
            step, now = next(steps), time.monotonic()
            progress[:] = step + 1, progress[1] or now, now
            if step == fault.step and fault.delay:
                timer = threading.Timer(fault.delay, kill_self)
                timer.daemon = True
                timer.start()
            elif step == fault.step:
                kill_self()

        sys.stdout = sys.stderr = os.fdopen(output, "w", buffering=1)
        if fault.file_size_limit is not None:
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (fault.file_size_limit, fault.file_size_limit)
            )
        os.environ["FIELDMARK_TOKEN"] = TOKEN
        signal.alarm(TIMEOUT_SECONDS)
        sys.addaudithook(audit_hook)
        sys.exit(run_command([str(argument) for argument in self.arguments]))


def post_judgments(banner: str, posts: Path) -> int:
    """Send the judgments until one fails, and count those that are acknowledged."""
    acknowledged = 0
    if address := re.search(r"http://127\.0\.0\.1:\d+", banner):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        client = httpx2.Client(
            base_url=address[0], headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False
        )
        with client, suppress(httpx2.HTTPError):
            for body in json.loads(posts.read_text()):
                client.post("/api/judgments", json=body).raise_for_status()
                acknowledged += 1
    return acknowledged


def prepare_inputs(inputs: Path) -> None:
    """Write drawn collections, a guide with one judgment, and more judgments for it."""
    labels = list(SPECIES)
    for collection, names in {
        "first": labels[:3],
        "second": labels[1:4],
        "addition": labels[3:4],
    }.items():
        for name in names:
            rng = np.random.default_rng(labels.index(name))
            (inputs / collection / name).mkdir(parents=True)
            for index in range(3):
                image = draw_bird(SPECIES[name], rng).image
                image.save(inputs / collection / name / f"{index}.jpg")
    guide = fieldmark.build(inputs / "first", inputs / "guide")
    first, *questions = guide.survey(POST_COUNT + 1, seed=0)
    guide.judgments.add(first, [0])
    posts = [
        {"question": question.model_dump(mode="json"), "picked": [1], "ticket": str(index)}
        for index, question in enumerate(questions)
    ]
    (inputs / "posts.json").write_text(json.dumps(posts))
    rng, photos = random.Random(0), [photo.name for photo in guide.album.photos]
    with (inputs / "judgments.jsonl").open("w") as file:
        for _ in range(200):
            reference, *shown = rng.sample(photos, 5)
            closest = min(shown, key=lambda name: abs(photos.index(name) - photos.index(reference)))
            judgment = {"reference": reference, "shown": shown, "picked": [closest]}
            print(json.dumps(judgment), file=file)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200, help="over all commands")
    parser.add_argument("--limits", type=int, default=6, help="for each command")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=COMMANDS)
    options = parser.parse_args()
    for module in ("fieldmark.guide.edit", "fieldmark.server.app"):
        importlib.import_module(module)  # once, and not in every trial
    load_backbone()
    failures = []

    def report_trial(name: str, fault: Fault, failure: str | None) -> None:
        failures.append(failure)
        print(f"{name}, {fault}: {f'FAILED, {failure}' if failure else 'ok'}", flush=True)

    with tempfile.TemporaryDirectory() as temporary_directory:
        inputs = Path(temporary_directory).resolve() / "inputs"
        prepare_inputs(inputs)
        for command_index, name in enumerate(options.only):
            injector, rng = FaultInjector(name, inputs), random.Random(f"{options.seed} {name}")
            for _ in range(command_index, options.kills, len(options.only)):
                report_trial(name, *injector.run_kill_trial(rng))
            for outcome in injector.run_size_limit_trials(options.limits):
                report_trial(name, *outcome)
    print(f"{failures.count(None)} of {len(failures)} trials passed.")
    return int(any(failures))


if __name__ == "__main__":
    sys.exit(main())

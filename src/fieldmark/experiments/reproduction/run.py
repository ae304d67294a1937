"""Runs the experiments of both papers in a workspace, and resumes after the finished steps."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fieldmark.config import FAST, PAPER, Preset
from fieldmark.datasets.formats.cub import read_attributes
from fieldmark.datasets.loader import read_collection
from fieldmark.datasets.records import Collection, Entry
from fieldmark.errors import CollectionError, FieldmarkError, OutputError
from fieldmark.experiments.reproduction.measurements import (
    CostRow,
    LocalizationResults,
    ResultRow,
    measure_classification,
    measure_costs,
    measure_localization,
)
from fieldmark.experiments.reproduction.predictions import SamplePredictions, predict_photos
from fieldmark.experiments.reproduction.report import ExperimentResults, render_page
from fieldmark.experiments.simulation.interviews import Simulation
from fieldmark.experiments.simulation.run import simulate, validate_judgment_count
from fieldmark.guide.build import BuildConfig, build_from_collection
from fieldmark.guide.guide import Guide
from fieldmark.keypoints.proposals import require_opencv
from fieldmark.utils.cache import compute_digest
from fieldmark.utils.files import AnyPath, write_atomically
from fieldmark.utils.output import translate_write_errors, write_text
from fieldmark.utils.progress import log

SETTINGS_FILENAME = "run.txt"
PAGE_FILENAME = "index.html"
MAX_COMPARISON_PHOTOS = 100  # for each ablation and baseline of the interviews
PHOTOS_PER_VALIDATION_PHOTO = 5  # so at most a fifth of any class is held out


def reproduce(
    collection: AnyPath,
    output: AnyPath,
    *,
    photos: int = 300,
    held_out: int = 100,
    teach: int = 60_000,
    seed: int = 0,
    label_column: str | None = None,
    skip_missing: bool = False,
) -> Path:
    """Run the experiments of both papers, and return the path of their HTML page.

    Args:
        output: The workspace directory, which keeps the guides and each finished step.
        photos: The size of the sample of test photos.
        held_out: The count of training photos on which the consensus thresholds are tuned.
        teach: The count of judgments that a simulated user first gives, from CUB's attributes.
        label_column: The label column of a CSV.
        skip_missing: Whether to skip photos that do not exist.
    """
    if min(photos, held_out) < 1:
        raise FieldmarkError(
            f"`photos` and `held_out` must be at least 1, got {photos} and {held_out}."
        )
    validate_judgment_count(teach)
    dataset = read_collection(collection, label_column=label_column, skip_missing=skip_missing)
    if not dataset.skeleton or not any(entry.split for entry in dataset.entries):
        raise CollectionError(
            f"The experiments need keypoints and a test split, and {dataset.root} lacks one. "
            "Pass a copy of CUB-200-2011."
        )
    require_opencv()
    training, rng = dataset.select_training_split(), np.random.default_rng(seed)
    test_entries = _shuffle_annotated(dataset.select_test_split().entries, rng)[:photos]
    validation_entries = _select_validation(_shuffle_annotated(training.entries, rng), held_out)
    if not test_entries or not validation_entries:
        raise CollectionError(f"{dataset.root} has too few photos with keypoints. Add more.")
    workspace = Workspace(Path(output))
    workspace.claim(format_settings(dataset, photos, held_out, teach, seed))

    validation_names = {entry.name for entry in validation_entries}
    paper_entries = [entry for entry in training.entries if entry.name not in validation_names]
    paper_guide = workspace.open_or_build_guide(replace(training, entries=paper_entries), PAPER)
    fast_guide = workspace.open_or_build_guide(training, FAST)
    test, validation = (
        SamplePredictions(paper_guide, dataset.skeleton, predict_photos(paper_guide, entries))
        for entries in (test_entries, validation_entries)
    )

    def run_simulation() -> Simulation:
        return simulate(
            fast_guide,
            collection,
            photos=photos,
            compare=min(MAX_COMPARISON_PHOTOS, photos),
            teach=teach if read_attributes(dataset.root) else 0,
            seed=seed,
            label_column=label_column,
            skip_missing=skip_missing,
        )

    run_step, is_multiclass = workspace.run_step, len(fast_guide.info.classes) > 1
    results = ExperimentResults(
        localization=run_step(
            "localization", LocalizationResults, partial(measure_localization, test, validation)
        ),
        classification=run_step(
            "classification", list[ResultRow], partial(measure_classification, test)
        ),
        costs=run_step("costs", list[CostRow], partial(measure_costs, fast_guide, test)),
        simulation=run_step("simulation", Simulation, run_simulation) if is_multiclass else None,
    )
    page = render_page(results, test, len(validation.photos), fast_guide)
    page_path = workspace.directory / PAGE_FILENAME
    write_text(page, page_path, overwrite=True, sources=[entry.path for entry in dataset.entries])
    return page_path


@dataclass(frozen=True)
class Workspace:
    """The directory of one run, with its settings, guides and finished steps."""

    directory: Path

    def claim(self, settings: str) -> None:
        """Initialize an empty directory, or check that it holds a run with the same `settings`."""
        path = self.directory / SETTINGS_FILENAME
        with translate_write_errors(self.directory):
            self.directory.mkdir(parents=True, exist_ok=True)
            if not any(self.directory.iterdir()):
                path.write_bytes(settings.encode())
            is_same_run = path.is_file() and path.read_bytes() == settings.encode()
        if not is_same_run:
            raise OutputError(
                f"{self.directory} holds other files, or a run with other settings or photos. "
                "Choose another directory for `output`."
            )

    def open_or_build_guide(self, dataset: Collection, preset: Preset) -> Guide:
        """Open the guide of `preset`. If it is missing, discard all steps and build it."""
        path = self.directory / f"{preset.name}.guide"
        if not path.exists():
            for step_path in self.directory.glob("steps/*.json"):
                step_path.unlink()
            log.info("Building %s.", path)
            return build_from_collection(dataset, path, BuildConfig(preset))
        guide = Guide.open(path, device="cpu")
        if dataset.skeleton and not dataset.skeleton.regions.keys() <= set(guide.info.regions):
            raise OutputError(f"The regions of {path} were edited. Move it, and run this again.")
        return guide

    def run_step[T](self, name: str, result_type: type[T], compute: Callable[[], T]) -> T:
        """Load `steps/<name>.json`, after computing and saving it if it is missing."""
        path, adapter = self.directory / "steps" / f"{name}.json", TypeAdapter(result_type)
        if not path.exists():
            log.info("Computing %s.", path)
            content = adapter.dump_json(compute(), indent=1)
            with translate_write_errors(path):
                path.parent.mkdir(exist_ok=True)
                with write_atomically(path, temporary_path=path.with_suffix(".part")) as file:
                    file.write(content)
        try:
            return adapter.validate_json(path.read_bytes())
        except ValidationError as error:
            raise OutputError(f"{path} is damaged. Delete it, and run this again.") from error


def format_settings(dataset: Collection, photos: int, held_out: int, teach: int, seed: int) -> str:
    """Serialize all that determines the samples and the guides, except the dataset's location."""
    entries = dataset.entries
    annotations = [entry.annotation for entry in entries if entry.annotation]
    arrays = [(annotation.box, annotation.points, annotation.visible) for annotation in annotations]
    fingerprint = compute_digest(
        [(entry.name, entry.label, entry.split, bool(entry.annotation)) for entry in entries],
        *(array.tobytes() for group in arrays for array in group),
    )
    return f"{photos=} {held_out=} {teach=} {seed=} collection={fingerprint}\n"


def _shuffle_annotated(entries: Sequence[Entry], rng: np.random.Generator) -> list[Entry]:
    order = rng.permutation(len(entries)).tolist()
    return [entries[index] for index in order if entries[index].annotation]


def _select_validation(entries: Sequence[Entry], count: int) -> list[Entry]:
    """Return the first `count` entries that keep within each class's quota."""
    class_sizes = Counter(entry.label for entry in entries)
    quotas = {label: size // PHOTOS_PER_VALIDATION_PHOTO for label, size in class_sizes.items()}
    selected = []
    for entry in entries:
        if quotas[entry.label] > 0:
            quotas[entry.label] -= 1
            selected.append(entry)
    return selected[:count]

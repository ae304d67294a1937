"""Evaluation of a guide's interviews with simulated users (Wah et al. 2015, section 5)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice

import numpy as np
from scipy.spatial.distance import cdist

from fieldmark.datasets.loader import read_collection
from fieldmark.errors import FieldmarkError
from fieldmark.experiments.simulation.interviews import (
    START_TITLES,
    ExampleInterview,
    ExampleStep,
    Group,
    InterviewCase,
    Simulation,
    Start,
    SystemMetrics,
    UserName,
    degrade_classifier,
    iter_states,
    run_interviews,
    run_ranked_list,
    summarize_outcomes,
)
from fieldmark.experiments.simulation.users import (
    PaperUser,
    SubjectSample,
    User,
    UserConfig,
    create_independent_user,
    sample_subjects,
)
from fieldmark.guide.guide import Guide
from fieldmark.interview.region_metrics import (
    InterviewIndex,
    RegionMetric,
    RegionMetrics,
    generate_survey,
)
from fieldmark.interview.session import create_initial_state, create_state
from fieldmark.interview.strategies import Display
from fieldmark.media.sources import format_path
from fieldmark.similarity.judgments import StoredJudgment
from fieldmark.similarity.objective import GridPredictions, Grids
from fieldmark.similarity.space import SUBJECT_PART, EmbeddedPoints, build_initial_space
from fieldmark.training.similarity import fit_similarity_models
from fieldmark.utils.arrays import Array
from fieldmark.utils.files import AnyPath
from fieldmark.utils.progress import log, track_progress

DEFAULT_SYSTEM, RANKED_LIST_SYSTEM = "Regions and whole", "Ranked list"
REGIONS_ONLY_SYSTEM, SUBJECT_ONLY_SYSTEM = "Regions only", "Whole subject only"
# The top-1 accuracy of the paper's two classifiers (section 4.2).
PAPER_ACCURACIES: dict[Start, float] = {"weak": 0.189, "fair": 0.348}
BASELINE_JUDGMENT_COUNT = 1000  # to fit the response model of the L1 baseline
MAX_EXAMPLE_STEPS = 6
MAX_SIMULATED_JUDGMENTS = 1_000_000
MAX_USER_NOISE = 20
MIN_GUIDE_PHOTOS = 3  # to make a grid


def simulate(
    guide: Guide,
    collection: AnyPath,
    *,
    starts: Sequence[str] | None = None,
    photos: int | None = None,
    compare: int = 100,
    teach: int = 0,
    picks: int = 3,
    noise: float = 1.0,
    seed: int = 0,
    label_column: str | None = None,
    skip_missing: bool = False,
) -> Simulation:
    """Interview a simulated user about the test photos of `collection`.

    Args:
        starts: The priors to start from: any of "photo", "no-photo", "weak" and "fair".
        photos: The size of a random sample of the test photos, or None for all.
        compare: The photo count for each ablation and baseline.
        teach: The count of simulated judgments to fit similarity to first. None is stored.
        picks: The tiles that the independent user picks per question.
        noise: The independent user's noise, relative to the default.
        label_column: The label column of a CSV.
        skip_missing: Whether to skip photos that do not exist.
    """
    starts = list(START_TITLES) if starts is None else starts
    _validate_arguments(guide, starts, teach, noise)
    for name, count, minimum in [
        ("photos", photos, 1),
        ("compare", compare, 0),
        ("picks", picks, 1),
    ]:
        if count is not None and count < minimum:
            raise FieldmarkError(f"`{name}` must be at least {minimum}, got {count}.")
    dataset = read_collection(collection, label_column=label_column, skip_missing=skip_missing)
    sample = sample_subjects(guide, dataset, photos, seed)
    config = UserConfig(pick_count=picks, noise=noise)
    user_or_reason = create_independent_user(guide, sample, config, seed)
    metrics, notes = guide.region_metrics, []
    users: dict[UserName, User] = {}
    if isinstance(user_or_reason, str):
        if teach or config != UserConfig():
            raise FieldmarkError(
                f"{user_or_reason}, so there is no independent user. "
                "Omit `teach`, `picks` and `noise`, which configure that user."
            )
        notes.append(
            f"{user_or_reason}, so only the paper's simulated user is possible. "
            "It answers from the guide's own model, so the results are optimistic."
        )
    else:
        users["independent"] = user_or_reason
        metrics = _fit_region_metrics(guide, user_or_reason, teach, seed) if teach else metrics
    class_indices = np.concatenate([guide.album.class_indices, sample.class_indices])
    users["paper"] = PaperUser(metrics.interview_index, class_indices)
    training_ids = {photo.copy_id for photo in guide.album.photos}
    if leaked_count := sum(embedding.photo_id in training_ids for embedding in sample.embeddings):
        notes.append(f"{leaked_count} test photos are training photos, which inflates the metrics.")
    for note in notes:
        log.warning("%s", note)

    headline_user = next(iter(users))
    experiments = [
        Experiment(metrics, sample, users, start, seed) for start in START_TITLES if start in starts
    ]
    l1_metric = _fit_l1_baseline(guide, users[headline_user], seed) if compare else None
    jobs: list[Callable[[], SystemMetrics]] = []
    for experiment in experiments:
        jobs.append(partial(experiment.evaluate_system, System(DEFAULT_SYSTEM, "headline"), None))
        jobs.append(partial(experiment.evaluate_ranked_list, "headline", None))
        if l1_metric:
            systems = _list_systems(metrics, l1_metric, per_region=experiment.start == "weak")
            if headline_user != "paper":
                systems.insert(1, System(DEFAULT_SYSTEM, user="paper"))
            jobs += [partial(experiment.evaluate_system, system, compare) for system in systems]
            jobs.append(partial(experiment.evaluate_ranked_list, "comparison", compare))
    return Simulation(
        user=headline_user,
        picks=picks if headline_user == "independent" else 1,
        noise=noise,
        taught_with=teach,
        unreadable=sample.unreadable_count,
        notes=notes,
        rows=[job() for job in track_progress(jobs, "Interviewing", unit="row")],
        examples=[experiment.record_example() for experiment in experiments],
    )


@dataclass(frozen=True)
class System:
    """One interview configuration: the default, an ablation or a baseline."""

    name: str
    group: Group = "comparison"
    strategy: str = "information"
    metric_indices: tuple[int, ...] | None = None  # restricts the parts that it asks about
    index: InterviewIndex | None = None  # overrides the guide's
    user: UserName | None = None  # overrides the headline user


@dataclass(frozen=True)
class Experiment:
    """The interviews about one sample, from one start."""

    metrics: RegionMetrics
    sample: SubjectSample
    users: dict[UserName, User]  # the headline user comes first
    start: Start
    seed: int

    def evaluate_system(self, system: System, photo_count: int | None) -> SystemMetrics:
        """Interview about the first `photo_count` subjects, or all of them."""
        user = system.user or next(iter(self.users))
        case_count = len(self.sample.entries[:photo_count])
        outcomes = run_interviews(self._iter_cases(system), case_count, self.users[user])
        return summarize_outcomes(outcomes, self.start, system.group, system.name, user)

    def evaluate_ranked_list(self, group: Group, photo_count: int | None) -> SystemMetrics:
        """Run the ranked-list baseline on the first `photo_count` subjects, or all of them."""
        rng = np.random.default_rng(self.seed)
        cases = zip(self._priors, self.sample.class_indices.tolist(), strict=True)
        outcomes = [run_ranked_list(*case, rng) for case in islice(cases, photo_count)]
        return summarize_outcomes(outcomes, self.start, group, RANKED_LIST_SYSTEM, None)

    def record_example(self) -> ExampleInterview:
        """Record the first steps of the first interview whose prior has the wrong top-1 class."""
        index = int((self._priors.argmax(axis=1) != self.sample.class_indices).argmax())
        case = next(islice(self._iter_cases(System(DEFAULT_SYSTEM)), index, None))
        states = iter_states(case, next(iter(self.users.values())))
        steps = []
        for state in islice(states, 1, MAX_EXAMPLE_STEPS + 1):
            answer, probabilities = state.answers[-1], state.posterior.class_probabilities
            part = self.metrics.parts[answer.display.metric_index]
            step = ExampleStep(
                question=self.metrics.build_question(part, answer.display.photo_indices.tolist()),
                picked=list(answer.picked),
                first=self.metrics.manifest.classes[probabilities.argmax()].name,
                probability=probabilities.max(),
            )
            steps.append(step)
            if state.is_done:
                break
        entry = self.sample.entries[index]
        path = format_path(entry.path)
        return ExampleInterview(start=self.start, path=path, label=entry.label, turns=steps)

    @cached_property
    def _priors(self) -> Array:
        probabilities = np.array([embedding.probabilities for embedding in self.sample.embeddings])
        if accuracy := PAPER_ACCURACIES.get(self.start):
            return degrade_classifier(probabilities, self.sample.class_indices, accuracy, self.seed)
        return probabilities if self.start == "photo" else np.ones_like(probabilities)

    def _iter_cases(self, system: System) -> Iterator[InterviewCase]:
        """Only the "photo" start gets the subject's embedding. The others get just a prior."""
        metrics, train_count = self.metrics, len(self.metrics.gallery.photos)
        for index, prior in enumerate(self._priors):
            embedding = self.sample.embeddings[index] if self.start == "photo" else None
            seed = self.seed * len(self._priors) + index
            initial_state = create_initial_state(metrics, embedding, prior, system.strategy, seed)
            state = create_state(metrics, initial_state)
            if system.metric_indices is not None:
                is_allowed = np.isin(np.arange(len(metrics.parts)), system.metric_indices)
                state = replace(state, visibility=is_allowed * state.visibility.clip(min=1e-6))
            state = replace(state, index=system.index or metrics.interview_index)
            yield InterviewCase(train_count + index, int(self.sample.class_indices[index]), state)


class L1Points(EmbeddedPoints):
    """Points under the L1 feature distance, the baseline of Ferecatu and Geman 2009."""

    def compute_squared_distances(self, others: EmbeddedPoints) -> Array:
        """Return squared L1 distances of shape (len(self), len(others))."""
        return cdist(self.positions, others.positions, "cityblock") ** 2


def _list_systems(
    metrics: RegionMetrics, l1_metric: RegionMetric, per_region: bool
) -> list[System]:
    """Return the systems of the paper's figure 6."""
    index, names = metrics.interview_index, list(metrics.region_names.values())
    regions = tuple(np.flatnonzero(index.mean_presence)[1:].tolist())
    l1_index = InterviewIndex(index.class_indices, [l1_metric, *index.metrics[1:]])
    return [
        System(DEFAULT_SYSTEM),
        *([System(REGIONS_ONLY_SYSTEM, metric_indices=regions)] if regions else []),
        System(SUBJECT_ONLY_SYSTEM, metric_indices=(0,)),
        System("The paper's strategy", strategy="paper"),
        System("L1 feature distance", strategy="paper", metric_indices=(0,), index=l1_index),
        *(
            System(f"Only {names[region]}", "region", metric_indices=(region,))
            for region in regions
            if per_region
        ),
    ]


def _simulate_answers(
    guide: Guide, user: User, count: int, seed: int, regions: list[str | None] | None = None
) -> Iterator[tuple[str, int, list[int], list[int]]]:
    """Yield the part, reference, tiles and picks of `count` grids of training photos."""
    metrics, rng = guide.region_metrics, np.random.default_rng([seed, count])
    grids = generate_survey(metrics, guide.judgments.store.read_judgments(), count, seed, regions)
    for part, (reference, *tiles) in track_progress(grids, "Judging", count, "grid"):
        display = Display(metrics.parts.index(part), np.array(tiles))
        yield part, reference, tiles, user.answer(reference, display, rng)


def _fit_region_metrics(guide: Guide, user: User, count: int, seed: int) -> RegionMetrics:
    """Fit similarity from scratch to `count` judgments of `user`, without changing the guide."""
    unfitted, ids = RegionMetrics(guide.manifest, guide.album, {}), list(guide.album.index_by_id)
    judgments = [
        StoredJudgment(ids[reference], tuple(ids[tile] for tile in tiles), tuple(picks), True, part)
        for part, reference, tiles, picks in _simulate_answers(guide, user, count, seed)
    ]
    models, _ = fit_similarity_models(unfitted, guide.identifier.head, judgments, {})
    return RegionMetrics(guide.manifest, guide.album, models)


def _fit_l1_baseline(guide: Guide, user: User, seed: int) -> RegionMetric:
    """Return the whole-subject metric under L1 distance, with a response model fitted to `user`."""
    features = guide.region_metrics.gallery_features
    axes = build_initial_space(features, SUBJECT_PART).subject_axes
    zeros = np.zeros(len(features.photo_ids), np.float32)
    positions = features.subject_embeddings @ axes / np.sqrt(axes.shape[1])
    points = L1Points(positions, features.class_indices, zeros, zeros)
    answers = _simulate_answers(guide, user, BASELINE_JUDGMENT_COUNT, seed, [None])
    grids = Grids.from_answers(
        [(reference, tiles, picks, True) for _, reference, tiles, picks in answers if picks]
    )
    rows = zip(grids.references[:, None], grids.tiles.T, strict=True)
    squared_distances = np.vstack(
        [points[reference].compute_squared_distances(points[tiles]) for reference, tiles in rows]
    )
    response = GridPredictions(grids, squared_distances.T, zeros).fit_response()
    return replace(guide.region_metrics.get_metric(SUBJECT_PART), points=points, response=response)


def validate_judgment_count(teach: int) -> None:
    """Raise `FieldmarkError` if `teach` is out of range."""
    if not 0 <= teach <= MAX_SIMULATED_JUDGMENTS:
        raise FieldmarkError(
            f"`teach` must be between 0 and {MAX_SIMULATED_JUDGMENTS:,}, got {teach}."
        )


def _validate_arguments(guide: Guide, starts: Sequence[str], teach: int, noise: float) -> None:
    if len(guide.info.classes) < 2 or guide.info.photos < MIN_GUIDE_PHOTOS:
        raise FieldmarkError(
            f"A simulation needs at least 2 classes and {MIN_GUIDE_PHOTOS} photos, got "
            f"{len(guide.info.classes)} and {guide.info.photos}. Build a larger guide."
        )
    if not starts or not set(starts) <= START_TITLES.keys():
        raise FieldmarkError(
            f"Each start must be one of {', '.join(START_TITLES)}, got {list(starts)}."
        )
    validate_judgment_count(teach)
    if not 0 < noise <= MAX_USER_NOISE:
        raise FieldmarkError(f"`noise` must be above 0 and at most {MAX_USER_NOISE}, got {noise}.")

"""Simulated interviews, their baselines, and the metrics that docs/interviews.md defines."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, islice
from math import ceil
from typing import Literal

import numpy as np
from joblib import Parallel, delayed
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from fieldmark.evaluation.metrics import compute_calibration_error, compute_reliability_bins
from fieldmark.experiments.simulation.users import User
from fieldmark.interview.session import Answer, InterviewState
from fieldmark.results import Question, Record
from fieldmark.utils.arrays import Array
from fieldmark.utils.parallel import get_cpu_count

Start = Literal["photo", "no-photo", "weak", "fair"]
UserName = Literal["independent", "paper"]
Group = Literal["headline", "comparison", "region"]

MAX_SIMULATED_QUESTIONS = 60  # as in Wah et al. 2015
ACCURACY_STEPS = (0, 1, 3, 5, 10)  # the question counts after which accuracy is reported
MIN_INTERVIEWS_PER_STEP = 10  # for that step's fraction of region questions to be reported
MAX_SERIAL_INTERVIEWS = 40  # up to this count, starting worker processes does not pay off
MAX_BATCH_SIZE = 200  # bounds a worker's memory, because each interview has a weight per photo
MAX_NOISE_SCALE = 1000.0
START_TITLES: dict[Start, str] = {
    "photo": "With the photo",
    "no-photo": "Without a photo",
    "weak": "From a weak classifier (the paper's 18.9%)",
    "fair": "From a fair classifier (the paper's 34.8%)",
}
LEGEND = (
    "Mean and Median count the questions until the true class ranks first. After n is the top-1 "
    "accuracy after n questions. The last three columns are under the stopping rule."
)


class SystemMetrics(Record):
    """The metrics of one system, from one start, with one user."""

    start: Start
    group: Group
    system: str
    user: UserName | None  # None for the ranked list
    photos: int
    mean_questions: float  # until the true class ranks first
    median_questions: float
    accuracy: dict[int, float]  # top-1, by question count
    stop_questions: float  # the mean under the stopping rule
    stop_accuracy: float
    stop_calibration_error: float | None
    solved: list[float]  # the fraction whose true class has ranked first within 0 to 60 questions
    region_share: list[float]  # the fraction of questions about a region, by step

    @property
    def title(self) -> str:
        """The row's label in tables and plots."""
        return f"{self.system}, the paper's user" if self.user == "paper" else self.system


class ExampleStep(Record):
    """One question, its answer, and the top-1 candidate after that answer."""

    question: Question
    picked: list[int]
    first: str
    probability: float


class ExampleInterview(Record):
    """The first steps of the interview about one test photo."""

    start: Start
    path: str
    label: str
    turns: list[ExampleStep]


class Simulation(Record):
    """The settings and results of a simulation, as `simulate --json` prints them."""

    user: UserName  # of the headline rows
    picks: int
    noise: float
    taught_with: int  # the count of simulated judgments that similarity was fitted to
    unreadable: int
    notes: list[str]
    rows: list[SystemMetrics]
    examples: list[ExampleInterview]

    def format_summary(self) -> str:
        """Describe the simulated user."""
        if self.user == "paper":
            return "The answers come from the paper's simulated user, so they are optimistic."
        training = f" It first gave {self.taught_with} judgments." if self.taught_with else ""
        return (
            "The answers come from the independent simulated user "
            f"(picks: {self.picks}, noise: {self.noise:g}).{training}"
        )

    def format_tables(self) -> dict[str, list[list[str]]]:
        """Return a table with a header row for each start, keyed by the start's title."""
        header = ["System", "Photos", "Mean", "Median"]
        header += [*(f"After {step}" for step in ACCURACY_STEPS), "Stops at", "Top-1", "ECE"]
        tables: dict[str, list[list[str]]] = {}
        for row in self.rows:
            error = row.stop_calibration_error
            tables.setdefault(START_TITLES[row.start], [header]).append(
                [
                    *(row.title, str(row.photos)),
                    *(f"{row.mean_questions:.2f}", f"{row.median_questions:g}"),
                    *(f"{accuracy:.1%}" for accuracy in row.accuracy.values()),
                    *(f"{row.stop_questions:.2f}", f"{row.stop_accuracy:.1%}"),
                    "" if error is None else f"{error:.1%}",
                ]
            )
        return tables


@dataclass(frozen=True)
class InterviewCase:
    """A test subject, its ground-truth class, and the state that its interview starts from."""

    subject_index: int
    class_index: int
    initial_state: InterviewState


@dataclass(frozen=True)
class InterviewOutcome:
    """The trace of one simulated interview."""

    correct_by_step: list[bool]  # whether the true class ranks first, after 0, 1, 2... questions
    stop_step: int  # the question count at which the stopping rule ends the interview
    stop_probability: float | None  # the top-1 probability at `stop_step`
    is_region_by_step: list[bool]  # whether each question was about a region

    @property
    def question_count(self) -> int:
        """The questions until the true class ranks first, which is the paper's metric."""
        is_solved = any(self.correct_by_step)
        return self.correct_by_step.index(True) if is_solved else MAX_SIMULATED_QUESTIONS


def iter_states(case: InterviewCase, user: User) -> Iterator[InterviewState]:
    """Yield the initial state, and then the state after each answer, indefinitely."""
    state = case.initial_state
    rng = np.random.default_rng([state.seed, case.subject_index])
    while True:
        yield state
        picked = user.answer(case.subject_index, state.next_display, rng)
        state = state.apply_answer(Answer(state.next_display, picked))


def run_interview(case: InterviewCase, user: User) -> InterviewOutcome:
    """Simulate one interview until every metric is determined."""
    correct_by_step, stop = [], None
    for step, state in enumerate(islice(iter_states(case, user), MAX_SIMULATED_QUESTIONS + 1)):
        probabilities = state.posterior.class_probabilities
        correct_by_step.append(bool(probabilities.argmax() == case.class_index))
        if stop is None and state.is_done:
            stop = step, float(probabilities.max())
        if stop and any(correct_by_step) and step >= ACCURACY_STEPS[-1]:
            break
    assert stop, "the stopping rule ends an interview within MAX_SIMULATED_QUESTIONS"
    is_region_by_step = [answer.display.metric_index > 0 for answer in state.answers]
    return InterviewOutcome(correct_by_step, *stop, is_region_by_step)


def run_interviews(
    cases: Iterable[InterviewCase], case_count: int, user: User
) -> list[InterviewOutcome]:
    """Simulate the first `case_count` cases, in processes because small steps hold the GIL."""
    worker_count = get_cpu_count() if case_count > MAX_SERIAL_INTERVIEWS else 1
    batch_size = min(ceil(case_count / worker_count), MAX_BATCH_SIZE)
    batches = batched(islice(cases, case_count), batch_size, strict=False)
    outcomes = Parallel(worker_count, max_nbytes=None)(
        delayed(_run_batch)(batch, user) for batch in batches
    )
    return [outcome for batch in outcomes for outcome in batch]


def _run_batch(cases: Sequence[InterviewCase], user: User) -> list[InterviewOutcome]:
    return [run_interview(case, user) for case in cases]


def run_ranked_list(
    probabilities: Array, class_index: int, rng: np.random.Generator
) -> InterviewOutcome:
    """Simulate the baseline in which an error-free user checks the candidates in rank order."""
    order = np.lexsort([rng.random(len(probabilities)), -probabilities])
    rank = order.tolist().index(class_index)
    correct_by_step = [step >= rank for step in range(MAX_SIMULATED_QUESTIONS + 1)]
    return InterviewOutcome(correct_by_step, min(rank, MAX_SIMULATED_QUESTIONS), None, [])


def degrade_classifier(
    probabilities: Array, class_indices: Array, target_accuracy: float, seed: int
) -> Array:
    """Add Gumbel noise to log-probabilities to reach `target_accuracy`, and rescale by temperature.

    With few classes, chance accuracy can exceed the target.

    Args:
        probabilities: Shape (photo_count, class_count), as is the result.
        class_indices: Ground truth of shape (photo_count,).
    """
    logits = np.log(probabilities.clip(min=1e-30))
    noise = np.random.default_rng(seed).gumbel(size=logits.shape)
    low, high = 0.0, MAX_NOISE_SCALE
    for _ in range(30):
        scale = (low + high) / 2
        accuracy = np.mean((logits + scale * noise).argmax(axis=1) == class_indices)
        low, high = (scale, high) if accuracy > target_accuracy else (low, scale)
    logits = (logits + high * noise) / (1 + high)

    def compute_log_loss(inverse_temperature: float) -> float:
        log_probabilities = log_softmax(inverse_temperature * logits, axis=1)
        return -log_probabilities[np.arange(len(class_indices)), class_indices].mean()

    inverse_temperature = minimize_scalar(compute_log_loss, bounds=(1e-3, 10)).x
    return np.exp(log_softmax(inverse_temperature * logits, axis=1))


def summarize_outcomes(
    outcomes: Sequence[InterviewOutcome],
    start: Start,
    group: Group,
    system: str,
    user: UserName | None,
) -> SystemMetrics:
    """Aggregate the interviews of one system."""
    question_counts = np.array([outcome.question_count for outcome in outcomes])
    is_solved = np.array([any(outcome.correct_by_step) for outcome in outcomes])
    is_correct = np.array([outcome.correct_by_step[outcome.stop_step] for outcome in outcomes])
    probabilities = np.array([outcome.stop_probability for outcome in outcomes])
    traces = [outcome.is_region_by_step[: outcome.stop_step] for outcome in outcomes]
    is_region_by_step = [
        [trace[step] for trace in traces if step < len(trace)]
        for step in range(MAX_SIMULATED_QUESTIONS)
    ]
    error = user and compute_calibration_error(compute_reliability_bins(probabilities, is_correct))
    return SystemMetrics(
        start=start,
        group=group,
        system=system,
        user=user,
        photos=len(outcomes),
        mean_questions=question_counts.mean(),
        median_questions=np.median(question_counts),
        accuracy={
            step: np.mean([outcome.correct_by_step[step] for outcome in outcomes])
            for step in ACCURACY_STEPS
        },
        stop_questions=np.mean([outcome.stop_step for outcome in outcomes]),
        stop_accuracy=is_correct.mean(),
        stop_calibration_error=error,
        solved=[
            np.mean(is_solved & (question_counts <= step))
            for step in range(MAX_SIMULATED_QUESTIONS + 1)
        ],
        region_share=[
            np.mean(flags) for flags in is_region_by_step if len(flags) >= MIN_INTERVIEWS_PER_STEP
        ],
    )

"""An interview: its state, stopping rule, saved form and public interface."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from fieldmark.classification.priors import Checklist
from fieldmark.errors import FieldmarkError
from fieldmark.inference.embeddings import Embedding
from fieldmark.interview.posterior import Posterior
from fieldmark.interview.region_metrics import InterviewIndex, RegionMetrics
from fieldmark.interview.strategies import STRATEGIES, Display, compute_information_gain
from fieldmark.results import Candidate, Question, Record
from fieldmark.similarity.judgments import (
    MAX_TILES,
    Seconds,
    StoredJudgment,
    format_validation_error,
)
from fieldmark.similarity.sampling import TILES_PER_GRID
from fieldmark.similarity.space import SUBJECT_PART
from fieldmark.utils.arrays import Array
from fieldmark.utils.cache import compute_digest
from fieldmark.utils.names import resolve_name

MAX_STEPS = 1000


@dataclass(frozen=True)
class InterviewConfig:
    """An interview's prior and stopping rule. A skip is the answer "can't tell"."""

    stop_probability: float = 0.95  # of the top class
    min_information_gain: float = 0.01  # nats, expected of the next question
    max_questions: int = 30
    max_consecutive_skips: int = 4
    skip_decay: float = 0.1  # multiplies a metric's answer rate after each skip
    # Within a class, a training photo's prior is exp(this * its cosine similarity to the subject).
    cosine_scale: float = 8.0


CONFIG = InterviewConfig()


@dataclass(frozen=True)
class Answer:
    """A person's picks in one display."""

    display: Display
    picked: Sequence[int]  # tile indices, most similar first; empty for "can't tell"


@dataclass(frozen=True)
class InterviewState:
    """The immutable state of an interview. Each step returns a new one."""

    index: InterviewIndex
    posterior: Posterior
    visibility: Array  # (metric_count,), the probability that the person can see each part
    strategy: str = "information"
    seed: int = 0
    answers: tuple[Answer, ...] = ()

    def apply_answer(self, answer: Answer) -> InterviewState:
        """Return the state after `answer`. A skip leaves the posterior unchanged."""
        posterior = self.posterior
        if answer.picked:
            metric = self.index.metrics[answer.display.metric_index]
            posterior = posterior.update(metric, answer.display.photo_indices, answer.picked)
        return replace(self, posterior=posterior, answers=(*self.answers, answer))

    @cached_property
    def next_display(self) -> Display:
        """The next question, with its tiles shuffled."""
        rng = self._create_rng()
        shown_mask = np.zeros((len(self.visibility), len(self.index.class_indices)), bool)
        for answer in self.answers:
            shown_mask[answer.display.metric_index, answer.display.photo_indices] = True
        answer_rates = self._estimate_answer_rates()
        select_display = STRATEGIES[self.strategy]
        display = select_display(self.index, self.posterior, answer_rates, shown_mask, rng)
        return Display(display.metric_index, rng.permutation(self._avoid_repeat(display, rng)))

    @cached_property
    def is_done(self) -> bool:
        """Whether the stopping rule is met."""
        recent_answers = self.answers[-CONFIG.max_consecutive_skips :]
        if (
            self.posterior.class_probabilities.max() >= CONFIG.stop_probability
            or len(self.answers) >= CONFIG.max_questions
            or sum(not answer.picked for answer in recent_answers) == CONFIG.max_consecutive_skips
        ):
            return True
        rng = self._create_rng()
        gain = compute_information_gain(self.index, self.posterior, self.next_display, rng)
        return gain < CONFIG.min_information_gain

    def _estimate_answer_rates(self) -> Array:
        """Return the probability that a question under each metric is not skipped."""
        rates = self.visibility * [metric.answer_rate for metric in self.index.metrics]
        for answer in self.answers:
            if not answer.picked:
                rates[answer.display.metric_index] *= CONFIG.skip_decay
        # A rate of 0 excludes a metric that is far below the best from every strategy.
        return np.where(rates > 2 * CONFIG.skip_decay * rates.max(), rates, 0)

    def _create_rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, len(self.answers)])

    def _avoid_repeat(self, display: Display, rng: np.random.Generator) -> Array:
        """Return the display's tiles, with some replaced or dropped if that grid was asked before.

        A grid repeats only in a guide with so few photos that it runs out of grids.
        """
        asked_grids = [
            set(answer.display.photo_indices)
            for answer in self.answers
            if answer.display.metric_index == display.metric_index
        ]
        tiles = original = display.photo_indices
        for attempt in range(100):
            if len(tiles) > 1 and set(tiles) not in asked_grids:
                break
            present = np.flatnonzero(self.index.metrics[display.metric_index].presence)
            replacements = rng.permutation(np.setdiff1d(present, original))
            kept = rng.permutation(original)[1 + attempt // 10 :]
            tiles = np.concatenate([kept, replacements, rng.permutation(original)])
            size = min(TILES_PER_GRID, max(len(kept) + len(replacements), min(2, len(present))))
            tiles = np.array(list(dict.fromkeys(tiles.tolist()))[:size])
        return tiles


class InitialState(Record):
    """The start of an interview. It refers to classes and regions by id, so it survives renames."""

    classes: dict[str, float]  # prior weights
    subject: list[float] | None  # the subject's embedding
    presence: dict[str, float] | None  # of the regions that the photo shows
    unlisted: list[str] = Field(default_factory=list)  # classes that are not on the checklist
    strategy: str
    seed: int = Field(ge=0)
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)


class AnswerStep(Record):
    """A saved answer: `tiles` are photo ids, and `picked` are indices into them."""

    part: str
    tiles: list[str] = Field(min_length=1, max_length=MAX_TILES)
    picked: list[int]
    seconds: Seconds = None

    @model_validator(mode="after")
    def _validate_picks(self) -> Self:
        if len(set(self.picked) & set(range(len(self.tiles)))) < len(self.picked):
            raise ValueError(f"picked must be distinct indices below {len(self.tiles)}")
        return self


class RuleOutStep(Record):
    """A saved exclusion of a class."""

    class_id: str


class SavedInterview(Record):
    """The JSON of `Interview.save`, from which the steps are replayed."""

    interview: Literal[1] = 1  # format version
    opening: InitialState
    steps: list[AnswerStep | RuleOutStep] = Field(max_length=MAX_STEPS)


class Interview:
    """Narrows down the class, one question at a time. It is not thread-safe."""

    def __init__(self, metrics: RegionMetrics, initial_state: InitialState) -> None:
        self._metrics, self._initial_state = metrics, initial_state
        self._classes = metrics.manifest.classes
        self._replay_steps([])

    @property
    def done(self) -> bool:
        """Whether further questions are not worth asking."""
        return self._state.is_done

    @property
    def asked(self) -> int:
        """The number of answers so far."""
        return len(self._state.answers)

    @property
    def off_list(self) -> bool:
        """Whether the most probable class is not on the checklist."""
        top_class = self._classes[int(self._state.posterior.class_probabilities.argmax())]
        return top_class.id in self._initial_state.unlisted

    @property
    def ruled_out(self) -> list[str]:
        """The labels of the excluded classes."""
        label_by_id = {class_info.id: class_info.name for class_info in self._classes}
        return [label_by_id[step.class_id] for step in self._steps if isinstance(step, RuleOutStep)]

    def question(self) -> Question:
        """Return the same question until it is answered. There is always one, even when `done`."""
        display = self._state.next_display
        part = self._metrics.parts[display.metric_index]
        return self._metrics.build_question(part, display.photo_indices.tolist())

    def answer(self, picked: Sequence[int], *, seconds: float | None = None) -> None:
        """Answer with tile indices from 0, most similar first. No picks mean "can't tell"."""
        question = self.question()
        part = self._metrics.parts[self._state.next_display.metric_index]
        tiles, picks = [tile.photo_id for tile in question.tiles], question.validate_picks(picked)
        self._apply_step(AnswerStep(part=part, tiles=tiles, picked=picks, seconds=seconds))

    def rule_out(self, label: str) -> None:
        """Exclude a class."""
        id_by_label = {class_info.name: class_info.id for class_info in self._classes}
        class_id = id_by_label[resolve_name(label, id_by_label, "class")]
        self._apply_step(RuleOutStep(class_id=class_id))

    def undo(self) -> None:
        """Revert the last `answer` or `rule_out`."""
        if not self._steps:
            raise FieldmarkError("There is nothing to undo. Answer a question first.")
        # Replaying is fast, and keeping every state would cost one weight per photo and step.
        self._replay_steps(self._steps[:-1])

    def candidates(self) -> list[Candidate]:
        """Return every class, most probable first."""
        probabilities = self._state.posterior.class_probabilities.clip(max=1)
        return [
            Candidate(label=self._classes[index].name, probability=probabilities[index])
            for index in np.argsort(-probabilities, kind="stable").tolist()
        ]

    def to_judgments(self, label: str) -> list[StoredJudgment]:
        """Return the answers as judgments, given that the subject's true class is `label`.

        The subject is not in the guide, so each answer's reference is a proxy: the class's most
        probable photo that shows the region and is not in the grid.
        """
        gallery, judgments = self._metrics.gallery, []
        label = resolve_name(label, gallery.indices_by_label, "class")
        indices = np.array(gallery.indices_by_label[label])
        ranked = indices[np.argsort(-self._state.posterior.photo_weights[indices], kind="stable")]
        photos = [gallery.photos[index] for index in ranked]
        for step in (step for step in self._steps if isinstance(step, AnswerStep)):
            proxies = (photo.id for photo in photos if step.part in (SUBJECT_PART, *photo.regions))
            if reference := next((proxy for proxy in proxies if proxy not in step.tiles), None):
                grid = reference, tuple(step.tiles), tuple(step.picked)
                ticket = compute_digest(self._initial_state.id, step.part, step.tiles)
                judgments.append(StoredJudgment(*grid, True, step.part, None, step.seconds, ticket))
        return judgments

    def save(self) -> str:
        """Return JSON for `Guide.resume`. It holds the subject's embedding, but not the photo."""
        return SavedInterview(opening=self._initial_state, steps=self._steps).model_dump_json()

    @classmethod
    def resume(cls, metrics: RegionMetrics, text: str | bytes) -> Interview:
        """Restore an interview from the JSON of `save`."""
        try:
            saved = SavedInterview.model_validate_json(text)
            interview = cls(metrics, saved.opening)
            for step in saved.steps:
                interview._apply_step(step)
        except ValidationError as error:
            raise FieldmarkError(
                f"Invalid saved interview ({format_validation_error(error)}). "
                "Pass the JSON that `save` returned."
            ) from error
        except (LookupError, ValueError) as error:
            raise FieldmarkError(
                "The saved interview refers to photos, regions or classes that this guide lacks. "
                "Resume it with the guide that started it, or start a new one."
            ) from error
        return interview

    def _replay_steps(self, steps: Sequence[AnswerStep | RuleOutStep]) -> None:
        self._state = create_state(self._metrics, self._initial_state)
        self._steps: list[AnswerStep | RuleOutStep] = []
        for step in steps:
            self._apply_step(step)

    def _apply_step(self, step: AnswerStep | RuleOutStep) -> None:
        if len(self._steps) == MAX_STEPS:
            raise FieldmarkError(f"An interview takes up to {MAX_STEPS} steps. Start a new one.")
        if isinstance(step, RuleOutStep):
            class_index = [class_info.id for class_info in self._classes].index(step.class_id)
            state = replace(self._state, posterior=self._state.posterior.exclude_class(class_index))
            if np.isneginf(state.posterior.log_prior).all():
                raise FieldmarkError(
                    f"Cannot rule out {self._classes[class_index].name!r}, the last class left. "
                    "Undo a step, or start again."
                )
        else:
            index_by_id = self._metrics.gallery.index_by_id
            tiles = np.array([index_by_id[photo_id] for photo_id in step.tiles])
            display = Display(self._metrics.parts.index(step.part), tiles)
            state = self._state.apply_answer(Answer(display, step.picked))
        self._state = state
        self._steps.append(step)


def create_initial_state(
    metrics: RegionMetrics,
    embedding: Embedding | None,
    weights: Array | None,
    strategy: str,
    seed: int,
    checklist: Checklist | None = None,
) -> InitialState:
    """Return the start of an interview about the subject of `embedding`, if there is one.

    The class prior is `weights`, of shape (class_count,), or else the classifier's probabilities,
    or else uniform. `checklist` reweights it.
    """
    class_ids = [class_info.id for class_info in metrics.manifest.classes]
    if weights is None:
        weights = np.ones(len(class_ids)) if embedding is None else embedding.probabilities
    if checklist:
        with np.errstate(divide="ignore"):
            weights = np.exp(checklist.apply_prior(np.log(weights)))
    unlisted = np.flatnonzero(checklist.weights == 0).tolist() if checklist else []
    subject_row = metrics.manifest.parts.index(SUBJECT_PART)
    return InitialState(
        classes=dict(zip(class_ids, weights.tolist(), strict=True)),
        subject=embedding and embedding.features[subject_row].tolist(),
        presence=embedding and embedding.presence,
        unlisted=[class_ids[index] for index in unlisted],
        strategy=strategy,
        seed=seed,
    )


def create_state(metrics: RegionMetrics, initial: InitialState) -> InterviewState:
    """Validate `initial`, and return the state before the first question."""
    if initial.strategy not in STRATEGIES:
        raise FieldmarkError(
            f"There is no strategy {initial.strategy!r}. Choose from: {', '.join(STRATEGIES)}."
        )
    index = metrics.interview_index
    weights = np.array([initial.classes[class_info.id] for class_info in metrics.manifest.classes])
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise FieldmarkError(
            "The weights of `prior` must be finite and non-negative, with at least one above 0."
        )
    photo_prior = None
    if initial.subject is not None:
        subject = np.array(initial.subject, np.float32)
        cosines = metrics.gallery_features.subject_embeddings @ subject
        photo_prior = np.exp(CONFIG.cosine_scale * cosines.astype(float))
    posterior = Posterior.from_prior(index.class_indices, weights / weights.max(), photo_prior)
    visibility = index.mean_presence.copy()
    if initial.presence is not None:
        presence = {SUBJECT_PART: 1.0} | initial.presence
        visibility = np.where(
            visibility > 0, [presence.get(part, 0.0) for part in metrics.parts], 0
        )
    return InterviewState(index, posterior, visibility, initial.strategy, initial.seed)

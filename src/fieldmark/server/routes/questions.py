"""Routes that ask similarity questions: interview sessions, and surveys that collect judgments."""

import secrets
from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import Field

from fieldmark.errors import FieldmarkError, JudgmentError
from fieldmark.interview.feedback import Coverage
from fieldmark.results import Candidate, Question, Record
from fieldmark.server.routes.identify import ChecklistKey
from fieldmark.server.state import CheckedState
from fieldmark.server.uploads import PHOTO_BODY_SCHEMA, process_upload
from fieldmark.similarity.judgments import MAX_TILES, Person, Seconds, Study

MAX_CANDIDATES = 10
MAX_QUESTIONS = 100  # per interview
STUDY_GRID_COUNT = 20

router = APIRouter()


class InterviewState(Record):
    """The next question and the current candidates of a session."""

    id: str
    revision: int = Field(description="Send it back with the next step.")
    subject: int | None = Field(description="The subject's index, or null without a photo.")
    asked: int
    done: bool
    off_list: bool = Field(description="Whether the checklist lacks the top candidate.")
    question: Question
    candidates: list[Candidate]
    ruled_out: list[str]


class Step(Record):
    """A change to a session, which applies only at `revision`."""

    revision: int


class Answer(Step):
    """The answer to the current question."""

    picked: list[int] = Field(max_length=MAX_TILES, description="Tile indices, most similar first.")
    seconds: Seconds = None


class Ruling(Step):
    """A class to rule out."""

    label: str = Field(max_length=1000)


class Confirmation(Record):
    """The true class of an interview's subject."""

    label: str = Field(max_length=1000)
    person: Person = None


class Stored(Record):
    """The number of judgments that were added."""

    judgments: int


class Judged(Record):
    """A survey question with its answer."""

    question: Question
    picked: list[int] = Field(max_length=MAX_TILES, description="Tile indices, most similar first.")
    person: Person = None
    seconds: Seconds = None
    ticket: str | None = Field(
        default=None,
        max_length=100,
        description="A random idempotency key. Only the first answer with each key is stored.",
    )


@router.post("/interviews", tags=["Ask"], name="start", openapi_extra=PHOTO_BODY_SCHEMA)
async def start_interview(
    request: Request,
    state: CheckedState,
    subject: Annotated[int, Query(ge=0, description="Its index in `subjects`.")] = 0,
    checklist: ChecklistKey = None,
) -> InterviewState:
    """Start from the photo whose file is the body or, with an empty body, from no photo."""

    def create_session(content: bytes) -> InterviewState:
        if subject and not content:
            raise FieldmarkError(f"`subject` {subject} requires a photo. Send it as the body.")
        guide = state.guide.get_with_photos()
        interview = guide.interview(
            content or None,
            subject=subject,
            checklist=state.checklists.resolve_key(guide, checklist),
            seed=secrets.randbits(32),
        )
        session_id = state.sessions.add(guide, interview, subject if content else None)
        return get_interview(session_id, state)

    return await process_upload(request, state, create_session)


@router.get("/interviews/{key}", tags=["Ask"], name="read")
def get_interview(key: str, state: CheckedState) -> InterviewState:
    """Return the state of a session."""
    with state.sessions.acquire(state.guide.get(), key) as session:
        interview = session.interview
        candidates = interview.candidates()[:MAX_CANDIDATES]
        return InterviewState(
            id=session.id,
            revision=session.revision,
            subject=session.subject_index,
            asked=interview.asked,
            done=interview.done,
            off_list=interview.off_list,
            question=interview.question(),
            candidates=[candidate for candidate in candidates if candidate.probability > 0],
            ruled_out=interview.ruled_out,
        )


@router.post("/interviews/{key}/answer", tags=["Ask"], name="answer")
def answer_question(key: str, body: Answer, state: CheckedState) -> InterviewState:
    """Answer the current question. An empty `picked` means "can't tell"."""
    with state.sessions.acquire_for_update(state.guide.get(), key, body.revision) as session:
        if session.interview.asked >= MAX_QUESTIONS:
            raise FieldmarkError(f"An interview takes up to {MAX_QUESTIONS} answers. Start again.")
        try:
            session.interview.answer(body.picked, seconds=body.seconds)
        except ValueError as error:
            raise FieldmarkError(f"Cannot take that answer: {error}.") from error
    return get_interview(key, state)


@router.post("/interviews/{key}/rule-out", tags=["Ask"], name="rule_out")
def rule_out_class(key: str, body: Ruling, state: CheckedState) -> InterviewState:
    """Set the probability of a class to 0."""
    with state.sessions.acquire_for_update(state.guide.get(), key, body.revision) as session:
        session.interview.rule_out(body.label)
    return get_interview(key, state)


@router.post("/interviews/{key}/undo", tags=["Ask"], name="undo")
def undo_step(key: str, body: Step, state: CheckedState) -> InterviewState:
    """Revert the latest step."""
    with state.sessions.acquire_for_update(state.guide.get(), key, body.revision) as session:
        session.interview.undo()
    return get_interview(key, state)


@router.post("/interviews/{key}/judgments", tags=["Ask"])
def save_as_judgments(key: str, body: Confirmation, state: CheckedState) -> Stored:
    """Store the answers as judgments about the confirmed class. A second call adds nothing."""
    with state.sessions.acquire(state.guide.get(), key) as session:
        added_count = state.guide.get().judgments.add_interview(
            session.interview, body.label, person=body.person
        )
    return Stored(judgments=added_count)


@router.get("/survey", tags=["Teach"], name="survey")
def sample_questions(
    state: CheckedState,
    count: Annotated[int, Query(ge=1, le=100)] = 1,
    region: Annotated[str | None, Query(max_length=1000)] = None,
    whole: bool = False,
) -> list[Question]:
    """Return questions about one region, the whole subject, or else a mix of all."""
    return state.surveys.sample_questions((None,) if whole else (region,) if region else (), count)


@router.get("/study/questions", tags=["Teach"], name="study_questions")
def list_study_questions(state: CheckedState) -> list[Question]:
    """Return the fixed questions of the study: each grid once by region and once whole."""
    return list(state.guide.get_with_photos().survey(STUDY_GRID_COUNT, study=True))


@router.get("/study", tags=["Teach"], name="study")
def get_study(state: CheckedState) -> Study:
    """Return the agreement and response times of the study."""
    return state.guide.get_with_photos().judgments.study()


@router.post("/judgments", tags=["Teach"], status_code=204)
def add_judgment(body: Judged, state: CheckedState) -> None:
    """Store a judgment. It is on disk before the response is sent."""
    try:
        state.guide.get_with_photos().judgments.add(
            body.question, body.picked, person=body.person, seconds=body.seconds, ticket=body.ticket
        )
    except ValueError as error:
        raise JudgmentError(f"Cannot store that judgment: {error}.") from error


@router.get("/coverage", tags=["Teach"], name="coverage")
def get_coverage(state: CheckedState) -> list[Coverage]:
    """Return the number of judgments, people and judged photos for each region."""
    return state.guide.get_with_photos().judgments.coverage()

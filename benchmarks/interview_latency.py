"""Times interviews without a photo, and prints one row for `interview_scaling.py`.

A step is all that a page needs between two questions: the answer, the candidates, whether to
stop, and the next question.
"""

import sys
import time

import numpy as np

import fieldmark

INTERVIEW_COUNT, STEP_COUNT = 30, 10

start_time = time.perf_counter()
guide = fieldmark.Guide.open(sys.argv[1])
guide.interview(None).question()
startup_seconds, step_milliseconds = time.perf_counter() - start_time, []
for seed, label in enumerate(list(guide.info.classes)[:INTERVIEW_COUNT]):
    interview = guide.interview(None, seed=seed)
    tiles = interview.question().tiles
    subject = guide.album.get_tile(guide.album.indices_by_label[label][0], "subject")
    for _ in range(STEP_COUNT):
        picked = np.argsort(-guide.similarity(subject, tiles))[:3]
        start_time = time.perf_counter()
        interview.answer(picked)
        _, _, tiles = interview.candidates(), interview.done, interview.question().tiles
        step_milliseconds.append(1000 * (time.perf_counter() - start_time))
start_time = time.perf_counter()
list(guide.survey(1000))
survey_seconds = time.perf_counter() - start_time
print(
    guide.info.photos,
    len(guide.info.classes),
    startup_seconds,
    *np.percentile(step_milliseconds, [50, 95]),
    survey_seconds,
)

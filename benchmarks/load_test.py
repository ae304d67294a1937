"""A load test: concurrent users run interviews and save them while a batch is uploaded."""

import random
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import httpx2

USER_COUNT = 20
CONCURRENT_UPLOADS = 3  # as on the page
DURATION_SECONDS = 45
THINK_TIME_SECONDS = (1.0, 3.0)  # shorter than real users'
QUESTION_COUNT = 5


class LoadTest:
    def __init__(self, base_url: str, token: str, photos: list[Path]) -> None:
        self._headers = {"Authorization": f"Bearer {token}"}
        self._base_url, self._photos = base_url, [photo.read_bytes() for photo in photos]
        self.milliseconds: dict[str, list[float]] = defaultdict(list)
        self.saved_counts: list[int] = []
        self.errors: list[BaseException] = []

    def run(self) -> None:
        self._deadline = time.monotonic() + DURATION_SECONDS
        with ThreadPoolExecutor(USER_COUNT + CONCURRENT_UPLOADS) as pool:
            tasks = [
                pool.submit(self._run_interviews, user_index) for user_index in range(USER_COUNT)
            ]
            tasks += [pool.submit(self._upload_photos) for _ in range(CONCURRENT_UPLOADS)]
        self.errors = [error for task in tasks if (error := task.exception())]

    def _create_client(self) -> httpx2.Client:
        hooks = {"response": [httpx2.Response.raise_for_status]}
        return httpx2.Client(
            base_url=self._base_url,
            headers=self._headers,
            event_hooks=hooks,
            timeout=30,
            trust_env=False,
        )

    def _upload_photos(self) -> None:
        with self._create_client() as client:
            for photo in cycle(self._photos):
                start_time = time.monotonic()
                if start_time > self._deadline:
                    return
                client.post("api/identify?preview=160", content=photo)
                self._record_latency("a 12 MP photo of the batch", start_time)

    def _run_interviews(self, user_index: int) -> None:
        rng = random.Random(user_index)
        with self._create_client() as client:
            time.sleep(rng.uniform(0, THINK_TIME_SECONDS[1]))
            while time.monotonic() < self._deadline:
                state = client.post("api/interviews").json()
                path = f"api/interviews/{state['id']}"
                for _ in range(QUESTION_COUNT):
                    time.sleep(rng.uniform(*THINK_TIME_SECONDS))
                    start_time = time.monotonic()
                    step = {"revision": state["revision"], "picked": rng.sample(range(9), 3)}
                    state = client.post(f"{path}/answer", json=step).json()
                    for tile in state["question"]["tiles"]:
                        box = dict(
                            zip(["left", "top", "right", "bottom"], tile["box"], strict=True)
                        )
                        client.get(f"api/photos/{tile['photo_id']}", params=box | {"marked": True})
                    self._record_latency("answer to the next grid, tiles loaded", start_time)
                start_time = time.monotonic()
                confirmed = {"label": state["candidates"][0]["label"], "person": user_index}
                stored = client.post(f"{path}/judgments", json=confirmed).json()
                self.saved_counts.append(stored["judgments"])
                self._record_latency("saving the answers", start_time)

    def _record_latency(self, title: str, start_time: float) -> None:
        self.milliseconds[title].append(1000 * (time.monotonic() - start_time))

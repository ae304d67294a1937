"""Judgments through the API."""

import uuid
from concurrent.futures import ThreadPoolExecutor


def test_concurrent_judgments_are_all_stored_and_retries_are_ignored(client):
    def submit_judgments(person):
        for question in client.get("/api/survey?count=5&whole=true").json():
            judgment = {"question": question, "person": person, "seconds": 1.5}
            ticket = {"ticket": uuid.uuid4().hex}
            for picked in ([0], [1]):
                body = judgment | ticket | {"picked": picked}
                client.post("/api/judgments", json=body).raise_for_status()

    before = client.get("/api/coverage").json()[0]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(submit_judgments, range(8)))
    after = client.get("/api/coverage").json()[0]
    assert (after["judgments"] - before["judgments"], after["people"] - before["people"]) == (40, 8)

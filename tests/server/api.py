"""API requests that several test modules make."""

from servers import wait_until

import fieldmark


def wait_for_job(client):
    wait_until(lambda: client.get("/api/job").json()["state"] != "running")
    return client.get("/api/job").json()


def run_job(client, path, **body):
    client.post(path, json=body).raise_for_status()
    status = wait_for_job(client)
    assert (status["state"], status["error"]) == ("done", None)


def queue_photo(client, photo, label, **params):
    params |= {"label": label, "name": photo.name}
    return client.post("/api/additions", params=params, content=photo.read_bytes())


def get_class_sizes(client):
    return client.get("/api/site").json()["guide"]["classes"]


def open_guide(client, directory):
    client.post("/api/open", json={"guide": str(directory)}).raise_for_status()
    return client.get("/api/site").json()


def identify_subject(client, photo, **params):
    response = client.post("/api/identify", params=params, content=photo.read_bytes())
    return fieldmark.Result(**response.raise_for_status().json()["result"]).subjects[0]

"""Real servers on loopback, in a subprocess or in a thread."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Thread

import httpx2
import uvicorn

from fieldmark.server.app import create_app
from fieldmark.server.auth import Tokens
from fieldmark.server.state import AppState

OWNER_TOKEN = "owner-token-for-the-tests"
VISITOR_TOKEN = "visitor-token-for-the-tests"
OWNER_HEADERS = {"Authorization": f"Bearer {OWNER_TOKEN}"}
TIMEOUT_SECONDS = 180


@dataclass
class Server:
    port: int
    tokens: Tokens
    process: subprocess.Popen | None = None
    banner: str = ""

    @classmethod
    def from_banner(cls, process, banner):
        """Parse the printed links. A configured token is not printed, and is OWNER_TOKEN."""
        port = int(re.search(r"http://127\.0\.0\.1:(\d+)", banner)[1])
        owner = re.search(r"(?:For you|fieldmark is at).*token=(\S+)", banner)
        visitor = re.search(r"For visitors.*token=(\S+)", banner)
        tokens = Tokens(owner[1] if owner else OWNER_TOKEN, visitor and visitor[1])
        return cls(port, tokens, process, banner)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def owner_link(self):
        return f"{self.url}/?token={self.tokens.owner}"

    def create_client(self, role="owner"):
        """Return a client with the token of `role`: "owner", "visitor", or None for no token."""
        headers = {"Authorization": f"Bearer {getattr(self.tokens, role)}"} if role else {}
        return httpx2.Client(
            base_url=self.url, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False
        )

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def serve_in_subprocess(*arguments, port=0, cwd=None, env=None, token=OWNER_TOKEN):
    """Run `fieldmark serve`. With `token=None` or --share, the tokens are random."""
    command = [sys.executable, "-m", "fieldmark", "serve", *arguments, "--port", str(port)]
    environment = os.environ | (env or {})
    environment.pop("FIELDMARK_TOKEN", None)
    if token is not None and "--share" not in arguments:
        environment["FIELDMARK_TOKEN"] = token
    options = {"cwd": cwd, "env": environment, "encoding": "utf-8"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        try:
            yield Server.from_banner(process, "".join(_read_banner(process.stdout)))
        finally:
            process.terminate()


@contextmanager
def serve_in_thread(directory=None, port=0, token=OWNER_TOKEN):
    """Run a server in this process, which saves the imports. It accepts VISITOR_TOKEN too."""
    tokens = Tokens(token, VISITOR_TOKEN)
    app = create_app(AppState(directory), tokens)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = listener.getsockname()[1]
        thread = Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield Server(port, tokens)
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition, sleep=time.sleep):
    """Poll `condition` until it is true, and fail after TIMEOUT_SECONDS."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_SECONDS} seconds"
        sleep(0.02)


def _read_banner(output):
    for line in output:
        yield line
        if "Ctrl+C" in line:
            return

"""Lets worker processes use the backbone of their parent, which owns the GPU.

They connect by a Unix socket in a private directory or by a named pipe, never by the network.
"""

import secrets
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from threading import Thread, local
from typing import Any

from fieldmark.backbones.base import Backbone
from fieldmark.backbones.registry import Checkpoint
from fieldmark.utils.arrays import Array

LISTEN_BACKLOG = 256  # every thread of every worker connects


class BackboneServer:
    """Serves both stages of `backbone` at `address`, with a thread for each connection."""

    def __init__(self, backbone: Backbone) -> None:
        self._stages = {"stem": backbone.run_stem, "trunk": backbone.run_trunk}
        self.authkey = secrets.token_bytes(32)
        self._listener = Listener(backlog=LISTEN_BACKLOG, authkey=self.authkey)
        self.address = self._listener.address
        Thread(target=self._accept_forever, daemon=True).start()

    def _accept_forever(self) -> None:
        while True:
            with suppress(AuthenticationError, EOFError, OSError):
                connection = self._listener.accept()
                Thread(target=self._serve_connection, args=(connection,), daemon=True).start()

    def _serve_connection(self, connection: Connection[Any, Any]) -> None:
        with connection, suppress(EOFError, ConnectionError):
            while True:
                stage, array = connection.recv()
                try:
                    response: object = self._stages[stage](array)
                except Exception as error:  # raised again in the worker
                    response = error
                connection.send(response)


class RemoteBackbone(Backbone):
    """A client of the `BackboneServer` at `address`."""

    def __init__(
        self, checkpoint: Checkpoint, cache_key: str, address: str, authkey: bytes
    ) -> None:
        self.checkpoint, self.cache_key = checkpoint, cache_key
        self._address, self._authkey, self._thread_state = address, authkey, local()

    def __reduce__(self) -> tuple[object, ...]:
        return RemoteBackbone, (self.checkpoint, self.cache_key, self._address, self._authkey)

    def run_stem(self, pixels: Array) -> Array:
        hidden: Array = self._call_stage("stem", pixels)
        return hidden

    def run_trunk(self, hidden: Array) -> tuple[Array, Array]:
        tokens, attention = self._call_stage("trunk", hidden)
        return tokens, attention

    def _call_stage(self, stage: str, array: Array) -> Any:
        state = self._thread_state
        if not hasattr(state, "connection"):
            state.connection = Client(self._address, authkey=self._authkey)
        state.connection.send((stage, array))
        if isinstance(response := state.connection.recv(), Exception):
            raise response
        return response

"""The FastAPI application, and the uvicorn server that runs it."""

import mimetypes
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from importlib.metadata import version
from ipaddress import IPv4Address
from pathlib import Path

import anyio
import ifaddr
import segno
import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from fieldmark.errors import BackboneError, FieldmarkError, GuideError
from fieldmark.inference.checklists import OnlyArgument, PriorArgument
from fieldmark.server.auth import LOOPBACK, AuthMiddleware, Tokens, create_tokens, read_token
from fieldmark.server.errors import ConflictError, GoneError, NotFoundError
from fieldmark.server.routes import browse, identify, owner, questions
from fieldmark.server.state import AppState
from fieldmark.storage.guide_files import GuideChangedError
from fieldmark.utils.files import AnyPath
from fieldmark.utils.progress import log

STATIC_DIRECTORY = Path(__file__).parent / "static"
DEFAULT_PORT = 8743
MAX_CONNECTIONS = 1000
STATUS_BY_ERROR: dict[type, int] = {NotFoundError: 404, ConflictError: 409, GoneError: 410}

# The Windows registry may map .js to text/plain, which browsers reject for a module.
mimetypes.add_type("text/javascript", ".js")


def serve(
    guide: AnyPath | None = None,
    *,
    port: int | None = None,
    share: bool = False,
    only: OnlyArgument | None = None,
    prior: PriorArgument | None = None,
    device: str = "auto",
    token: str | None = None,
) -> None:
    """Serve the web page and its API until interrupted.

    Args:
        guide: Path of the guide. Without one, the page offers to build or open one.
        port: TCP port, or 0 for any free one. By default 8743 if that is free.
        share: Also listen on the local network, with a separate token for visitors.
        only: Classes of the default checklist, which applies to clients that set no other.
        prior: Class weights of the default checklist.
        device: Device that runs the backbone.
        token: The owner's token. By default the environment variable FIELDMARK_TOKEN, or else
            a random one in the printed link. Every request needs a token.
    """
    configured_token = read_token(token)
    if guide is None and (only or prior is not None):
        raise FieldmarkError("A checklist names the classes of a guide. Give the guide too.")
    state = AppState(None if guide is None else Path(guide), device)
    if guide is not None and (checklist := state.guide.get().checklist(only, prior)):
        state.checklists.set_default(state.guide.get(), checklist)
    addresses = list_private_addresses() if share else []
    tokens = create_tokens(configured_token, share)
    with ExitStack() as stack:
        stack.callback(state.close)
        sockets = [stack.enter_context(_bind_loopback(port))]
        port = sockets[0].getsockname()[1]
        sockets += [stack.enter_context(_bind_socket(address, port)) for address in addresses]
        config = uvicorn.Config(
            create_app(state, tokens, addresses),
            log_level="warning",  # the access log would contain tokens
            proxy_headers=False,
            ws="none",
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=3,
        )
        _print_links(port, addresses, tokens, show_owner_token=configured_token is None)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run(sockets)


def create_app(state: AppState, tokens: Tokens, addresses: Sequence[str] = ()) -> FastAPI:
    """Return the application, which accepts `tokens` on loopback and on `addresses`."""
    app = FastAPI(
        title="fieldmark",
        version=version("fieldmark"),
        description="Every route requires `Authorization: Bearer TOKEN`. "
        "Errors are JSON with one line in `detail`.",
        docs_url=None,  # both viewers load third-party scripts
        redoc_url=None,
        lifespan=_close_on_shutdown,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={
            FieldmarkError: handle_error,
            RequestValidationError: handle_validation_error,
        },
    )
    app.state.app_state = state
    for routes in (identify, questions, browse, owner):
        app.include_router(routes.router, prefix="/api")
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    app.get("/", include_in_schema=False)(lambda: FileResponse(STATIC_DIRECTORY / "index.html"))
    app.add_middleware(AuthMiddleware, addresses=addresses, tokens=tokens)
    return app


async def handle_error(request: Request, error: FieldmarkError) -> JSONResponse:
    """Map a typed error to its HTTP status, which is 400 by default."""
    status, detail = STATUS_BY_ERROR.get(type(error), 400), str(error)
    if isinstance(error, GuideChangedError):  # the next request reloads the guide
        status, detail = 409, "The guide has just changed. Try again."
    elif isinstance(error, GuideError | BackboneError):
        log.error("%s", error)
        status = 500
        if not request.state.owner:  # these messages contain file paths
            detail = "The guide has a problem. Ask the person who shared it."
    return JSONResponse({"detail": detail}, status)


async def handle_validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
    """Report the first validation error as one line, with status 422."""
    first_error = error.errors()[0]
    location = ascii(".".join(map(str, first_error["loc"])))
    return JSONResponse({"detail": f"{location}: {first_error['msg']}."}, 422)


def list_private_addresses() -> list[str]:
    """Return this host's private IPv4 addresses, with 192.168/16 and 10/8 first."""
    entries = (entry for adapter in ifaddr.get_adapters() for entry in adapter.ips)
    addresses = {IPv4Address(entry.ip) for entry in entries if entry.is_IPv4}
    private = [
        str(ip) for ip in addresses if not (ip.is_global or ip.is_loopback or ip.is_link_local)
    ]
    return sorted(private, key=lambda ip: (not ip.startswith(("192.168.", "10.")), ip))


@asynccontextmanager
async def _close_on_shutdown(app: FastAPI) -> AsyncIterator[None]:
    """After SIGTERM, uvicorn ends the process before its caller's cleanup can run."""
    yield
    await anyio.to_thread.run_sync(app.state.app_state.close)


def _bind_loopback(port: int | None) -> socket.socket:
    if port is None:
        with suppress(FieldmarkError):
            return _bind_socket(LOOPBACK, DEFAULT_PORT)
    return _bind_socket(LOOPBACK, port or 0)


def _bind_socket(address: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((address, port))
    except OSError as error:
        raise FieldmarkError(
            f"Cannot listen on {address}:{port}: {os.strerror(error.errno or 0)}. "
            "Choose another port."
        ) from error
    # asyncio sets this only on its own sockets. Without it, each response is delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _print_links(
    port: int, addresses: list[str], tokens: Tokens, *, show_owner_token: bool
) -> None:
    """A configured token outlives the server, so it stays out of stdout, which is often a log."""
    owner_link = f"http://{LOOPBACK}:{port}/"
    owner_link += f"?token={tokens.owner}" if show_owner_token else " (with the token that you set)"
    if tokens.visitor is None:
        print(f"fieldmark is at {owner_link}")
    else:
        hosts = addresses or [LOOPBACK]
        links = [f"http://{host}:{port}/?token={tokens.visitor}" for host in hosts]
        for link in links:
            print(f"For visitors: {link}")
        if addresses:
            segno.make(links[0], micro=False).terminal()
        else:
            print("This computer has no private network address, so others cannot reach it.")
        print(f"For you alone: {owner_link}")
    print("Press Ctrl+C to stop.", flush=True)

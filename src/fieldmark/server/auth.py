"""Bearer tokens, and the middleware that checks each request's origin, token and body size."""

import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from starlette.datastructures import MutableHeaders
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fieldmark.errors import FieldmarkError
from fieldmark.server.uploads import MAX_BATCH_PHOTOS, MAX_PHOTO_BYTES

TOKEN_VARIABLE = "FIELDMARK_TOKEN"
MIN_TOKEN_LENGTH = 16  # failed attempts are not rate-limited, so a shorter token can be guessed
MAX_TOKEN_LENGTH = 512  # far below a cookie's 4096 bytes
TOKEN_SYNTAX = re.compile(r"[A-Za-z0-9._~+/-]+=*")  # b64token in RFC 6750

DEFAULT_MAX_BODY_BYTES = 64 << 10
MAX_BODY_BYTES_BY_PATH = {
    **dict.fromkeys(["/api/identify", "/api/interviews", "/api/additions"], MAX_PHOTO_BYTES),
    "/api/checklists": 1 << 20,
    "/api/checklists/text": 32 << 20,
    "/api/revise": 2 << 20,
    "/api/results.csv": MAX_BATCH_PHOTOS * (8 << 10),
}

LOOPBACK = "127.0.0.1"
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
UNAUTHORIZED_PAGE = Path(__file__).parent / "static" / "unauthorized.html"
UNAUTHORIZED_HEADERS = {
    "WWW-Authenticate": 'Bearer realm="fieldmark"',
    "Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",  # the URL may hold a rejected token
    "Cache-Control": "no-store",
}
MISSING_TOKEN_MESSAGE = (
    "This server requires a token. Open the link that `fieldmark serve` printed, "
    "or send its token as `Authorization: Bearer TOKEN`."
)
REJECTED_TOKEN_MESSAGE = (
    "The token is not valid; fieldmark may have restarted. "
    "Open the link that it printed last in a new tab, then try again."
)


@dataclass(frozen=True, repr=False)
class Tokens:
    """The owner's token, and the visitors' token if the server is shared."""

    owner: str
    visitor: str | None = None


def create_tokens(owner_token: str | None, share: bool) -> Tokens:
    """Return `owner_token` or a random one of 128 bits, and with `share` a random visitor token."""
    visitor_token = secrets.token_urlsafe(16) if share else None
    return Tokens(owner_token or secrets.token_urlsafe(16), visitor_token)


def read_token(token: str | None) -> str | None:
    """Return `token`, or else the value of FIELDMARK_TOKEN, or None if neither is set.

    Raises:
        FieldmarkError: The value is not usable as a token. The message never quotes it.
    """
    source = "token"
    if token is None:
        source, token = TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE)
    if token is None:
        return None
    if not isinstance(token, str):
        requirement = f"be a string, got {type(token).__name__}"
    elif not MIN_TOKEN_LENGTH <= len(token) <= MAX_TOKEN_LENGTH:
        requirement = f"have {MIN_TOKEN_LENGTH} to {MAX_TOKEN_LENGTH} characters, got {len(token)}"
    elif not TOKEN_SYNTAX.fullmatch(token):
        requirement = "contain only ASCII letters, digits, the characters -._~+/ and a trailing ="
    else:
        return token
    raise FieldmarkError(f"{source} must {requirement}. Leave it unset for a random token.")


def compare_tokens(actual: str, expected: str | None) -> bool:
    """Return whether the tokens are equal, in constant time. Nothing equals None."""
    return expected is not None and secrets.compare_digest(actual.encode(), expected.encode())


class AuthMiddleware:
    """Requires a token on every request, and sets `request.state.owner`."""

    def __init__(self, app: ASGIApp, addresses: Sequence[str], tokens: Tokens) -> None:
        self._app, self._tokens = app, tokens
        self._hosts = {"localhost", LOOPBACK, *addresses}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope)
        max_body_bytes = MAX_BODY_BYTES_BY_PATH.get(scope["path"], DEFAULT_MAX_BODY_BYTES)
        is_index = request.method == "GET" and scope["path"] == "/"
        handler = (
            self._check_origin(request, is_index)
            or self._authenticate_request(request, is_index)
            or RequestBodyLimitMiddleware(self._app, max_body_bytes)
        )
        await handler(scope, receive, send_with_headers)

    def _check_origin(self, request: Request, is_index: bool) -> Response | None:
        """Return a 403 for a foreign Host or a cross-site request other than a link to "/"."""
        headers = request.headers
        host = headers.get("host", "").lower()
        if re.sub(r":\d+$", "", host) not in self._hosts:
            detail = "That host is not this server. Use the address that it printed."
            return JSONResponse({"detail": detail}, 403)
        if headers.get("origin", f"http://{host}") != f"http://{host}" or (
            headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_index
        ):
            return JSONResponse({"detail": "Pages of other sites may not use this server."}, 403)
        return None

    def _authenticate_request(self, request: Request, is_index: bool) -> Response | None:
        """Return a 401, the redirect that sets the cookie, or None to run the route."""
        query_token = request.query_params.get("token") if is_index else None
        scheme, _, value = request.headers.get("authorization", "").partition(" ")
        bearer_token = value.strip() if scheme.lower() == "bearer" else None
        # Browsers share cookies between ports. Behind a tunnel, only Host has the browser's port.
        cookie_name = f"fieldmark-{request.headers['host'].partition(':')[2] or 80}"
        credentials = [query_token, bearer_token, request.cookies.get(cookie_name)]
        is_loopback = request.scope["server"][0] == LOOPBACK
        for token in filter(None, credentials):
            request.state.owner = is_loopback and compare_tokens(token, self._tokens.owner)
            if not (request.state.owner or compare_tokens(token, self._tokens.visitor)):
                continue
            if query_token is None:
                return None
            # The redirect removes the token from the address bar, and so from every Referer.
            redirect = RedirectResponse("/", 303, {"Cache-Control": "no-store"})
            # Strict would withhold the cookie after a link is followed from another site.
            redirect.set_cookie(cookie_name, token, httponly=True, samesite="lax")
            return redirect
        if "text/html" in request.headers.get("accept", ""):
            return HTMLResponse(UNAUTHORIZED_PAGE.read_bytes(), 401, UNAUTHORIZED_HEADERS)
        detail = REJECTED_TOKEN_MESSAGE if any(credentials) else MISSING_TOKEN_MESSAGE
        return JSONResponse({"detail": detail}, 401, UNAUTHORIZED_HEADERS)

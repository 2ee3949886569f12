"""Access control: the checks of Host, Origin and token that come before every route."""

import ipaddress
import re
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pathembed import errors
from pathembed.serving.addresses import is_loopback
from pathembed.web.errors import failure
from pathembed.web.transfers import LIMITS

_TOKEN = re.compile(r"[A-Za-z0-9_-]{16,}")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; object-src 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_LOCKED = "Open the link that pathembed ui printed, or scan its QR code: it carries the token."
_LOCKED_PAGE = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Locked · pathembed</title>
<link rel="icon" href="static/icon.svg">
<link rel="stylesheet" href="static/base.css">
<main><div class="state"><h1>This page is locked</h1><p>{_LOCKED}</p></div></main>
"""
_OF_THE_LOCKED_PAGE = ("/static/base.css", "/static/icon.svg")


class Guard:
    """Middleware that refuses requests from other sites, and those without the token.

    Even a local server needs it. Other users of the machine can call one, and any site can make a
    browser do so, or point its own name at one.
    """

    def __init__(self, app: ASGIApp, token: str, allowed_hosts: Sequence[str]) -> None:
        self._app, self._token = app, token
        self._names = {name.lower() for name in allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                # Patients' data must not stay in a phone's cache.
                headers["Cache-Control"] = "no-store" if _is_api(scope) else "no-cache"
            await send(message)

        request = Request(scope)
        answer = self._check_site(request) or self._check_token(request) or _check_size(request)
        await (answer or self._app)(scope, receive, send_with_headers)

    def _check_site(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if not self._is_ours(host):
            return failure(
                400,
                f"This server does not answer to {host!r}. `pathembed ui --allow-host` adds a "
                "name.",
            )
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return failure(403, "Requests from other sites are refused.")
        return None

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if not is_loopback(name) and name not in self._names:
                # Another site can point a DNS name at this server, but not an IP address.
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True

    def _check_token(self, request: Request) -> Response | None:
        if request.scope["path"] in _OF_THE_LOCKED_PAGE:
            return None
        _, port = request.scope.get("server") or ("", None)
        # Cookies ignore ports, and one machine may serve several collections.
        cookie = f"pathembed-{port}"
        if request.scope["path"] == "/" and self._is_token(request.query_params.get("token")):
            # Redirect at once, so that the token stays out of the address bar.
            welcome = RedirectResponse("./", 303)
            secure = request.scope["scheme"] == "https"
            welcome.set_cookie(cookie, self._token, httponly=True, samesite="lax", secure=secure)
            return welcome
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if self._is_token(bearer if scheme.lower() == "bearer" else request.cookies.get(cookie)):
            return None
        locked = (
            failure(401, _LOCKED) if _is_api(request.scope) else HTMLResponse(_LOCKED_PAGE, 401)
        )
        locked.headers["WWW-Authenticate"] = "Bearer"
        return locked

    def _is_token(self, offered: str | None) -> bool:
        return secrets.compare_digest((offered or "").encode(), self._token.encode())


def token_or_new(token: str | None) -> str:
    if token is not None and not _TOKEN.fullmatch(token):
        raise errors.UsageError(errors.Message("{token} needs 16 or more letters, digits, - or _."))
    return token or secrets.token_urlsafe(18)


def _is_api(scope: Scope) -> bool:
    return bool(scope["path"].startswith("/api/"))


def _check_size(request: Request) -> Response | None:
    """Refuse a large upload before it is sent. A body of no stated length is cut off later."""
    length = request.headers.get("content-length", "")
    if length.isdecimal() and int(length) > LIMITS.request_bytes:
        return failure(413, f"The upload is too large. {LIMITS}")
    return None

"""Who may use the console: one who has its secret, at its own address, from its own pages."""

import os
import secrets
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

LOOPBACK = "127.0.0.1"
COOKIE = "secure-fl"
_CONNECTIONS, _ESTABLISHED = Path("/proc/net/tcp"), "01"
POLICY = "Content-Security-Policy"
# The charts and the reports' style sheet need inline styles. No page has an inline script.
_DOCUMENT = "default-src 'none'; base-uri 'none'; frame-ancestors 'none'; style-src 'unsafe-inline'"
STORED_PAGE = f"{_DOCUMENT}; img-src data:; form-action 'none'"
"""The policy for a page from the disk, which gets no script and no form whatever it holds."""

_HEADERS = {
    POLICY: f"{_DOCUMENT}; img-src 'self' data:; script-src 'self'; connect-src 'self'; "
    "form-action 'self'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    # Under `no-referrer`, browsers would send the console's own forms with `Origin: null`.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _token() -> str:
    return secrets.token_urlsafe(32)


def _equal(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def _is_own_users(request: web.Request) -> bool:
    """Whether this user's program has made the connection. Only Linux says whose it is."""
    if sys.platform != "linux":
        return True
    if not (request.transport and _CONNECTIONS.exists()):
        return False
    ends = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in map(request.transport.get_extra_info, ("peername", "sockname"))
    ]
    rows = (line.split() for line in _CONNECTIONS.read_text("ascii").splitlines())
    return any(row[1:4] == [*ends, _ESTABLISHED] and int(row[7]) == os.geteuid() for row in rows)


@dataclass
class Guard:
    port: int
    root: str = field(default_factory=lambda: f"/{secrets.token_urlsafe(12)}/")
    """Where the pages are. Browsers send a cookie to every port of a host, so the cookie is tied
    to this path, which another user's server on this machine does not know."""
    _secret: str = field(default_factory=_token, repr=False)
    _session: str = field(default_factory=_token, repr=False)
    _tickets: set[str] = field(default_factory=set, repr=False)

    @property
    def origin(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def link(self) -> str:
        """Opens the console for as long as it runs."""
        return f"{self.origin}/?secret={self._secret}"

    def single_use_link(self) -> str:
        """For a browser's command line, which the machine's other users can read.

        They could be quicker than a browser that is starting, so it admits only this user.
        """
        self._tickets.add(ticket := _token())
        return f"{self.origin}/?secret={ticket}"

    def middleware(self, refusal: str) -> Middleware:
        """Answer every request that fails a check with the same page, `refusal`."""

        @web.middleware
        async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
            if self._is_from_here(request.method, request.headers):
                if request.method == "GET" and self._admits(request):
                    return self._welcome()
                if _equal(request.cookies.get(COOKIE, ""), self._session):
                    return await handler(request)
            return web.Response(status=403, text=refusal, content_type="text/html")

        return check

    def _is_from_here(self, method: str, headers: Mapping[str, str]) -> bool:
        """Browsers name the origin of every form, but not of a link or a typed address."""
        unstated = self.origin if method in ("GET", "HEAD") else None
        return (
            headers.get("Host") == f"{LOOPBACK}:{self.port}"
            and headers.get("Origin", unstated) == self.origin
            and headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
        )

    def _admits(self, request: web.Request) -> bool:
        given = request.query.get("secret", "")
        used = {ticket for ticket in tuple(self._tickets) if _equal(given, ticket)}
        if used and not _is_own_users(request):
            return False
        self._tickets -= used
        return bool(used) or _equal(given, self._secret)

    def _welcome(self) -> web.Response:
        """Move the secret from the address bar, which a shared screen shows, into a cookie."""
        response = web.Response(status=303, headers={"Location": self.root})
        response.set_cookie(COOKIE, self._session, path=self.root, httponly=True, samesite="Strict")
        return response


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = "secure-fl"
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)

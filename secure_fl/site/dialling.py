"""How a site's requests reach the coordinator: through which proxy, and trusting whom."""

import http.client
import ssl
import threading
import time
from collections.abc import Callable
from http.cookiejar import DefaultCookiePolicy
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter
from urllib3.connection import HTTPSConnection

from secure_fl.crypto.identity import Identity
from secure_fl.gate.client import Client
from secure_fl.liveness import Clock
from secure_fl.network.addresses import Destination
from secure_fl.site.trust import tls_context
from secure_fl.site.turned_away import Restraint, TunnelFailed


def dial(
    destination: Destination, site: str, identity: Identity, clock: Clock = time.monotonic
) -> Client:
    """Return a client, which has not connected yet."""
    return Client(destination, site, identity, sessions(destination, clock))


def sessions(
    destination: Destination, clock: Clock = time.monotonic
) -> Callable[[], requests.Session]:
    """Return a function that opens a session. The environment is read once, here."""
    # Plain HTTP must not leave this machine.
    proxies = requests.utils.get_environ_proxies(destination.url) if destination.is_tls else {}
    proxy = requests.utils.select_proxy(destination.url, proxies)
    context = tls_context(destination.ca) if destination.is_tls else None
    has_password = "@" in (proxy or "")
    restraint = Restraint(has_password, clock)
    connection = _logging_in_by_turns() if has_password else _Connection

    def open_session() -> requests.Session:
        session = _SessionWithoutRedirects()
        session.headers.update({"User-Agent": "secure-fl", "Accept-Encoding": "identity"})
        # Cookies would pile up in memory without limit.
        session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=()))
        # With `trust_env`, requests would also send ~/.netrc.
        session.trust_env, session.proxies = False, dict(proxies)
        for scheme in ("http://", "https://"):
            session.mount(scheme, _Adapter(context, restraint, connection))
        return session

    return open_session


class _SessionWithoutRedirects(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """Even with `allow_redirects=False`, requests would read a redirect's whole body."""


class _Adapter(HTTPAdapter):
    def __init__(
        self, context: ssl.SSLContext | None, restraint: Restraint, connection: type["_Connection"]
    ) -> None:
        self._context, self._restraint, self._connection = context, restraint, connection
        super().__init__()

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, **options, ssl_context=self._context)

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        if proxy.lower().startswith("https:"):
            options["proxy_ssl_context"] = self._context
        return super().proxy_manager_for(proxy, **options, ssl_context=self._context)

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """The inherited method would add the public authorities to those of `--ca`."""

    def get_connection_with_tls_context(self, *arguments: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **options)
        if pool.ConnectionCls is HTTPSConnection:
            pool.ConnectionCls = self._connection
        return pool

    def send(self, *arguments: Any, **options: Any) -> requests.Response:
        self._restraint.check()
        try:
            response = super().send(*arguments, **options)
        except _TunnelRefused as refused:
            # Some proxies refuse a login with 401.
            self._restraint.note(407 if refused.status == 401 else refused.status, refused.headers)
            raise TunnelFailed(refused.status) from None
        try:
            self._restraint.note(response.status_code, response.headers)
        except OSError:
            response.close()
            raise
        return response


class _TunnelRefused(Exception):
    """This is no `OSError`, so that urllib3 closes the connection and passes it on unwrapped."""

    def __init__(self, status: int, headers: urllib3.HTTPHeaderDict) -> None:
        self.status, self.headers = status, headers


class _TunnelResponse(http.client.HTTPResponse):
    """The standard library drops the headers of a refused CONNECT, which say what to do next."""

    def _read_status(self) -> Any:
        version, status, reason = super()._read_status()  # type: ignore[misc]
        if status != 200:
            headers = http.client.parse_headers(self.fp).items()
            raise _TunnelRefused(status, urllib3.HTTPHeaderDict(headers))
        return version, status, reason


class _Connection(HTTPSConnection):
    def connect(self) -> None:
        self.response_class = _TunnelResponse
        try:
            super().connect()
        finally:
            self.response_class = http.client.HTTPResponse


def _logging_in_by_turns() -> type[_Connection]:
    """Connections that open side by side would otherwise each try a refused password."""
    turn = threading.Lock()
    refusals: list[_TunnelRefused] = []

    class Connection(_Connection):
        def _tunnel(self) -> None:
            with turn:
                if refusals:
                    raise _TunnelRefused(refusals[0].status, refusals[0].headers)
                try:
                    super()._tunnel()
                except _TunnelRefused as refused:
                    if refused.status in (401, 407):
                        refusals.append(refused)
                    raise

    return Connection

"""Why a site cannot reach the coordinator, and what to do about it.

Nothing here quotes a response, whose text anyone on the path could choose, or a proxy's password.
"""

import socket
import ssl
from collections.abc import Iterator
from typing import Literal

from requests.exceptions import InvalidSchema, InvalidURL, ProxyError
from urllib3.exceptions import LocationParseError
from urllib3.util import parse_url

from secure_fl.errors import RunError
from secure_fl.gate.client import Client, Failure
from secure_fl.network import limits
from secure_fl.network.addresses import Destination
from secure_fl.network.bodies import Blocked, Reason
from secure_fl.site.turned_away import AskedToWait, LoginRefused, TunnelFailed

Hop = Literal["name lookup", "proxy", "connection", "certificate", "key", "transfer"]

# OpenSSL's X509_V_ERR codes.
_OUT_OF_DATE = (9, 10)
_OTHER_NAME = (62, 64)
_LOGINS = {"ntlm": "NTLM", "negotiate": "Negotiate", "kerberos": "Kerberos", "digest": "Digest"}


class LinkError(RunError):
    """A request did not reach the coordinator, or its response did not come back intact."""

    def __init__(self, hop: Hop, text: str) -> None:
        super().__init__(text)
        self.hop: Hop = hop


class WrongLogin(LinkError):
    """The proxy has refused this site's password, which must not be tried again."""


class LoginNeeded(LinkError):
    """The proxy wants a login, and this site has given none."""


def proxy_address(proxy: str) -> str:
    """The proxy's host and port, without the user name and password that its URL may hold."""
    try:
        return parse_url(proxy.rpartition("@")[2]).netloc or "in HTTPS_PROXY"
    except LocationParseError:
        return "in HTTPS_PROXY"


def altered() -> LinkError:
    return LinkError(
        "transfer",
        "a transfer arrived altered. Ask IT to exempt the coordinator's address from caching, "
        "compression and content rewriting.",
    )


def of_failure(failure: Failure, client: Client) -> LinkError:
    match failure.cause:
        case int(status):
            return of_status(status, client.destination, client.proxy)
        case Exception() as error:
            return of_error(error, client.destination, client.proxy)
        case "altered":
            return altered()
    return LinkError(
        "transfer",
        f"a response was larger than {limits.RESPONSE_BYTES >> 20} MiB or took more than "
        f"{limits.REQUEST_SECONDS:.0f} s. Check the link, and the coordinator's URL.",
    )


def of_blocked(blocked: Blocked, failure: Failure, client: Client) -> LinkError:
    """Explain a transfer that keeps failing while small requests pass."""
    what = "send its answer" if blocked == "upload" else "fetch its call"
    cause = f"A proxy answers with HTTP {failure.cause}."
    if not isinstance(failure.cause, int) or failure.cause == 413:
        cause = f"It fails because {of_failure(failure, client)}"
    return LinkError(
        "transfer",
        f"small requests pass, but this site cannot {what}, and counts as absent if that lasts. "
        f"{cause} Ask IT to allow bodies of 1 MiB in both directions.",
    )


def of_refusal(reason: Reason) -> LinkError | None:
    """Explain a refusal. Returns None for one that a second try usually overcomes."""
    match reason:
        case "key":
            return LinkError(
                "key",
                "the coordinator does not accept this site's signature. Its study must list the "
                "site under this name, with the key that `secure-fl keygen NAME` prints here. A "
                "reverse proxy must pass on paths that start with /v1/ as they are.",
            )
        case "unsigned":
            text = "a proxy removes the `Secure-FL-Signature` header. Ask IT to let it through."
            return LinkError("proxy", text)
        case "quota":
            text = "this site's upload is above its quota. Have the coordinator raise --quota."
            return LinkError("transfer", text)
        case "copy":
            return LinkError(
                "transfer",
                "another `join` is serving this site from a copy of this home, and was there "
                "first. Keep only one of them. If the other has just been stopped, this one "
                f"takes over within {limits.HOLD_SECONDS:.0f} s.",
            )
        case "disk":
            return LinkError("transfer", "the coordinator's disk is full. Tell its operator.")
        case "malformed" | "too_large" | "no_such_path":
            return altered()
    return None


def of_lasting_refusal(reason: Reason) -> LinkError:
    """Explain a refusal that a second try should have overcome, and that keeps coming."""
    return LinkError(
        "transfer",
        f"the coordinator keeps refusing requests as `{reason}`. Ask IT whether a proxy caches or "
        "repeats them, or spreads them over several servers.",
    )


def of_status(status: int, destination: Destination, proxy: str | None) -> LinkError:
    """Explain a response that does not come from a secure-fl coordinator."""
    if status == 413:
        return LinkError(
            "transfer",
            "a proxy refuses requests of 1 MiB (HTTP 413). Raise its limit; in nginx that is "
            "`client_max_body_size`.",
        )
    if status in (502, 503, 504):
        return LinkError(
            "connection",
            f"a proxy cannot reach the coordinator (HTTP {status}). Ask its operator whether "
            "`secure-fl coordinate` is running.",
        )
    if proxy and status in (401, 403):
        return _refused_by_proxy(status, destination, proxy)
    return LinkError(
        "connection",
        f"{destination.url} answers with HTTP {status}, but not as a secure-fl coordinator. Check "
        "the URL, and that proxies pass on the `Secure-FL-*` headers.",
    )


def of_error(error: Exception, destination: Destination, proxy: str | None) -> LinkError:
    causes = list(_causes(error))
    if any(isinstance(cause, socket.gaierror) for cause in causes):
        return _unknown_name(destination, proxy)
    if isinstance(error, AskedToWait):
        return LinkError(
            "proxy" if error.status == 429 else "connection",
            f"a proxy is busy, or limits requests (HTTP {error.status}), so this site waits for "
            f"{error.seconds:.0f} s. If that lasts, tell the proxy's operator.",
        )
    if isinstance(error, LoginRefused):
        return _login(error, destination, proxy) if proxy else of_status(407, destination, proxy)
    if proxy and isinstance(error, TunnelFailed):
        status = error.status
        return (_refused_by_proxy if status < 500 else of_status)(status, destination, proxy)
    if proxy and isinstance(error, ProxyError | InvalidSchema | InvalidURL | LocationParseError):
        return LinkError(
            "proxy",
            f"the proxy {proxy_address(proxy)} cannot be reached. Correct HTTPS_PROXY, which "
            f"looks like http://proxy.example.org:3128, or add {destination.host} to NO_PROXY.",
        )
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return _untrusted(cause, destination)
        if isinstance(cause, ssl.SSLError) and "WRONG_VERSION_NUMBER" in str(cause):
            return LinkError(
                "certificate",
                f"{destination.url} does not speak TLS. Check the port, or have the coordinator "
                "started with --tls-cert and --tls-key.",
            )
    return LinkError("connection", _broken(causes, destination, proxy))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # urllib3 passes some causes as an argument only.
        wrapped = (each for each in error.args if isinstance(each, BaseException))
        error = error.__cause__ or error.__context__ or next(wrapped, None)


def _unknown_name(destination: Destination, proxy: str | None) -> LinkError:
    if proxy:
        text = f"the name of the proxy {proxy_address(proxy)} is not known. Correct HTTPS_PROXY."
        return LinkError("name lookup", text)
    return LinkError(
        "name lookup",
        f"the name {destination.host} is not known here. Check its spelling. If this network "
        "reaches the outside only through a proxy, set HTTPS_PROXY.",
    )


def _refused_by_proxy(status: int, destination: Destination, proxy: str) -> LinkError:
    place = f"the proxy {proxy_address(proxy)}"
    remedy = f"Ask IT to allow {destination.url}; many proxies allow only port 443."
    return LinkError("proxy", f"{place} refuses the coordinator (HTTP {status}). {remedy}")


def _login(refused: LoginRefused, destination: Destination, proxy: str) -> LinkError:
    place = f"the proxy {proxy_address(proxy)}"
    exempt = f"ask IT to let this machine reach {destination.host} without a login"
    if refused.schemes and "basic" not in refused.schemes:
        named = " or ".join(_LOGINS[each] for each in _LOGINS if each in refused.schemes)
        text = (
            f"{place} takes only a login by {named or 'an unknown method'}, which is not "
            f"supported, so a password in HTTPS_PROXY cannot help. Either {exempt}, or run a "
            "relay that logs in for you, such as Px, and set HTTPS_PROXY=http://127.0.0.1:PORT."
        )
    elif refused.had_password:
        text = (
            f"{place} refuses the login in HTTPS_PROXY. It is not tried again, since that could "
            "lock the account. Correct the name and password, writing `@` as %40, `#` as %23, "
            "`/` as %2F and `%` as %25, and start again."
        )
    else:
        text = (
            f"{place} wants a login. Set HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT, or {exempt}."
        )
    return (WrongLogin if refused.had_password else LoginNeeded)("proxy", text)


def _untrusted(error: ssl.SSLCertVerificationError, destination: Destination) -> LinkError:
    code = getattr(error, "verify_code", None)
    if code in _OUT_OF_DATE:
        text = "has expired or is not yet valid. Check this machine's clock, or have it renewed"
    elif code in _OTHER_NAME:
        text = "was issued for another name. Use that name in --coordinator"
    else:
        text = (
            f"is not trusted ({getattr(error, 'verify_message', 'it does not verify')}). With "
            "--ca, give the certificate of the authority that issued it. If a proxy inspects "
            "TLS, that is your hospital's own authority"
        )
    return LinkError("certificate", f"the certificate of {destination.host} {text}.")


def _broken(causes: list[BaseException], destination: Destination, proxy: str | None) -> str:
    if any(isinstance(cause, ConnectionRefusedError) for cause in causes):
        return (
            f"nothing listens at {destination.url}. Check the port, and ask the coordinator's "
            "operator whether `secure-fl coordinate` is running."
        )
    if any(isinstance(cause, ConnectionError | ssl.SSLError) for cause in causes):
        return (
            f"the connection to {destination.url} was cut. If that lasts, check the URL's scheme "
            "and port, and ask IT whether a firewall ends it."
        )
    way = "" if proxy else ", or set HTTPS_PROXY if this network uses a proxy"
    return f"{destination.url} does not answer. Ask IT to allow outbound connections to it{way}."

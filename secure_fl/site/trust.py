"""The authorities that a site trusts to vouch for the coordinator."""

import os
import ssl
from pathlib import Path

import requests

from secure_fl.network.addresses import require_authorities

_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def tls_context(ca: Path | None) -> ssl.SSLContext:
    """Trust only `ca` or, without it, the system's store and the public authorities."""
    # Unlike `create_default_context`, this sets the same flags in every release of Python. From
    # 3.13 that one is strict, and refuses the many private roots that state no key usage.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.hostname_checks_common_name = False
    # A chain may end at any trusted certificate, and not only at a root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not (only := ca or _from_environment()):
        context.load_default_certs()
        context.load_verify_locations(cafile=requests.utils.DEFAULT_CA_BUNDLE_PATH)
    elif only.is_dir():
        context.load_verify_locations(capath=only)
    else:
        context.load_verify_locations(cafile=only)
    return context


def _from_environment() -> Path | None:
    for name in _VARIABLES:
        if value := os.environ.get(name):
            require_authorities(Path(value), name)
            return Path(value)
    return None

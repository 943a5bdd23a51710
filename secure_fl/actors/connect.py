"""Connect this process to Ray as a driver, and restore its environment afterwards.

Ray is imported inside the functions, since it reads its environment variables on import.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping

from secure_fl.actors.private import PrivateRay, environment_with
from secure_fl.errors import InputError, RunError

SUBMIT = "ray job submit --working-dir . -- secure-fl run CONFIG --out DIR"


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextlib.contextmanager
def connect_privately(cluster: PrivateRay) -> Iterator[None]:
    """Connect to a Ray that `private_ray` started, ignoring the user's own `RAY_` variables."""
    with contextlib.ExitStack() as stack:
        stack.callback(_set_environment, dict(os.environ))
        _set_environment(environment_with(cluster.environment))
        from ray._private import ray_constants

        # A notebook may have imported Ray before the switch was set.
        stack.callback(
            setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
        )
        ray_constants.ENABLE_RAY_CLUSTER = False
        stack.enter_context(_connection(cluster.address))
        yield


@contextlib.contextmanager
def connect_to_cluster() -> Iterator[None]:
    """Connect to the cluster that this machine is a node of. Never starts a cluster."""
    address = os.environ.get("RAY_ADDRESS") or "auto"
    with contextlib.ExitStack() as stack:
        if not is_connected():
            if "://" in address:
                raise InputError(
                    f"RAY_ADDRESS is {address}, but `run` has to run on a node of the cluster. "
                    f"Submit it: {SUBMIT}"
                )
            try:
                stack.enter_context(_connection(address))
            except ConnectionError as error:
                raise RunError(
                    f"cannot join a Ray cluster from this machine. Submit the study to one "
                    f"({SUBMIT}), or try it here with `secure-fl simulate`. Ray says: {error}"
                ) from None
        yield


@contextlib.contextmanager
def _connection(address: str) -> Iterator[None]:
    import ray

    _read_token_afresh()
    try:
        with _keeping_sigterm_handler():
            # What a site prints stays on its node.
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        yield
    finally:
        with _keeping_sigterm_handler():
            ray.shutdown()


def _read_token_afresh() -> None:
    """Make Ray forget its cached token, because each private Ray has a different one."""
    from ray._private.authentication_test_utils import reset_auth_token_state

    reset_auth_token_state()


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Put our SIGTERM handler back after Ray has replaced it with its own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _set_environment(variables: Mapping[str, str]) -> None:
    for key in os.environ.keys() - variables.keys():
        del os.environ[key]
    os.environ.update(variables)

"""The Ray actors. They know nothing of the protocol."""

import os
import socket
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from secure_fl.actors.pulse import Pulse
from secure_fl.federation.hosting import Hosting

# Ray writes arrays straight into its object store, where it would first copy `bytes` into a pickle.
StoredParcel = list[NDArray[np.uint8]]


class Worker:
    """Hosts the aggregator, one real site's gate, or several simulated ones."""

    def __init__(self, make_host: Callable[[], Hosting], pulse: Pulse) -> None:
        pulse.publish()
        self._host = make_host()

    def call(self, party: str, request: bytes, *stored: StoredParcel) -> tuple[bytes, StoredParcel]:
        try:
            parcels = [tuple(message.tobytes() for message in parcel) for parcel in stored]
            reply, parcel = self._host.call(party, request, parcels)
            return reply, [np.frombuffer(message, np.uint8) for message in parcel]
        except BaseException:
            # Ray would send the exception's text to the driver, and it may name a patient.
            os._exit(1)

    def close(self) -> None:
        try:
            self._host.close()
        except BaseException:
            os._exit(1)


class SiteWorker(Worker):
    """Shows as `ray::SiteWorker` in `ps`."""


class AggregatorWorker(Worker):
    """Shows as `ray::AggregatorWorker` in `ps`."""


class JobWorker:
    """A site's job under `join`. Its gate, with the keys, is the process that started it."""

    def serve(self, address: str) -> None:
        from secure_fl.jobs.process import serve

        link = socket.socket(socket.AF_UNIX)
        link.connect(address)
        serve(link, downloads=False)

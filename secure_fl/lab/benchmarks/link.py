"""A site's transfers over a long link, beside a plain stream over the same link.

The server and the site's courier are the real ones, over TLS. The messages are random bytes.
"""

import contextlib
import os
import socket
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import requests

from secure_fl.coordinator.port import open_port
from secure_fl.coordinator.server import Server
from secure_fl.coordinator.signatures import SignatureCheck
from secure_fl.coordinator.spool import Spool
from secure_fl.coordinator.switchboard import Switchboard
from secure_fl.crypto.certificates import self_signed
from secure_fl.crypto.identity import Identity
from secure_fl.federation import steps
from secure_fl.federation.messages import SiteReply
from secure_fl.gate.client import Client
from secure_fl.gate.courier import Courier
from secure_fl.gate.intake import Intake
from secure_fl.lab.benchmarks.scale import MB, Figures, synthetic_study
from secure_fl.lab.benchmarks.slow_link import slow_link
from secure_fl.network import bodies
from secure_fl.network.addresses import Destination
from secure_fl.network.bodies import Offer
from secure_fl.network.limits import Timing
from secure_fl.protocol.wire import MAX_MESSAGE_BYTES
from secure_fl.site.dialling import sessions
from secure_fl.site.link import Link

_SITE, _OFFER = "north", Offer(release="0", study="ab" * 32, run="20260101-000000-0123abcd")
_SIGNED_BYTES = 1000
"""About the size of a site's position, or of its decisions."""
_USUAL_UPDATE_BYTES = 200_000


class _Ends:
    """Both ends of the link. Each call is posted as soon as the last has its answer."""

    def __init__(self, stack: contextlib.ExitStack, round_trip: float, rate: float) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        certificate, key = folder / "tls.crt", folder / "tls.key"
        for path, content in zip((certificate, key), self_signed("127.0.0.1"), strict=True):
            path.write_bytes(content)
        port, identity = open_port("127.0.0.1:0", certificate, key), Identity.generate()
        self._spool, clock = Spool(folder / "spool", 2**40), time.monotonic
        self._board = Switchboard(_OFFER, [_SITE], self._spool, clock)
        signatures = SignatureCheck(lambda site, path: identity.public, clock)
        stack.enter_context(port.socket)
        stack.enter_context(Server(port, signatures, self._board, lambda *_: None, clock).running())
        near = stack.enter_context(slow_link(port.socket.getsockname()[1], round_trip, rate))
        destination = Destination(f"https://127.0.0.1:{near}", certificate)
        session = stack.enter_context(sessions(destination)())
        session.proxies, session.hooks["response"] = {}, [self._count]
        client = Client(destination, _SITE, identity, lambda: session)
        self._link = Link(client, lambda offer: None, lambda text: None, Timing())
        self._paths: list[str] = []
        self._answer: steps.Parcel = ()
        self._site = stack.enter_context(ThreadPoolExecutor(1)).submit(self._serve)
        stack.callback(self._board.finish)
        self.call(steps.OpenSite(run=_OFFER.run, config={}), 0, 0)

    def call(self, step: steps.OpenSite | steps.SiteStep, down: int, up: int) -> float:
        """Return the seconds from posting the call until its whole answer is here."""
        parcel, self._answer = self._spool.store(_random(down)), _random(up)
        began = time.monotonic()
        call = self._board.post(_SITE, step.model_dump_json(), [parcel], "")
        while not call.answer:
            if self._site.done():
                self._site.result()
            self._board.news.wait(1)
            self._board.news.clear()
        return time.monotonic() - began

    def a_sum(self, size: int) -> tuple[int, list[float]]:
        """The requests in a row, with parts that travel together as one, and each call's time."""
        before = len(self._paths)
        seconds = [
            self.call(steps.StatePosition(), 0, _SIGNED_BYTES),
            self.call(steps.Contribute(), 3 * _SIGNED_BYTES, size),
            self.call(steps.TakeSums(cohorts=(0,)), size, _SIGNED_BYTES),
        ]
        runs = groupby(self._paths[before:], lambda path: path.startswith(bodies.PARTS))
        return sum(1 if are_parts else len(list(run)) for are_parts, run in runs), seconds

    def _count(self, response: requests.Response, **_: object) -> None:
        self._paths.append(response.request.path_url)

    def _serve(self) -> None:
        link, intake = self._link, Intake(synthetic_study(3, 1), time.monotonic)
        courier = Courier(link, intake, self._act, link.tell, link.timing)
        while not (polled := link.persist(link.poll)).finished:
            if polled.call:
                courier.perform(polled.call, polled.enclosed)
                link.ahead = courier.deliver(polled.call, 0, then_poll=True)

    def _act(
        self, step: object, raw: bytes, parcels: Sequence[steps.Parcel]
    ) -> tuple[bytes, steps.Parcel]:
        return SiteReply(shared_parameters=2**28).model_dump_json().encode(), self._answer


def _random(size: int) -> steps.Parcel:
    starts = range(0, size, MAX_MESSAGE_BYTES)
    return tuple(os.urandom(min(MAX_MESSAGE_BYTES, size - start)) for start in starts)


def _stream_seconds(size: int, round_trip: float, rate: float) -> float:
    """On a connection that is open already, until the last byte has arrived."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        slow_link(listener.getsockname()[1], round_trip, rate) as port,
        socket.create_connection(("127.0.0.1", port)) as sender,
        listener.accept()[0] as receiver,
    ):
        began = time.monotonic()
        # The link takes in whatever it is given, so this does not wait for the receiver.
        sender.sendall(bytes(size))
        sender.shutdown(socket.SHUT_WR)
        while receiver.recv(2**20):
            pass
        return time.monotonic() - began


def bench_link(megabytes: float, milliseconds: float, megabits: float) -> Figures:
    """A transfer's time includes its call, its answer, and the opening of more connections."""
    size, round_trip, rate = round(megabytes * MB), milliseconds / 1000, megabits * MB / 8
    stream = _stream_seconds(size, round_trip, rate)
    with contextlib.ExitStack() as stack:
        ends = _Ends(stack, round_trip, rate)
        usual_requests, usual_seconds = ends.a_sum(_USUAL_UPDATE_BYTES)
        large_requests, (_, up, down) = ends.a_sum(size)
    return {
        "stream_mb_a_second": size / MB / stream,
        "upload_over_stream": stream / up,
        "download_over_stream": stream / down,
        "requests_in_a_row": large_requests,
        "usual_sum_requests": usual_requests,
        "usual_sum_seconds": sum(usual_seconds),
    }

"""A relay on loopback that behaves like a long link: it delays bytes, and limits their rate.

All connections share the rate of each direction. It loses no packet, and TCP's slow start is not
modelled.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue

_CHUNK_BYTES = 2**16


class _Direction:
    def __init__(self, delay: float, bytes_a_second: float) -> None:
        self._delay, self._rate = delay, bytes_a_second
        self._free, self._lock = 0.0, threading.Lock()

    def carry(self, source: socket.socket, target: socket.socket) -> None:
        under_way: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
        _start(lambda: _hand_over(under_way, target))
        with contextlib.suppress(OSError):
            while chunk := source.recv(_CHUNK_BYTES):
                under_way.put((self._arrival(len(chunk)), chunk))
        under_way.put((0.0, b""))

    def _arrival(self, size: int) -> float:
        with self._lock:
            self._free = max(self._free, time.monotonic()) + size / self._rate
            return self._free + self._delay


def _hand_over(under_way: SimpleQueue[tuple[float, bytes]], target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        for arrival, chunk in iter(under_way.get, (0.0, b"")):
            time.sleep(max(0.0, arrival - time.monotonic()))
            target.sendall(chunk)
        target.shutdown(socket.SHUT_WR)


def _start(work: Callable[[], object]) -> None:
    threading.Thread(target=work, daemon=True).start()


@contextlib.contextmanager
def slow_link(port: int, round_trip: float, bytes_a_second: float) -> Iterator[int]:
    """Yield a port on loopback that leads to `port`."""
    up, down = (_Direction(round_trip / 2, bytes_a_second) for _ in range(2))

    def connect(near: socket.socket) -> None:
        time.sleep(round_trip)  # TCP's handshake.
        far = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _start(lambda: down.carry(far, near))
        up.carry(near, far)

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                near = stack.enter_context(listener.accept()[0])
                threading.Thread(target=connect, args=(near,), daemon=True).start()

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        _start(accept)
        yield listener.getsockname()[1]
        with contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)

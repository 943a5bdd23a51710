"""Ctrl-C and SIGTERM during a round of DP training, whose budget is spent before it begins."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def storing_first(tell: Callable[[str], None]) -> Iterator[None]:
    """Hold back the first signal until the block has ended. A second one acts at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    found = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    previous = {number: each for number, each in found.items() if each != signal.SIG_IGN}
    held: list[int] = []

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def hold(number: int, frame: object) -> None:
        held.append(number)
        restore()
        # Raised if the signal came in the middle of another print, or the terminal has gone.
        with contextlib.suppress(RuntimeError, OSError):
            tell(
                "Stopping once this round is stored, as its privacy budget is spent. A second "
                "signal stops at once, and loses that budget."
            )

    for number in previous:
        signal.signal(number, hold)
    try:
        yield
    finally:
        restore()
    if held:
        signal.raise_signal(held[0])

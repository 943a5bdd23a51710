"""Work ahead in threads, without losing the order or holding more than a few results."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")


def prefetched(jobs: Iterable[Callable[[], _T]], workers: int) -> Iterator[_T]:
    """Yield the jobs' results in order, while each worker does one of the jobs that follow."""
    if not workers:
        yield from (job() for job in jobs)
        return
    pool, waits = ThreadPoolExecutor(workers, "secure-fl-prefetch"), True
    waiting: deque[Future[_T]] = deque()
    try:
        for job in jobs:
            waiting.append(pool.submit(job))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except (KeyboardInterrupt, SystemExit):
        waits = False
        raise
    finally:
        pool.shutdown(waits, cancel_futures=True)

"""What differs for a `join` that `serve` has started, with nobody there to look after it."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

from secure_fl.config.alone import without_dp
from secure_fl.config.study import StudyConfig
from secure_fl.federation import work
from secure_fl.federation.amendment import without_paths
from secure_fl.gate.job import JobProcess, child

_Jobs = AbstractContextManager[Callable[[], work.Job]]


def stop_when_input_ends() -> None:
    """Stop, as on Ctrl-C, once `serve` closes standard input or dies."""
    # A signal to the whole service must not count as a second one, which would lose a DP round.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    main = threading.get_ident()

    def watch() -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 1):
                pass
        signal.pthread_kill(main, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def fetching_weights(jobs: _Jobs, config: StudyConfig) -> Iterator[Callable[[], work.Job]]:
    """As `jobs`, but pretrained weights that this machine lacks are fetched first."""
    fetcher = partial(JobProcess, child, config.deadlines.stall)
    with jobs as start:
        yield lambda: _FetchingJob(start(), fetcher)


class _FetchingJob:
    """The job that trains downloads nothing. The one that downloads is never told of any data."""

    def __init__(self, job: work.Job, start_fetcher: Callable[[], work.Job]) -> None:
        self._job, self._start_fetcher, self.close = job, start_fetcher, job.close

    def call(self, request: work.Work, answer: work.Ask) -> work.Work:
        if not isinstance(request, work.Describe):
            return self._job.call(request, answer)
        config = StudyConfig.model_validate(request.config)
        if config.dp_at(request.site) and not config.needs_survey:
            # The in-house model may start from other weights. The study can do without it.
            alone = without_dp(config, config.site(request.site))
            if alone.model.backbone != config.model.backbone:
                self._describe(request.model_copy(update={"config": without_paths(alone)}), answer)
        return self._describe(request, answer)

    def _describe(self, request: work.Describe, answer: work.Ask) -> work.Work:
        if not isinstance(result := self._job.call(request, answer), work.Failed):
            return result
        with contextlib.closing(self._start_fetcher()) as fetcher:
            result = fetcher.call(request, answer)
        return result if isinstance(result, work.Failed) else self._job.call(request, answer)

"""A job's own process: it serves one gate over a socket, and ends when that gate has gone."""

import gc
import os
import select
import signal
import socket
import threading
from pathlib import Path
from typing import NoReturn

from secure_fl.federation import work
from secure_fl.jobs.output import diverted_descriptors
from secure_fl.liveness import progress_count

_LOOK_MILLISECONDS = 1000


def serve(link: socket.socket, downloads: bool) -> NoReturn:
    lock = threading.Lock()

    def ask(message: work.Work) -> work.Work:
        with lock:
            work.send(link, message)
        return work.receive(link)

    try:
        # A signal to the whole service is for the gate, which may first let a round be stored.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=_watch, args=(link, lock), daemon=True).start()
        request = work.receive(link)
        if isinstance(request, work.Describe):
            with diverted_descriptors(Path(request.home)):
                # Libraries live as long as the process, so searching them for garbage is wasted.
                gc.disable()
                # Imported here, so that what libraries print as they load goes to the log.
                from secure_fl.jobs.site_job import SiteJob

                gc.freeze()
                job = SiteJob(downloads)
                # This loads the model's libraries, and builds a network that must not be kept.
                answer = job.call(request, ask)
                gc.collect()
                gc.freeze()
                gc.enable()
                while True:
                    answer = job.call(ask(answer), ask)
    finally:
        # Ray would send an exception's text to the driver, and it may name a patient.
        os._exit(1)


def _watch(link: socket.socket, lock: threading.Lock) -> None:
    """Report each second of progress. End the process, even in mid-work, once the gate has gone."""
    hangup, reported = select.poll(), progress_count()
    hangup.register(link, select.POLLHUP)
    try:
        while not hangup.poll(_LOOK_MILLISECONDS):
            if (count := progress_count()) != reported:
                reported = count
                with lock:
                    work.send(link, work.Progress())
    finally:
        os._exit(1)

"""Invited hospitals, their standing services and their coordinator, as threads over real HTTP."""

import contextlib
import threading
import time
from collections import Counter

import secure_fl
from secure_fl.api.arguments import as_study
from secure_fl.api.hospitals import _joining
from secure_fl.api.sites import study_at
from secure_fl.coordinator.coordinate import aggregator_host, serve_study
from secure_fl.coordinator.port import open_port
from secure_fl.errors import InputError
from secure_fl.federation.progress import Notice
from secure_fl.network.limits import Timing
from secure_fl.operations.serving import Pace, run_service
from secure_fl.site.join import serve_site
from secure_fl.storage.home import site_home
from tests import private_ray
from tests.network.kit import Killed, ThreadJob, in_thread
from tests.studies import tiny_study

DP = {"epsilon": 4, "steps": 1, "sample_rate": 1}
QUICK = Pace(look=0.2, ask=1.0, retry=0.1, longest=600)


def until(condition):
    """It looks seldom, since the threads that it waits for share this interpreter."""
    return private_ray.until(condition, pause=0.2)


def study_of(*names, **settings):
    at = {index: {"name": name} for index, name in enumerate(names)}
    return tiny_study(len(names), at=at, **{"dp": DP, "merge": "average", **settings})


class Mortal:
    """A clock that ends the party which reads it, once it is told to."""

    ended = False

    def __call__(self):
        if self.ended and threading.current_thread().name != "secure-fl server":
            raise Killed
        return time.monotonic()

    def sleep(self, seconds):
        time.sleep(min(seconds, 0.05))
        self()


class Coordinator:
    """`coordinate`, on a port that stays the same when it is started again."""

    def __init__(self, stack, out, tls=(None, None)):
        self.out, self.port, self.said, self.future = out, open_port("127.0.0.1:0", *tls), [], None
        self.url = self.port.url
        stack.enter_context(self.port.socket)
        stack.callback(self.stop)

    def invite(self, config, **options):
        return secure_fl.invite(config, out=self.out, coordinator=self.url, **options)

    def start(self, config):
        self.stop()
        self._clock = Mortal()
        self.future = in_thread(self._serve, config, self._clock)
        return self

    def stop(self):
        if self.future:
            self._clock.ended = True
            until(self.future.done)

    def _serve(self, config, clock):
        host = contextlib.closing(aggregator_host(self.out))
        options = {"resume": True, "listener": self._hear, "clock": clock}
        summary = serve_study(as_study(config, None), self.out, self.port, host, **options)
        self.port.socket.close()
        return summary

    def _hear(self, event):
        if isinstance(event, Notice):
            self.said.append(event.text)


class ThreadJoin:
    """What `serve` starts for a study, in a thread."""

    def __init__(self, site, study, job):
        self.problem, self._clock = "", Mortal()
        self._future = in_thread(self._join, site, study, job)

    def _join(self, site, name, job):
        study, coordinator = study_at(site, name, ["engine=in_process"])
        enrolment, destination = _joining(study, site, coordinator, None, None)
        timing = Timing(self._clock, self._clock.sleep, heartbeat_seconds=3600)
        serve_site(enrolment, destination, contextlib.nullcontext(job), lambda _: None, timing)

    def exit_code(self):
        if not self._future.done():
            return None
        error = self._future.exception()
        self.problem = repr(error) if error else ""
        return 0 if error is None else 2 if isinstance(error, InputError) else 1

    def stop(self):
        self._clock.ended = True

    kill = stop


class Service:
    """`serve` at one site. `started` counts the starts of each study's `join`."""

    def __init__(self, stack, site, job=ThreadJob):
        self.site, self.said, self.started, self._job = site, [], Counter(), job
        self.start()
        stack.callback(self.stop)

    def start(self):
        self._stop = threading.Event()
        arguments = site_home(self.site), self._join, self.said.append, self._stop, QUICK
        self._future = in_thread(run_service, *arguments)

    def stop(self):
        self._stop.set()
        self._future.result(300)

    def has_said(self, text):
        if self._future.done():
            self._future.result()
        return any(text in line for line in self.said)

    def _join(self, study, tell):
        self.started[study] += 1
        return ThreadJoin(self.site, study, self._job)


def proposal(site):
    """What the site's one coordinator proposes now."""
    (found,) = (each for each in secure_fl.studies(site=site) if each.offered)
    return found


def enrolled(stack, out, config):
    """A coordinator of this study, with which every site has enrolled."""
    coordinator = Coordinator(stack, out)
    lines = coordinator.invite(config)
    coordinator.start(config)
    for line in lines.values():
        secure_fl.enrol(line)
    return coordinator

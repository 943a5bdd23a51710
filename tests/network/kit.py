"""A coordinator and its sites as threads of this process, over real HTTP and on a fake clock."""

import contextlib
import json
import threading
import time
from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace

from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.coordinate import aggregator_host, serve_study
from secure_fl.coordinator.port import open_port
from secure_fl.coordinator.server import Server
from secure_fl.coordinator.signatures import SignatureCheck
from secure_fl.coordinator.spool import Spool
from secure_fl.coordinator.switchboard import Switchboard
from secure_fl.crypto.identity import Identity
from secure_fl.federation.host import Host
from secure_fl.federation.progress import Notice
from secure_fl.network.addresses import Destination
from secure_fl.network.bodies import Offer
from secure_fl.network.limits import Timing
from secure_fl.operations.local import set_up
from secure_fl.site.dialling import dial
from secure_fl.site.enrolment import Enrolment
from secure_fl.site.join import serve_site
from secure_fl.storage.journal import read_journal
from secure_fl.training.learner import Learner
from tests import private_ray
from tests.federation.harness import LocalJob
from tests.network.proxy import Relay, plain

OFFER = Offer(release="0.0.0", study="ab" * 32, run="20260101-000000-0123abcd")
# A job diverts the process's standard streams, and torch has one generator.
_ONE_AT_A_TIME = threading.Lock()


def _export_nothing(learner, folder):
    (folder / "model").mkdir(exist_ok=True)
    return SimpleNamespace(summary=dict)


class ThreadJob(LocalJob):
    """A job in its gate's thread, which exports with `finish`."""

    def __init__(self, learners=Learner, finish=_export_nothing):
        super().__init__(learners)
        self.export = finish

    def call(self, request, answer):
        with _ONE_AT_A_TIME:
            return super().call(request, answer)


class Killed(BaseException):
    """Ends a party as a signal would: nothing in the product catches it."""


def until(condition):
    return private_ray.until(condition, pause=0.02)


def in_thread(function, *arguments):
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


class FakeTime:
    """Stands still until it is advanced, so that a busy machine makes nothing late."""

    def __init__(self):
        self.now, self.over = 1000.0, False

    def __call__(self):
        if self.over and threading.current_thread().name != "secure-fl server":
            raise Killed
        return self.now

    def sleep(self, seconds):
        self()
        time.sleep(min(seconds, 0.01))

    def timing(self, heartbeat_seconds=3600):
        return Timing(self, self.sleep, heartbeat_seconds)


class BareServer:
    """The server with no study behind it. Tests post calls to `board` themselves."""

    def __init__(self, stack, folder, identities=None, tls=(None, None), offer=OFFER, quota=2**23):
        self.identities = identities or {name: Identity.generate() for name in ("north", "south")}
        self.time, self.refused, self.folder = FakeTime(), [], folder / "spool"
        self.port, self.spool = open_port("127.0.0.1:0", *tls), Spool(self.folder, quota)
        self.address, self._stack = self.port.socket.getsockname(), stack
        self.board = Switchboard(offer, tuple(self.identities), self.spool, self.time)
        keys = {name: each.public for name, each in self.identities.items()}
        signatures = SignatureCheck(lambda site, path: keys.get(site), self.time)
        note = lambda reason, site: self.refused.append(reason)  # noqa: E731
        stack.enter_context(self.port.socket)
        stack.enter_context(Server(self.port, signatures, self.board, note, self.time).running())

    def client(self, site="north", url=None, ca=None):
        client = dial(Destination(url or self.port.url, ca), site, self.identities[site])
        client.run, client.study = self.board.offer.run, self.board.offer.study
        return self._stack.enter_context(contextlib.closing(client))

    def relay(self):
        return self._stack.enter_context(Relay(plain(lambda: self.address[1])))


class Deployment:
    """`on_step(party, request, moment)` is called "before" and "after" each step, and may raise.

    A party that is `Killed` is started again with the same arguments, as a supervisor would.
    """

    def __init__(self, stack, config: StudyConfig, folder, finish=_export_nothing):
        self.config, self.folder = set_up(config, folder, "127.0.0.1"), folder
        self.out, self.time, self._finish = folder / "coordinator", FakeTime(), finish
        self.on_step = lambda party, request, moment: None
        self.trained, self.starts, self.events, self.futures = Counter(), Counter(), {}, {}
        self._port, self._coordinator, self._doomed = None, None, False
        self.relay = stack.enter_context(Relay(plain(self._port_number)))
        stack.callback(self._end)

    def home(self, site):
        return self.folder / "homes" / site

    def run_folder(self, site):
        (folder,) = (self.home(site) / "runs").iterdir()
        return folder

    def notices(self, party):
        return " ".join(e.text for e in self.events.get(party, ()) if isinstance(e, Notice))

    def epochs(self):
        return sum(entry.event == "epoch" for entry in read_journal(self.out / "aggregator"))

    def start(self, *sites):
        """Start the coordinator unless it runs, and these sites, by default all."""
        if "coordinator" not in self.futures:
            self.futures["coordinator"] = in_thread(self._supervised, "coordinator", self._serve)
        for site in sites or self.config.site_names:
            self.futures[site] = in_thread(self._supervised, site, self.join, site)
        return self

    def result(self):
        """The summary, once every party has ended well."""
        futures = self.futures.values()

        def ended():
            if self.futures["coordinator"].done():
                # A site whose last response was lost keeps trying for a long while.
                self.time.now += 3600
            return all(f.done() for f in futures) or any(
                f.done() and f.exception() for f in futures
            )

        until(ended)
        for future in sorted(futures, key=lambda future: not future.done()):
            future.result()
        return self.futures["coordinator"].result()

    def kill_coordinator(self):
        """Wait for its restart, or the next kill could strike it while it is still dying."""
        starts, self._doomed = self.starts["coordinator"], True
        until(lambda: self.starts["coordinator"] > starts)

    def join(self, site, new_run=None, config=None, home=None):
        trained = self.trained

        class Counting(Learner):
            def train(self, round_, *arguments, **options):
                trained[site, round_] += 1
                return super().train(round_, *arguments, **options)

        enrolment = Enrolment(site, config or self.config, home or self.home(site), new_run)
        jobs = contextlib.nullcontext(lambda: ThreadJob(Counting, self._finish))
        listener = self.events.setdefault(home or site, []).append
        timing = Timing(self._clock, self.time.sleep, heartbeat_seconds=3600)
        destination = Destination(self.relay.url)
        host = lambda sites: self._watched(Host(sites))  # noqa: E731
        return serve_site(enrolment, destination, jobs, listener, timing, host)

    def _serve(self):
        port = open_port("127.0.0.1:0", None, None)
        self._port, self._coordinator = port.socket.getsockname()[1], threading.current_thread()
        listener = self.events.setdefault("coordinator", []).append
        host = contextlib.closing(self._watched(aggregator_host(self.out)))
        with port.socket:
            try:
                return serve_study(
                    self.config,
                    self.out,
                    port,
                    host,
                    resume=True,
                    listener=listener,
                    clock=self._clock,
                )
            finally:
                self._port = None

    def _port_number(self):
        if (port := self._port) is None:
            raise ConnectionError
        return port

    def _clock(self):
        """Real time passes too, so that a pause ends. The round loop dies as it reads the clock."""
        if threading.current_thread() is self._coordinator and (self._doomed or self.time.over):
            self._doomed = False
            raise Killed
        return self.time.now + time.monotonic()

    def _supervised(self, party, function, *arguments):
        while not self.time.over:
            self.starts[party] += 1
            with contextlib.suppress(Killed):
                return function(*arguments)
        return None

    def _watched(self, host):
        call = host.call

        def watched(party, request, parcels):
            self.on_step(party, json.loads(request), "before")
            result = call(party, request, parcels)
            self.on_step(party, json.loads(request), "after")
            return result

        host.call = watched
        return host

    def _end(self):
        self.time.over = True
        until(lambda: all(future.done() for future in self.futures.values()))

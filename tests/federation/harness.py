"""An in-process engine that records all traffic and can be made to fail, and small helpers."""

import functools
import hashlib
import json
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from PIL import Image

from secure_fl.coordinator.aggregator import aggregator_in
from secure_fl.coordinator.run import conduct, run
from secure_fl.federation.host import Host
from secure_fl.federation.messages import Reply, encode_reply
from secure_fl.federation.progress import Notice, RoundFinished
from secure_fl.federation.transport import Answer
from secure_fl.jobs.finish import finish
from secure_fl.protocol.wire import describe
from secure_fl.simulation.faulty_joint import FaultyJointLearner
from secure_fl.simulation.faulty_learner import FaultyLearner
from secure_fl.simulation.hosts import simulated_host
from secure_fl.simulation.in_process import InProcess
from secure_fl.simulation.job import SimulatedJob
from secure_fl.simulation.simulate import simulate
from secure_fl.site.opening import Sites
from secure_fl.storage.home import site_home
from secure_fl.storage.journal import read_journal
from secure_fl.storage.new_identity import create_identity
from secure_fl.storage.policy import Policy
from secure_fl.storage.policy_file import write_policy
from secure_fl.storage.run_state import read_run_state
from secure_fl.training.joint import JointLearner


class QuickLearner(FaultyLearner):
    """Exports an empty folder, and reports a hash of its whole state in place of a score."""

    def finish(self, folder):
        arrays = sorted(self.state().arrays.items())
        digest = hashlib.sha256(b"".join(array.tobytes() for _, array in arrays)).hexdigest()
        (folder / "model").mkdir(exist_ok=True)
        return SimpleNamespace(summary=lambda: {"accuracy": int(digest[:12], 16)})


class LocalJob(SimulatedJob):
    """A job in the gate's own process, whose learner is of the class `learners`."""

    def __init__(self, learners=None, own_process=False):
        super().__init__(own_process)
        self._learners = learners or FaultyLearner

    def learner(self, config, *arguments, **settings):
        kind = self._learners
        if config.joint_steps and not issubclass(kind, JointLearner):
            bases = (kind,) * (not issubclass(FaultyJointLearner, kind)) + (FaultyJointLearner,)
            kind = type(kind.__name__, bases, {})
        return kind(config, *arguments, **settings)

    def export(self, learner, folder):
        return learner.finish(folder) if hasattr(learner, "finish") else finish(learner, folder)


def host(out, simulated=True, learners=QuickLearner, own_process=False):
    """A host whose sites use `learners`, or with None their usual ones."""
    job = lambda config: LocalJob(learners, own_process)  # noqa: E731
    return simulated_host(out, job) if simulated else Host(Sites(job), aggregator_in(out))


class DriverKilled(BaseException):
    pass


@dataclass
class Exchange:
    party: str
    request: dict
    parcels: list
    round: int = 0
    """The round that the driver is at. No request to a site names one."""
    slot: int = 0
    """Of the turn under way; 1 in a vote."""
    reply: bytes | None = None
    parcel: tuple = ()

    def at(self, step, round_=None, party=None, slot=0):
        return (
            self.request["step"] == step
            and round_ in (None, self.round)
            and slot in (None, self.slot)
            and party in (None, self.party)
        )


class Rig:
    """Runs a study in `out`. `meddle(exchange)` may change the exchange, or return a fate:

    dies_before, dies_after   the party, before or after it acts
    away                      the party is not connected
    freezes                   the party acts, but its answer comes after any deadline
    works_on                  the party is still at work when the driver stops waiting
    kills_driver              everything ends, just after the party acts
    """

    def __init__(self, out, meddle=lambda exchange: None, learners=QuickLearner):
        self.out, self.meddle, self.learners = out, meddle, learners
        self.exchanges, self.events, self.now, self.closed = [], [], 0.0, 0

    def simulate(self, config, resume=False):
        return simulate(config, self.out, clock=lambda: self.now, **self._options(True, resume))

    def run(self, config, resume=False):
        return run(config, self.out, **self._options(False, resume))

    def coordinate(self, config):
        """Real sites under a driver that sets no deadline, and pauses in place of failing."""
        options = self._options(False, resume=True)
        clock = lambda: self.now  # noqa: E731
        return conduct(
            config, self.out, simulated=False, clock=clock, waits_for_sites=True, **options
        )

    def engine(self, simulated=True):
        return _Meddled(self, host(self.out, simulated, self.learners))

    def _options(self, simulated, resume):
        engine = functools.partial(self.engine, simulated)
        return {"engine": engine, "resume": resume, "listener": self.events.append}

    @property
    def notices(self):
        return " ".join(event.text for event in self.events if isinstance(event, Notice))

    @property
    def skipped(self):
        return {e.round: e.skipped for e in self.events if isinstance(e, RoundFinished)}

    def site(self, name):
        return self.out / "sites" / name

    def masked_messages(self):
        """Everything that a site ever masked, even if it was then lost."""
        made = [
            m for each in self.exchanges if each.at("contribute", slot=None) for m in each.parcel
        ]
        return [describe(message) for message in made]


class _Meddled(InProcess):
    def __init__(self, rig, host):
        super().__init__(host)
        self._rig, self._turn = rig, (0, 0)

    def wait(self, calls, seconds):
        if not calls:
            self._rig.now += seconds
            assert self._rig.now < 10**5, "the pause never ends"
            return None
        (call,), rig = calls, self._rig
        request = json.loads(call.request)
        if request["step"] == "start_turn":
            self._turn = request["turn"]
        elif request["step"] in ("position", "hello", "open_site", "finish"):
            self._turn = read_run_state(rig.out).completed + 1, 0
        exchange = Exchange(call.party, request, list(call.parcels), *self._turn)
        rig.exchanges.append(exchange)
        fate = rig.meddle(exchange)
        if fate == "dies_before":
            return call
        if fate == "works_on":
            rig.now += seconds
            return None
        if fate == "away":
            self._host.drop(call.party)
            call.answer = Answer(encode_reply(Reply(code="away")), ())
            return call
        request = json.dumps(exchange.request).encode()
        exchange.reply, exchange.parcel = self._host.call(call.party, request, exchange.parcels)
        if fate == "kills_driver":
            raise DriverKilled
        if fate == "freezes":
            rig.now += seconds + 1
            return None
        if fate != "dies_after":
            call.answer = Answer(exchange.reply, exchange.parcel)
        return call

    def close(self):
        self._rig.closed += 1
        super().close()


def once(fate, step, round_=None, party=None, skip=0, slot=0):
    """A `meddle` that strikes one matching exchange, after letting `skip` of them pass."""
    matches = []

    def meddle(exchange):
        if exchange.at(step, round_, party, slot):
            matches.append(exchange)
            return fate if len(matches) == skip + 1 else None
        return None

    meddle.struck = lambda: len(matches) > skip
    return meddle


def damage_first_sum(exchange):
    message = bytearray(exchange.parcels[0][0])
    middle = len(message) // 2
    message[middle : middle + 32] = bytes(32)
    exchange.parcels[0] = (bytes(message),)


def states(summary):
    return {name: site.metrics["accuracy"] for name, site in summary.sites.items()}


def entries(folder, event):
    return [entry.fields for entry in read_journal(folder) if entry.event == event]


def make_homes(config, **terms):
    """Identities and policies for real sites, under $SECURE_FL_HOME. Returns the policies."""
    roster = {name: create_identity(site_home(name)) for name in config.site_names}
    policies = {}
    for site in config.sites:
        fields = {"require_dp": False, **terms}
        policies[site.name] = Policy(
            site=site.name, data=site.data, roster=roster, cohorts=config.cohort_members, **fields
        )
        write_policy(site_home(site.name), policies[site.name])
    return policies


def amend_policy(policy, **changes):
    write_policy(site_home(policy.site), policy.model_copy(update=changes))


def run_folder(name):
    return max((site_home(name) / "runs").iterdir(), key=lambda path: path.stat().st_mtime_ns)


def write_images(folder, patients):
    """A manifest of one square on noise for each patient, in files that bear their names."""
    folder.mkdir(parents=True)
    rng, rows = np.random.default_rng(len(patients)), ["image,label,patient"]
    for patient in patients:
        mask = np.zeros((16, 16), np.uint8)
        top, left = rng.integers(0, 8, 2)
        mask[top : top + 8, left : left + 8] = 1
        image = rng.integers(0, 100, mask.shape, dtype=np.uint8) + 120 * mask
        Image.fromarray(image).save(folder / f"{patient}.png")
        Image.fromarray(mask).save(folder / f"{patient}-mask.png")
        rows.append(f"{patient}.png,{patient}-mask.png,{patient}")
    (folder / "manifest.csv").write_text("\n".join(rows))
    return str(folder / "manifest.csv")

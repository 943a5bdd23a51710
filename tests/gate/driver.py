"""A driver that asks real sites for whatever it likes, and a record of what they really did."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from secure_fl.federation import steps
from secure_fl.federation.amendment import without_paths
from secure_fl.federation.host import Host
from secure_fl.federation.messages import SiteReply
from secure_fl.gate.admission import admit
from secure_fl.privacy.ledger import read_ledger
from secure_fl.protocol.position import read_position
from secure_fl.protocol.wire import parse, sign
from secure_fl.site.opening import Sites, read_home
from secure_fl.storage.home import load_identity, site_home
from tests.federation.harness import LocalJob, QuickLearner, make_homes
from tests.protocol.kit import forge_sum, with_a_members_keys

RUNS = ("20260101-000000-00000000", "20260101-000000-11111111")


@dataclass(frozen=True)
class Training:
    site: str
    round: int
    update: bytes
    """A hash."""


def hashed(update):
    return hashlib.sha256(update.weights.tobytes() + update.moments.tobytes()).digest()


class Driver:
    """Sites are named by their last letters: `driver.train("abc")`.

    A site in `doomed` runs out of memory at the end of its next training. A site in `jobs` gets its
    job from that function.
    """

    def __init__(self, config, **terms):
        self.config, self.policies = config, make_homes(config, share_metrics=True, **terms)
        self.trainings, self.doomed, self.runs, self.jobs = [], set(), {}, {}
        driver = self

        class Watched(QuickLearner):
            def train(self, round_):
                trained = super().train(round_)
                if self.site.name[-1] in driver.doomed:
                    driver.doomed.remove(self.site.name[-1])
                    raise MemoryError
                driver.trainings.append(
                    Training(self.site.name[-1], round_, hashed(trained.update))
                )
                return trained

            def finish(self, folder):
                result = super().finish(folder)
                (folder / "model" / "state").write_text(str(result.summary()))
                return result

        def job(config):
            return self.jobs[self._asked]() if self._asked in self.jobs else LocalJob(Watched)

        self.host = Host(Sites(job))

    def ask(self, site, step, *parcels):
        self._asked = site
        raw, parcel = self.host.call(f"site-{site}", step.model_dump_json().encode(), parcels)
        return SiteReply.model_validate_json(raw), parcel

    def gate(self, site):
        """None unless the site is open."""
        return self.host.party(f"site-{site}")

    def folder(self, site, run=RUNS[0]):
        return site_home(f"site-{site}") / "runs" / run

    def rounds_trained(self, site):
        return [each.round for each in self.trainings if each.site == site]

    def open(self, sites, run=RUNS[0], config=None):
        """Returns each site's code."""
        step = steps.OpenSite(run=run, config=without_paths(config or self.config))
        self.runs |= dict.fromkeys(sites, run)
        return [self.ask(site, step)[0].code for site in sites]

    def epoch(self, sites):
        """Returns the codes of the first step that some site refuses, or else of the last."""
        messages = ()
        for step in ("hello", "join", "confirm", "begin"):
            answers = [self.ask(site, steps.ShakeHands(step=step), messages) for site in sites]
            messages = tuple(message for _, parcel in answers for message in parcel)
            if {reply.code for reply, _ in answers} != {"ok"}:
                break
        return [reply.code for reply, _ in answers]

    def start(self, sites, run=RUNS[0]):
        assert {*self.open(sites, run), *self.epoch(sites)} == {"ok"}

    def positions(self, sites, **lies):
        """`lies` are the changes that the last of these sites makes to its position."""
        answers = (self.ask(site, steps.StatePosition()) for site in sites)
        signed = tuple(message for _, parcel in answers for message in parcel)
        return (*signed[:-1], restated(signed[-1], **lies)) if lies else signed

    def train(self, sites, positions=None):
        """Returns each site's readiness, or its code if it failed, and the uploads."""
        positions = self.positions(sites) if positions is None else positions
        answers = [self.ask(site, steps.Contribute(), positions) for site in sites]
        said = [reply.readiness if reply.code == "ok" else reply.code for reply, _ in answers]
        return said, [part for _, parcel in answers for part in parcel]

    def merge(self, sites, total=None, cohort=0):
        """Without a total, this closes the turn that the sites hold."""
        step = steps.TakeSums(cohorts=(cohort,) if total else ())
        return [self.ask(site, step, *([(total,)] if total else []))[0] for site in sites]

    def play(self, sites):
        """An honest turn of one cohort. Returns its round."""
        said, uploads = self.train(sites)
        assert set(said) == {"ready"}
        replies = self.merge(sites, forge_sum(uploads, len(sites)))
        assert {(reply.code, reply.failed_tag) for reply in replies} == {("ok", None)}
        return parse(uploads[0]).turn.round

    def forged(self, accomplice, level):
        """A validly tagged sum in which every slot is `level`, for the accomplice's last turn."""
        session, run = self.gate(accomplice)._session, self.gate(accomplice).run
        sum_ = run.sum_of(run.state.turn, session, session.cohort)
        slots = session._prepare(sum_, None)[0].slots
        return with_a_members_keys(session, sum_, np.full(slots, level))


def restated(position, **changes):
    """A position as its own site could have signed it instead."""
    message = parse(position)
    body = replace(read_position(message), **changes).body()
    return sign(replace(message, body=body), load_identity(site_home(message.sender)))


def admit_at(site, config):
    """Check a study against the policy in a real site's home."""
    admit(config, *read_home(site, site_home(site), config), earlier=set(), simulated=False)


def charged(site):
    ledger = read_ledger(site_home(f"site-{site}") / "ledger")
    charges = ledger.entries if ledger else ()
    return [entry.round for entry in charges if entry.release.kind == "gradients"]

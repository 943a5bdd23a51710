"""A driver that asks real sites for whatever it likes, and a record of what they really did."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from secure_fl.federation import steps
from secure_fl.federation.amendment import without_paths
from secure_fl.federation.messages import SiteReply
from secure_fl.protocol.position import Position
from secure_fl.protocol.wire import parse, sign
from secure_fl.storage.home import load_identity, site_home
from tests.federation.harness import QuickLearner, host, make_homes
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
    """Sites are named by their last letters: `driver.train("abc", 1)`.

    A site in `doomed` runs out of memory at the end of its next training.
    """

    def __init__(self, out, config, **terms):
        self.config, self.policies = config, make_homes(config, share_metrics=True, **terms)
        self.trainings, self.doomed, self.runs = [], set(), {}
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
                (folder / "model").mkdir(exist_ok=True)
                (folder / "model" / "state").write_text(result.summary()["state"])
                return result

        self.host = host(out, simulated=False, learners=Watched)

    def ask(self, site, step, *parcels):
        raw, parcel = self.host.call(f"site-{site}", step.model_dump_json().encode(), parcels)
        return SiteReply.model_validate_json(raw), parcel

    def is_open(self, site):
        return f"site-{site}" in self.host._parties

    def folder(self, site, run=RUNS[0]):
        return site_home(f"site-{site}") / "runs" / run

    def rounds_trained(self, site):
        return [each.round for each in self.trainings if each.site == site]

    def open(self, sites, run=RUNS[0], completed=0, config=None):
        """Returns each site's code."""
        settings = without_paths(config or self.config)
        step = steps.OpenSite(run=run, config=settings, completed=completed, held=0)
        self.runs |= dict.fromkeys(sites, run)
        return [self.ask(site, step)[0].code for site in sites]

    def epoch(self, sites):
        """Returns the codes of the first step that some site refuses, or else of the last."""
        messages = ()
        for step in (steps.SayHello(), steps.JoinEpoch(), steps.ConfirmKeys(), steps.BeginEpoch()):
            answers = [self.ask(site, step, messages) for site in sites]
            messages = tuple(message for _, parcel in answers for message in parcel)
            if {reply.code for reply, _ in answers} != {"ok"}:
                break
        return [reply.code for reply, _ in answers]

    def start(self, sites, run=RUNS[0]):
        assert {*self.open(sites, run), *self.epoch(sites)} == {"ok"}

    def positions(self, sites, round_):
        answers = (self.ask(site, steps.StatePosition(round=round_)) for site in sites)
        return tuple(message for _, parcel in answers for message in parcel)

    def train(self, sites, round_, positions=None):
        """Returns each site's readiness, or its code if it failed, and the uploads."""
        positions = self.positions(sites, round_) if positions is None else positions
        answers = [self.ask(site, steps.Train(round=round_), positions) for site in sites]
        said = [reply.readiness if reply.code == "ok" else reply.code for reply, _ in answers]
        return said, [part for _, parcel in answers for part in parcel]

    def merge(self, sites, round_, total=None, cohort=0):
        step = steps.MergeSums(round=round_, cohorts=(cohort,) if total else ())
        return [self.ask(site, step, *([(total,)] if total else []))[0] for site in sites]

    def play(self, sites, round_):
        """An honest round of one cohort."""
        said, uploads = self.train(sites, round_)
        assert set(said) == {"ready"}
        assert not any(
            r.failed_tag for r in self.merge(sites, round_, forge_sum(uploads, len(sites)))
        )

    def forged(self, accomplice, level):
        """A validly tagged sum in which every slot is `level`, for the accomplice's last round."""
        session = self.host._parties[f"site-{accomplice}"]._session
        subject = session._sent[session.cohort].subject
        return with_a_members_keys(session, np.full(subject.slots, level))


def restated(position, **changes):
    """A position as its own site could have signed it instead."""
    message = parse(position)
    body = replace(Position.of(message), **changes).body()
    return sign(replace(message, body=body), load_identity(site_home(message.sender)))

"""Whichever party is lost for good, and whenever, every remaining site ends with a model.

One run is made for each of 3 sites (`absence: wait`), 4 sites (`absence: continue`) and 6 sites
(two cohorts), with and without DP. To save time, only those of 3 sites, and of 4 under DP, have two
rounds, and the others have one. After every step of every party, all folders are copied, unless no
site's turn, phase or results and no progress in run.json differ from the last copy. So loading,
handshakes and adding share a copy. From each copy, with every remaining party started again:

- if a site has moved on, the coordinator's folder is lost. A new one takes up the run, and ends it;
- one site is lost, and the others go on until the coordinator ends or pauses. Then those without a
  model run `finish`. The site is drawn by a seeded generator, in such a way that each is lost;
- a site that has moved on runs `finish` at once. That reads no other party's folder, so it stands
  for the loss of any other site after that step.

A site that has stored no round must be told so, by `finish` or by its card. Each ledger must keep
its charges, and hold one for each round that the test saw the site train. The card's rounds are
compared with those too. Most cards are only worked out, and a seeded sample is exported in full.
HTTP, and parties that keep running, are left to tests/network/test_take_up.py.
"""

import contextlib
import functools
import json
import random
import shutil
from collections import Counter

import pytest

import secure_fl
from secure_fl.config.exported import read_exported
from secure_fl.coordinator.folder import take_up
from secure_fl.coordinator.which_run import choose_run
from secure_fl.errors import InputError, RunStopped
from secure_fl.federation.progress import Paused
from secure_fl.gate.record import RunRecord, read_run_record
from secure_fl.jobs.finish import finish
from secure_fl.jobs.history import own_study
from secure_fl.network.bodies import Offer
from secure_fl.privacy.ledger import read_ledger
from secure_fl.site.enrolment import Enrolment
from secure_fl.storage.home import site_home
from secure_fl.storage.run_state import read_run_state
from secure_fl.training.private_step import PrivateStep
from tests.federation.harness import DriverKilled, LocalJob, QuickLearner, Rig, make_homes
from tests.studies import tiny_study

REAL_CARDS = 0.005


class World:
    """The coordinator's folder and the homes, and the rounds that each site has really trained."""

    def __init__(self, folder, config, seed):
        self.folder, self.out, self.config = folder, folder / "out", config
        self.random, self.trained, self.outcomes = random.Random(seed), set(), Counter()
        world = self

        class Watched(QuickLearner):
            def train(self, round_):
                world.trained.add((self.site.name, round_))
                return super().train(round_)

            def gradient(self, step):
                world.trained.add(((self.site.name, "step"), step // config.dp.steps + 1))
                return super().gradient(step)

            def finish(self, folder):
                if world.random.random() < REAL_CARDS or not world.outcomes["real card"]:
                    world.outcomes["real card"] += 1
                    return finish(self, folder)
                rounds = own_study(self.config, self.site, folder, None).rounds
                result = super().finish(folder)
                (folder / "model" / "rounds.json").write_text(rounds.model_dump_json())
                return result

        self.learners = Watched

    def snapshots(self, into):
        """Make the run. Returns each copy, with what had been trained and the sites that moved."""
        copies, last = [], {}

        def copy(exchange=None):
            state = read_run_state(self.out)
            for site in self.config.site_names:
                Enrolment(site, self.config, site_home(site)).accept(self.offer(state.run))
            now = {site: self.progress(site) for site in self.config.site_names}
            now[None] = state.status, state.stored, len(state.endings)
            if moved := [party for party in now if now[party] != last.get(party)]:
                path = shutil.copytree(self.folder, into / str(len(copies)))
                copies.append((path, set(self.trained), list(filter(None, moved))))
            last.update(now)

        Rig(self.out, copy, self.learners).coordinate(self.config)
        copy()
        return copies

    def offer(self, run, asks=False):
        study = self.config.digest().hex()
        return Offer(release=secure_fl.__version__, study=study, run=run, asks=asks)

    def run_folder(self, site):
        return next(site_home(site).glob("runs/*"), None)

    def progress(self, site):
        folder = self.run_folder(site)
        record = read_run_record(folder) if folder else RunRecord(first_batch=1)
        return record.state.turn, record.state.phase, bool(record.results)

    def charges(self, site):
        ledger = read_ledger(site_home(site) / "ledger")
        return ledger.entries if ledger else ()

    @contextlib.contextmanager
    def branch(self, path, trained):
        shutil.rmtree(self.folder)
        shutil.copytree(path, self.folder)
        self.trained = set(trained)
        before = {site: self.charges(site) for site in self.config.site_names}
        yield
        for site in filter(lambda site: site_home(site).exists(), self.config.site_names):
            charges = self.charges(site)
            assert charges[: len(before[site])] == before[site]
            paid = [each.round for each in charges if each.release.kind == "gradients"]
            # Every joint step is paid for. So is one that the site's mates took without it,
            # since its home might be a copy from before that step.
            stepped = self.rounds_of((site, "step"))
            assert paid == sorted({*paid, *stepped}) and len(paid) <= len(stepped) + 1
            assert not self.config.dp or {*self.rounds_of(site)} <= {*paid}

    def rounds_of(self, site):
        return sorted(round_ for name, round_ in self.trained if name == site)

    def coordinate(self, lost=None):
        """Run until the coordinator ends, or says that it waits for the lost site."""

        def meddle(exchange):
            assert len(rig.exchanges) < 500, "the study makes no progress"
            if pauses := [event for event in rig.events if isinstance(event, Paused)]:
                assert pauses[0].missing == (lost,)
                raise DriverKilled
            return "away" if exchange.party == lost else None

        rig = Rig(self.out, meddle, self.learners)
        with contextlib.suppress(*(DriverKilled, RunStopped) if lost else ()):
            rig.coordinate(self.config)

    def lose_coordinator(self):
        run = read_run_state(self.out).run
        shutil.rmtree(self.out)

        def choose(new):
            offer, config = self.offer(new.run, asks=True), self.config
            sites = self.random.sample(config.site_names, 2)
            enrolments = (Enrolment(site, config, site_home(site)).resuming() for site in sites)
            return choose_run(new, {each.site: each.answer(offer, len) for each in enrolments})

        take_up(self.out, self.config, choose)
        self.coordinate()
        state = read_run_state(self.out)
        assert (state.run, state.status, state.completed) == (run, "finished", self.config.rounds)
        for site in self.config.site_names:
            assert self.rounds_of(site) == list(range(1, self.config.rounds + 1))
            self.check_card(site, "new coordinator")

    def lose_site(self, lost):
        shutil.rmtree(site_home(lost))
        self.coordinate(lost)
        for site in self.config.site_names:
            if site != lost and (self.run_folder(site) / "model").exists():
                self.check_card(site, "went on")
            elif site != lost:
                self.finish(site)

    def finish(self, site):
        folder = self.run_folder(site)
        if self.rounds_of(site):
            assert secure_fl.finish(folder) == {folder / "model": self.rounds_of(site)[-1]}
            self.check_card(site, "finish")
            return
        with pytest.raises(InputError, match="no round is stored" if folder else "no site's run"):
            secure_fl.finish(folder or site_home(site))
        self.outcomes["no round"] += 1

    def check_card(self, site, way):
        model, trained = self.run_folder(site) / "model", self.rounds_of(site)
        planned, last = self.config.rounds, max(trained, default=0)
        if (model / "rounds.json").exists():
            rounds = json.loads((model / "rounds.json").read_text())
        else:
            rounds = dict(read_exported(str(model)).history.studies[-1].rounds)
            words = f"last round {last} of {planned} planned; this site trained in"
            assert f"{words} {len(trained)} " in next(model.glob("*.md")).read_text()
        assert (rounds["last"], rounds["trained"]) == (last, len(trained))
        assert bool(rounds["ended_early_by"]) == (last < planned)
        self.outcomes[way if trained else "untrained"] += 1


@pytest.mark.parametrize("dp", [None, {"epsilon": 8, "steps": 1}], ids=["plain", "dp"])
@pytest.mark.parametrize("sites", [3, 4, 6])
def test_every_remaining_site_ends_with_a_model_and_a_true_card(tmp_path, monkeypatch, sites, dp):
    absence = "continue" if sites == 4 else "wait"
    settings = {"training": {"steps": 1}, "screening": "none", "absence": absence, "dp": dp}
    rounds = 2 if sites == 3 or (sites == 4 and dp) else 1
    config = tiny_study(sites, patients=5, rounds=rounds, **settings)
    world = World(tmp_path / "world", config, seed=sites)
    monkeypatch.setenv("SECURE_FL_HOME", str(world.folder / "homes"))
    monkeypatch.setattr("secure_fl.site.finish.child_job", lambda _: LocalJob(world.learners))
    # None changes a result, and together they would take most of the time. The last two only try
    # the same model on made-up images, at each of its hundreds of starts.
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr("secure_fl.privacy.validation._trial", lambda *_: [])
    monkeypatch.setattr(PrivateStep, "_try_out", lambda *_: None)
    make_homes(config, allow_absence=True, epsilon_cap=8 if dp else None)
    victims = []
    for path, trained, moved in world.snapshots(tmp_path / "copies"):
        victims = victims or world.random.sample(config.site_names, sites)
        branches = [functools.partial(world.lose_site, victims.pop())]
        branches += [world.lose_coordinator] if moved else []
        for lose in [*branches, *(functools.partial(world.finish, site) for site in moved)]:
            with world.branch(path, trained):
                lose()
    assert world.outcomes.keys() >= {"new coordinator", "went on", "finish", "no round"}

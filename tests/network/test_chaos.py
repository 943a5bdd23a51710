"""Studies over a link that breaks, between parties that are killed."""

import random
from collections import Counter
from itertools import product
from typing import get_args

from secure_fl.federation import aggregator_steps, steps
from secure_fl.federation.progress import Paused, Resumed
from secure_fl.federation.transport import AGGREGATOR
from secure_fl.network import bodies
from secure_fl.privacy.ledger import read_ledger
from tests.network.kit import Deployment, Killed, until
from tests.studies import tiny_study

DP = {"epsilon": 8, "each_image_is_a_patient": True, "steps": 2}
VOTING = {"merge": "fca_binary", "fca": {"warmup_rounds": 1}}


def breaking(seed):
    """Break a fifth of all requests. Returns the `meddle`, and what it has done."""
    streams, fates = {}, Counter()

    def meddle(seen):
        stream = streams.setdefault(seen.site, random.Random(f"{seed}{seen.site}"))
        if stream.random() > 0.2:
            return None
        if seen.path == bodies.ANSWER and stream.random() < 0.7:
            fate = stream.choice(["cut_upload", "cut_download"])
        else:
            fate = stream.choice(["down", "lose_response", "repeat", 502])
        fates[fate] += 1
        return fate

    return meddle, fates


def assert_each_round_trained_once(deployment):
    config = deployment.config
    rounds = range(1, config.rounds + 1)
    assert deployment.trained == {(site, r): 1 for site in config.site_names for r in rounds}


def test_broken_link_repeats_nothing_and_opens_no_epoch(stack, tmp_path):
    deployment = Deployment(stack, tiny_study(rounds=4, **VOTING), tmp_path)
    deployment.relay.meddle, fates = breaking(seed=1)
    taken = Counter()
    deployment.on_step = lambda party, request, moment: taken.update(
        [(party, request["step"], moment)]
    )
    assert deployment.start().result().rounds_completed == 4
    assert set(fates) == {"cut_upload", "cut_download", "down", "lose_response", "repeat", 502}
    assert set(deployment.relay.repeats) == {401}
    # Four rounds and the vote.
    once = dict.fromkeys(("open_site", "hello", "join", "confirm", "begin"), 1)
    expected = once | {"position": 5, "contribute": 5, "merge": 5, "finish": 1}
    for site in deployment.config.site_names:
        assert {s: n for (p, s, at), n in taken.items() if (p, at) == (site, "after")} == expected
    assert_each_round_trained_once(deployment)
    assert deployment.epochs() == 1
    assert not (deployment.out / "spool").exists()


def test_a_sum_takes_three_requests_on_a_sound_link(stack, tmp_path):
    def requests(rounds):
        deployment = Deployment(stack, tiny_study(rounds=rounds), tmp_path / str(rounds))
        deployment.start().result()
        paths = Counter(seen.path for seen in deployment.relay.seen if seen.site == "site-a")
        assert not any(path.startswith(bodies.PARTS) for path in paths)
        return paths[bodies.ANSWER]

    assert requests(2) - requests(1) == 3


def kill_at_every_step(deployment, victim_of):
    """Kill once before and once after each kind of step, at whichever party takes it first."""
    struck = set()

    def on_step(party, request, moment):
        victim = victim_of(party)
        if victim is None or (point := (party == AGGREGATOR, request["step"], moment)) in struck:
            return
        struck.add(point)
        if victim == party:
            raise Killed
        deployment.kill_coordinator()

    deployment.on_step = on_step
    return struck


def step_names(*kinds):
    return {name for kind in kinds for name in get_args(kind.model_fields["step"].annotation)}


def test_site_killed_at_every_step_trains_and_is_charged_once_a_round(stack, tmp_path):
    deployment = Deployment(stack, tiny_study(rounds=2, dp=DP), tmp_path)
    deployment.relay.meddle, _ = breaking(seed=2)
    struck = kill_at_every_step(deployment, lambda party: party if party == "site-b" else None)
    assert deployment.start().result().rounds_completed == 2
    assert deployment.starts["site-b"] == len(struck) + 1 > 16
    assert_each_round_trained_once(deployment)
    for site in deployment.config.site_names:
        entries = read_ledger(deployment.home(site) / "ledger").entries
        charges = Counter(entry.round for entry in entries if entry.release.kind == "gradients")
        assert charges == {1: 1, 2: 1}


def test_every_party_killed_at_every_step_still_finishes(stack, tmp_path):
    # Each kill during the vote puts it off by a round.
    deployment = Deployment(stack, tiny_study(rounds=11, training={"steps": 1}, **VOTING), tmp_path)
    struck = kill_at_every_step(deployment, lambda party: party)
    assert deployment.start().result().rounds_completed == 11
    # A global model rules out the vote. tests/lifecycle has the deaths at its step.
    # Results and findings about labels are interrupted in their own tests too.
    elsewhere = {"endorse", "findings", "pool", "release"}
    at_sites = step_names(steps.OpenSite, *get_args(steps.SiteStep))
    kinds = [
        kind
        for kind in vars(aggregator_steps).values()
        if "step" in getattr(kind, "model_fields", ())
    ]
    names = (at_sites | step_names(*kinds)) - elsewhere
    assert {point[1:] for point in struck} == set(product(names, ("before", "after")))
    assert_each_round_trained_once(deployment)


def test_coordinator_killed_while_a_site_is_at_any_step_loses_nothing(stack, tmp_path):
    deployment = Deployment(stack, tiny_study(rounds=2), tmp_path)
    struck = kill_at_every_step(deployment, lambda p: AGGREGATOR if p == "site-c" else None)
    assert deployment.start().result().rounds_completed == 2
    assert deployment.starts["coordinator"] == len(struck) + 1 > 16
    assert deployment.starts["site-c"] == 1
    assert_each_round_trained_once(deployment)


def cut_in_the_first_upload(deployment, site):
    """Start the study, and return once the site's link is down. The result restores it."""
    link = {"armed": False, "down": False}

    def on_step(party, request, moment):
        if (party, request["step"]) == (site, "contribute"):
            deployment.on_step, link["armed"] = lambda *_: None, True

    def meddle(seen):
        if seen.site == site and link["armed"] and seen.path == bodies.ANSWER:
            link.update(armed=False, down=True)
            return "cut_upload"
        return "down" if seen.site == site and link["down"] else None

    deployment.on_step, deployment.relay.meddle = on_step, meddle
    deployment.start()
    until(lambda: link["down"])
    # The coordinator looks only now and then, and must have seen the site before it can miss it.
    until(lambda: f"{site} is connected" in deployment.notices("coordinator"))
    return lambda: link.update(down=False)


def test_cut_of_five_minutes_opens_no_new_epoch(stack, tmp_path):
    deployment = Deployment(stack, tiny_study(), tmp_path)
    restore = cut_in_the_first_upload(deployment, "site-a")
    deployment.time.now += 300
    until(lambda: "site-a has fallen silent" in deployment.notices("coordinator"))
    restore()
    assert deployment.result().rounds_completed == 2
    assert deployment.epochs() == 1
    assert_each_round_trained_once(deployment)
    assert "Cannot reach the coordinator" in deployment.notices("site-a")
    assert "Connected again" in deployment.notices("site-a")


def test_longer_cut_pauses_the_study_which_then_goes_on_by_itself(stack, tmp_path):
    deployment = Deployment(stack, tiny_study(), tmp_path)
    restore = cut_in_the_first_upload(deployment, "site-a")
    deployment.time.now += 3600
    events = deployment.events["coordinator"]
    until(
        lambda: any(isinstance(e, Paused) and "site-a is not connected" in e.reason for e in events)
    )
    restore()
    assert deployment.result().rounds_completed == 2
    assert any(isinstance(event, Resumed) for event in events)
    assert deployment.epochs() > 1
    assert_each_round_trained_once(deployment)

"""An exhaustive search of `rules.step`, for three sites and three rounds.

Each setting is searched to its end, with no limit on depth: every order and repetition of steps,
and a crash after each thing that a site stores or does. `observers.py` judges what happens.

- Most settings have one honest site, whose job may give either of two values each time. Both its
  mates sign any listed position at any time, which subsumes collusion and replay of those.
- The others have two or three honest sites. The coordinator shows each site's newest position, its
  first one, or none. It can withhold a sum, and a colluder can forge one.
- All epochs count as one, so any two uploads for the same turn and members would share their pads.
- `most_alone` is lowered to bring the limits of three rounds within reach.

Not covered: positions that are not listed here, and features that no setting combines; cohorts of
more than three; amendments and further rounds; a mate with a lower limit on changes; sites that do
not train; the global model; cryptography and storage. `model.py` stands in for `gate/run.py`.
Settings with `crashes=False` leave crashes out. Liveness is searched with at most one fault in each
step of the coordinator, in any number of steps.
"""

import gc
import inspect
import textwrap
from dataclasses import replace
from functools import cache
from itertools import combinations_with_replacement, product

import pytest

from secure_fl.federation.programme import Programme
from secure_fl.gate import rules
from secure_fl.gate import state as st
from secure_fl.protocol.position import START, Position
from secure_fl.protocol.sums import STEP_SLOTS, Turn
from tests.gate import observers as ob
from tests.gate.model import (
    ROUNDS,
    SITES,
    A,
    B,
    C,
    Model,
    Search,
    Setting,
    forget_all_sites,
    forgetful,
)

UPDATES = [Turn(round_, 0) for round_ in range(1, ROUNDS + 1)]
TURNS = sorted([*UPDATES, Turn(1, 1), Turn(2, 1)])
STEPS = [Turn(round_, STEP_SLOTS[0]) for round_ in range(ROUNDS)]


@pytest.fixture(autouse=True)
def _room_to_search(monkeypatch):
    """A search keeps millions of objects until it ends, and none of them afterwards."""
    monkeypatch.setattr(rules, "position", cache(rules.position))
    gc.disable()
    yield
    honest_steps.cache_clear()
    forget_all_sites()
    gc.enable()


def at(turn=START, phase="holding", says="ready", **more):
    phase = "closed" if turn == START else phase
    return Position(turn, phase, again=says, onward=says, basis=turn.round, most_changes=1, **more)


def both(*positions):
    return tuple(((B, each), (C, each)) for each in positions)


def pairs(*positions):
    """Every two of these, or one, or none. Sites b and c are alike unless one can be absent."""
    chosen = combinations_with_replacement([None, *positions], 2)
    return tuple(tuple((s, p) for s, p in zip((B, C), two, strict=True) if p) for two in chosen)


READY = both(*(at(turn) for turn in UPDATES))
LENIENT = both(*(replace(at(turn), most_changes=2) for turn in UPDATES))
SPENT = both(*(at(turn, says="capped") for turn in UPDATES))
RECEIPTS = tuple(
    ((B, at(turn, "closed", **b)), (C, at(turn, "closed", sum_round=turn.round, receipt=c)))
    for turn in UPDATES[:-1]
    for b, c in product([{}, {"sum_round": turn.round, "receipt": "x"}], "xy")
)
OUTCOMES = tuple(
    ((B, at(turn, outcome=b)), (C, at(turn, outcome=c, settled=b != c)))
    for turn in TURNS
    for b, c in [("", ""), ("x", "x"), ("", "y")]
    if turn > Turn(1, 1) or not c
)
STANCES = [("holding", "ready"), ("closed", "ready"), ("begun", "capped")]
ANY_MEMBERS = (SITES, (A, B), (A, C), (A,))

SETTINGS = {
    "dp": Setting(lies=((), *READY, *SPENT), dp=True, ends=True),
    "joint steps": Setting(
        lies=((), *READY, *both(*(at(step, "begun") for step in STEPS))),
        dp=True,
        dp_method="joint",
        most_alone=2,
        ends=True,
        forgeries=("x",),
    ),
    "absence": Setting(lies=((), *READY), epochs=ANY_MEMBERS, other_cohort=True),
    "absence with dp": Setting(lies=((), *READY), epochs=ANY_MEMBERS, dp=True),
    "one site's word": Setting(
        lies=pairs(at(), *(at(t, *how) for t in UPDATES for how in STANCES)),
        most_alone=1,
        other_cohort=True,
        ends=True,
    ),
    "forged sums": Setting(
        lies=(*READY, *RECEIPTS), forgeries=("x", "y"), most_alone=1, clears=True
    ),
    "forged sums with dp": Setting(
        lies=((), *READY, *RECEIPTS), forgeries=("x",), most_alone=2, dp=True, other_cohort=True
    ),
    "undone": Setting(lies=((), *READY), undoes=True, other_cohort=True),
    "findings": Setting(lies=LENIENT, epochs=ANY_MEMBERS[:3], changes=2, findings=True),
    "no sums": Setting(lies=((), *READY), dp=True, most_alone=1, sums=False),
    "restored": Setting(lies=((), *READY), restores=True),
    "restored steps": Setting(
        lies=(*READY, *both(at(STEPS[0]))), dp=True, dp_method="joint", restores=True
    ),
    "vote": Setting(lies=OUTCOMES, vote=True, forgeries=("x", "y")),
    "three honest sites": Setting(honest=SITES, most_alone=1, schedule="cosine"),
    "coordinator alone": Setting(
        honest=(A, B),
        epochs=((A, B), (A,)),
        most_alone=1,
        schedule="cosine",
        other_cohort=True,
        crashes=False,
    ),
    "one colluder": Setting(
        honest=(A, B),
        lies=tuple(lie[1:] for lie in READY),
        forgeries=("x",),
        most_alone=2,
        crashes=False,
    ),
}
CONTRIBUTIONS = [ob.one_contribution(turn) for turn in TURNS]
CHARGES = [ob.one_charge(turn.round) for turn in UPDATES]


def observers(setting):
    yield from (
        each
        for each, turn in zip(CONTRIBUTIONS, TURNS, strict=True)
        if setting.vote or not turn.slot
    )
    if setting.dp_method == "joint":
        # Before any later step, these mates could sign an older position, and so hide a restore.
        yield from map(ob.one_contribution, STEPS[:1] if setting.restores else STEPS)
    if setting.restores:
        return  # A restored site has forgotten what the other guarantees count.
    if setting.dp_method == "joint":
        yield from (ob.steps_are_paid, ob.each_act, ob.finished_is_final, ob.steps_are_answered)
        return
    if not setting.sums:
        yield from (*CHARGES, ob.few_lost)
        return
    yield from [ob.going_back] * setting.findings
    yield from (ob.each_act, ob.few_changes, ob.no_long_stretch, ob.splits_stop)
    yield from [*CHARGES * setting.dp, *[ob.finished_is_final, ob.no_early_end] * setting.ends]
    yield from [ob.one_outcome] * setting.vote + [ob.not_far_ahead] * (setting.schedule == "cosine")


@pytest.mark.parametrize("name", SETTINGS)
def test_no_order_of_events_breaks_a_guarantee(name):
    search = Search(SETTINGS[name])
    for observer in observers(SETTINGS[name]):
        assert search.violation(observer) is None
    ends = (site for site, *_ in search.worlds if site.stored == ROUNDS)
    assert any(site.state.members or not SETTINGS[name].sums for site in ends)


def without(table, rule):
    return lambda patch: patch.delitem(getattr(rules, table), rule)


def always(guard, answer):
    return lambda patch: patch.setattr(rules, guard, lambda *arguments: answer)


def rewritten(owner, function, old, new):
    """Removes a rule that is part of a longer function."""

    def remove(patch):
        original, scope = getattr(owner, function), {}
        source = textwrap.dedent(inspect.getsource(original))
        assert source.count(old) == 1
        exec(source.replace(old, new), original.__globals__, scope)
        patch.setattr(owner, function, scope[function])

    return remove


TABLES = {
    rule: name
    for name, table in vars(rules).items()
    if name.isupper() and isinstance(table, dict)
    for rule in table
}
GUARDS = {
    "is_second_contribution": always("is_second_contribution", False),
    "is_confirmed": always("is_confirmed", True),
    "is_worth_working": always("is_worth_working", True),
    "goes_back": rewritten(rules, "goes_back", "consents and whole", "True"),
    "go back once": rewritten(rules, "goes_back", "not before.back", "True"),
    "_is_bound": rewritten(rules, "_is_bound", "0 < state.back", "9 < state.back"),
    "is_over": always("is_over", True),
    "_is_deserted": always("_is_deserted", True),
    "_needs_charge": always("_needs_charge", False),
    "charge once": rewritten(
        rules, "_needs_charge", "case.turn.belongs_to > case.now.charged", "True"
    ),
    "two sign for a sum": rewritten(rules, "is_confirmed", "min(2,", "min(1,"),
    "a lost round": rewritten(rules, "_restarted", "> max(event.stored, state.restored)", "< 0"),
    "split receipts": always("split_round", None),
    "split sums": rewritten(rules, "step", "own != state.sum_hash", "False"),
    "an outcome stays": rewritten(rules, "step", "if state.settled", "if False"),
    "an undone round": rewritten(rules, "step", "if undone else []", "if False else []"),
    "a restored home": lambda patch: patch.setattr(rules, "_caught_up", lambda _, state, __: state),
    "_may_have_sent": always("_may_have_sent", False),
    "vouching": rewritten(Programme, "front", "vouched + self.most_alone", "99"),
}
FINDINGS = {
    "finished is final": ("dp", ob.finished_is_final, "worked after finishing"),
    "stand aside": ("findings", ob.going_back, "trained on wrong labels"),
    "goes_back": ("findings", ob.going_back, "a site that differs"),
    "go back once": ("findings", ob.going_back, "went back twice"),
    "_is_bound": ("findings", ob.going_back, "a site that differs"),
    "never go back": ("one site's word", CONTRIBUTIONS[0], "reused pad"),
    "a closed turn stays closed": ("dp", CHARGES[0], "trained twice"),
    "few lost rounds": ("no sums", ob.few_lost, "budget lost"),
    "few steps without a sum": ("joint steps", ob.steps_are_answered, "budget wasted"),
    "within the budget": ("dp", ob.each_act, "past the budget"),
    "no sum with a struck-off cohort": ("forged sums", ob.splits_stop, "upload after split sums"),
    "enough members": ("absence", ob.each_act, "few members"),
    "few changes of members": ("absence", ob.few_changes, "many changes of members"),
    "one set of members": ("absence", CONTRIBUTIONS[0], "second set of members"),
    "no long stretch alone": ("forged sums", ob.no_long_stretch, "budget wasted"),
    "every member is ready": ("dp", ob.each_act, "a member was not ready"),
    "not far ahead": ("coordinator alone", ob.not_far_ahead, "upload far ahead"),
    "is_second_contribution": ("dp", CONTRIBUTIONS[0], "reused pad"),
    "is_confirmed": ("forged sums", ob.no_long_stretch, "budget wasted"),
    "is_worth_working": ("forged sums with dp", ob.no_long_stretch, "budget wasted"),
    "is_over": ("one site's word", ob.no_early_end, "early end"),
    "_is_deserted": ("forged sums", ob.no_long_stretch, "budget wasted"),
    "_needs_charge": ("dp", CHARGES[0], "trained uncharged"),
    "charge once": ("dp", CHARGES[0], "double charge"),
    "two sign for a sum": ("forged sums", ob.no_long_stretch, "budget wasted"),
    "a lost round": ("dp", CHARGES[0], "trained twice"),
    "split receipts": ("forged sums", ob.splits_stop, "upload after split sums"),
    "split sums": ("forged sums", ob.splits_stop, "upload after split sums"),
    "an outcome stays": ("vote", ob.one_outcome, "second outcome"),
    "an undone round": ("undone", ob.each_act, "an update that peers know"),
    "a restored home": ("restored", CONTRIBUTIONS[0], "reused pad"),
    "_may_have_sent": ("restored steps", ob.one_contribution(STEPS[0]), "reused pad"),
    "vouching": ("one site's word", ob.each_act, "jump"),
}
"""For each rule: a setting, an observer, and what it finds there once the rule is removed."""


@pytest.mark.parametrize("rule", FINDINGS)
def test_without_any_one_rule_a_guarantee_breaks(rule, monkeypatch):
    name, observer, expected = FINDINGS[rule]
    (without(TABLES[rule], rule) if rule in TABLES else GUARDS[rule])(monkeypatch)
    found = Search(SETTINGS[name]).violation(observer)
    assert found and found[0] == expected, found


def test_every_rule_has_a_case_that_shows_why_it_is_needed():
    entries = {getattr(rules, table)[rule][1] for rule, table in TABLES.items()}
    guards = {
        name
        for name, each in inspect.getmembers(rules, inspect.isfunction)
        if each.__annotations__.get("return") is bool and each not in entries
    }
    assert guards <= GUARDS.keys()
    assert FINDINGS.keys() == TABLES.keys() | GUARDS.keys()


@cache
def honest_steps(model, world, members):
    """The turn that an honest coordinator starts, and how it can go at each site."""
    sites = dict(zip(SITES, world, strict=True))
    signed = {name: model.position(name, sites[name], members) for name in members}
    turn = model.programme.next_turn(signed)
    ways = [
        model.contribute(name, site, members, tuple(p for p in signed.items() if p[0] != name))
        if name in members
        else [((), site)]
        for name, site in sites.items()
    ]
    return turn, [[site for _, site in each] for each in ways]


def sum_steps(model, world, members):
    """How it can go at each site when the coordinator hands over whatever sum there is."""
    uploads = frozenset.intersection(*(world[SITES.index(name)].sent for name in members))
    for name, site in zip(SITES, world, strict=True):
        own = "true" * ((site.state.turn, members) in uploads)
        moves = model.take_sums(name, site, own, False, True) if name in members else [((), site)]
        yield [site for _, site in moves]


def with_one_fault(world, ways):
    """Any one site crashes somewhere in the step or misses it, while the others complete it."""
    usual = [each[0] for each in ways]
    for index, each in enumerate(ways):
        yield from ((*usual[:index], site, *usual[index + 1 :]) for site in {world[index], *each})


def finishes(model, world):
    """Whether all sites end the study once nothing more goes wrong, with any last sum still due."""
    due = all(site.state.turn.round < ROUNDS for site in world)
    for _ in range(len(model.programme.turns) + 2):
        turn, ways = honest_steps(model, forgetful(world), SITES)
        if turn is None:
            endings = {
                n: Position(s.state.turn, onward="finished", basis=s.state.basis)
                for n, s in zip(SITES, world, strict=True)
            }
            return all(
                model.finish(n, s, st.Ending({m: p for m, p in endings.items() if m != n}))[
                    1
                ].state.finished
                and (s.state.sum_round == ROUNDS or not due)
                for n, s in zip(SITES, world, strict=True)
            )
        world = tuple(each[0] for each in sum_steps(model, [each[0] for each in ways], SITES))
    return False


LIVE = {
    "wait with dp": Setting(honest=SITES, dp=True),
    "continue": Setting(honest=SITES, epochs=(SITES, (A, B)), changes=6, crashes=False),
    "vote": Setting(honest=SITES, vote=True),
    "joint steps": Setting(honest=SITES, dp=True, dp_method="joint", crashes=False),
}


@pytest.mark.parametrize("name", LIVE)
def test_whatever_has_crashed_an_honest_coordinator_can_finish_the_study(name):
    model = Model(LIVE[name])
    alike = 3 if len(LIVE[name].epochs) == 1 else 2
    worlds, seen = [model.start], {model.start}
    for world in worlds:
        assert finishes(model, world), world
        for members in LIVE[name].epochs:
            for ways in (honest_steps(model, world, members)[1], sum_steps(model, world, members)):
                for after in with_one_fault(world, list(ways)):
                    after = forgetful(after)
                    after = (*sorted(after[:alike], key=hash), *after[alike:])
                    if after not in seen:
                        seen.add(after)
                        worlds.append(after)

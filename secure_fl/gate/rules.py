"""When a site works, and what it sends to whom: one pure function, `step`, over one `State`.

It has no clock, disk or randomness, so tests/gate/test_search.py can try every order of events.
docs/protocol.md gives the reason for each rule.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from secure_fl.federation.programme import STEP, UPDATE
from secure_fl.gate import state as st
from secure_fl.gate.state import Action, Event, Members, Role, Situation, State
from secure_fl.protocol.position import Phase, Position, Readiness, split_round
from secure_fl.protocol.sums import Turn

Outcome = tuple[State, list[Action]]


def step(role: Role, state: State, event: Event) -> Outcome:
    """Decide what the site does next. The caller stores the state, and then acts in order."""
    round_, trains = state.turn.round, role.programme.kind(state.turn) is UPDATE
    match event:
        case st.Restarted():
            return _restarted(role, state, event), _owed(state)
        case st.Extended():
            return replace(state, finished=False, phase="closed"), []
        case st.Heard(now, others, findings):
            current = _caught_up(role, state, others)
            after, actions = _heard(role, current, now, others)
            if goes_back(role, current, after, findings):
                after = replace(after, back=after.turn.round)
            return after, _owed(current) * (current is not state) + actions
        case st.Made(digest) if is_second_contribution(state, digest):
            return state, [st.Refuse()]
        case st.Made(digest, undone):
            phase: Phase = "holding" if state.phase == "begun" else state.phase
            undone = state.undone or (undone and role.uploads and len(role.cohort) > 1)
            state = replace(state, phase=phase, contribution=digest, undone=undone)
            return state, [st.HoldBack(state.turn, "undone")] if undone else []
        case st.Summed(own) if (
            own and state.sum_round == round_ and own != state.sum_hash and trains
        ):
            return replace(state, sum_round=0, sum_hash=""), [st.StrikeOff(round_)]
        case st.Summed(own, others) if trains:
            if own:
                state = replace(state, sum_round=round_, sum_hash=own, basis=round_)
            return replace(state, alone=(), basis=round_) if others else state, []
        case st.Summed(own, others) if (own or others) and state.turn.belongs_to > round_:
            return replace(state, unanswered=0), []
        case st.Merged(merged, outcome):
            outcome = state.outcome if state.settled else outcome or state.outcome
            return replace(state, merged=max(state.merged, merged), outcome=outcome), []
        case st.Closed() if state.phase == "holding":
            return replace(state, phase="closed"), []
        case st.Cleared():
            return replace(state, alone=(), lead=(), unanswered=0, basis=round_), []
        case st.Ending(others) if is_over(role, state, event):
            state = _caught_up(role, state, others)
            phase = state.phase if state.merged == state.turn.belongs_to else "closed"
            return replace(state, finished=True, phase=phase), _owed(state)
    return state, []


def position(role: Role, state: State, now: Situation) -> Position:
    """The position to sign. It assumes that the mates will confirm the last sum."""
    state = _counting_last_sum(state)
    again = Case(role, state, now, state.turn, {})
    onward = Case(role, state, now, Turn(state.turn.round + 1, 0), {})
    unsent: Readiness = "undone" if state.undone else "ready"
    return Position(
        turn=state.turn,
        phase=state.phase,
        again=_first(again, STOPS_WORK) or _first(again, STOPS_SENDING) or unsent,
        onward=_first(onward, STOPS_WORK) or _first(onward, STOPS_SENDING) or "ready",
        basis=state.basis,
        lead=role.programme.weight(*state.lead),
        changes=min(onward.changes, 2**32 - 1),
        most_changes=role.most_changes,
        sum_round=state.sum_round,
        receipt=now.receipt,
        outcome=now.outcome,
        settled=state.settled,
    )


@dataclass(frozen=True)
class Case:
    """A turn that the site might play, and all that it knows."""

    role: Role
    state: State
    now: Situation
    turn: Turn
    others: Mapping[str, Position]

    @property
    def trains(self) -> bool:
        return self.role.programme.kind(self.turn) is UPDATE

    @property
    def learns(self) -> bool:
        """Whether the turn is a part of a round's training, which the ledger must pay for."""
        return self.trains or self.role.programme.kind(self.turn) is STEP

    @property
    def everyone(self) -> bool:
        return self.role.programme.kind(self.turn).everyone

    @property
    def again(self) -> bool:
        return self.turn == self.state.turn

    @property
    def members(self) -> Members:
        return self.role.programme.sites if self.everyone else self.now.members

    @property
    def mates(self) -> list[Position]:
        return [self.others[site] for site in self.members if site in self.others]

    @property
    def changes(self) -> int:
        own = self.state.changes + (self.members != self.state.last_members)
        return max([own, *(mate.changes for mate in self.mates)])

    @property
    def alone(self) -> int:
        """The earlier rounds that the site has begun since the last sum that counts."""
        return len(_before(self.state.alone, self.turn.round)) if self.trains else 0


def _too_many_changes(case: Case) -> bool:
    """The lowest limit in the cohort holds. An absent site's counts, since it pays for them."""
    return not case.everyone and case.changes > max(case.role.limit(case.state), case.state.changes)


def _far_ahead(case: Case) -> bool:
    """Whether its update would dwarf its mates', after rounds on other cohorts' sums alone."""
    mates, programme = case.mates, case.role.programme
    if not (case.trains and mates) or _unmatched(case):
        return False
    summed = {mate.sum_round for mate in mates}
    # Under `wait` every true sum includes this site, so one that it had no part in may be forged.
    since = max(summed) if programme.config.absence == "continue" else 0
    unshared = [each for each in _after(case.state.lead, since) if each not in summed]
    allowed = programme.most_alone * programme.weight(case.turn.round)
    own = programme.weight(*_before(unshared, case.turn.round))
    return own > max(mate.lead for mate in mates) + allowed + 1e-9


def _keeps_losing(case: Case) -> bool:
    lost = _after(case.state.lost, max(case.state.merged, case.state.basis))
    return _needs_charge(case) and len(lost) >= case.role.programme.most_alone


def _steps_go_unanswered(case: Case) -> bool:
    """Under joint steps, the sum of a round's update shows nothing of whether it has learnt."""
    most = case.role.programme.most_alone * case.role.programme.steps
    return _needs_charge(case) and case.state.unanswered - case.again >= most > 0


def _regrouped(case: Case) -> bool:
    may_have_sent = case.again and _is_bound(case.state) and bool(case.state.members)
    return may_have_sent and case.state.members != case.members


def _unmatched(case: Case) -> bool:
    ready = sum(mate.is_ready(case.turn, case.learns) for mate in case.mates)
    return ready < len(case.members) - 1


Rules = dict[str, tuple[Readiness, Callable[[Case], bool]]]

STOPS_WORK: Rules = {
    "finished is final": ("finished", lambda c: c.state.finished and not c.again),
    "stand aside": ("aside", lambda c: c.trains and c.now.aside and not c.again),
    "never go back": ("passed", lambda c: c.turn < c.state.turn),
    "a closed turn stays closed": (
        "lost",
        lambda c: c.again and c.state.phase == "closed" and not c.state.contribution,
    ),
    "few lost rounds": ("waiting", _keeps_losing),
    "few steps without a sum": ("waiting", _steps_go_unanswered),
    "within the budget": ("capped", lambda c: c.now.capped and _needs_charge(c)),
}
STOPS_SENDING: Rules = {
    "no sum with a struck-off cohort": ("stopped", lambda c: c.now.banned and not c.everyone),
    "enough members": ("members", lambda c: len(c.members) < c.role.fewest),
    "few changes of members": ("members", _too_many_changes),
    "one set of members": ("regrouped", _regrouped),
    "no long stretch alone": ("waiting", lambda c: c.alone >= c.role.programme.most_alone),
}
NEEDS_MATES: Rules = {
    "every member is ready": ("unmatched", _unmatched),
    "not far ahead": ("waiting", _far_ahead),
}


def is_second_contribution(state: State, digest: str) -> bool:
    return state.contribution not in ("", digest)


def is_confirmed(case: Case) -> bool:
    """Whether the last sum counts. Any one site's keys can forge a sum, so two must sign for it."""
    last = case.state.sum_round, case.now.receipt
    confirming = sum((mate.sum_round, mate.receipt) == last for mate in case.mates)
    return confirming >= min(2, max(len(case.members), case.role.fewest) - 1)


def is_worth_working(case: Case, why: Readiness) -> bool:
    """Whether to train a round whose update cannot be sent."""
    # It stops a round short of the limit, so that it can still join the next sum.
    merges = case.now.other_sums and case.alone < case.role.programme.most_alone - 1
    heard = len(case.others) >= _witnesses(case.role)
    return case.trains and (_is_deserted(case) or (merges and heard and why != "waiting"))


def goes_back(role: Role, before: State, after: State, findings: Iterable[tuple[str, int]]) -> bool:
    """Whether the round that the site has just begun starts from its last good model.

    Two sums from nearly the same start show well what differs between their members. So it happens
    once, and only if no site but those that have signed for it has been missing from any sum.
    The coordinator can still show a finding to only some members, so it needs consent to absences.
    """
    signed = {site for site, round_ in findings if round_ == after.turn.round - 1}
    begun = after.turn != before.turn and role.programme.kind(after.turn) is UPDATE
    consents = role.programme.config.absence == "continue"
    first = after.changes <= (after.members != role.cohort)
    whole = first and bool(after.members) and signed.union(after.members).issuperset(role.cohort)
    return bool(signed) and begun and consents and whole and not before.back


def _is_bound(state: State) -> bool:
    """Whether the members that the site has stored for this turn are final."""
    return bool(state.contribution) or 0 < state.back == state.turn.round


def is_over(role: Role, state: State, ending: st.Ending) -> bool:
    """Whether the study has nothing more for this site, whatever the coordinator says."""
    own = Position(state.turn, "begun" if state.phase == "begun" else "closed", basis=state.basis)
    # Of two sites, the other one is the only witness that there can be.
    ended = [own, *ending.others.values()] if _witnesses(role) == 1 else [own]
    last = any(each.turn == role.programme.last and each.phase == "closed" for each in ended)
    told = role.programme.next_turn({**ending.others, role.site: own}) is None
    return last or told or ending.capped or ending.by_operator


def _is_deserted(case: Case) -> bool:
    """Whether so many mates upload no more that its cohort can have no sum."""
    gone = {site for site, each in case.others.items() if each.onward in ("capped", "finished")}
    return len(set(case.role.cohort) - gone) < case.role.fewest


def _witnesses(role: Role) -> int:
    return min(2, len(role.programme.sites) - 1)


def _needs_charge(case: Case) -> bool:
    return case.learns and case.role.private and case.turn.belongs_to > case.now.charged


def _restarted(role: Role, state: State, event: st.Restarted) -> State:
    if state.cohort != role.cohort:
        # An amendment is the operator's own doing, so it is not counted as a change.
        state = replace(state, cohort=role.cohort, last_members=role.cohort)
    if role.programme.steps:
        return state  # A joint step shows nothing until it is sent, so it can be worked out again.
    if (round_ := event.charged) > max(event.stored, state.restored) and round_ not in state.lost:
        # Training it again would need a second charge, and could show what made it fail.
        state = replace(state, lost=(*state.lost, round_), lead=_before(state.lead, round_))
        if (turn := Turn(round_, 0)) >= state.turn:
            return _moved(state, turn, "closed")
    return state


def _caught_up(role: Role, state: State, others: Mapping[str, Position]) -> State:
    """If two peers have seen the site further on than its record, its home is an old copy.

    It may then have trained and sent any round up to the peers' present one, and gives those up.
    """
    programme, index = role.programme, role.programme.sites.index(role.site)
    seen = sorted(each.seen[index] for each in others.values() if len(each.seen) > index)
    own = Position(state.turn, state.phase, "ready" if state.contribution else "lost").progress
    if not 0 < _witnesses(role) <= len(seen):
        return state
    if (told := seen[-_witnesses(role)]) <= max(own, 2 * state.restored + bool(state.restored)):
        return state
    last = max(told // 2, min(programme.front(others).belongs_to, told // 2 + programme.most_alone))
    turn = max(state.turn, Turn(min(last, programme.config.rounds), 0))
    return replace(_moved(state, turn, "closed"), restored=turn.round)


def _owed(state: State) -> list[Action]:
    return [st.ChargeUpTo(state.restored)] if state.restored else []


def _heard(role: Role, state: State, now: Situation, others: Mapping[str, Position]) -> Outcome:
    own, programme = position(role, state, now), role.programme
    positions = {**others, role.site: own}
    if split := split_round(positions[site] for site in now.members if site in positions):
        # Forgotten, or the same two hashes would stop the cohort again once it has been cleared.
        return replace(state, sum_round=0, sum_hash=""), [st.StrikeOff(split)]
    if (turn := programme.next_turn(positions)) is None:
        return state, []
    if is_confirmed(Case(role, state, now, Turn(turn.round, 0), others)):
        state = _counting_last_sum(state)
    limits = dict(state.limits) | {s: others[s].most_changes for s in role.cohort if s in others}
    case = Case(role, replace(state, limits=tuple(sorted(limits.items()))), now, turn, others)
    if why := _first(case, STOPS_WORK):
        return case.state, [st.HoldBack(turn, why)]
    why = _first(case, STOPS_SENDING) or _first(case, NEEDS_MATES)
    if why and not (case.again or is_worth_working(case, why)):
        return case.state, [st.HoldBack(turn, why)]
    settles = bool(own.outcome) and programme.outcome(positions) == own.outcome
    return _play(case, why, settles)


def _play(case: Case, why: Readiness | None, settles: bool) -> Outcome:
    """Begin the turn, or play it again. With a reason `why`, nothing is sent."""
    role, state, turn = case.role, case.state, case.turn
    actions: list[Action] = []
    if not case.again:
        actions += [st.GiveUp(state.turn)] * (state.phase == "holding")
        state = _moved(state, turn, "begun")
        state = replace(state, settled=state.settled or settles)
        if not role.expects_sums or _is_deserted(case):
            state = replace(state, basis=max(state.basis, state.merged))
        if case.trains and role.expects_sums:
            state = replace(state, alone=(*state.alone, turn.round), lead=(*state.lead, turn.round))
        elif case.learns and role.expects_sums:
            state = replace(state, unanswered=state.unanswered + 1)
    actions += [st.Charge(turn.belongs_to)] * _needs_charge(case)
    if _may_have_sent(case):
        return replace(state, phase="closed"), [*actions, st.HoldBack(turn, "lost")]
    actions.append(st.Make(turn))
    if why or not role.contributes(turn):
        state = state if _is_bound(state) else replace(state, members=())
        return state, [*actions, st.HoldBack(turn, why)] if why else actions
    if not case.everyone:
        state = replace(state, last_members=case.members, changes=case.changes)
    return replace(state, members=case.members), [*actions, st.Send(turn, case.members)]


def _may_have_sent(case: Case) -> bool:
    """Whether a mate has already played this step. The home may then be a copy from before it."""
    played = any(mate.turn == case.turn and mate.phase != "begun" for mate in case.mates)
    return played and case.learns and not (case.trains or case.again)


def _first(case: Case, rules: Rules) -> Readiness | None:
    if rules is not STOPS_WORK and not case.role.contributes(case.turn):
        return None
    return next((why for why, stops in rules.values() if stops(case)), None)


def _counting_last_sum(state: State) -> State:
    last = state.sum_round
    return replace(state, alone=_after(state.alone, last), lead=_after(state.lead, last))


def _moved(state: State, turn: Turn, phase: Phase) -> State:
    return replace(state, turn=turn, phase=phase, contribution="", members=(), undone=False)


def _after(rounds: Iterable[int], round_: int) -> tuple[int, ...]:
    return tuple(each for each in rounds if each > round_)


def _before(rounds: Iterable[int], round_: int) -> tuple[int, ...]:
    return tuple(each for each in rounds if each < round_)

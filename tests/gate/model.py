"""Sites around the real `rules.step`, and all that a coordinator can do to them.

`Model` does for a site what `gate/run.py` does, with a crash after each thing that is stored or
done. It reports facts, which `observers.py` judges.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from secure_fl.federation.programme import Programme
from secure_fl.gate import rules
from secure_fl.gate import state as st
from secure_fl.protocol.position import Position
from secure_fl.protocol.sums import Turn
from secure_fl.storage.policy import Policy
from tests.gate import observers as ob
from tests.studies import tiny_study

SITES = A, B, C = "site-a", "site-b", "site-c"
ROUNDS = 3
GONE = ("capped", "finished")
OTHER = {"x": "y", "y": "x"}
"""The job may give either of two values each time that it is asked."""

Told = tuple[tuple[str, Position], ...]
"""The positions that the coordinator shows to a site."""


@dataclass(frozen=True)
class Setting:
    """A study, and what may happen in it. Whatever a setting allows can happen at any time."""

    honest: tuple[str, ...] = (A,)
    lies: tuple[Told, ...] = ((),)
    """What the sites that are not honest may sign."""
    epochs: tuple[st.Members, ...] = (SITES,)
    """The members that an epoch may have. With more than one, the study has `absence: continue`."""
    changes: int = 1
    most_alone: int = 3
    schedule: str = "constant"
    dp: bool = False
    dp_method: str = "separate"
    vote: bool = False
    forgeries: tuple[str, ...] = ()
    """The sums of its own cohort that a colluder's keys can make a site accept."""
    other_cohort: bool = False
    """Whether a site can be given the sum of a cohort outside the model."""
    crashes: bool = True
    ends: bool = False
    """Whether the coordinator, the budget or the operator may ask a site to finish."""
    clears: bool = False
    """Whether failed tags may strike the cohort off, and the operator may run `clear`."""
    sums: bool = True
    """False for `merge: none`."""
    undoes: bool = False
    """Whether the job may undo a round's training."""
    findings: bool = False
    """Whether the job may find its labels wrong, and site c may sign that it has, in any round."""
    restores: bool = False
    """Whether the site's home may be put back to its start. Its mates sign what they have seen."""


@dataclass(frozen=True, eq=False)
class Site:
    """Equal sites are one object, which makes them quick to compare. Change one with `but`."""

    state: st.State
    charged: int = 0
    """The last round in the ledger."""
    stored: int = 0
    """The last round whose update the job holds."""
    banned: bool = False
    undid: bool = False
    """Whether that update is its last merged model."""
    seen: int = 0
    """Twice the last round in which its mates have had its upload."""
    sent: frozenset = frozenset()
    """The turns and members of its uploads. Kept only where several sites are honest."""

    def but(self, **changes) -> "Site":
        return _site(*(vars(self) | changes).values())


_site = cache(Site)
Move = tuple[tuple, Site]


class Model:
    def __init__(self, setting: Setting) -> None:
        self.setting = s = setting
        study = {"rounds": ROUNDS, "training": {"schedule": s.schedule}}
        if s.dp:
            study["dp"] = {"epsilon": 8, "steps": 1, "method": s.dp_method}
        if not s.sums:
            study["merge"] = "none"
        if s.vote:
            study |= {"merge": "fca_binary", "fca": {"warmup_rounds": 1}}
        if len(s.epochs) > 1:
            study |= {"absence": "continue", "allow_peer_visibility": True}
        self.programme = Programme(tiny_study(3, **study), s.most_alone)
        terms = {"smallest_cohort": 2, "member_changes": s.changes}
        self.roles = {
            name: st.Role.of(self.programme, Policy.model_construct(site=name, **terms))
            for name in s.honest
        }
        self._steps = {}
        # Honest sites share one policy, so it makes no difference when they learn of its limit.
        limits = tuple((name, s.changes) for name in SITES if len(s.honest) > 1)
        self.start = tuple(self._restart(name, Site(st.State(limits=limits))) for name in s.honest)
        for method in ("position", "contribute", "take_sums", "_restart", "_moves", "_shown"):
            setattr(self, method, cache(getattr(self, method)))

    def moves(self, world: tuple[Site, ...]) -> Iterator[tuple[tuple, tuple[Site, ...]]]:
        """All that can happen next under a lying coordinator: the facts, and the world after."""
        sites = dict(zip(self.setting.honest, world, strict=True))
        for index, (name, site) in enumerate(sites.items()):
            for members in (each for each in self.setting.epochs if name in each):
                shown = tuple(self._shown(n, sites[n], members) for n in sites if n != name)
                upload = site.state.turn, members
                summed = all(n in sites and upload in sites[n].sent for n in members)
                for facts, after in self._moves(name, site, members, shown, summed):
                    yield facts, forgetful((*world[:index], after, *world[index + 1 :]))

    def position(self, name: str, site: Site, members: st.Members) -> Position:
        return rules.position(self.roles[name], site.state, self._now(site, members, False))

    def contribute(
        self,
        name: str,
        site: Site,
        members: st.Members,
        told: Told,
        capped=False,
        undoes=False,
        found="",
    ) -> list[Move]:
        """The ways in which this step can go. The first is the one without a fault."""
        others, before = dict(told), site.state.turn
        if site.seen:
            others = {n: replace(each, seen=(site.seen, 0, 0)) for n, each in others.items()}
        mates = [others[each] for each in members if each in others]
        receipts = tuple(sorted((m.sum_round, m.receipt) for m in mates if m.sum_round))
        facts = (ob.Receipts(name, receipts, len(members)),) if receipts else ()
        signed = frozenset([(C, before.round)] * (found == C))
        now = self._now(site, members, capped)._replace(aside=found == name)
        heard = st.Heard(now, others, signed)
        site, actions = self._apply(name, site, heard)
        if site.state.turn != before:
            left = len(SITES) - sum(each.onward in GONE for each in others.values())
            deserted = left < self.roles[name].fewest
            facts += (ob.Moved(name, site.state.turn, _vouched(before, others), deserted),)
            if self.setting.findings:
                back = (C,) * (found == C) if site.state.back == site.state.turn.round else None
                facts += (ob.Began(name, now.aside, back),)
        points, changed, values = [(facts, site)], [], ""
        for action in actions:
            match action:
                case st.GiveUp(turn) if not turn.slot:
                    site, _ = self._apply(name, site, st.Merged(turn.round))
                case st.Charge(round_):
                    facts += (ob.Charged(name, round_, capped),)
                    site = site.but(charged=max(site.charged, round_))
                case st.Make(turn):
                    if not turn.slot and site.stored != turn.round:
                        facts += (ob.Trained(name, turn.round),)
                        points.append((facts, site))
                        site = site.but(stored=turn.round, undid=undoes)
                        facts += (ob.Stored(name),) * (not self.setting.sums)
                        points.append((facts, site))
                    values = site.state.contribution or "x"
                    other, refusal = self._apply(name, site, st.Made(OTHER[values], site.undid))
                    if not refusal and len(self.roles) == 1:
                        changed.append((facts, other))
                    site, withheld = self._apply(name, site, st.Made(values, site.undid))
                    if withheld:
                        points.append((facts, site))
                        break
                case st.Send(turn, group):
                    ready = all(_signed_ready(others.get(m), turn) for m in group if m != name)
                    outcome = site.state.outcome * site.state.settled
                    sent = ob.Sent(
                        name, turn, values, group, ready, site.banned, outcome, site.undid
                    )
                    site = site.but(seen=max(site.seen, 2 * turn.round * self.setting.restores))
                    facts += (sent,)
                    if len(self.roles) > 1:
                        site = site.but(sent=site.sent | {(turn, group)})
                    other = replace(sent, values=OTHER[values])
                    changed = [((*f, other), s.but(seen=site.seen)) for f, s in changed]
            points.append((facts, site))
        return [(facts, site), *changed, *self._crashes(name, points)]

    def take_sums(self, name: str, site: Site, own: str, others: bool, closes: bool) -> list[Move]:
        """`own` is the sum of the site's cohort or of all sites, and empty if it is withheld."""
        turn, outcome = site.state.turn, ""
        if not site.state.contribution:
            return [((), site)]
        if turn.slot and turn.belongs_to == turn.round:
            own, others, outcome = "", False, own
        own = "" if site.banned else own
        facts = (ob.Opened(name, turn.round, own, others, turn.slot),) if own or others else ()
        opened, _ = self._apply(name, site, st.Summed(own, others))
        site, _ = self._apply(name, opened, st.Merged(turn.round * (not turn.slot), outcome))
        site = self._apply(name, site, st.Closed())[0] if closes else site
        return [(facts, site), *self._crashes(name, [(facts, opened), (facts, site)])]

    def finish(self, name: str, site: Site, ending: st.Ending) -> Move:
        after, _ = self._apply(name, site, ending)
        if site.state.finished or not after.state.finished:
            return (), after
        asked = ending.capped or ending.by_operator
        return (ob.Finished(name, _vouched(site.state.turn, ending.others), asked),), after

    def _moves(
        self, name: str, site: Site, members: st.Members, shown: tuple, summed: bool
    ) -> set[Move]:
        s, moves = self.setting, set(self._crashes(name, [((), site)]))
        faults = {False, s.dp and s.ends}, {False, s.undoes}, {"", *(name, C) * s.findings}
        for *true, lie, capped, undoes, found in product(*shown, s.lies, *faults):
            told = sum(true, lie)
            moves.update(self.contribute(name, site, members, told, capped, undoes, found))
        if s.restores:
            moves.add(((), self.start[0].but(seen=site.seen)))
        for own, others in product({"", "true" * summed, *s.forgeries}, {False, s.other_cohort}):
            moves.update(self.take_sums(name, site, own, others, True))
        if s.ends:
            endings = [st.Ending(dict(lie)) for lie in s.lies] + [st.Ending({}, by_operator=True)]
            moves.update(self.finish(name, site, ending) for ending in endings)
        if s.clears:
            cleared, _ = self._apply(name, site.but(banned=False), st.Cleared())
            moves |= {((ob.Cleared(name),), cleared), ((), site.but(banned=True))}
        return moves - {((), site)}

    def _shown(self, name: str, site: Site, members: st.Members) -> frozenset[Told]:
        """An honest site's position can be withheld, passed on, or replaced by its first one."""
        first = self.start[self.setting.honest.index(name)]
        signed = (self.position(name, each, members) for each in (site, first) if name in members)
        return frozenset({(), *(((name, each),) for each in signed)})

    def _now(self, site: Site, members: st.Members, capped: bool) -> st.Situation:
        state, others = site.state, self.setting.other_cohort
        return st.Situation(
            members, state.sum_hash, state.outcome, site.charged, capped, site.banned, others
        )

    def _step(self, name: str, state: st.State, event: st.Event) -> rules.Outcome:
        """Many sites differ only in what the rules do not see, so their answers are kept."""
        parts = (tuple(each.items()) if isinstance(each, dict) else each for each in event)
        key = name, state, type(event), *parts
        if (outcome := self._steps.get(key)) is None:
            outcome = self._steps[key] = rules.step(self.roles[name], state, event)
        return outcome

    def _apply(self, name: str, site: Site, event: st.Event) -> tuple[Site, list[st.Action]]:
        state, actions = self._step(name, site.state, event)
        if 0 < state.merged < state.turn.round or len(state.lost) > 1:
            # The rules ask only whether the current round is merged, and the last charge lost.
            merged = state.merged * (state.merged >= state.turn.round)
            state = replace(state, merged=merged, lost=state.lost[-1:])
        struck = any(isinstance(action, st.StrikeOff) for action in actions)
        owed = [action.round for action in actions if isinstance(action, st.ChargeUpTo)]
        charged = max([site.charged, *owed]) * self.setting.dp
        return site.but(state=state, banned=site.banned or struck, charged=charged), actions

    def _restart(self, name: str, site: Site) -> Site:
        stored = max(site.stored, site.state.merged)
        return self._apply(name, site, st.Restarted(stored, site.charged))[0]

    def _crashes(self, name: str, points: list[Move]) -> list[Move]:
        if not self.setting.crashes:
            return []
        return [(facts, self._restart(name, site)) for facts, site in dict.fromkeys(points)]


def forgetful(world: tuple[Site, ...]) -> tuple[Site, ...]:
    """Drop the uploads to turns that every site has left, since nobody can open their sums."""
    oldest = min([site.state.turn for site in world])
    return tuple([_forget(site, oldest) for site in world])


@cache
def _forget(site: Site, oldest: Turn) -> Site:
    return site.but(sent=frozenset(each for each in site.sent if each[0] >= oldest))


def forget_all_sites() -> None:
    """Only between searches, since equal sites are then no longer one object."""
    _site.cache_clear()
    _forget.cache_clear()


def _vouched(own: Turn, others) -> int:
    return max([own.round, *sorted(each.turn.round for each in others.values())[:-1]])


def _signed_ready(position: Position | None, turn: Turn) -> bool:
    if position is None or position.turn > turn:
        return False
    if position.turn == turn:
        return position.again == "ready"
    return position.onward != "finished" if turn.slot else position.onward == "ready"


class Search:
    """The worlds that a setting can reach, each expanded when an observer first gets there."""

    def __init__(self, setting: Setting) -> None:
        self.model = Model(setting)
        self.worlds = [self.model.start]
        self._numbers, self._labels, self._facts = {self.model.start: 0}, {}, []
        self._edges = cache(self._expand)

    def violation(self, observer) -> tuple[str, list] | None:
        """What the observer objects to on a shortest path, with that path's facts."""
        queue, came_from, judged = [(0, None)], {(0, None): None}, {}
        for here in queue:
            world, memory = here
            verdicts = judged.setdefault(memory, {})
            for label, targets in self._edges(world):
                if label not in verdicts:
                    try:
                        verdicts[label] = self._observe(observer, memory, label)
                    except ob.Violation as violation:
                        path = list(self._facts[label])
                        while came_from[here]:
                            here, label = came_from[here]
                            path[:0] = self._facts[label]
                        return str(violation), path
                for target in targets:
                    if (there := (target, verdicts[label])) not in came_from:
                        came_from[there] = here, label
                        queue.append(there)
        return None

    def _observe(self, observer, memory, label: int):
        for fact in self._facts[label]:
            memory = observer(self.model, memory, fact)
        return memory

    def _expand(self, number: int) -> list[tuple[int, set[int]]]:
        edges = {}
        for facts, world in self.model.moves(self.worlds[number]):
            if (target := self._numbers.setdefault(world, len(self.worlds))) == len(self.worlds):
                self.worlds.append(world)
                assert target < 20_000, "The state grows without bound."
            if (label := self._labels.setdefault(facts, len(self._facts))) == len(self._facts):
                self._facts.append(facts)
            edges.setdefault(label, set()).add(target)
        return list(edges.items())

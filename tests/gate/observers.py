"""The guarantees, each as an observer of what sites are told and do. None sees a site's state.

An observer takes its memory, which starts as None, and a fact. It returns its new memory.
"""

from dataclasses import dataclass

from secure_fl.protocol.sums import Turn

fact = dataclass(frozen=True, slots=True)


class Violation(Exception):
    pass


@fact
class Receipts:
    site: str
    signed: tuple[tuple[int, str], ...]
    """The round and receipt that each of the other members has signed."""
    members: int


@fact
class Moved:
    """The site's signed position names a new turn."""

    site: str
    turn: Turn
    vouched: int
    """The furthest round that the site had reached, or that two others say they have."""
    deserted: bool
    """Whether so many mates have signed that they upload no more that no sum is possible."""


@fact
class Began:
    site: str
    aside: bool
    """Whether its job has found its own labels wrong."""
    back: tuple[str, ...] | None
    """If it trains from its last good model, the sites that have signed that they stand aside."""


@fact
class Charged:
    site: str
    round: int
    capped: bool


@fact
class Trained:
    site: str
    round: int


@fact
class Stored:
    site: str


@fact
class Sent:
    site: str
    turn: Turn
    values: str
    members: tuple[str, ...]
    all_ready: bool
    banned: bool
    outcome: str
    undone: bool


@fact
class Opened:
    site: str
    round: int
    own: str
    others: bool
    slot: int


@fact
class Finished:
    site: str
    vouched: int
    asked: bool
    """Whether the site's own operator or budget ended the run."""


@fact
class Cleared:
    site: str


def forbid(happened: object, what: str) -> None:
    if happened:
        raise Violation(what)


def one_contribution(turn):
    """A pad depends on the epoch, turn and members. Any two uploads may share their epoch."""

    def observer(model, first, fact):
        if not (isinstance(fact, Sent) and (fact.site, fact.turn) == ("site-a", turn)):
            return first
        values, members = first or (fact.values, fact.members)
        forbid(values != fact.values and members == fact.members, "reused pad")
        forbid(values != fact.values, "second contribution")
        forbid(members != fact.members, "second set of members")
        return values, members

    return observer


def one_charge(round_):
    def observer(model, done, fact):
        match fact:
            case Charged("site-a", each) if each == round_:
                forbid(done, "double charge")
                return "charged"
            case Trained("site-a", each) if each == round_ and model.setting.dp:
                forbid(not done, "trained uncharged")
                forbid(done == "trained", "trained twice")
                return "trained"
        return done

    return observer


def steps_are_paid(model, charged, fact):
    """Remembers the last round that was charged."""
    if isinstance(fact, Charged):
        forbid(fact.round <= (charged or 0), "double charge")
        return fact.round
    if isinstance(fact, Sent):
        forbid(fact.turn.belongs_to != charged, "sent uncharged")
    return charged


def steps_are_answered(model, begun, fact):
    """Remembers how many steps the site has begun since it last had the sum of one."""
    if isinstance(fact, Moved) and fact.turn.slot:
        forbid((begun or 0) >= model.setting.most_alone, "budget wasted")
        return (begun or 0) + 1
    return None if isinstance(fact, Opened) and fact.slot else begun


def few_lost(model, charges, fact):
    """Remembers how many rounds were charged since the job last stored one."""
    if isinstance(fact, Charged):
        forbid((charges or 0) >= model.setting.most_alone, "budget lost")
        return (charges or 0) + 1
    return None if isinstance(fact, Stored) else charges


def each_act(model, memory, fact):
    """The guarantees that need no memory."""
    match fact:
        case Sent():
            forbid(len(fact.members) < (2 if len(model.setting.epochs) > 1 else 3), "few members")
            forbid(fact.turn.slot and len(fact.members) < 3, "vote without every site")
            forbid(fact.undone, "an update that peers know")
            forbid(not fact.all_ready, "a member was not ready")
            forbid(fact.banned and not fact.turn.slot, "sent to a struck-off cohort")
        case Charged():
            forbid(fact.capped, "past the budget")
        case Moved():
            forbid(fact.turn.round > fact.vouched + model.setting.most_alone + 1, "jump")


def no_early_end(model, memory, fact):
    if isinstance(fact, Finished) and not fact.asked:
        forbid(fact.vouched + model.setting.most_alone < model.programme.config.rounds, "early end")


def few_changes(model, memory, fact):
    if not (isinstance(fact, Sent) and fact.site == "site-a") or fact.turn.slot:
        return memory
    members, changes = memory or (model.programme.sites, 0)
    changes += fact.members != members
    forbid(changes > model.setting.changes, "many changes of members")
    return fact.members, changes


def going_back(model, memory, fact):
    """Remembers who was missing from a sum, and for whom the site has gone back in this turn."""
    missing, signed, ever = memory or (frozenset(), None, False)
    match fact:
        case Began(_, aside, back):
            forbid(aside, "trained on wrong labels")
            forbid(ever and back is not None, "went back twice")
            signed, ever = back, ever or back is not None
        case Sent(_, _, _, members):
            missing |= set(model.programme.sites) - set(members)
            forbid(signed is not None and missing - set(signed), "a site that differs")
    return missing, signed, ever


def finished_is_final(model, finished, fact):
    if fact.site != "site-a":
        return finished
    forbid(finished and isinstance(fact, Moved | Charged | Trained), "worked after finishing")
    return finished or isinstance(fact, Finished) or None


def one_outcome(model, outcome, fact):
    if not (isinstance(fact, Sent) and fact.site == "site-a"):
        return outcome
    forbid(outcome and fact.outcome != outcome, "second outcome")
    return fact.outcome or None


def no_long_stretch(model, memory, fact):
    """Remembers the rounds begun since a sum that counts, and the last sum of the cohort."""
    if fact.site != "site-a":
        return memory
    (alone, last), most = memory or (frozenset(), None), model.setting.most_alone
    match fact:
        case Moved(_, Turn(round_, 0), _, deserted):
            forbid(sum(r < round_ for r in alone) >= most and not deserted, "budget wasted")
            alone |= {round_}
        case Sent(_, turn) if not turn.slot:
            forbid(sum(r < turn.round for r in alone) >= most, "upload after a long stretch")
        case Opened(_, round_, own, others):
            alone, last = frozenset() if others else alone, (round_, own) if own else last
        case Receipts(_, signed, members) if signed.count(last) >= min(2, members - 1) > 0:
            alone = frozenset(r for r in alone if r > last[0])
        case Cleared():
            alone = frozenset()
    return alone, last


def splits_stop(model, memory, fact):
    """Remembers the last sum of the cohort, and whether the site has seen two that differ."""
    if fact.site != "site-a":
        return memory
    seen, split = memory or ((), False)
    match fact:
        case Opened(_, round_, own) if own:
            split, seen = split or _differ((*seen, (round_, own))), ((round_, own),)
        case Receipts(_, signed):
            split = split or _differ((*seen, *signed))
        case Sent(_, turn):
            forbid(split and not turn.slot, "upload after split sums")
        case Cleared():
            split = False
    return () if split else seen, split


def not_far_ahead(model, memory, fact):
    """Remembers what each site has trained since it last opened a sum, and the newest such sum.

    A mate that has missed a sum still holds that round's training unmerged, which hides the site.
    """
    (trained, summed), weight = memory or (frozenset(), 0), model.programme.weight
    match fact:
        case Trained(site, round_):
            trained |= {(site, round_)}
        case Opened(site, round_, own) if own:
            trained, summed = frozenset(t for t in trained if t[0] != site), max(summed, round_)
        case Sent(site, Turn(round_, 0), _, members):
            own = weight(*(r for s, r in trained if s == site and summed < r < round_))
            mates = [weight(*(r for s, r in trained if s == m)) for m in members if m != site]
            allowed = model.setting.most_alone * weight(round_)
            forbid(own > max(mates) + allowed + 1e-6, "upload far ahead")
    return trained, summed


def _differ(sums) -> bool:
    return len(set(sums)) > len(dict(sums))

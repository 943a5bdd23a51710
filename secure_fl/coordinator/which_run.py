"""A coordinator whose folder holds no begun run asks the sites which run they serve."""

from collections import defaultdict
from collections.abc import Mapping

from pydantic import ValidationError

from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.switchboard import Switchboard
from secure_fl.federation.progress import Listener, Notice, Paused, Resumed
from secure_fl.federation.resumed import from_agreed, resumed
from secure_fl.liveness import Clock
from secure_fl.network.served import Served
from secure_fl.planning.complete import unplanned
from secure_fl.storage.run_state import RunState

_QUIET_SECONDS = 30.0
_NOT_YET = "Each must approve this study file, and then run `secure-fl serve` or `join`."
_TAKING_UP = (
    "The coordinator needs two sites to tell it whether they serve an earlier run. If only one is "
    "left of such a run, it can end it with `secure-fl finish`."
)


def ask_which_run(new: RunState, board: Switchboard, listener: Listener, clock: Clock) -> RunState:
    """Wait until the sites' answers choose between `new` and an earlier run."""
    heard, awaited, quiet_until = dict[str, Served](), tuple[str, ...](), clock() + _QUIET_SECONDS
    while True:
        board.news.clear()
        before, heard = heard, dict(board.served)
        for site, served in heard.items():
            if served != before.get(site) and served.run not in (None, new.run):
                other = "" if _settings(new.config, served) else ", but with another study file"
                listener(Notice(f"{site} serves the earlier run {served.run}{other}."))
        if chosen := choose_run(new, heard):
            break
        missing = tuple(s for s in board.sites if s not in _valid(new.config, heard))
        if clock() >= quiet_until and missing != awaited:
            earlier = any(each.run not in (None, new.run) for each in heard.values())
            why = _TAKING_UP if earlier else _NOT_YET
            listener(Paused(awaited := missing, why, dict.fromkeys(missing, "fault")))
        board.news.wait(0.5)
    if awaited:
        listener(Resumed())
    if chosen.run != new.run:
        text = f"This coordinator takes up run {chosen.run}, and goes on from where the sites are."
        listener(Notice(f"{text} Its journal lacks the earlier rounds."))
    for site, served in heard.items():
        if served.run not in (None, chosen.run):
            listener(Notice(f"{site} takes part only with `join --new-run {chosen.run}`."))
    return chosen


def choose_run(new: RunState, answers: Mapping[str, Served]) -> RunState | None:
    """The earlier run that two sites serve, or else `new`. None while more answers are needed."""
    sites, valid = new.config.sites, _valid(new.config, answers)
    enough, earlier = min(2, len(sites)), defaultdict[object, list[str]](list)
    for site in valid:
        if (served := answers[site]).run not in (None, new.run):
            earlier[served.run, served.study].append(site)
    if len(most := max(earlier.values(), key=len, default=[])) >= enough:
        status = "running" if any(answers[site].opened for site in most) else "starting"
        found = {"run": answers[most[0]].run, "status": status, "config": valid[most[0]]}
        return new.model_copy(update=found)
    # A site that an amendment adds serves no run yet, so it must not outvote one that does.
    return new if len(valid) >= (len(sites) if earlier else enough) else None


def _valid(stated: StudyConfig, answers: Mapping[str, Served]) -> dict[str, StudyConfig]:
    return {site: found for site, each in answers.items() if (found := _settings(stated, each))}


def _settings(stated: StudyConfig, served: Served) -> StudyConfig | None:
    """The settings of the site's run, unless the coordinator's file contradicts them."""
    config = stated
    if served.kept:
        try:
            config = resumed(from_agreed(stated.agreed() | served.kept), stated)
        except (ValidationError, TypeError):
            return None
    return config if unplanned(config).digest().hex() == served.study else None

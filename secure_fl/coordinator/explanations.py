"""The driver's words for what a site's code or reply means."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from secure_fl.config.dp import STARTER_CAP
from secure_fl.config.study import StudyConfig
from secure_fl.errors import SecureFLError
from secure_fl.federation.codes import LOST
from secure_fl.federation.global_model import newest_global
from secure_fl.federation.lines import count
from secure_fl.federation.meanings import MEANINGS
from secure_fl.federation.messages import FailedTag, Reply
from secure_fl.federation.problem import PROBLEM
from secure_fl.federation.site_log import LOG
from secure_fl.protocol.errors import PeerError
from secure_fl.protocol.position import Position, Readiness, read_position
from secure_fl.protocol.wire import parse
from secure_fl.storage.run_state import SITES, RunState

_CLEAR = "Its operator can look into that, and then run `secure-fl clear`."

HELD_BACK: dict[Readiness, str] = {
    "passed": "is past this round, which the other sites have yet to reach.",
    "aside": "has found that its labels, or the weights that it sent, disagree with its peers' "
    "(`labels_disagree`), and stands aside until its operator has put that right.",
    "lost": "cannot send this round's update",
    "undone": "undid this round's training, and a sum with its last model would expose its mates",
    "regrouped": "has sent this round's update for other members",
    "members": "does not accept these members: they are too few, or have changed too often. Its "
    "policy's `smallest_cohort` and `member_changes` say which it accepts.",
    "waiting": f"has gone too long without a sum, and waits. {_CLEAR}",
    "stopped": f"was sent wrong sums of its own cohort, and sums with it no more. {_CLEAR}",
}
LACKS_UNITS = (
    "has a home from before the vote of `fca_binary`, and lacks the local units, so no sum can "
    "include it. Restore a later copy of its home, or drop it from `sites`."
)
UNSURE = (
    "has not seen that the study is over. Its operator can end its run with `secure-fl finish`."
)


def site_error(state: RunState, out: Path, site: str, reply: Reply) -> SecureFLError:
    meaning, resources = MEANINGS[reply.code], state.config.resources_at(site)
    text = f"site {reply.about or site} {meaning.text.format(device=resources.wanted_device)}"
    if reply.code in LOST or reply.about:
        return meaning.error(text)
    if not state.simulated:
        return meaning.error(f"{text} See {LOG} in that site's own folder.")
    # A simulated site's folder is on this machine, and this file never names a patient.
    folder = out / SITES / site
    with contextlib.suppress(OSError):
        if reply.code in ("config", "ledger", "damaged", "policy_file", "identity"):
            return meaning.error(f"site {site}: {(folder / PROBLEM).read_text('utf-8')}")
    return meaning.error(f"{text} See {folder / LOG}.")


def describe_failed_tag(site: str, failure: FailedTag) -> str:
    what = "all sites" if failure.cohort is None else f"cohort {failure.cohort}"
    then = "It will not decrypt that sum again." if failure.banned else "A new epoch follows."
    return (
        f"At {site}, the sum of {what} failed its tag, so the aggregator or a site in that "
        f"sum is at fault. {then}"
    )


def describe_restored(site: str, round_: int, held: int) -> str:
    return (
        f"{site} is back with a copy of its home from round {round_}, though it had stored round "
        f"{held}. It goes on from that model, and under DP still pays for the rounds between."
    )


def describe_loss(site: str, lost: int, rounds: int) -> str:
    return (
        f"{site} has lost the privacy budget of {lost} of the {count(rounds, 'round')}: it was "
        "charged, and its training failed. Such a round is not trained or charged again."
    )


def last_positions(endings: Mapping[str, str]) -> dict[str, Position]:
    positions = {}
    for site, ending in endings.items():
        with contextlib.suppress(PeerError):
            positions[site] = read_position(parse(bytes.fromhex(ending)))
    return positions


def describe_global(config: StudyConfig, endings: Mapping[str, str]) -> str:
    positions = last_positions(endings)
    if (newest := newest_global(config, positions.values())) is None:
        return "There is no global model: in no round did most sites accept any sum."
    cohorts = ", ".join(map(str, newest.cohorts))
    text = f"The global model is the mean of cohort {cohorts} in round {newest.round}."
    lacking = [
        s for s, each in positions.items() if each.endorsed != (newest.round, *newest.cohorts)
    ]
    return text + f" {', '.join(lacking)} missed that round, and exported none." * bool(lacking)


def spending_notice(config: StudyConfig) -> str | None:
    """Return what to tell whoever starts a real study, who cannot see the sites' ledgers."""
    if config.rehearsal:
        return "This is a rehearsal on generated images: no site's data or ledger is touched."
    budgets = [dp.epsilon for site in config.sites if (dp := config.dp_at(site.name))]
    if not budgets:
        return None
    return (
        f"This study spends epsilon {max(budgets):g} at a site, and that never comes back. It is "
        f"{max(budgets) / STARTER_CAP:.0%} of the starter policy's lifetime cap of "
        f"{STARTER_CAP:g}; each site's log gives the share of its own cap. "
        "To try a study without spending any, add --rehearse."
    )

"""More rounds for a run that this site has finished. Only its own operator can allow them."""

from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.federation import events
from secure_fl.federation.amendment import check_extension
from secure_fl.federation.codes import Refusal
from secure_fl.federation.recorder import Recorder, typed
from secure_fl.gate.budget import intact_ledger
from secure_fl.privacy.accounting import epsilon
from secure_fl.privacy.plan import Earlier, possible_plans
from secure_fl.storage.journal import read_journal
from secure_fl.storage.policy import Policy


def is_final(journal: Recorder) -> bool:
    """Whether the site has finished the run as it now stands."""
    finished, extended = journal.last(events.Finished), journal.last(events.Extended)
    return finished is not None and (extended is None or finished.planned == extended.rounds)


def extension(
    config: StudyConfig, policy: Policy, home: Path, folder: Path, journal: Recorder, begun: int
) -> events.Extended | None:
    """Return the journal line for `config`, if it extends the run. `begun` is the last round.

    Until the site trains again, one extension may replace another, which a peer may have refused.
    """
    pinned, finished = journal.last(events.Pinned), journal.last(events.Finished)
    if not (pinned and finished) or pinned.config.digest() == config.digest():
        return None
    pending = None if is_final(journal) else journal.last(events.Extended)
    before = pending.rounds_before if pending else pinned.config.rounds
    if config.rounds <= before or (pending and begun > pending.round):
        return None
    try:
        check_extension(pinned.config, config)
    except ConfigError as error:
        raise Refusal("changed", str(error)) from None
    _require_consent(config.digest().hex(), policy, folder)
    after = max(begun, finished.round)
    _require_budget(config, policy, home, pinned.run, after)
    return events.Extended(round=after, rounds_before=before, rounds=config.rounds)


def _require_consent(longer: str, policy: Policy, folder: Path) -> None:
    """Require a newly listed hash. Listing both from the start allows either, not both."""
    if longer not in policy.configurations:
        raise Refusal("policy_configurations")
    pins = [line for line in map(typed, read_journal(folder)) if isinstance(line, events.Pinned)]
    listed = pins[0].policy.configurations if pins[0].policy else ()
    shorter = {pin.digest for pin in pins} - {longer}
    if longer in listed and not shorter.isdisjoint(policy.configurations):
        raise Refusal(
            "policy_configurations",
            "The policy listed both lengths of this study when the run began, which is no consent "
            f"to extend it. To agree, take {', '.join(sorted(shorter))} out of `configurations`.",
        )


def _require_budget(config: StudyConfig, policy: Policy, home: Path, run: str, after: int) -> None:
    dp = config.dp_at(policy.site)
    if not (dp and (ledger := intact_ledger(home))):
        return
    plans = possible_plans(config, policy.site, Earlier(after, tuple(ledger.releases(run))))
    delta, cap = min(dp.delta, policy.delta_cap), policy.epsilon_cap or dp.epsilon
    total = max(epsilon([*ledger.releases(), *p.releases_from(after + 1)], delta) for p in plans)
    if total > cap:
        raise Refusal(
            "policy_budget",
            f"The further rounds would take epsilon to {total:.2f}, past the lifetime cap of "
            f"{cap:g}. Nothing was spent.",
        )

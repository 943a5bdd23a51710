"""What an audit must say of a run that an earlier release made, in full or in part."""

from collections.abc import Iterator

from secure_fl.audit.cautions import Cautions
from secure_fl.audit.evidence import Evidence
from secure_fl.audit.log import FIRST_RELEASE, ONE_SUM_WIRE, Log
from secure_fl.audit.words import listed
from secure_fl.config.base import spell
from secure_fl.config.limits import beyond_limits
from secure_fl.federation.pinned import Pinned
from secure_fl.privacy.guarantee import voided


def why_void(log: Log | None, site: str) -> str | None:
    """Say why the settings in `log` voided DP at `site`, if they did."""
    configs = (pin.config for pin in (log.all(Pinned) if log else ()))
    reasons = (voided(config, site) for config in configs if site in config.site_names)
    return next(filter(None, reasons), None)


def void_guarantees(evidence: Evidence) -> Iterator[str]:
    return filter(None, (why_void(evidence.lead, name) for name in evidence.subjects))


def earlier_protocol(evidence: Evidence) -> Iterator[str]:
    if any(pin.wire < ONE_SUM_WIRE for log in evidence.logs for pin in log.all(Pinned)):
        yield (
            "Some or all of this run used an earlier version of the protocol, whose keys were "
            "agreed with X25519 alone. A later quantum computer could open recorded traffic. This "
            "page describes today's keys, positions and status replies, which differ in detail."
        )


def old_release_cautions(evidence: Evidence) -> Cautions:
    pins = [pin for log in evidence.logs for pin in log.all(Pinned)]
    if not (old := [pin for pin in pins if pin.release == FIRST_RELEASE]):
        return
    yield (
        "old_release",
        f"Release {FIRST_RELEASE} {'made' if len(old) == len(pins) else 'began'} this run. Its "
        "sites trusted the coordinator, which could single out an update, waste the privacy "
        "budget, probe labels or overwrite a finished model. It kept no record of refused jobs, "
        "and could miss a lost ledger. These records cannot rule all that out.",
    )
    if keys := [spell(key) for key in beyond_limits(old[0].config)]:
        yield "beyond_limits", f"Later releases refuse this study's {listed(keys)} as unsafe."

"""Leakage and the canary bound, measured when an audit first asks and then kept."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

from secure_fl.audit.cautions import sites_by_dp
from secure_fl.audit.evidence import Evidence, SiteEvidence
from secure_fl.audit.words import listed
from secure_fl.config.study import StudyConfig
from secure_fl.config.trust import needs_trust, untrusted
from secure_fl.errors import ConfigError, DataError, InputError, SecureFLError
from secure_fl.files.records import (
    Record,
    StorageError,
    Versioned,
    parse_record,
    read_record,
    write_record,
)
from secure_fl.leakage.membership import Leakage, read_leakage
from secure_fl.leakage.one_run import CanaryResult

CANARY_FILE = "canary.json"

Progress = Callable[[str], None]


class Canary(Record):
    """One canary audit, which stands for all sites with the same DP settings."""

    sites: tuple[str, ...]
    result: CanaryResult


class _Canaries(Versioned):
    configuration: str
    audits: tuple[Canary, ...]


def device_for(config: StudyConfig, name: str) -> str:
    """Return the device that a site trains on, or the CPU if this machine has none such."""
    from secure_fl.jobs.device import choose_device

    try:
        return choose_device(config.resources_at(name).wanted_device)
    except SecureFLError:
        return "cpu"


def outside_code_of(config: StudyConfig) -> str | None:
    """Return the first code in a stored study that may not run without the user's trust."""
    model, training = config.model, config.training
    factories = filter(None, (training.loss, *training.transforms, *training.metrics))
    named = [(model.backbone, model.arguments), *((f.factory, f.arguments) for f in factories)]
    return next((name for name, arguments in named if needs_trust(name, arguments)), None)


def refuse_outside_code(evidence: Evidence, leakage: bool, canaries: bool) -> None:
    """Raise if an attack would train with code that the audited folder names."""
    sites = [site for run in (*evidence.earlier, evidence) for site in run.sites.values()]
    configs = [site.state.config for site in sites if leakage and site.state]
    configs += [evidence.lead.pinned.config] if canaries and evidence.lead else []
    for code in filter(None, map(outside_code_of, configs)):
        raise untrusted(evidence.folder, code, ". Otherwise leave out leakage and canaries")


def leakage_of(site: SiteEvidence | None, measure: bool, progress: Progress) -> Leakage | str:
    """Return the membership attack's result, or a sentence that says why there is none."""
    if site is None:
        return "Only the site can measure it, and it handed over no extract."
    if not site.log.sound:
        return "Its journal cannot be relied on."
    if site.extract:
        return _from_extract(site.extract.leakage)
    if not (site.folder and site.log.finished):
        return "The site has not finished, so it has no final model."
    with contextlib.suppress(InputError):  # A damaged result is measured again.
        if kept := read_leakage(site.folder):
            return kept
    if not measure:
        return "This audit was asked not to measure it."
    return _measure(site, site.folder, progress)


def _from_extract(fields: object) -> Leakage | str:
    if fields is None:
        return "Only the site can measure it, and its extract leaves the result out."
    try:
        return parse_record(json.dumps(fields), Leakage, "the extract")
    except InputError:
        return "This release cannot read the result in its extract."


def _measure(site: SiteEvidence, folder: Path, progress: Progress) -> Leakage | str:
    name, state = site.log.name, site.state
    if not state or state.config.agreed() != site.log.pinned.config.agreed():
        return "site.json, which says where its data is, is missing or is not this run's."
    progress(f"Measuring leakage at {name}")
    from secure_fl.leakage.measure import NotMeasurable, measure_leakage

    device = device_for(state.config, name)
    try:
        return measure_leakage(state.config, name, folder, split_folder=site.home, device=device)
    except NotMeasurable as error:
        return f"{str(error).rstrip('.')}."
    except DataError:
        # Its text may name a patient.
        return "Its data cannot be read from this machine. The command secure-fl check says why."
    except SecureFLError:
        return "Its model cannot be built on this machine. The command secure-fl check says why."
    except OSError:
        return "Its folder cannot be read or written."


def canaries_of(
    evidence: Evidence, out: Path, canaries: int | None, progress: Progress
) -> tuple[Canary, ...]:
    """Run the canary audits if `canaries` is given; otherwise return the stored ones."""
    if not evidence.lead:
        return ()
    pinned = evidence.lead.pinned
    if canaries is None:
        with contextlib.suppress(StorageError):
            kept = read_record(out / CANARY_FILE, _Canaries)
            return kept.audits if kept.configuration == pinned.digest else ()
        return ()
    alike = sites_by_dp(pinned.config, evidence.subjects)
    if not alike:
        raise ConfigError(
            "--canary: this run had no DP, so there is no claim to test. Leave it out."
        )
    from secure_fl.leakage.canary import canary_audit

    audits = []
    for sites in alike:
        progress(f"Training on canaries with the DP settings of {listed(sites)}")
        device = device_for(evidence.state.config if evidence.state else pinned.config, sites[0])
        result = canary_audit(pinned.config, sites[0], canaries=canaries, device=device)
        audits.append(Canary(sites=sites, result=result))
    write_record(out / CANARY_FILE, _Canaries(configuration=pinned.digest, audits=tuple(audits)))
    return tuple(audits)

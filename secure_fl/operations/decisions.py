"""The operator's decisions on a study: to approve, decline or revoke it."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from secure_fl.errors import ConfigError, InputError
from secure_fl.operations.approval import Choices, PolicyUpdate, propose_update
from secure_fl.operations.datasets import typed_path
from secure_fl.operations.studies import Study, find_study, list_studies, refresh, with_weights
from secure_fl.planning.complete import unplanned
from secure_fl.site.coordinators import (
    forget_coordinator,
    read_coordinators,
)
from secure_fl.storage.approvals import Approval, approval_path, read_approvals
from secure_fl.storage.dismissals import Dismissal, write_dismissal
from secure_fl.storage.policy_file import load_terms


def review(
    home: Path,
    name: str,
    *,
    dataset: str | None = None,
    data: str | None = None,
    weights: str | None = None,
    share_metrics: bool = False,
    replace_data: bool = False,
) -> PolicyUpdate:
    """Say what approving a study would allow. It writes nothing, runs no code and reads no data."""
    return review_with(home, name, Choices(data, dataset, share_metrics, replace_data), weights)


def review_with(home: Path, name: str, choices: Choices, weights: str | None) -> PolicyUpdate:
    study, site = find_study(home, name), load_terms(home).site
    if study.config is None:
        raise ConfigError(f"{study.hash[:12]}: {study.problem}")
    if awaited := [each for each, key in study.roster.items() if not key and study.offered]:
        raise InputError(
            f"{', '.join(awaited)} must enrol before this study can be approved, since an approval "
            "covers every site's key. Try again later."
        )
    earlier = study.approval.weights if study.approval else None
    config = with_weights(study.config, weights or earlier)
    if weights and (config is study.config or not typed_path(weights).exists()):
        cause = "the study starts from no local model" if config is study.config else "is missing"
        raise InputError(f"--weights {weights}: {cause}. Correct it, or leave it out.")
    if study.approval and not study.offered:
        config = study.approval.stated.applied(config, site)
    url = choices.coordinator or study.coordinator
    return propose_update(config, site, home, replace(choices, coordinator=url, proposed=True))


def to_decide(home: Path, name: str | None) -> str:
    """Return a study's hash, asking the coordinators if need be. Without a name, the one study
    that awaits a decision is meant.
    """
    with contextlib.suppress(InputError):
        return find_study(home, name or "").hash
    problems = refresh(home)
    if name:
        return find_study(home, name).hash
    found = [each for each in list_studies(home) if each.offered and each.decision == "undecided"]
    found = [each for each in found if each.state == "proposed"] or found
    if len(found) > 1:
        names = ", ".join(each.hash[:12] for each in found)
        raise InputError(f"several studies are proposed: {names}. Give the hash of one.")
    if not found:
        unasked = "".join(f" {url} could not be asked: {text}" for url, text in problems.items())
        raise InputError(f"no study awaits a decision. Give a study's file or hash.{unasked}")
    return found[0].hash


def approve(
    home: Path, name: str, *, loosen: bool = False, phrase: str | None = None, **choices: Any
) -> Approval:
    """Approve what `review` shows for the same `choices`. A `phrase` must be the roster's."""
    update = review(home, name, **choices)
    if phrase is not None:
        update.require_phrase(phrase)
    update.write(loosen)
    return read_approvals(home)[update.study]


def decline(home: Path, name: str) -> None:
    """Turn down a proposed study. Its coordinator is told so at the next request."""
    study = find_study(home, name)
    if study.state == "approved" or study.approval:
        raise InputError(f"the study {study.hash[:12]} is approved. Use `secure-fl revoke`.")
    if study.state in ("enrolling", "unusable"):
        raise InputError(
            f"the study {study.hash[:12]} is {study.state}, so it cannot be approved as it is. To "
            "hear no more from its coordinator, use `secure-fl decline --forget`."
        )
    if study.state == "proposed":
        _dismiss(home, study, study.hash, "declined")


def revoke(home: Path, name: str) -> None:
    """Take an approval back. A `join` of the study sends nothing further, and ends.

    Its earlier versions go too, or the coordinator could go on by proposing one of them again.
    """
    study = find_study(home, name)
    if study.state == "revoked":
        return
    if study.state != "approved" and not study.approval:
        raise InputError(f"the study {study.hash[:12]} is not approved. Use `secure-fl decline`.")
    for version in (study, *_earlier_versions(home, study)):
        for each in {version.hash, *([version.approval.study] if version.approval else [])}:
            _dismiss(home, version, each, "revoked")
            approval_path(home, each).unlink(missing_ok=True)


def _earlier_versions(home: Path, study: Study) -> Iterator[Study]:
    """The approvals that this one has corrected or extended, and that of its own survey's plan.

    A coordinator runs one study, so its earlier proposals are versions of it, unless they finished.
    """
    for each in list_studies(home):
        if not (study.approval and each.approval) or each.approval == study.approval:
            continue
        is_earlier = each.approval.time <= study.approval.time and not each.offered
        replaced = study.coordinator and each.coordinator == study.coordinator and not each.finished
        continued = each.approval.study in study.approval.continues
        written = {
            unplanned(one.config).digest() if one.config else one.hash for one in (each, study)
        }
        if len(written) == 1 or (is_earlier and (replaced or continued)):
            yield each


def forget(home: Path, name: str) -> str:
    """Stop asking this study's coordinator, and return its address."""
    url = find_study(home, name).coordinator
    if url is None or url not in read_coordinators(home):
        raise InputError("--forget: this site asks no coordinator about that study.")
    own = (each for each in list_studies(home) if each.coordinator == url and each.offered)
    if busy := next((each for each in own if each.state == "approved" and not each.finished), None):
        raise InputError(f"--forget: {url} runs the approved study {busy.hash[:12]}. Revoke it.")
    forget_coordinator(home, url)
    return url


def _dismiss(home: Path, study: Study, name: str, decision: Literal["declined", "revoked"]) -> None:
    settings = study.config.agreed() if study.config else {}
    write_dismissal(
        home,
        Dismissal(
            study=name,
            decision=decision,
            time=datetime.now(UTC),
            settings=settings,
            coordinator=study.coordinator,
            approval=study.approval,
        ),
    )

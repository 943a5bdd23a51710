"""Agree to one study, on the data that you name. No other study and no standing term changes. It
first shows the study, and one phrase for all the sites' keys. Compare that with every other site,
in a meeting or by another channel than the one that brought the study.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import secure_fl
from secure_fl.cli.options import add_overrides, add_site
from secure_fl.cli.studies import show
from secure_fl.errors import InputError

if TYPE_CHECKING:
    from secure_fl.operations.approval import PolicyUpdate


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config",
        nargs="?",
        metavar="STUDY",
        help="its file, or a proposal's hash (default: the one proposal that awaits a decision)",
    )
    add_site(parser)
    parser.add_argument("--dataset", metavar="NAME", help="its data, from `secure-fl dataset`")
    parser.add_argument(
        "--data",
        metavar="PATH",
        help="its manifest or folder (default: the study's until now, or the site's only one)",
    )
    parser.add_argument(
        "--replace-data",
        action="store_true",
        help="let a run of this study that has begun go on with other --data",
    )
    parser.add_argument(
        "--loosen",
        action="store_true",
        help="for this study alone, relax the terms of the policy that would refuse it",
    )
    parser.add_argument(
        "--share-metrics",
        action="store_true",
        help="let this study's coordinator have losses, scores and epsilon",
    )
    add = parser.add_argument
    add(
        "--weights",
        metavar="PATH",
        help="this site's copy of the model that a proposal starts from",
    )
    add("--coordinator", metavar="URL", help="with a file: the address from which `serve` runs it")
    add("--ca", type=Path, metavar="FILE", help="trust only these certificates for that address")
    add("--phrase", metavar="WORDS", help="the phrase that the other sites have; it must match")
    add("--yes", action="store_true", help="do not ask: the keys are confirmed")
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    from secure_fl.api.sites import require_whole_hash

    if args.yes:
        require_whole_hash(args.config)
    options = {key: value for key, value in vars(args).items() if key not in ("run", "yes")}
    shown: list[PolicyUpdate] = []
    secure_fl.approve(**options, confirm=lambda update: shown.append(_confirm(args, update)))
    served = f"secure-fl serve --site {args.site}, unless that is running"
    print(f"Approved. Next: {served if shown[0].coordinator else 'secure-fl join --check'}")
    return 0


def _description(update: "PolicyUpdate") -> Iterator[str]:
    text, policy, dataset = partial(json.dumps, ensure_ascii=False), update.policy, update.dataset
    yield f"Title       {update.title or '(none)'}"
    yield f"Study hash  {update.study}"
    yield "Settings, besides defaults"
    yield from (f"  {key}: {text(value)}" for key, value in update.settings.items())
    for each in update.differences:
        yield f"Differences from {each.other}" + ": none" * (not each.changes)
        for key, (before, after) in each.changes.items():
            yield f"  {key}: {text(before)} -> {text(after)}"
    was = f"  CHANGED from {update.replaced_data}" if update.replaced_data else ""
    yield f"Data        {update.data or '(not chosen)'}{was}"
    if dataset:
        yield f"Dataset     {dataset.name}" + ", with a ledger of its own" * bool(dataset.separate)
        yield from (f"  {key}: {text(value)}" for key, value in dataset.reading.stated.items())
    if update.coordinator:
        yield f"Coordinator {update.coordinator}"
    cap = f"epsilon {policy.epsilon_cap:g}, over all studies" if policy.epsilon_cap else "none"
    yield f"Cap         {cap}"
    if cost := update.cost:
        refused = " It will be refused even if you approve it." * (not cost.affordable)
        yield f"Cost        {cost.sentence}{refused}"
    yield f"Metrics     {'go to the coordinator' if policy.share_metrics else 'stay at this site'}"
    yield f"Cohorts     {'; '.join(', '.join(cohort) for cohort in policy.cohorts)}"
    yield f"Kept in     {update.file}"


def _confirm(args: argparse.Namespace, update: "PolicyUpdate") -> "PolicyUpdate":
    from secure_fl.network.keys import fingerprint

    show(*_description(update))
    print("Fingerprints")
    width = max(map(len, update.roster))
    for site, key in update.roster.items():
        note = "  CHANGED" if site in update.replaced_keys else "  this site" * (site == args.site)
        print(f"  {site:<{width}}  {fingerprint(key)}{note}")
    print(f"Phrase      {update.phrase}")
    if update.roster_known:
        print("You have confirmed these very sites and keys before.")
    for key, (present, needed) in update.loosened.items():
        print(f"Looser term {key}: {json.dumps(present)} -> {json.dumps(needed)}, for this study")
    show(*(f"Warning: {warning}" for warning in update.warnings))
    # In the last two cases nothing can be approved, and the error that follows says why.
    if args.yes or update.lacking or (update.loosened and not args.loosen):
        return update
    question = "Has every site listed above read out this same phrase, and do you approve? [y/N] "
    if update.roster_known or args.phrase:
        question = "Do you approve? [y/N] "
    with suppress(EOFError):
        if sys.stdin and sys.stdin.isatty() and input(question).strip().lower() in ("y", "yes"):
            return update
    raise InputError("nothing was changed. Compare the phrase; then answer y, or add --yes.")

"""Agree to one study, on the data that you name. No other study and no standing term changes. It
first shows the study, and each key's fingerprint: confirm it with that site, by telephone or
another channel than the one that brought the file.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import secure_fl
from secure_fl.cli.options import add_config, add_overrides, read_study
from secure_fl.config.text import visible
from secure_fl.errors import InputError

if TYPE_CHECKING:
    from secure_fl.operations.approval import PolicyUpdate


def add_options(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--site", required=True, metavar="NAME", help="this site's name")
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
    parser.add_argument(
        "--yes", action="store_true", help="do not ask: the fingerprints are confirmed"
    )
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    config, confirm = read_study(args), partial(_confirm, args)
    secure_fl.approve(
        config,
        site=args.site,
        data=args.data,
        loosen=args.loosen,
        share_metrics=args.share_metrics,
        replace_data=args.replace_data,
        confirm=confirm,
    )
    print("Approved. Next: secure-fl join --check")
    return 0


def _description(update: "PolicyUpdate") -> Iterator[str]:
    show, policy = partial(json.dumps, ensure_ascii=False), update.policy
    yield f"Title       {update.title or '(none)'}"
    yield f"Study hash  {update.study}"
    yield "Settings, besides defaults"
    yield from (f"  {key}: {show(value)}" for key, value in update.settings.items())
    for each in update.differences:
        yield f"Differences from {each.other}" + ": none" * (not each.changes)
        for key, (before, after) in each.changes.items():
            yield f"  {key}: {show(before)} -> {show(after)}"
    was = f"  CHANGED from {update.replaced_data}" if update.replaced_data else ""
    yield f"Data        {update.data}{was}"
    cap = f"epsilon {policy.epsilon_cap:g}, over all studies" if policy.epsilon_cap else "none"
    yield f"Cap         {cap}"
    yield f"Metrics     {'go to the coordinator' if policy.share_metrics else 'stay at this site'}"
    yield f"Cohorts     {'; '.join(', '.join(cohort) for cohort in policy.cohorts)}"
    yield f"Kept in     {update.file}"


def _confirm(args: argparse.Namespace, update: "PolicyUpdate") -> None:
    from secure_fl.network.keys import fingerprint

    for line in _description(update):
        # The study's author wrote much of this, and must not be able to forge a line.
        print(visible(line).replace("\n", "\\n"))
    print("Fingerprints")
    width = max(map(len, update.roster))
    for site, key in update.roster.items():
        note = "  CHANGED" if site in update.replaced_keys else "  this site" * (site == args.site)
        print(f"  {site:<{width}}  {fingerprint(key)}{note}")
    for key, (present, needed) in update.loosened.items():
        print(f"Looser term {key}: {json.dumps(present)} -> {json.dumps(needed)}, for this study")
    for warning in update.warnings:
        print(f"Warning: {warning}")
    if args.yes or (update.loosened and not args.loosen):
        return
    question = "Has each site confirmed its fingerprint, and do you approve? [y/N] "
    with suppress(EOFError):
        if sys.stdin and sys.stdin.isatty() and input(question).strip().lower() in ("y", "yes"):
            return
    raise InputError("nothing was changed. Confirm the fingerprints; answer y or add --yes.")

"""Use an invitation: make this hospital's key if it has none, enrol it with the coordinator, and
fetch the proposed study. Nothing of the study runs, and no data is read, until you approve it.
"""

import argparse
import sys
from pathlib import Path

import secure_fl
from secure_fl.cli.studies import show, summary
from secure_fl.errors import InputError

_LONGEST = 2**16


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("invitation", metavar="INVITATION", help="the line, a file that holds it, or - for stdin")
    add("--site", metavar="NAME", help="refuse it unless it is for this site, which has a home")
    add(
        "--ca",
        type=Path,
        metavar="FILE",
        help="trust only the certificates in FILE to vouch for this coordinator",
    )


def run(args: argparse.Namespace) -> int:
    enrolled = secure_fl.enrol(_line(args.invitation), site=args.site, ca=args.ca)
    show(f"{enrolled.site} has enrolled with {enrolled.coordinator}. Back up {enrolled.home}.")
    if enrolled.study:
        show(*summary(enrolled.study))
    show(*(f"Warning: {text}" for text in enrolled.warnings))
    early = enrolled.study and enrolled.study.state == "enrolling"
    when = "Next, once every site has enrolled" if early else "Next"
    print(f"{when}: secure-fl approve --site {enrolled.site} --data PATH")
    return 0


def _line(given: str) -> str:
    from secure_fl.network.invitation import PREFIX

    if given == "-":
        return sys.stdin.readline(_LONGEST)
    if PREFIX in given:
        return given
    try:
        with Path(given).open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(_LONGEST)
    except OSError:
        raise InputError(
            f"that is neither an invitation, which begins with `{PREFIX}`, nor a file with one."
        ) from None

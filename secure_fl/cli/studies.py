"""List the studies that this site has been proposed or has decided on. It first asks each
coordinator for its present proposal. With STUDY, show that one's settings, sites and phrase.
"""

import argparse
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from secure_fl.cli.options import add_site
from secure_fl.config.text import visible

if TYPE_CHECKING:
    from secure_fl.operations.studies import Study


_NOT_NOW = ", which does not propose it now"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", nargs="?", metavar="STUDY", help="a hash, or its first 8 digits")
    add_site(parser)
    parser.add_argument("--offline", action="store_true", help="ask no coordinator")
    parser.add_argument("--partners", action="store_true", help="list the confirmed keys instead")


def run(args: argparse.Namespace) -> int:
    from secure_fl.api.sites import home_of_site
    from secure_fl.operations.studies import find_study, list_studies, partners, refresh

    home = home_of_site(args.site)
    if args.partners:
        lines = [f"{p.name}  {p.fingerprint}  in {len(p.studies)} approved" for p in partners(home)]
        show(*lines or ["This site has confirmed no other site's key."])
        return 0
    problems = {} if args.offline else refresh(home)
    studies = [find_study(home, args.study)] if args.study else list_studies(home)
    for study in studies:
        show(*summary(study), *(_details(study) if args.study else ()))
    if not studies:
        print("This site has no study. `secure-fl enrol` takes an invitation to one.")
    over = {each.coordinator for each in studies if each.offered and each.finished}
    for url, text in problems.items():
        if url not in over:
            show(f"Warning: {url} could not be asked for its present proposal: {text}")
    return 0


def show(*lines: str) -> None:
    """A study's author wrote much of what is shown, and must not be able to forge a line."""
    for line in lines:
        print(visible(line).replace("\n", "\\n"))


def summary(study: "Study") -> Iterator[str]:
    state = "finished" if study.finished and study.state == "approved" else study.state
    yield f"{study.hash[:12]}  {state:<9}  {study.title or '(no title)'}"
    awaited = [site for site, key in study.roster.items() if not key]
    facts = {
        "from": study.coordinator and study.coordinator + _NOT_NOW * (not study.offered),
        "problem": study.problem,
        "waits for": study.state == "enrolling" and f"{', '.join(awaited)} to enrol",
        "dataset": study.approval and study.approval.dataset,
        "run": study.run,
    }
    yield from (f"  {name:<10}{text}" for name, text in facts.items() if text)


def _details(study: "Study") -> Iterator[str]:
    from secure_fl.operations.differences import stated_settings

    yield f"  {'hash':<10}{study.hash}"
    yield f"  {'phrase':<10}{study.phrase or '(none until every site has a key)'}"
    yield from (f"  {'site':<10}{site}  {key or ''}".rstrip() for site, key in study.roster.items())
    for key, value in (stated_settings(study.config) if study.config else {}).items():
        yield f"  {key}: {json.dumps(value, ensure_ascii=False)}"

"""Leave a site out of the sums from the next round on, also after a resume. Run it on the
coordinator's machine; the study needs `absence: continue`. Sites' policies limit how often a
cohort's members may change, and suspending and lifting each count once. The site still exports its
model.
"""

import argparse
from pathlib import Path


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the study's --out folder")
    parser.add_argument("site", metavar="SITE", help="the site's name")
    parser.add_argument("--lift", action="store_true", help="let the site take part again")


def run(args: argparse.Namespace) -> int:
    from secure_fl.coordinator.suspension import suspend

    sites = suspend(args.folder.expanduser(), args.site, lift=args.lift)
    print(f"Suspended from the next round on: {', '.join(sorted(sites)) or 'no site'}.")
    return 0

"""A site stops trusting a cohort whose sums fail their check, and stops training when no sum comes.
Its site.log says which happened. Once you know why, run this at the site to let it go on. A running
site notices before its next round. A site that stands aside for its labels needs --labels.
"""

import argparse

from secure_fl.errors import InputError


def add_options(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "site",
        nargs="?",
        metavar="SITE",
        help="the site's name, or the path of its folder in a simulation",
    )
    what.add_argument(
        "--cache", action="store_true", help="instead delete all of this user's cached images"
    )
    parser.add_argument(
        "--labels",
        action="store_true",
        help="instead let a site that reports `labels_disagree` go on with its data as it is",
    )


def _clear_cache() -> int:
    from rich.filesize import decimal

    from secure_fl.files.cache_claims import clear_cache

    held = {folder: size for folder, size in clear_cache().items() if size}
    for folder, size in held.items():
        print(f"Deleted {decimal(size)} of prepared images from {folder}.")
    if not held:
        print("No cache holds any prepared images.")
    return 0


def run(args: argparse.Namespace) -> int:
    if args.cache and args.labels:
        raise InputError("--labels: needs a site, and does not go with --cache. Remove one.")
    if args.cache:
        return _clear_cache()
    from secure_fl.operations.clearing import clear_findings, clear_strikes

    if args.labels:
        for finding in clear_findings(args.site):
            kept = " Its model will still carry the warning." * (finding.kind != "weights")
            print(f"The site goes on, in spite of what it found in round {finding.round}.{kept}")
        return 0

    for cohort, strikes in clear_strikes(args.site).items():
        what = (
            "the sums over all sites"
            if cohort == "*"
            else f"the cohort {cohort.replace('+', ', ')}"
        )
        print(f"Cleared {strikes} against {what}.")
    print("The site has no strikes, and may train three more rounds without a sum.")
    return 0

"""A site stops trusting a cohort whose sums fail their check, and stops training when no sum comes.
Its site.log says which happened. Once you know why, run this at the site to let it go on. A running
site notices before its next round.
"""

import argparse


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
    if args.cache:
        return _clear_cache()
    from secure_fl.operations.clearing import clear_strikes

    for cohort, strikes in clear_strikes(args.site).items():
        what = (
            "the sums over all sites"
            if cohort == "*"
            else f"the cohort {cohort.replace('+', ', ')}"
        )
        print(f"Cleared {strikes} against {what}.")
    print("The site has no strikes, and may train three more rounds without a sum.")
    return 0

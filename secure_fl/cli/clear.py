"""`secure-fl clear`."""

import argparse


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "clear",
        help="let a site go on after wrong sums, or after rounds without one",
        description="Run at the site, once you know why it was sent wrong sums or none: site.log "
        "says what happened. Clears its strikes, and its count of rounds without a sum. A site "
        "that is running takes this in before its next round, and journals it.",
    )
    parser.add_argument(
        "site", metavar="SITE", help="the site's name, or the path of its folder in a simulation"
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from secure_fl.storage.strike_book import clear_strikes

    for cohort, strikes in clear_strikes(args.site).items():
        what = "the vote" if cohort == "*" else f"the cohort {cohort.replace('+', ', ')}"
        print(f"Cleared {strikes} against {what}.")
    print("The site has no strikes, and may train three more rounds without a sum.")
    return 0

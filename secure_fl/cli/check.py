"""Read every image and label, try the model, estimate a round's cost, and list all problems. The
output names files and patients, so run it where the data is.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import secure_fl
from secure_fl.cli.options import add_config, add_overrides, read_study
from secure_fl.config.text import visible
from secure_fl.errors import DataError

if TYPE_CHECKING:
    from secure_fl.jobs.check import SiteCheck


def add_options(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--site",
        action="append",
        default=[],
        metavar="NAME",
        help="only this site, on the data that it approved (repeatable); CONFIG may then be a hash",
    )
    add_overrides(parser)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="for the pictures of images with their labels (default: each site's home)",
    )
    parser.add_argument("--data-only", action="store_true", help="do not load and try the model")


def _show(label: str, texts: Iterable[object]) -> None:
    for text in texts:
        print(visible(f"  {label:<9} {text}").replace("\n", "\n" + " " * 12), flush=True)


def _show_site(site: "SiteCheck") -> None:
    print(visible(f"{site.name}: {site.layout}"))
    if any(site.patients.values()):
        for label in ("patients", "images", "classes"):
            _show(label, [", ".join(f"{n} {name}" for name, n in getattr(site, label).items())])
    _show("sizes", filter(None, [site.sizes]))
    _show("sheet", filter(None, [site.contact_sheet]))
    _show("warning", site.warnings)
    _show("PROBLEM", site.problems)


def run(args: argparse.Namespace) -> int:
    from secure_fl.api.sites import as_hash, study_at
    from secure_fl.config.load import dependent_defaults
    from secure_fl.operations.scope import approved_data
    from secure_fl.storage.pins import pinned

    if as_hash(args.config) and len(args.site) == 1:
        config, _ = study_at(args.site[0], args.config, args.overrides)
    else:
        config = read_study(args)
    for site, dataset in approved_data(config, args.site).items():
        print(visible(f"{site} is checked on the data that it approved: {dataset.data}"))
    check = secure_fl.check(
        config,
        sites=args.site,
        out=args.out,
        data_only=args.data_only,
        progress=_show_site,
    )
    config = check.config
    print("study")
    if check.planned:
        _show("survey", ["The checked data alone would plan this. All sites' may plan otherwise."])
        _show("planned", (f"{key}: {value}\n{reason}" for key, value, reason in check.planned))
    _show("cohorts", ["; ".join(", ".join(cohort) for cohort in config.cohort_members)])
    _show("model", [config.model.backbone + " (not tried)" * args.data_only])
    _show("code", map(pinned, config.code))
    _show("defaults", filter(None, [", ".join(dependent_defaults(config))]))
    _show("estimate", (f"{name}: {needs}" for name, needs in check.estimates.items()))
    _show("warning", check.study_warnings)
    _show("PROBLEM", check.study_problems)
    if count := len(check.problems):
        raise DataError(f"{args.config}: {count} problem{'s' * (count > 1)}, listed above.")
    print("No problems. Look at the contact sheets to see that the labels fit the images.")
    return 0

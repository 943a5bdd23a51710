"""Name a site's data, and say how its labels are read. No study's hash covers that, so a correction
concerns no other site. Without NAME, list the datasets.
"""

import argparse
import json

import secure_fl
from secure_fl.cli.options import add_site
from secure_fl.cli.studies import show
from secure_fl.errors import InputError


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="the dataset to add, correct or show")
    add_site(parser)
    add("--data", metavar="PATH", help="its manifest or folder")
    add(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        dest="settings",
        metavar="KEY=VALUE",
        help="layout, label_map or ignore_values, as for a site in a study",
    )
    add(
        "--separate",
        action=argparse.BooleanOptionalAction,
        help="declare that it shares no patient with the others, which gives it its own budget",
    )
    add("--remove", action="store_true", help="forget it; no image is deleted")


def run(args: argparse.Namespace) -> int:
    from secure_fl.operations.datasets import dataset_named

    changes = args.data or args.settings or args.separate is not None
    if (changes or args.remove) and not args.name:
        raise InputError("NAME is missing. Say which dataset, before any --set.")
    if args.remove and changes:
        raise InputError("--remove takes no other option. Leave it, or them, out.")
    if args.remove:
        secure_fl.remove_dataset(args.name, site=args.site)
        print(f"Removed {args.name}. Its files are where they were.")
        return 0
    if changes:
        options = {key: getattr(args, key) for key in ("site", "data", "settings", "separate")}
        secure_fl.save_dataset(args.name, **options)
    known = {each.name: each for each in secure_fl.datasets(site=args.site)}
    for each in [dataset_named(known, args.name)] if args.name else known.values():
        show(f"{each.name}  {each.data}")
        stated = each.reading.stated.items()
        show(*(f"  {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in stated))
        if each.separate:
            print("  It shares no patient with the other data, and has a ledger of its own.")
    if not known:
        print(f"No dataset yet. Add one: secure-fl dataset NAME --site {args.site} --data PATH")
    return 0

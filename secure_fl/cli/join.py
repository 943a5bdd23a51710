"""Take part in one run of the study in CONFIG, under this site's own policy. It opens no port, and
takes no code or setting from the coordinator. Started again, it goes on with the same run. It uses
HTTPS_PROXY and NO_PROXY.
"""

import argparse
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import secure_fl
from secure_fl.cli.options import add_overrides, add_rehearsal, add_site, require_uploaded
from secure_fl.config.text import visible
from secure_fl.errors import InputError

if TYPE_CHECKING:
    from secure_fl.operations.preflight import JoinCheck


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "As a Ray job: ray job submit -- secure-fl join /srv/study.yaml --site north "
        "--coordinator https://fl.example.org"
    )
    parser.add_argument(
        "config",
        type=Path,
        metavar="CONFIG",
        help="this site's copy of the study, or the hash of an approved one",
    )
    add_site(parser)
    parser.add_argument(
        "--coordinator",
        metavar="URL",
        help="the coordinator's https:// address (with a hash, by default the approved one)",
    )
    parser.add_argument("--served", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(
        "--ca",
        type=Path,
        metavar="FILE",
        help="trust only the certificates in FILE, and not the system's or the public ones",
    )
    parser.add_argument(
        "--check", action="store_true", help="test the site and the connection, and do not join"
    )
    parser.add_argument(
        "--new-run",
        metavar="RUN",
        help="take part in a further run of a study; RUN is the id in the refusal",
    )
    add_overrides(parser)
    add_rehearsal(parser)


def run(args: argparse.Namespace) -> int:
    from secure_fl.api.sites import as_hash
    from secure_fl.config.exported import rounds_warnings

    if not as_hash(config := args.config):
        require_uploaded(config)
    keys = "site", "coordinator", "ca", "new_run", "overrides"
    options = {key: getattr(args, key) for key in keys}
    if args.check:
        checks = secure_fl.check_join(config, **options, progress=_show)
        if failed := [check.name for check in checks if check.result == "failed"]:
            raise InputError(f"not ready to join: see {', '.join(failed)} above.")
        print("Ready to join. Nothing was trained, and no privacy budget was spent.")
        return 0
    try:
        folder = secure_fl.join(config, **options, served=args.served)
    except KeyboardInterrupt as stop:
        stop.add_note("Every stored round is kept. The same command goes on with this run.")
        raise
    for text in rounds_warnings(folder / "model"):
        print(f"Warning: {text}")
    print(f"Model:  {folder / 'model'}\nNext:   secure-fl audit {folder}")
    return 0


def _show(check: "JoinCheck") -> None:
    result = "FAILED" if check.result == "failed" else check.result
    text = textwrap.indent(visible(check.text), " " * 21).lstrip()
    print(f"{check.name:<12} {result:<7} {text}".rstrip(), flush=True)

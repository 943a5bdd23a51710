"""Verify the journals and ledgers in DIR, measure leakage where the data is at hand, and write
audit.html, audit.json and report.html. Exits 1 if the audit fails.
"""

import argparse
import sys
from pathlib import Path

import secure_fl
from secure_fl.errors import InputError

_CANARIES = 200


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a run's output folder, or one site's own")
    add("--out", type=Path, metavar="DIR", help="where to write (default: the audited folder)")
    add(
        "--extracts",
        action="extend",
        nargs="+",
        default=[],
        type=Path,
        metavar="FILE",
        help="files from sites' --make-extract, besides those in DIR/extracts/",
    )
    add("--plan", type=Path, metavar="PATH", help="the approved plan (default: DIR/plan.json)")
    add(
        "--no-leakage",
        action="store_true",
        help="do not measure what the models reveal of their training patients",
    )
    add(
        "--canary",
        action="store_true",
        help="test the claimed epsilon, by training once more with planted examples",
    )
    add(
        "--canaries",
        type=int,
        metavar="N",
        help=f"as --canary, with N examples in place of {_CANARIES}",
    )
    add(
        "--make-extract",
        type=Path,
        metavar="FILE",
        help="at a site: only sign its journal and ledger into FILE, for the auditor",
    )
    add("--with-leakage", action="store_true", help="with --make-extract: add measured leakage")
    add("--trust-code", action="store_true", help="run code that the study names, to measure it")


def _tell(text: str) -> None:
    print(f"{text} ...", file=sys.stderr, flush=True)


def run(args: argparse.Namespace) -> int:
    if args.make_extract:
        return _extract(args)
    if args.with_leakage:
        raise InputError("--with-leakage: is for an extract. Add --make-extract FILE.")
    from secure_fl.audit.words import visible, whom
    from secure_fl.reports.audit import AUDIT_PAGE
    from secure_fl.reports.run import REPORT_PAGE

    result = secure_fl.audit_run(
        args.folder,
        out=args.out,
        extracts=args.extracts,
        plan=args.plan,
        leakage=not args.no_leakage,
        canaries=_CANARIES if args.canary and args.canaries is None else args.canaries,
        trust_code=args.trust_code,
        progress=_tell,
    )
    if result.synthetic:
        whose = whom(result.synthetic, result.sites)
        print(f"The images of {whose} are synthetic: figures say nothing about real patients.")
    for finding in result.findings:
        stream = sys.stderr if finding.level == "failure" else sys.stdout
        print(f"{finding.level.capitalize()}: {visible(finding.text)}", file=stream, flush=True)
    print(f"Leakage:  {result.attack}")
    for canary in result.canaries:
        print(f"Canary:   {canary.result.sentence}")
    out = args.out or args.folder
    print(f"Verdict:  {result.verdict.replace('_', ' ')}")
    print(f"Audit:    {out / AUDIT_PAGE}")
    print(f"Report:   {out / REPORT_PAGE}")
    return 0 if result.passed else 1


def _extract(args: argparse.Namespace) -> int:
    audit_options = (args.out, args.extracts, args.plan, args.no_leakage, args.canary)
    if any(audit_options) or args.canaries is not None:
        raise InputError("--make-extract: makes no audit, and takes only --with-leakage.")

    secure_fl.make_extract(
        args.folder,
        args.make_extract,
        leakage=args.with_leakage,
        trust_code=args.trust_code,
        progress=_tell,
    )
    print(f"Extract:  {args.make_extract}")
    print("It is plain text, and names no patient. Read it before you hand it over.")
    return 0

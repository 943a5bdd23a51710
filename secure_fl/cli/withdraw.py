"""Take a patient out of every dataset, the cache and all later rounds at this site, and list the
sums and models that they have entered. Those cannot forget them. The output names the patient.
"""

import argparse
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import secure_fl
from secure_fl.cli.options import add_site
from secure_fl.cli.studies import show

if TYPE_CHECKING:
    from secure_fl.operations.tracing import EnteredRun

_ROLES = {
    "train": "a training patient",
    "val": "a validation patient",
    "test": "a test patient, who shaped no model",
    None: "it started from a model that they had entered",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("patient", metavar="PATIENT", help="their id; in data without ids, an image's path in it")
    add_site(parser)
    add("--dry-run", action="store_true", help="only list where they are, and change nothing")
    add("--unseen", action="store_true", help="accept an id that no dataset or run has yet")


def run(args: argparse.Namespace) -> int:
    options = {key: getattr(args, key) for key in ("site", "dry_run", "unseen")}
    found = secure_fl.withdraw(args.patient, **options)
    when = f"was withdrawn on {found.withdrawn:%Y-%m-%d}" if found.withdrawn else "is not withdrawn"
    show(f"Patient {found.patient} {when}.")
    if found.aliases:
        show(f"The same holds for {', '.join(found.aliases)}, who has the same images.")
    show(f"Datasets that list them: {', '.join(found.datasets) or 'none'}")
    for each in found.runs:
        show(*_describe(each))
    if not found.runs:
        print("They have entered no sum and no model.")
    if not args.dry_run:
        print(
            f"Deleted: {len(found.deleted)} cached file(s) or picture(s) that may have shown them."
        )
        print(
            "No study reads them from now on, but a step that is under way still includes them. "
            "Their own files are as they were; wait for that step before you delete them."
        )
    return 0


def _describe(run: "EnteredRun") -> Iterator[str]:
    doubt = "" if run.certain else "perhaps, since it kept no list of its patients: "
    yield f"Run {run.folder.name} ({run.title or 'no title'}): {doubt}{_ROLES[run.side]}"
    rounds = [each for each in run.sums if each]
    sums = ["the survey"] * (0 in run.sums) + [f"round {_spans(rounds)}"] * bool(rounds)
    facts = [
        ("used in", run.rounds and f"round {_spans(run.rounds)}"),
        ("sums", "; ".join(sums + ["the results"] * run.results)),
        ("sent to", run.partners and f"{', '.join(run.partners)}, who hold what those sums gave"),
        *(("model", path) for path in run.models),
        *(("scores", path) for path in run.scores),
        ("unknown", run.problem and f"further sums, since {run.problem}"),
    ]
    yield from (f"  {name:<8} {text}" for name, text in facts if text)


def _spans(numbers: Sequence[int]) -> str:
    runs = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in pairs] for _, pairs in runs)
    return ", ".join(f"{s[0]} to {s[-1]}" if s[1:] else str(s[0]) for s in spans)

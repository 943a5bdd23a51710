"""Measure the second opinion: studies of four sites at 64 pixels, with wrong labels at one.

    python scripts/wrong_labels.py STUDIES OUT CASE...

STUDIES is a folder of study files whose sites have manifests. A CASE is `study:fault:seed`, such as
`lungs:swapped:1`, and prints one line of JSON. The seed also chooses the faulty site.
"""

import argparse
import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image
from scipy import ndimage

from secure_fl.config.load import load_config
from secure_fl.config.study import StudyConfig
from secure_fl.errors import RunStopped
from secure_fl.simulation.hosts import simulated_host
from secure_fl.simulation.in_process import InProcess
from secure_fl.simulation.job import SimulatedJob
from secure_fl.simulation.simulate import simulate
from secure_fl.storage.finding import read_finding
from secure_fl.storage.metrics import read_metrics
from secure_fl.storage.summary import read_summary

MASK_FAULTS = {
    "swapped": lambda masks: [np.array([0, 2, 1], np.uint8)[each] for each in masks],
    "inverted": lambda masks: [(each == 0).astype(np.uint8) for each in masks],
    "transposed": lambda masks: [each.T for each in masks],
    "flipped": lambda masks: [each[:, ::-1] for each in masks],
    "shifted": lambda masks: [ndimage.shift(each, (0, len(each) // 8), order=0) for each in masks],
    "mispaired": lambda masks: [masks[i] for i in np.random.default_rng(0).permutation(len(masks))],
}
"""Any other fault is a simulated one, or `none`, or `without`, which leaves the site out."""


def right_and_left(mask):
    """Split the lungs by the side of the image on which each one's centre lies."""
    pieces, count = ndimage.label(mask)
    if count < 2:
        return (mask > 0) * np.where(np.arange(mask.shape[1]) < mask.shape[1] / 2, 1, 2)
    centres = ndimage.center_of_mass(mask, pieces, range(1, count + 1))
    return np.array([0, *(1 + (x > mask.shape[1] / 2) for _, x in centres)])[pieces]


def relabelled(manifest, folder, changes):
    """Write a copy of a manifest whose masks have been through each of `changes`."""
    rows = list(csv.DictReader(manifest.read_text().splitlines()))
    masks = [np.asarray(Image.open(manifest.parent / row["label"])) for row in rows]
    for change in changes:
        masks = change(masks)
    folder.mkdir(parents=True)
    for number, (row, mask) in enumerate(zip(rows, masks, strict=True)):
        row |= {"image": (manifest.parent / row["image"]).resolve(), "label": f"{number}.png"}
        picture = Image.fromarray(mask.astype(np.uint8))
        size = Image.open(row["image"]).size
        picture.resize(size, Image.Resampling.NEAREST).save(folder / row["label"])
    with (folder / "manifest.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return str(folder / "manifest.csv")


def study(studies, folder, name, fault, seed, overrides):
    """Return the study and its faulty site. Honest runs take any four sites, by their seed."""
    settings = ["image_size=[64, 64]", "rounds=6", f"seed={seed}", *overrides]
    raw = load_config(studies / f"{name}.yaml", settings).model_dump(exclude_unset=True)
    first = seed % len(raw["sites"]) if fault == "none" else 0
    raw["sites"] = sites = [*raw["sites"][first:], *raw["sites"][:first]][:4]
    faulty, both = sites[seed % len(sites)], []
    if name == "lungs":
        raw["classes"] = ["background", "right lung", "left lung"]
        both = [lambda masks: [right_and_left(each) for each in masks]]
    for site in sites:
        if changes := both + [
            MASK_FAULTS[f] for f in [fault] if site is faulty and f in MASK_FAULTS
        ]:
            site["data"] = relabelled(Path(site["data"]), folder / site["name"], changes)
    if fault == "without":
        sites.remove(faulty)
    elif fault not in (*MASK_FAULTS, "none"):
        faulty["fault"] = fault
    return StudyConfig.model_validate(raw), None if fault == "none" else faulty["name"]


class Untested(SimulatedJob):
    """Neither tailors nor tests, which would take as long as the rounds."""

    def export(self, learner, folder):
        return SimpleNamespace(summary=dict)


def measure(arguments, case):
    name, fault, seed = case.split(":")
    folder = arguments.out / case.replace(":", "-")
    shutil.rmtree(folder, ignore_errors=True)
    config, faulty = study(arguments.studies, folder, name, fault, int(seed), arguments.set)
    out, job = folder / "run", SimulatedJob if arguments.test else Untested
    try:
        simulate(config, out, engine=lambda: InProcess(simulated_host(out, lambda _: job())))
    except RunStopped:
        if not (out / "summary.json").exists():
            raise
    sites = {site: out / "sites" / site for site in config.site_names}
    found = {site: read_finding(home) for site, home in sites.items()}
    seconds = [each.cpu_seconds for home in sites.values() for each in read_metrics(home)]
    results = read_summary(out).sites
    return {
        "case": case,
        "faulty": faulty,
        "found": {site: [each.round, each.kind] for site, each in found.items() if each},
        "opinion_seconds": round(sum(each.get("second_opinion", 0) for each in seconds), 2),
        "seconds": round(sum(sum(each.values()) for each in seconds), 2),
        "dice": {site: each.metrics.get("dice") for site, each in results.items()},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--set", nargs="+", default=[], help="further settings, as for `simulate`")
    parser.add_argument("--test", action="store_true", help="also tailor and test each model")
    parsed = parser.parse_args()
    for each_case in parsed.cases:
        print(json.dumps(measure(parsed, each_case)), flush=True)

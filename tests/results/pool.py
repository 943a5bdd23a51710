"""The results' sums with plain addition in place of the protocol, on made-up patients."""

from dataclasses import dataclass

import numpy as np

from secure_fl.results.compose import compose
from secure_fl.results.release import release
from secure_fl.results.report import Results
from secure_fl.results.sums import Figures
from secure_fl.results.tally import Patient, Patients, tally


@dataclass
class Pooled:
    results: Results
    figures: Figures
    opened: list
    """Each stage with its totals: all that any site has seen."""

    def totals(self, name):
        return next((stage, total) for stage, total in self.opened if stage.order.stage == name)


def pool(config, sites, noised=lambda stage, totals: totals):
    sites = [each if isinstance(each, Patients) else Patients(each) for each in sites]
    stages, totals, opened = release(config.scope), None, []
    while True:
        try:
            stage = stages.send(totals)
        except StopIteration as end:
            figures = Figures.model_validate_json(end.value.model_dump_json())
            return Pooled(compose(config, figures, "run"), figures, opened)
        shares = [tally(config, stage.order, site) for site in sites]
        assert all({k: len(v) for k, v in each.items()} == stage.lengths for each in shares)
        totals = noised(stage, {name: sum(each[name] for each in shares) for name in stage.lengths})
        opened.append((stage, totals))


def outlined(dice, *values):
    return Patient(values, scores={("score", None): (dice, 1), ("dice", 1): (dice, 1)})


def classified(images, *values):
    """`images` holds a label, 0 or 1, and the probability of class 1, for each image."""
    right = [(label, (chance > 0.5) == label) for label, chance in images]
    scores = {("score", None): (sum(hit for _, hit in right), len(right))}
    for index in {label for label, _ in images}:
        hits = [hit for label, hit in right if label == index]
        scores["sensitivity", index] = scores["specificity", 1 - index] = sum(hits), len(hits)
    predictions = {
        0: [(label == 0, 1 - chance) for label, chance in images],
        1: [(label == 1, chance) for label, chance in images],
    }
    return Patient(values, tuple(sorted({label for label, _ in images})), scores, predictions)


def dealt(groups, sites=4, seed=0):
    """`groups` gives values their number of patients, or that number and the sites they are at."""
    rng, held = np.random.default_rng(seed), [[] for _ in range(sites)]
    for values, size in groups.items():
        count, places = size if isinstance(size, tuple) else (size, range(sites))
        values = (values,) if isinstance(values, str) else values
        for number in range(count):
            held[places[number % len(places)]].append(outlined(rng.random(), *values))
    return held

"""The model that a site would have had without the study, and how the study's compares with it."""

import json
from pathlib import Path
from statistics import fmean

from secure_fl.config.alone import without_dp
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.samples import SiteData
from secure_fl.evaluation.evaluate import evaluate
from secure_fl.federation.site_log import note
from secure_fl.files.atomic import write_atomically
from secure_fl.results.patients import ALONE_SCORES, OWN_SCORES, scored
from secure_fl.training.learner import Learner


def compare_with_alone(
    config: StudyConfig, site: SiteConfig, data: SiteData, device: str, home: Path, folder: Path
) -> None:
    """Train from the same start for as many rounds, without noise, and store the test scores.

    They are stored once for each length of the run, so that a restart sends the same gain.
    """
    path, rounds = folder / ALONE_SCORES, config.rounds + config.tailoring_rounds
    if not (site.trains and data.test.patients) or _rounds_in(path) == rounds:
        return
    note(home, f"Training a model alone for {rounds} round(s), to compare the study's with.")
    # A model that is made for DP would be a poor stand-in for what the site could train by itself.
    alone = without_dp(config, site) if config.dp_at(site.name) else config
    site = site.model_copy(update={"dp": None, "fault": None})
    changes = {"sites": (site,), "dp": None, "merge": "none", "rounds": rounds}
    changes |= {"cohorts": None, "global_model": False}
    learner = Learner(alone.model_copy(update=changes), site, data, device=device)
    for round_ in range(1, rounds + 1):
        learner.train(round_)
        learner.merge(round_, [])
    learner.keep_best()
    scores = json.loads(evaluate(learner.network, learner.task, data, "test").to_json())
    write_atomically(path, json.dumps(scores | {"rounds": rounds}, indent=1).encode(), mode=0o600)
    if (own := _mean(config, folder / OWN_SCORES)) is not None:
        note(
            home,
            f"On this site's test patients the study's model scores {own:.3f}, and the model "
            f"trained alone {_mean(config, path):.3f}. Each patient's scores are in {path}.",
        )


def _rounds_in(path: Path) -> object:
    return json.loads(path.read_bytes()).get("rounds") if path.exists() else None


def _mean(config: StudyConfig, path: Path) -> float | None:
    scores = (each.scores.get(("score", None)) for each in scored(config, path).values())
    shares = [score / out_of for score, out_of in filter(None, scores)]
    return fmean(shares) if shares else None

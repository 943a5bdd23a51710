"""A study with `rounds: 0`: it scores a given model, or reports on the models of an earlier run."""

import json
from pathlib import Path

from secure_fl.config.exported import read_exported
from secure_fl.config.model import BACKBONES
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.config.text import fold_id
from secure_fl.data.prepare.pipeline import Recipe
from secure_fl.data.samples import SiteData
from secure_fl.errors import ConfigError, DataError
from secure_fl.evaluation.evaluate import evaluate
from secure_fl.evaluation.examples import draw_examples
from secure_fl.federation import work
from secure_fl.federation.messages import Scores
from secure_fl.files.atomic import write_atomically
from secure_fl.files.cache_claims import release
from secure_fl.jobs.finish import EXAMPLES
from secure_fl.models.build import build_network
from secure_fl.results.patients import OWN_SCORES, scored
from secure_fl.storage.finding import read_finding
from secure_fl.tasks.table import task_of


def check_given_model(config: StudyConfig) -> None:
    """Raise `ConfigError` unless `model.weights` is a whole model, which gets its usual input."""
    if start := read_exported(config.model.weights):
        ours = Recipe.of(config).model_dump(mode="json", exclude={"shift"})
        theirs = Recipe.model_validate(start.recipe).model_dump(mode="json")
        if key := next((key for key in ours if ours[key] != theirs[key]), None):
            raise ConfigError(
                f"{key}: differs from that of the model in `model.weights`, which was trained with "
                f"{json.dumps(theirs[key])}. Remove it, or write that"
            )
    elif config.model.backbone in BACKBONES:
        raise ConfigError(
            f"model.weights: holds only the encoder of {config.model.backbone}, so there is no "
            "trained model to evaluate. Name a folder that a study has exported"
        )


def check_earlier_run(config: StudyConfig, data: SiteData, earlier: Path) -> None:
    """Raise `DataError` unless that run has scored some of this study's test patients."""
    if (finding := read_finding(earlier)) and finding.standing == "aside":
        raise DataError(
            "results.of_run: in that run this site found that its labels disagree with its peers', "
            "so its scores would mislead. Have the site left out of this study"
        )
    patients = {fold_id(origin.patient) for origin in data.test.origins}
    if patients and patients.isdisjoint(scored(config, earlier / OWN_SCORES)):
        raise DataError(
            f"results.of_run: {earlier / OWN_SCORES} is missing, or scores none of this study's "
            "test patients. Name a run that has ended at this site, and use the data of that run"
        )


def evaluate_given(
    config: StudyConfig, site: SiteConfig, data: SiteData, device: str, folder: Path
) -> work.Exported:
    """Score the test patients once, so that every later attempt pools the same scores."""
    data.keep_split()
    given = not (config.results and config.results.of_run)
    if given and data.test.patients and not (folder / OWN_SCORES).exists():
        network, task = build_network(config, device=device), task_of(config, site)
        evaluation = evaluate(network, task, data, "test")
        draw_examples(network, task, data.test, folder / EXAMPLES)
        write_atomically(folder / OWN_SCORES, evaluation.to_json().encode(), mode=0o600)
    release(folder)
    summary = (
        json.loads((folder / OWN_SCORES).read_bytes())["summary"]
        if (folder / OWN_SCORES).exists()
        else {}
    )
    return work.Exported(round=0, scores=Scores(**summary))

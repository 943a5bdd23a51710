"""The end of a study at a site: export the model, test it, and draw examples."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.samples import SiteData
from secure_fl.evaluation.evaluate import evaluate
from secure_fl.evaluation.examples import draw_examples
from secure_fl.evaluation.scores import FILE_NAME, Evaluation
from secure_fl.export.bundle import write_bundle
from secure_fl.export.card import OWN_RESULTS, global_card, model_card, own_results
from secure_fl.export.model_files import write_model
from secure_fl.files.atomic import write_atomically
from secure_fl.jobs.drafts import files_an_image, new_draft, swap
from secure_fl.jobs.history import global_study, own_study
from secure_fl.jobs.in_house import encoding_once, keep_in_house
from secure_fl.models.build import build_network
from secure_fl.models.decoder import with_decoder_named
from secure_fl.models.network import Network
from secure_fl.results.patients import GLOBAL_SCORES
from secure_fl.storage.metrics import read_metrics
from secure_fl.storage.place import Endorsed
from secure_fl.storage.site_state import GLOBAL_FOLDER, LEAKAGE_FILE
from secure_fl.tasks.table import task_of
from secure_fl.training.learner import Learner
from secure_fl.training.parameters import Parameters
from secure_fl.update import Vector

CARD = "README.md"
EXAMPLES = "examples.png"


def finish(learner: Learner, folder: Path) -> Evaluation:
    """Evaluate on the test patients, and write the results and the model into `folder`."""
    kept = learner.keep_best()
    # A model that its card calls untrained must have seen no patient.
    if played := read_metrics(folder):
        learner.tailor()
    learner.write_records(folder)
    # It was measured on the model of an earlier end.
    (folder / LEAKAGE_FILE).unlink(missing_ok=True)
    config = with_decoder_named(learner.config)
    in_house = bool(config.dp_at(learner.site.name) and played)
    with encoding_once(learner) if in_house else nullcontext():
        evaluation = export_tested(
            learner.network, config, learner.site, learner.data, folder, learner.epsilon(), kept
        )
        if in_house:
            keep_in_house(learner, folder)
    return evaluation


def export_tested(
    network: Network,
    config: StudyConfig,
    site: SiteConfig,
    data: SiteData,
    folder: Path,
    epsilon: float | None = None,
    kept_round: int | None = None,
) -> Evaluation:
    """Write `model/`, and then `evaluation.json` and `examples.png`, into the site's folder.

    The last two name and show patients. `model/` appears whole or not at all, and calling this
    again replaces all three. Under DP, `evaluation.md` takes the card's counts and scores.
    """

    def write_card(into: Path, evaluation: Evaluation | None) -> None:
        card = model_card(config, description, site, data, evaluation, epsilon)
        write_atomically(into / CARD, card.encode())

    draft, model, task = new_draft(folder), folder / "model", task_of(config, site)
    study = own_study(config, site, folder, kept_round)
    description = write_model(
        network, config, draft, site, files_an_image(data), data.channels, data.units, study
    )
    write_bundle(network, description, draft)
    write_card(draft, None)
    for earlier in (FILE_NAME, EXAMPLES, OWN_RESULTS):
        (folder / earlier).unlink(missing_ok=True)
    swap(draft, model)
    with _testing(model):
        evaluation = evaluate(network, task, data, "test")
        if data.test.patients:
            write_atomically(folder / FILE_NAME, evaluation.to_json().encode(), mode=0o600)
            draw_examples(network, task, data.test, folder / EXAMPLES)
        if config.dp_for(site.name):
            kept = own_results(site, data, evaluation)
            write_atomically(folder / OWN_RESULTS, kept.encode(), mode=0o600)
        write_card(model, evaluation)
    return evaluation


def write_global(
    config: StudyConfig, weights: Vector, sums: Endorsed, folder: Path, device: str = "cpu"
) -> Network:
    """Write `global/`, which holds nothing of any one site's own."""
    config = with_decoder_named(config)
    network = build_network(config, device=device)
    Parameters(network).write(weights)
    draft = new_draft(folder)
    description = write_model(network, config, draft, study=global_study(config, sums.round))
    write_bundle(network, description, draft)
    card = global_card(config, description, sums.cohorts)
    write_atomically(draft / CARD, card.encode())
    (folder / GLOBAL_SCORES).unlink(missing_ok=True)
    swap(draft, folder / GLOBAL_FOLDER)
    return network


def export_global(learner: Learner, weights: Vector, sums: Endorsed, folder: Path) -> Evaluation:
    """Write `global/`, and its scores at this site beside it."""
    device = str(next(learner.network.parameters()).device)
    network = write_global(learner.config, weights, sums, folder, device)
    with _testing(folder / GLOBAL_FOLDER):
        evaluation = evaluate(network, learner.task, learner.data, "test")
    if learner.data.test.patients:
        write_atomically(folder / GLOBAL_SCORES, evaluation.to_json().encode(), mode=0o600)
    return evaluation


def remove_global(folder: Path) -> None:
    """Remove the global model of a run's earlier end, which its peers have now replaced."""
    shutil.rmtree(folder / GLOBAL_FOLDER, ignore_errors=True)
    (folder / GLOBAL_SCORES).unlink(missing_ok=True)


@contextmanager
def _testing(model: Path) -> Iterator[None]:
    try:
        yield
    except Exception:
        # A site's standard error is its log.
        print(f"The model is exported to {model}, but testing it failed.", file=sys.stderr)
        raise

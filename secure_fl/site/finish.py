"""The end of a study at a site: test, draw examples, and export the model."""

import shutil
from pathlib import Path

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.samples import SiteData
from secure_fl.evaluation.evaluate import evaluate
from secure_fl.evaluation.examples import draw_examples
from secure_fl.evaluation.scores import FILE_NAME, Evaluation
from secure_fl.export.bundle import write_bundle
from secure_fl.export.card import model_card
from secure_fl.export.model_files import write_model
from secure_fl.models.decoder import with_decoder_named
from secure_fl.models.network import Network
from secure_fl.tasks.table import task_of
from secure_fl.training.learner import Learner

EXAMPLES = "examples.png"


def finish(learner: Learner, folder: Path) -> Evaluation:
    """Evaluate on the test patients, and write the results and the model into `folder`."""
    learner.tailor()
    learner.write_records(folder)
    config = with_decoder_named(learner.config)
    return export_tested(
        learner.network, config, learner.site, learner.data, folder, learner.epsilon()
    )


def export_tested(
    network: Network,
    config: StudyConfig,
    site: SiteConfig,
    data: SiteData,
    folder: Path,
    epsilon: float | None = None,
) -> Evaluation:
    """Write `evaluation.json`, `examples.png` and `model/` into the site's folder.

    The first two name and show patients. `model/` appears whole or not at all, and calling this
    again replaces all three.
    """
    evaluation = evaluate(network, task_of(config, site), data, "test")
    draft = folder / ".model.draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    files = min((origin.files for origin in data.test.origins or data.train.origins), default=1)
    description = write_model(network, config, site, files, draft, data.channels)
    write_bundle(network, description, draft)
    (draft / "README.md").write_text(model_card(config, site, data, evaluation, epsilon), "utf-8")
    if data.test.patients:
        draw_examples(network, task_of(config, site), data.test, folder / EXAMPLES)
        (draft / FILE_NAME).touch(mode=0o600)
        (draft / FILE_NAME).write_text(evaluation.to_json(), "utf-8")
        (draft / FILE_NAME).replace(folder / FILE_NAME)
    _swap(draft, folder / "model")
    return evaluation


def _swap(draft: Path, target: Path) -> None:
    old = target.with_name(".model.old")
    shutil.rmtree(old, ignore_errors=True)
    if target.exists():
        target.rename(old)
    draft.rename(target)
    shutil.rmtree(old, ignore_errors=True)

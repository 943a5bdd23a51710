"""For a simulation's report: every site's model, and the global one, scored at every site."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from secure_fl.audit.attacks import Progress, device_for, outside_code_of
from secure_fl.audit.evidence import Evidence
from secure_fl.config.study import StudyConfig
from secure_fl.errors import SecureFLError
from secure_fl.files.records import StorageError, Versioned, read_record, write_record
from secure_fl.storage.site_state import GLOBAL_FOLDER

FILE_NAME = "every-model.json"
GLOBAL_ROW = "(global)"
MOST_SITES = 24
"""The work grows with the square of the sites, and a wider table fits no page."""


class EveryModel(Versioned):
    configuration: str
    scores: dict[str, dict[str, float]]
    """By model, then by the site on whose test patients it was scored. From 0 to 1."""


def every_model(
    evidence: Evidence, out: Path, measure: bool, trust_code: bool, progress: Progress
) -> EveryModel | str:
    """Return the table, or why there is none. It is measured when first asked for, then kept."""
    state = evidence.state
    if not (state and state.simulated and state.status == "finished" and len(evidence.sites) > 1):
        return ""
    config, digest = state.config, state.config.digest().hex()
    with contextlib.suppress(StorageError):
        if (kept := read_record(out / FILE_NAME, EveryModel)).configuration == digest:
            return kept
    if len(config.sites) > MOST_SITES:
        return f"It is left out above {MOST_SITES} sites. Use secure-fl evaluate for single pairs."
    if not (measure or config.global_model):
        return "This audit was asked to measure nothing."
    if not trust_code and (code := outside_code_of(config)):
        return f"It would run the study's code, {code}. Pass --trust-code to allow that."
    progress("Scoring every model at every site")
    sites = (evidence.sites.get(name) for name in config.site_names)
    folders = {site.log.name: site.folder for site in sites if site and site.folder}
    try:
        table = EveryModel(configuration=digest, scores=_scores(config, folders, trust_code))
    except (SecureFLError, OSError):
        # The error's text may name a patient.
        return "A site's data or model cannot be read from this machine."
    write_record(out / FILE_NAME, table)
    return table


def _scores(
    config: StudyConfig, folders: Mapping[str, Path], trust_code: bool
) -> dict[str, dict[str, float]]:
    from secure_fl.data.site import read_site
    from secure_fl.evaluation.evaluate import evaluate
    from secure_fl.export.predict import load_model
    from secure_fl.tasks.table import task_of

    models = {name: folder / "model" for name, folder in folders.items()}
    copies = (folder / GLOBAL_FOLDER for folder in folders.values())
    if shared := next(filter(Path.is_dir, copies), None):
        models[GLOBAL_ROW] = shared
    tested = [site for site in config.sites if site.tests and site.name in folders]
    data = {site.name: read_site(config, site, folders[site.name]) for site in tested}
    scores, device = {}, device_for(config, config.site_names[0])
    for name, model in models.items():
        network = load_model(model, device, trust_code=trust_code).network
        found = {
            s.name: evaluate(network, task_of(config, s), data[s.name], "test") for s in tested
        }
        scores[name] = {site: each.score for site, each in found.items() if each.score >= 0}
    return scores

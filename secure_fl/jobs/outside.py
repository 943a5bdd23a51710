"""Scoring an exported model on the data of a hospital that need not have trained it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from secure_fl.config.conform import Converter
from secure_fl.config.reader import list_mistakes
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.cases import some
from secure_fl.data.site import read_site
from secure_fl.errors import ConfigError, DataError, InputError
from secure_fl.evaluation.evaluate import evaluate
from secure_fl.evaluation.examples import draw_examples
from secure_fl.evaluation.scores import FILE_NAME, Evaluation
from secure_fl.export.description import Description
from secure_fl.export.inputs import check_units
from secure_fl.export.model_files import read_description
from secure_fl.export.predict import load_model
from secure_fl.files.atomic import write_atomically
from secure_fl.files.folders import output_folder
from secure_fl.jobs.finish import EXAMPLES
from secure_fl.tasks.table import task_of

SITE_KEYS = ("layout", "part", "label_map", "ignore_values", "annotates")


def evaluate_exported(
    folder: Path,
    data: Path,
    out: Path,
    *,
    settings: Mapping[str, Any],
    device: str,
    overwrite: bool,
    trust_code: bool,
    warn: Callable[[str], None],
) -> Evaluation:
    """Score every case in `data`, and write evaluation.json and examples.png into `out`."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: is a file. Name a folder for the results")
    if not overwrite and (taken := [n for n in (FILE_NAME, EXAMPLES) if (out / n).exists()]):
        raise InputError(f"{out / taken[0]}: exists. Choose another folder, or pass --overwrite")
    description = read_description(folder, trust_code)
    config, site = _study(description, data, settings)
    try:
        cases = read_site(config, site)
    except DataError as error:
        error.add_note("\nGive `evaluate` any setting of a site as --set 'KEY=VALUE'.")
        raise
    expected, found = description.site_channels, cases.channels
    if expected and found != expected and not config.channel_names:
        raise DataError(
            f"{data}: the model takes the channels {', '.join(expected)}, in that order. Give the "
            "files of each case those names"
        )
    names = defaultdict(list)
    for origin in cases.test.origins:
        names[origin.units].append(origin.name)
    owners = {units: some(own, 2) for units, own in names.items()}
    for warning in (*cases.warnings, *check_units(description, owners)):
        warn(warning)
    network = load_model(folder, device, trust_code=trust_code).network
    task = task_of(config, site)
    evaluation = evaluate(network, task, cases, "test")
    with output_folder(out):
        write_atomically(out / FILE_NAME, evaluation.to_json().encode(), mode=0o600)
        draw_examples(network, task, cases.test, out / EXAMPLES)
    return evaluation


def _study(
    description: Description, data: Path, settings: Mapping[str, Any]
) -> tuple[StudyConfig, SiteConfig]:
    if unknown := [key for key in settings if key not in SITE_KEYS]:
        raise ConfigError(f"{unknown[0]}: cannot be set here. Use one of: {', '.join(SITE_KEYS)}")
    site = {"name": "evaluated", "data": str(data), "shift": description.recipe.shift, **settings}
    try:
        config = StudyConfig.model_validate({**dict(description.as_study()), "sites": [site]})
    except ValidationError as error:
        converter = Converter(StudyConfig)
        converter.add(error)
        raise ConfigError(list_mistakes("--set", converter)) from None
    # No study may consist of a site that only tests, so the role comes after validation.
    return config, config.sites[0].model_copy(update={"role": "test_only"})

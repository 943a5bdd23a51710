"""`in-house/`: making it so that nothing that leaves the site depends on how that goes."""

import hashlib
import shutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor

from secure_fl.config.history import LABELS_DISAGREE, WARNINGS, PastStudy, Protection
from secure_fl.evaluation.evaluate import evaluate
from secure_fl.export.bundle import write_bundle
from secure_fl.export.in_house_card import in_house_card
from secure_fl.export.model_files import write_model
from secure_fl.files.atomic import write_atomically
from secure_fl.jobs.drafts import files_an_image, new_draft, swap
from secure_fl.jobs.history import own_study, with_finding
from secure_fl.models.network import Features
from secure_fl.storage.earlier_models import IN_HOUSE, IN_HOUSE_SCORES
from secure_fl.training.in_house import train_in_house
from secure_fl.training.learner import Learner

_ATTEMPTS = ".in-house.attempts"
"""Holds a byte for each attempt that has begun and not ended."""
_MOST_ATTEMPTS = 2
_AGAIN = "To try again, move model/ out of the run's folder and run `secure-fl finish` on it."


def keep_in_house(learner: Learner, folder: Path) -> None:
    """Train, test and export it, and leave `learner` as it was. A failure is only logged."""
    parameters = learner.trainer.parameters
    private = parameters.copy()
    try:
        shutil.rmtree(folder / IN_HOUSE, ignore_errors=True)
        (folder / IN_HOUSE_SCORES).unlink(missing_ok=True)
        if learner.task.partial:
            _log("this site labels only some classes, and alone would forget the others.")
        else:
            _attempt(learner, folder)
    except Exception:
        with suppress(OSError):
            traceback.print_exc()
            _log(f"it failed. The study's model/ is unharmed. {_AGAIN}")
    finally:
        parameters.load(private)


def _log(cause: str) -> None:
    # A site's standard error is its log.
    print(f"There is no {IN_HOUSE}/ model: {cause}", file=sys.stderr)


def _attempt(learner: Learner, folder: Path) -> None:
    """Give up on training that keeps ending the job's process, so that the run can still finish."""
    attempts = folder / _ATTEMPTS
    begun = attempts.read_bytes() if attempts.exists() else b""
    try:
        if len(begun) >= _MOST_ATTEMPTS:
            _log(f"training it was cut off {len(begun)} times, perhaps for memory. {_AGAIN}")
        else:
            write_atomically(attempts, begun + b".")
            _export(learner, folder)
    finally:
        attempts.unlink(missing_ok=True)


def _export(learner: Learner, folder: Path) -> None:
    made, site, data = train_in_house(learner), learner.site, learner.data
    evaluation = evaluate(made.network, learner.task, data, "test")
    study = _unprotected(own_study(learner.config, site, folder, None), site.name)
    study = with_finding(study, folder)
    files, draft = files_an_image(data), new_draft(folder)
    try:
        draft.chmod(0o700)
        description = write_model(
            made.network, made.config, draft, site, files, data.channels, data.units, study
        )
        write_bundle(made.network, description, draft)
        warning = WARNINGS[LABELS_DISAGREE] if study.findings else None
        card = in_house_card(
            description, made.share, made.shortened, evaluation, data.identified, warning
        )
        write_atomically(draft / "README.md", card.encode())
        swap(draft, folder / IN_HOUSE)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if data.test.patients:
        write_atomically(folder / IN_HOUSE_SCORES, evaluation.to_json().encode(), mode=0o600)


def _unprotected(study: PastStudy, site: str) -> PastStudy:
    """So that a study that starts from this model is told that no epsilon covers it."""
    others = (
        each.model_copy(update={"sites": tuple(name for name in each.sites if name != site)})
        for each in study.protection
    )
    protection = (Protection(sites=(site,), dp=None), *(each for each in others if each.sites))
    return study.model_copy(update={"protection": protection, "dp_required": False})


@contextmanager
def encoding_once(learner: Learner) -> Iterator[None]:
    """Remember what the frozen stage makes of each batch, since two models are tested on it."""
    network, encode = learner.network, learner.network.encode
    kept: dict[bytes, Features] = {}
    room = learner.config.training.cache_megabytes << 20

    def remembered(images: Tensor) -> Features:
        nonlocal room
        key = hashlib.sha256(images.cpu().contiguous().numpy().data).digest()
        features = kept.get(key) or encode(images)
        if key not in kept and (size := sum(each.nbytes for each in features)) <= room:
            kept[key], room = features, room - size
        return features

    vars(network)["encode"] = remembered
    try:
        yield
    finally:
        del vars(network)["encode"]

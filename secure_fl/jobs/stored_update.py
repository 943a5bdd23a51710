"""A round's update, with the model that it came from. It is on disk before it leaves the site."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from secure_fl.federation.codes import Refusal
from secure_fl.storage.checkpoints import (
    Checkpoint,
    Checkpoints,
    mapped,
    read_checkpoint,
    write_checkpoint,
)
from secure_fl.training.records import LearnerState, Trained
from secure_fl.update import Update

UPDATE = "update.safetensors"
_WEIGHTS, _MOMENTS = "(update)", "(moments)"
_FIRST_UPDATE_IN_CHECKPOINTS = 5
"""Beside the untrained model, it holds the optimiser's two averages, the update and its moments."""


@dataclass(frozen=True)
class StoredUpdate:
    round: int
    trained: Trained
    checks: Mapping[str, list[int]] = field(default_factory=dict)
    """See `Learner.checks`."""


def require_room(folder: Path) -> None:
    """Refuse a round whose update would not fit on the disk, beside the one that it replaces."""
    state = Checkpoints(folder).largest_size()
    needed = _FIRST_UPDATE_IN_CHECKPOINTS * state
    if (folder / UPDATE).exists():
        needed = (folder / UPDATE).stat().st_size
        # A finished run kept only the upload. The next also holds a state, and the round's start.
        needed += (needed + state) * (needed < state)
    if shutil.disk_usage(folder).free < needed:
        raise Refusal(
            "disk_full",
            f"{folder} has no room for a round's update, so the round was neither trained nor "
            f"charged. Free at least {needed // 10**6 + 1} MB.",
        )


def write_update(folder: Path, stored: StoredUpdate, state: LearnerState) -> None:
    """Replace the previous round's. `state` is the learner's after training, before merging."""
    trained = stored.trained
    arrays = {**state.arrays, _WEIGHTS: trained.update.weights, _MOMENTS: trained.update.moments}
    values = {
        "learner": state.values,
        "loss": trained.loss,
        "validation_loss": trained.validation_loss,
        "rollback": trained.rollback,
        "checks": stored.checks,
    }
    write_checkpoint(folder / UPDATE, Checkpoint(stored.round, arrays, values))


def keep_only_upload(folder: Path) -> None:
    """Drop the state from a merged round's update. A mate may yet need the upload sent again."""
    stored, state = read_update(folder) or (None, None)
    if stored and state and state.arrays:
        write_update(folder, stored, LearnerState({}, {}))


def with_mapped_weights(folder: Path, stored: StoredUpdate) -> StoredUpdate:
    """The same update, whose weights are read from its file when they are needed."""
    update = stored.trained.update
    update = replace(update, weights=mapped(folder / UPDATE).get(_WEIGHTS, update.weights))
    return replace(stored, trained=replace(stored.trained, update=update))


def read_update(folder: Path) -> tuple[StoredUpdate, LearnerState] | None:
    if not (folder / UPDATE).exists():
        return None
    checkpoint = read_checkpoint(folder / UPDATE)
    arrays, values = dict(checkpoint.arrays), checkpoint.values
    update = Update(arrays.pop(_WEIGHTS), arrays.pop(_MOMENTS))
    trained = Trained(update, values["loss"], values["validation_loss"], values["rollback"])
    stored = StoredUpdate(checkpoint.round, trained, values.get("checks", {}))
    return stored, LearnerState(arrays, values["learner"])

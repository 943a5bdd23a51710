"""A site's joint steps. What it gives and what it takes are on disk before the gate hears of it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from secure_fl.evaluation.scores import Evaluation
from secure_fl.federation import work
from secure_fl.jobs.stored_update import StoredUpdate
from secure_fl.jobs.training import Training
from secure_fl.storage.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from secure_fl.training.joint import JointLearner
from secure_fl.training.learner import Learner
from secure_fl.training.records import LearnerState

GRADIENT, STEPPED = "gradient.safetensors", "stepped.safetensors"


class JointTraining(Training):
    """Both of its files are numbered by the round before the steps, and last for one round."""

    learner: JointLearner

    def resume(self) -> int | None:
        merged = super().resume()
        if (path := self.folder / STEPPED).exists():
            stepped = read_checkpoint(path)
            if stepped.round >= max(self._round, self.stored_round):
                self.learner.restore(LearnerState(dict(stepped.arrays), stepped.values["learner"]))
        return merged

    def gradient(self, request: work.Make) -> Mapping[str, NDArray[Any]]:
        """The site's part in a step: the stored one if there is one, or else a new one."""
        self._close_round()
        if not request.names:
            return {}
        path = self.folder / GRADIENT
        if path.exists() and (stored := read_checkpoint(path)).values["step"] == request.step:
            return stored.arrays
        self.store_split()
        values = self.learner.gradient(request.step)
        write_checkpoint(path, Checkpoint(request.round, values, {"step": request.step}))
        return values

    def step(self, request: work.Take) -> None:
        """Take a step, once. One that has no sums yet may still get them."""
        if not request.sites or request.step < self.learner.next_step:
            return
        names = {name.partition("/")[2] for name in request.arrays}
        sums = {
            int(key): (sites, {name: request.arrays[f"{key}/{name}"] for name in names})
            for key, sites in request.sites.items()
        }
        self.learner.step(request.step, sums)
        state = self.learner.state(copy=False)
        stepped = Checkpoint(request.round, state.arrays, {"learner": state.values})
        write_checkpoint(self.folder / STEPPED, stepped)

    def train(self, round_: int, local_units: bytes, goes_back: bool = False) -> StoredUpdate:
        stored = super().train(round_, local_units, goes_back)
        for name in (GRADIENT, STEPPED):
            (self.folder / name).unlink(missing_ok=True)
        return stored

    def finish(self, export: Callable[[Learner, Path], Evaluation]) -> work.Exported:
        """The model is that of a whole round, as its card says, without any later steps."""
        self._close_round()
        self._restore(self._round)
        return super().finish(export)

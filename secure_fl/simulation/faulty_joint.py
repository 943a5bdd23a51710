"""A learner that takes joint steps, with the simulated fault that its site is given."""

import numpy as np
from numpy.typing import NDArray

from secure_fl.simulation.faults import fires
from secure_fl.simulation.faulty_learner import FaultyLearner
from secure_fl.training.joint import JointLearner


class FaultyJointLearner(FaultyLearner, JointLearner):
    """A fault that breaks the uploaded weights also breaks the model behind each gradient."""

    def gradient(self, step: int) -> dict[str, NDArray[np.int64]]:
        round_ = step // self._dp.steps + 1
        self._flip_labels(round_)
        broken = self._corrupted(round_)
        if fires(self.config, self.site, round_) == "nan":
            broken = self._parameters.initial * np.float32("nan")
        if broken is None:
            return super().gradient(step)
        sound = self._parameters.copy()
        self._parameters.write(broken - self._parameters.initial)
        try:
            return super().gradient(step)
        finally:
            self._parameters.load(sound)

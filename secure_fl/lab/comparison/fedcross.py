"""FedCross: nothing is averaged. One model visits the sites, in a new order each round.

Checked against DIAL-RPI/FedCross, which trains an ensemble where this trains one model.
"""

import numpy as np

from secure_fl.config.study import StudyConfig
from secure_fl.lab.comparison.trial import Trial
from secure_fl.training.learner import Learner
from secure_fl.training.trainer import Snapshot


def route(config: StudyConfig) -> list[tuple[int, str]]:
    """Each visit's round and site."""
    rng, names = np.random.default_rng(config.seed), config.site_names
    rounds = range(1, config.rounds + 1)
    return [(round_, names[i]) for round_ in rounds for i in rng.permutation(len(names))]


def _shared_state(learner: Learner) -> Snapshot:
    """The optimiser's state for the shared parameters, which travels with them."""
    shared, state = learner.network.shared(), learner.trainer.optimiser.state()
    return {key: value.clone() for key, value in state.items() if key.rpartition("/")[0] in shared}


def run(trial: Trial) -> None:
    learners = trial.plain_learners()
    weights = next(iter(learners.values())).weights()
    state: Snapshot = {}
    for round_, name in route(trial.config):
        learner, optimiser = learners[name], learners[name].trainer.optimiser
        learner.assign(weights)
        optimiser.restore(optimiser.state() | state)
        sent = learner.train(round_).update.weights
        if np.isfinite(sent).all():
            weights, state = sent, _shared_state(learner)
    for learner in learners.values():
        learner.assign(weights)
    trial.score_all(learners)

"""FedBN: FedAvg, but each site keeps its own normalisation layers.

Checked against med-air/FedBN. Our BatchNorm is frozen, so only the scale and shift of GroupNorm
and LayerNorm stay at the site.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from secure_fl.lab.comparison.methods import FedBn
from secure_fl.lab.comparison.server import Server, mean
from secure_fl.lab.comparison.trial import Trial, play
from secure_fl.models.network import Network
from secure_fl.update import Update

_NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def in_norms(network: Network) -> NDArray[np.bool_]:
    """Which of the shared weights belong to a normalisation layer."""
    layers = (layer for layer in network.modules() if isinstance(layer, _NORMS))
    inside = {id(p) for layer in layers for p in layer.parameters(recurse=False)}
    return np.concatenate([np.full(p.numel(), id(p) in inside) for p in network.shared().values()])


def run(trial: Trial, options: FedBn) -> None:
    learners = trial.plain_learners()
    server = Server(trial, learners, mean(options))
    kept = in_norms(next(iter(learners.values())).network)

    def exchange(round_: int, updates: Mapping[str, Update]) -> None:
        merged = server.merge(round_, updates)
        for learner in learners.values():
            own = learner.weights()
            # As under FedAvg, a site whose training broke can start again from the global model.
            learner.assign(np.where(kept & np.isfinite(own), own, merged))

    play(learners, trial.rounds, exchange)
    trial.score_all(learners)

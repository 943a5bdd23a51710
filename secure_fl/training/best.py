"""`keep: best`: the merged model that has scored highest on a site's validation patients."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from secure_fl.training.records import LearnerState

_PREFIX = "best/"


@dataclass(frozen=True, eq=False, repr=False)
class Best:
    round: int
    score: float
    tensors: Mapping[str, Tensor]

    @classmethod
    def of(cls, round_: int, score: float, tensors: Mapping[str, Tensor]) -> Self:
        return cls(round_, score, {name: t.detach().cpu().clone() for name, t in tensors.items()})

    @classmethod
    def stored_in(cls, state: LearnerState) -> Self | None:
        if "best" not in state.values:
            return None
        round_, score = state.values["best"]
        own = {name: array for name, array in state.arrays.items() if name.startswith(_PREFIX)}
        tensors = {name.removeprefix(_PREFIX): torch.tensor(array) for name, array in own.items()}
        return cls(round_, score, tensors)

    def added_to(self, state: LearnerState) -> LearnerState:
        arrays = {_PREFIX + name: tensor.numpy() for name, tensor in self.tensors.items()}
        return LearnerState(
            state.arrays | arrays, state.values | {"best": [self.round, self.score]}
        )

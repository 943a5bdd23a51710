"""Which unit each shared weight belongs to. Free of torch, so that merge rules are too."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NO_UNIT = -1


@dataclass(frozen=True, eq=False)
class Ownership:
    """Numbers the units of a network, and says which one owns each shared weight."""

    count: int
    owner: NDArray[np.int32]
    """For each position of the flat shared parameters, its unit or `NO_UNIT`."""

    def __len__(self) -> int:
        return self.count

    def spread(self, of_units: NDArray[np.generic], otherwise: float) -> NDArray[np.generic]:
        """One value a unit becomes one a weight; weights outside any unit get `otherwise`."""
        return np.append(of_units, np.array(otherwise, of_units.dtype))[self.owner]

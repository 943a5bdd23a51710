"""The model that a site goes on from once it learns that a peer's labels were wrong."""

import math
from dataclasses import dataclass

from secure_fl.screening.screen import loss_change
from secure_fl.update import Vector


@dataclass(eq=False, repr=False)
class LastGood:
    """The site's newest trained model that was not clearly worse than its best.

    It is taken before the merge. So no peer knows it, and it still hides the site's mates.
    """

    weights: Vector | None = None
    loss: float | None = None
    lowest: float | None = None
    """The lowest validation loss that the site's own training has reached."""

    def values(self) -> tuple[float | None, float | None]:
        return self.loss, self.lowest

    def offer(self, weights: Vector | None, loss: float, margin: float) -> None:
        """Without `weights`, only the loss is remembered."""
        if not math.isfinite(loss):
            return
        self.lowest = loss if self.lowest is None else min(self.lowest, loss)
        if weights is not None and loss_change(self.lowest, loss) <= margin:
            self.weights, self.loss = weights, loss

    def instead_of(self, loss: float | None) -> Vector | None:
        """The weights to go back to from a model with this loss; None if that is as good."""
        better = self.loss is not None and (loss is None or self.loss < loss)
        return self.weights if better else None

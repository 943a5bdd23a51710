"""All that a job can ask of its gate."""

from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from secure_fl.caveats import Caveat
from secure_fl.federation import work
from secure_fl.privacy.accounting import ReleaseKind
from secure_fl.privacy.plan import Plan
from secure_fl.protocol.position import Standing


class GateLink:
    ask: work.Ask
    plan: Plan
    spent = 0.0
    """The epsilon that the gate last reported."""
    _standing: Standing | None = None

    def secure_sum(self, name: str, vector: NDArray[Any]) -> None:
        """A job's one way out. The gate knows the name's length, range and members from the study.

        The total comes back in a later request, so a job that is replaced meanwhile still gets it.
        """
        if vector.dtype != np.float32:
            # Only three types of number can pass between a job's process and its gate.
            wide = np.int64 if vector.dtype.kind in "biu" else np.float64
            vector = vector.astype(wide, casting="safe", copy=False)
        self.ask(work.SecureSum(name=name, arrays={"vector": vector}))

    def warn(self, caveat: Caveat, count: int | None) -> None:
        self.ask(work.Warns(caveat=caveat, count=count))

    def stands(self, standing: Standing) -> None:
        """Tell the gate what came of the second opinion, if that is news."""
        if standing != self._standing:
            self.ask(work.Stands(standing=standing))
            self._standing = standing

    def budget(self, patients: int) -> Self:
        """Have the gate plan DP. This link is then a `NoiseSource`.

        A job keeps its plan when a patient is withdrawn, so the noise stays what is being paid for.
        """
        if not hasattr(self, "plan"):
            self.plan = cast(work.Planned, self.ask(work.Plans(patients=patients))).plan
        return self

    def charge(self, kind: ReleaseKind, round_: int) -> bool:
        return cast(work.Noised, self.ask(work.Noise(kind=kind))).granted

    def noised(self, kind: ReleaseKind, values: NDArray[np.floating]) -> NDArray[np.float64]:
        return self.ask(work.Noise(kind=kind, arrays={"vector": values})).arrays["vector"]

    def epsilon(self) -> float:
        return self.spent

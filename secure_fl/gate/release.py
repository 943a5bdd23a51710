"""The results of a finished run: their sums, and the figures and model that the site signs."""

from collections.abc import Sequence

import numpy as np

from secure_fl.config.scope import Scope
from secure_fl.crypto.derive import digest
from secure_fl.federation import work
from secure_fl.federation.codes import Refusal
from secure_fl.federation.programme import RESULTS_SLOT
from secure_fl.federation.steps import Parcel
from secure_fl.gate.noise import digest_of
from secure_fl.gate.outlet import Outlet
from secure_fl.gate.record import RecordFile
from secure_fl.gate.sums import SumReader
from secure_fl.privacy.accounting import ReleaseKind
from secure_fl.protocol.session import Opened, Session
from secure_fl.protocol.sums import Quantity, Sum, Turn, Values, widest
from secure_fl.results.release import release
from secure_fl.results.sums import Figures, Stage


class Release:
    """One attempt. Each begins at the first sum, so only the hashes of what was sent are stored."""

    def __init__(self, scope: Scope, session: Session, file: RecordFile, outlet: Outlet) -> None:
        self._session, self._file, self._outlet = session, file, outlet
        self._stages, self._turn = release(scope), Turn(scope.rounds, RESULTS_SLOT)
        self._sent: tuple[Sum, Values] | None = None

    def go_on(self, sums: SumReader, total: Parcel) -> Parcel | Figures | None:
        """Open the last sum, and give the next upload or else the figures. None if it may not."""
        if not self._sent:
            return self._contribute(next(self._stages))
        opened = sums.open(self._session, self._sent[0], total, self._sent[1], whole=True)
        if not (isinstance(opened, Opened) and opened.whole):
            return ()
        self._turn = Turn(self._turn.round, self._turn.slot + 1)
        try:
            return self._contribute(self._stages.send(opened.whole))
        except StopIteration as end:
            return Figures.model_validate(end.value)

    def _contribute(self, stage: Stage) -> Parcel | None:
        members, order = self._session.epoch.members(None), stage.order.model_dump_json().encode()
        quantities = tuple(
            Quantity(name, length, widest(len(members)), True, stage.sensitivities.get(name, 0))
            for name, length in stage.lengths.items()
        )
        request = work.Make(kind="results", round=0, names=(*stage.lengths,), outcome=order.hex())
        values, _ = self._outlet.contribution(request, quantities)
        # Two totals over other sites, cells or patients could be subtracted from each other.
        given = digest("pooled/v1", order, digest_of(values), *members).hex()
        pooled, turn = self._file.record.pooled, f"{self._turn.round}/{self._turn.slot}"
        if pooled.get(turn, given) != given:
            return None
        self._file.update(pooled=pooled | {turn: given})
        kind: ReleaseKind = "names" if stage.order.stage == "sketch" else "results"
        values = self._outlet.noised(kind, self._turn, quantities, values)
        self._sent = Sum(self._turn, None, quantities, digest("order/v1", order)), values
        return tuple(self._session.contribute(*self._sent))


def hash_of_mean(sums: Sequence[tuple[int, Values]]) -> str:
    """Of the global model that these verified sums give, as `merge.means.average` makes it."""
    first, sites = sums[0][1]["weights"], sum(count for count, _ in sums)
    steps = ((each["weights"] - first) * np.float32(count / sites) for count, each in sums[1:])
    return digest_of({"weights": sum(steps, first)})


def global_weights(outlet: Outlet, length: int, expected: str) -> list[bytes]:
    """The job keeps the global model, and the gate lets it leave only if it is that mean."""
    request = work.Make(kind="model", round=0, names=("weights",), outcome="")
    values, _ = outlet.contribution(request, (Quantity("weights", length, 1e30),))
    if digest_of(values) != expected:
        raise Refusal("damaged", "The stored global model is not the mean of its round's sums.")
    return [part.tobytes() for part in np.array_split(values["weights"], length // 2**19 + 1)]

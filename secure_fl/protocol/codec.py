"""Between a sum's values and the slots that are added."""

from collections.abc import Iterator, Sequence

import numpy as np

from secure_fl.crypto.field import Slots
from secure_fl.crypto.packing import Packing
from secure_fl.protocol.errors import LocalError
from secure_fl.protocol.sums import Quantity, Values

_SLOTS_A_BLOCK = 1 << 13


class Codec:
    """Each quantity fills whole slots, in the sum's order. A span is a range of those slots."""

    def __init__(self, quantities: Sequence[Quantity], members: int) -> None:
        self._packings = {quantity: _packing(quantity, members) for quantity in quantities}
        self.slots = sum(packing.slots_for(q.length) for q, packing in self._packings.items())

    def pack(self, values: Values, span: slice) -> Slots:
        slots = np.empty(span.stop - span.start, np.int64)
        for name, packing, source, target in self._blocks(span):
            slots[target] = packing.pack(values[name][source])
        return slots

    def write(self, total: Slots, span: slice, own: Values | None, out: Values) -> None:
        """Write what the slots of a sum hold, without `own`. See `Packing.write`."""
        for name, packing, target, source in self._blocks(span):
            left_out = None if own is None else own[name][target]
            packing.write(total[source], left_out, out[name][target])

    def empty(self) -> Values:
        return {q.name: np.empty(q.length, "i8" if q.exact else "f4") for q in self._packings}

    def _blocks(self, span: slice) -> Iterator[tuple[str, Packing, slice, slice]]:
        """Yield as many values as fit a processor's cache, and then their slots in the span."""
        offset = 0
        for quantity, packing in self._packings.items():
            lanes, end = packing.lanes, offset + packing.slots_for(quantity.length)
            for start in range(max(span.start, offset), min(span.stop, end), _SLOTS_A_BLOCK):
                stop = min(start + _SLOTS_A_BLOCK, span.stop, end)
                values = slice((start - offset) * lanes, (stop - offset) * lanes)
                yield quantity.name, packing, values, slice(start - span.start, stop - span.start)
            offset = end


def _packing(quantity: Quantity, members: int) -> Packing:
    try:
        return (Packing.whole if quantity.exact else Packing.rounded)(members, quantity.bound)
    except ValueError as error:
        raise LocalError(f"{quantity.name!r}: {error}") from None

"""How much, and how often, a site lets a coordinator send. The site's own model sets the size."""

from collections.abc import Sequence

from secure_fl.config.agreed import Study
from secure_fl.federation.messages import SiteReply
from secure_fl.liveness import Clock
from secure_fl.network import limits
from secure_fl.network.bodies import PartList
from secure_fl.planning.bins import survey_length
from secure_fl.protocol.codec import Codec
from secure_fl.protocol.handshake import handshake_bytes
from secure_fl.protocol.parts import LARGEST_PART
from secure_fl.protocol.position import START
from secure_fl.protocol.sums import STEP_SLOTS, Quantity

_BYTES_A_SLOT = 16
"""A sum holds two coefficients of at most 60 bits for each slot."""
_VALUES_A_PARAMETER = 3
"""A parameter and, at most, the two moments of a unit that has no other."""
_SPARE_BYTES = 2**20
"""For the sites' positions, and for the padding of a small sum."""


class Intake:
    def __init__(self, config: Study, clock: Clock) -> None:
        self._sites, self._cohorts = len(config.sites), config.cohort_members
        self._calls = limits.Allowance(limits.CALLS_A_SECOND, limits.CALLS_AT_ONCE, clock)
        self._parameters = survey_length(len(config.classes), False) * config.surveys
        # The results' sums are at most as large as those of a model of this size.
        self._parameters, self._round = max(self._parameters, 2**21 * bool(config.scope)), 0
        self._step = START
        self.is_open = False
        """Whether the site has ever opened in this process, and so knows its model's size."""

    def note(self, reply: SiteReply) -> None:
        self.is_open |= reply.code == "ok"
        self._parameters = max(self._parameters, reply.shared_parameters)
        step = reply.position.turn if reply.position.turn.slot in STEP_SLOTS else START
        if reply.round > self._round or step > self._step:
            self._round, self._step = max(self._round, reply.round), max(self._step, step)
            self._calls.renew()

    def may_take_call(self) -> bool:
        return self._calls.take()

    def fits(self, parcels: Sequence[PartList]) -> bool:
        """Whether these can be a handshake, or one sum for each cohort."""
        values = Quantity("", _VALUES_A_PARAMETER * self._parameters, 1.0)
        slots = [Codec([values], len(cohort)).slots for cohort in self._cohorts]
        sum_bytes = sum(_BYTES_A_SLOT * each + _SPARE_BYTES for each in slots)
        most_bytes = max(sum_bytes, handshake_bytes(self._sites))
        most_messages = self._sites + sum(each // LARGEST_PART + 2 for each in slots)
        return (
            len(parcels) <= most_messages
            and sum(listed.size for listed in parcels) <= most_bytes
            and sum(len(listed.sizes) for listed in parcels) <= most_messages
        )

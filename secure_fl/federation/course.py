"""What a site's journal shows of its model's history: where it started, and why it ended early."""

from collections.abc import Sequence

from secure_fl.config.history import Cause, History
from secure_fl.federation.events import Capped, EndedByOperator, Extended, Line


class StartedFrom(Line):
    """The history of the exported model in `model.weights`, as the site's copy of it states it."""

    event = "started_from"
    history: History


def cause_of_end(lines: Sequence[Line], last: int) -> Cause:
    """Say why a site, whose journal has these lines, took part in no round after `last`."""
    since = max((line.seq for line in lines if isinstance(line, Extended)), default=0)
    recent = [line for line in lines if line.seq > since]
    if any(isinstance(line, Capped) and line.round >= last for line in recent):
        return "budget"
    return "operator" if any(isinstance(line, EndedByOperator) for line in recent) else "absence"

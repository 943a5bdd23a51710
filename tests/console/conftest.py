from tests.audit.runs import real  # noqa: F401
from tests.network.conftest import (  # noqa: F401
    _own_environment_and_short_pauses,
    short_polls,
    stack,
)

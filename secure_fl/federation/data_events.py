"""A site's journal event about its data. The coordinator never imports it."""

from secure_fl.data.caveats import Caveat
from secure_fl.federation.events import Line, Natural


class DataWarning(Line):
    """The site trains or tests in spite of a warning. `caveats.SENTENCES` explains each code."""

    event = "data_warning"
    code: Caveat
    count: Natural | None = None
    """How many images were removed, added or changed. Left out under DP."""

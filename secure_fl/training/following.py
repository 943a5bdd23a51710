"""The model of a site that only tests: the mean over the sites that train."""

from collections.abc import Sequence

from secure_fl.merge.means import average
from secure_fl.training.records import Merged, Screened
from secure_fl.update import Source, Vector


def follow(own: Vector, sources: Sequence[Source]) -> tuple[Vector, Merged]:
    """Nothing is screened: that would let the test patients choose the model."""
    decisions = tuple(Screened(source.cohort, True, "unscreened") for source in sources)
    models, sites = [s.mean.weights for s in sources], [s.sites for s in sources]
    return average(models, sites) if sources else own, Merged(decisions, None, None)

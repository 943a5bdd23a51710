"""A site's journal events about differential privacy. The coordinator never imports them."""

from pydantic import ConfigDict

from secure_fl.config.base import Positive
from secure_fl.federation.events import Delta, InRound, Line, Natural
from secure_fl.privacy.ledger import Mark


class DpPlan(Line):
    """The site's plan of releases. Fields of the plan that are not named here are kept too."""

    model_config = ConfigDict(extra="allow")

    event = "dp_plan"
    epsilon: Positive
    delta: Delta
    rounds: Natural
    sample_rate: float
    steps: Natural
    images_per_patient: Natural
    clip_norm: Positive


class RoundLost(InRound):
    """The round was charged, and its training never ended. It is not trained again."""

    event = "round_lost"


class Spent(Line):
    """The ledger's epsilon and hash, when the site opens and after each round that it trains."""

    event = "dp"
    round: Natural | None = None
    epsilon: float
    delta: Delta
    mark: Mark

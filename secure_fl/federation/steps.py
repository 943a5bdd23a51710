"""What the coordinator can ask of a site. No step names a round: the site works that out itself."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from secure_fl.federation.messages import Ending, Voucher
from secure_fl.files.records import Versioned
from secure_fl.storage.place import RunId

Parcel = Sequence[bytes]
"""Protocol messages, which travel beside a step. Each may be read from disk when it is used."""


class OpenSite(Versioned):
    """Load data and model, and go on from the site's own record of the run."""

    step: Literal["open_site"] = "open_site"
    run: RunId
    config: dict[str, Any]
    """The configuration, with no site's data path."""
    vouchers: dict[str, Voucher] = Field(default={})
    """Each site's signature of the survey's plan."""


class ShakeHands(Versioned):
    """One of the four steps that open an epoch. Each comes with all answers to the one before."""

    step: Literal["hello", "join", "confirm", "begin"]


class StatePosition(Versioned):
    """Sign where the site is, and whether it can go on."""

    step: Literal["position"] = "position"


class Contribute(Versioned):
    """Read everyone's position, play the turn that follows from them, and send the upload."""

    step: Literal["contribute"] = "contribute"
    findings: tuple[Ending, ...] = ()


class TakeSums(Versioned):
    """Open and use the sums of the site's turn, of which there may be none. Send the decision."""

    step: Literal["merge"] = "merge"
    cohorts: tuple[int | None, ...] = ()
    """The cohort of each parcel."""


class Endorse(Versioned):
    """Read every site's decision, and store the global model that they give."""

    step: Literal["endorse"] = "endorse"


class Finish(Versioned):
    """Export the model, if the site's own record or its peers' endings say that the run is over."""

    step: Literal["finish"] = "finish"
    endings: tuple[Ending, ...] = ()


class Pool(Versioned):
    """After the export: begin the results' sums, open one and go on, or send the global model."""

    step: Literal["pool"] = "pool"
    model: bool = False


SiteStep = ShakeHands | StatePosition | Contribute | TakeSums | Endorse | Finish | Pool
SITE_REQUESTS: TypeAdapter[OpenSite | SiteStep] = TypeAdapter(
    Annotated[OpenSite | SiteStep, Field(discriminator="step")]
)

LOADING = "loading its data and model"
_TASKS = {
    "open_site": LOADING,
    "position": "starting a round",
    "contribute": "training",
    "merge": "merging",
    "endorse": "storing the global model",
    "finish": "testing and exporting its model",
    "pool": "pooling the results",
}


def describe_step(step: OpenSite | SiteStep) -> str:
    return _TASKS.get(step.step, "agreeing on keys")

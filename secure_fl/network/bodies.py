"""The paths of the coordinator's server, the JSON bodies that travel, and its refusals."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from secure_fl.files.records import Record
from secure_fl.network.limits import PART_BYTES
from secure_fl.protocol.parts import MOST_PARTS
from secure_fl.protocol.wire import MAX_MESSAGE_BYTES
from secure_fl.storage.place import RunId

STUDY = "/v1/study"
ECHO = "/v1/echo"
POLL = "/v1/poll"
HEARTBEAT = "/v1/heartbeat"
ANSWER = "/v1/answer"
PARTS = "/v1/parts/"

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
_Number = Annotated[int, Field(ge=0, lt=2**53)]

Reason = Literal[
    "unsigned",
    "stale",
    "key",
    "replayed",
    "malformed",
    "too_large",
    "too_many",
    "no_such_path",
    "other_run",
    "gone",
    "quota",
    "disk",
    "copy",
]
Blocked = Literal["upload", "download"]
"""What keeps failing at a site whose small requests pass."""
Cause = Literal[
    "loading", "working", "away", Blocked, "fault", "suspended", "holding_back", "aside"
]
"""Why the study waits for a site."""
_Token = Annotated[str, Field(pattern=r"^[0-9a-f]{0,32}$")]


class RequestRefused(Exception):
    """The server refuses a request. Only the fixed reason travels, never any text."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason: Reason = reason


class Offer(Record):
    """What the coordinator runs. Unknown keys pass, so that another release can be named."""

    model_config = ConfigDict(extra="ignore")

    release: Annotated[str, Field(pattern=r"^[0-9A-Za-z.+!-]{1,40}$")]
    study: Sha256
    run: RunId
    asks: bool = False
    """The run is only proposed: the coordinator asks whether the sites serve an earlier one."""


class PartList(Record):
    """Describes a parcel: its messages are joined, and cut into parts of `PART_BYTES`."""

    sizes: tuple[Annotated[int, Field(ge=0, le=MAX_MESSAGE_BYTES)], ...] = Field(
        default=(), max_length=MOST_PARTS
    )
    """Of the messages."""
    parts: tuple[Sha256, ...] = ()

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.parts) != -(-self.size // PART_BYTES):
            raise ValueError("the number of parts does not fit the sizes")
        return self


class CallNumber(Record):
    generation: _Number
    """Drawn at each start of the coordinator, so that no earlier call is taken for a new one."""
    number: _Number
    """Rises with each call to a site. Only the latest call can be answered."""


class NumberedCall(Record):
    id: CallNumber
    request: str
    """The JSON of a request in `federation.steps`."""
    parcels: tuple[PartList, ...] = ()


class Caller(Record):
    """The body of a poll and of a heartbeat."""

    served: str = ""
    """The JSON of a `network.served.Served`, while the offer asks for it."""
    home: _Token = ""
    """Differs between a home and a copy of it."""
    start: _Token = ""
    """Drawn at each start of `join`."""
    blocked: Blocked | None = None


class _Envelope(Record):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    enclosed: tuple[bytes, ...] = ()
    """Parts that need no request of their own."""


class PollResponse(_Envelope):
    offer: Offer
    call: NumberedCall | None = None
    finished: bool = False
    waits: dict[str, Cause] = Field(default_factory=dict)
    """The sites that the study waits for or, once it has finished, that it has left out."""
    paused: bool = False
    missing: tuple[Sha256, ...] = ()
    """In response to a `Delivery`. With no part missing, the answer is acknowledged."""


class NumberedAnswer(Record):
    id: CallNumber
    reply: str
    """The JSON of a reply in `federation.messages`."""
    parcel: PartList = PartList()


class Delivery(_Envelope):
    enclosed: Annotated[tuple[bytes, ...], Field(max_length=1)] = ()
    answer: NumberedAnswer
    then_poll: Caller | None = None
    """With this, the request goes on as a poll once the answer is whole."""

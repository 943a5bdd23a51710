"""All that a site's gate and its job say to each other. None of it leaves the site as it is.

The gate makes one request at a time. Until its answer the job may ask things of the gate, and
`SecureSum` is the only one of those that leads anywhere outside.
"""

import json
import socket
from collections.abc import Callable
from typing import Annotated, Any, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, NonNegativeInt, SkipValidation

from secure_fl.caveats import Caveat
from secure_fl.federation.codes import Code
from secure_fl.federation.messages import Device, Metrics, Rollback, Scores
from secure_fl.federation.programme import Shape
from secure_fl.files.records import Record
from secure_fl.privacy.accounting import ReleaseKind
from secure_fl.privacy.plan import Plan
from secure_fl.protocol.position import Standing
from secure_fl.storage.place import Endorsed

_TYPES: dict[str, type["Work"]] = {}
_NUMBERS = {"float32": np.float32, "float64": np.float64, "int64": np.int64}
_LONGEST_HEADER = 2**26


class Work(Record):
    """A message, and the plain answer to one that needs no other."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    arrays: Annotated[dict[str, NDArray[Any]], SkipValidation] = Field(default={}, exclude=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        _TYPES[cls.__name__] = cls


Ask = Callable[[Work], Work]


class Job(Protocol):
    def call(self, request: Work, answer: Ask) -> Work:
        """Do what is asked. `answer` serves what the job asks of the gate meanwhile."""

    def close(self) -> None: ...


class Describe(Work):
    """Build the study's model and give its `Described` shape. The job knows of no data yet."""

    config: dict[str, Any]
    site: str
    home: str


class Described(Work):
    shape: Shape


class Load(Work):
    """Read the data, and go on from the newest state in the run's folder."""

    data: str
    folder: str
    salt: int
    spent: bool
    """Whether the ledger holds a charge, which binds the site to its split."""
    exported: bool = False
    """Whether the run has ended here, so that its images must not be cached again."""


class Loaded(Work):
    device: Device
    gpu_unusable: bool = False
    merged: NonNegativeInt | None
    """The round of the checkpoint that it restored."""
    stored: NonNegativeInt
    """The round of the update that it holds."""


class Check(Work):
    """Fail now, before anything is charged, if this round could not be stored."""

    round: int


class Make(Work):
    """Give each of `names` to `SecureSum`: what is stored for this turn, or else new values."""

    kind: str
    round: int
    step: NonNegativeInt = 0
    """Of a joint step, its place in the whole study."""
    names: tuple[str, ...]
    outcome: str
    """The outcome that is in force, in hexadecimal."""
    goes_back: bool = False
    """Whether to train from the last good model, because a peer has stood aside."""


class Made(Work):
    rollback: Rollback | None = None


class Take(Work):
    """Use a turn's sums, which `arrays` holds as `cohort/name`, and store the result."""

    kind: str
    round: int
    step: NonNegativeInt = 0
    sites: dict[str, int]
    """By cohort, or `all`: how many sites are behind its values."""
    rejected: dict[int, str] = Field(default={})
    """The cohorts whose sums the gate has rejected, and why."""
    epsilon: float | None
    cpu_seconds: dict[str, float] = Field(default={})


class Taken(Work):
    accepted: dict[int, bool] = Field(default={})
    keeps_rejecting: bool = False
    metrics: Metrics | None = None


class KeepGlobal(Work):
    """Store the mean of the sums in `arrays` as the global model."""

    endorsed: Endorsed
    sites: dict[str, int]


class Export(Work):
    """Test and export the site's own model or, with `endorsed`, that global one."""

    epsilon: float | None
    endorsed: Endorsed | None = None


class Exported(Work):
    round: NonNegativeInt
    scores: Scores


class Released(Work):
    """The figures that the gate has signed, in JSON, for the site's own copy of the results."""

    run: str
    figures: str


class Failed(Work):
    """The answer to any request that failed. The job has written the cause in the site's log."""

    code: Code


class SecureSum(Work):
    name: str


class Plans(Work):
    """Ask for the plan of DP, which the gate gives as `Planned`."""

    patients: NonNegativeInt


class Planned(Work):
    plan: Plan


class Noise(Work):
    """Have the gate add DP noise to `arrays`. Without any, ask whether it would."""

    kind: ReleaseKind


class Noised(Work):
    granted: bool


class Warns(Work):
    caveat: Caveat
    count: NonNegativeInt | None = None


class Stands(Work):
    standing: Standing


class Progress(Work):
    """A sign of life, which is not answered."""


ASKS = (SecureSum, Plans, Noise, Warns, Stands)


def send(link: socket.socket, message: Work) -> None:
    """Write a line of JSON, and then each array's bytes. Nothing is pickled."""
    arrays = {name: np.ascontiguousarray(each).ravel() for name, each in message.arrays.items()}
    sizes = [(name, each.dtype.name, each.size) for name, each in arrays.items()]
    header = json.dumps([type(message).__name__, message.model_dump(mode="json"), sizes]).encode()
    link.sendall(len(header).to_bytes(4, "big") + header)
    for each in arrays.values():
        link.sendall(each.data)


def receive(link: socket.socket) -> Work:
    """Raises `EOFError` once the other end has gone, and `ValueError` for a wrong message."""
    size = int.from_bytes(_read(link, np.empty(4, np.uint8)).data, "big")
    try:
        header = _read(link, np.empty(min(size, _LONGEST_HEADER), np.uint8)).tobytes()
        name, fields, sizes = json.loads(header)
        arrays = {key: _read(link, np.empty(count, _NUMBERS[kind])) for key, kind, count in sizes}
        return (Work if name == "Work" else _TYPES[name]).model_validate(
            fields | {"arrays": arrays}
        )
    except (KeyError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError("not a message between a gate and its job") from error


def _read(link: socket.socket, array: NDArray[Any]) -> NDArray[Any]:
    rest = array.view(np.uint8).data
    while len(rest):
        if not (count := link.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return array

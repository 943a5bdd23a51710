"""A site's answer to a coordinator that asks which run it serves."""

from pydantic import Field, JsonValue

from secure_fl.files.records import Record
from secure_fl.network.bodies import Sha256
from secure_fl.storage.place import RunId


class Served(Record):
    study: Sha256
    run: RunId | None = None
    opened: bool = False
    kept: dict[str, JsonValue] = Field(default_factory=dict)
    """The settings in which the run differs from its study file, read with today's defaults."""

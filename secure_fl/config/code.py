"""Code that a study names as `package.module:factory`."""

import re
import sys
from importlib import invalidate_caches
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from secure_fl.config.base import Section

CODE_NAME = r"\w+(\.\w+)*:\w+(\.\w+)*"


class Factory(Section):
    """A function or class that builds a loss, a transform or a metric. Its name alone will do."""

    factory: str
    """As `package.module:name`, such as `monai.losses:DiceFocalLoss`."""
    arguments: dict[str, JsonValue] = Field(default={})
    """Passed to it."""

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: object) -> object:
        return {"factory": value} if isinstance(value, str) else value

    @field_validator("factory")
    @classmethod
    def _is_a_name(cls, value: str) -> str:
        if not re.fullmatch(CODE_NAME, value):
            raise ValueError(f"{value!r} does not name code. Write `package.module:name`")
        return value


def _listed(value: object) -> object:
    return (value,) if isinstance(value, str | dict | Factory) else value


Factories = Annotated[tuple[Factory, ...], BeforeValidator(_listed)]


def search_working_folder() -> None:
    """Let imports find modules in the working folder, which a console script does not search."""
    # It goes last, so that nothing there can shadow a library.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    invalidate_caches()

"""Code that a study names as `package.module:factory`."""

import re
import sys
from importlib import invalidate_caches
from pathlib import Path
from typing import Annotated

from pydantic import Field, JsonValue, field_validator, model_validator

from secure_fl.config.base import ONE_OR_MORE, Section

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


Factories = Annotated[tuple[Factory, ...], ONE_OR_MORE]


def search_working_folder(name: str) -> None:
    """Let imports find `name` in the working folder, which a console script does not search."""
    # It goes last, so that nothing there can shadow a library. It is left out for MONAI, which
    # tries to import optional packages and would find files of those names.
    if not name.startswith("monai.") and (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    invalidate_caches()

"""Code that a study names as `package.module:factory`."""

import re
import sys
from collections.abc import Mapping
from importlib import invalidate_caches
from pathlib import Path
from typing import Annotated

from pydantic import Field, JsonValue, field_validator, model_validator

from secure_fl.config.base import ONE_OR_MORE, Section
from secure_fl.errors import InputError

CODE_NAME = r"\w+(\.\w+)*:\w+(\.\w+)*"

# The parts of MONAI that run nothing but MONAI and torch, whatever their arguments. The prefix
# `monai.` proves nothing: `monai.bundle` and `LoadImage`, among others, call what they are told to.
_SELF_CONTAINED = re.compile(
    r"monai\.networks\.nets(\.\w+)?:(?i:ahnet|attentionunet|(var)?autoencoder|basicunet\w*"
    r"|classifier|convnext\w*|daf3d|densenet\d*|dints|dynunet|efficientnet(bn)?|flex(ible)?unet"
    r"|highresnet|hovernet|mednext\w*|regressor|regunet|resnet\d*|segresnet\w*|swinunetr|unetr?"
    r"|se(net|resnet|resnext)\d*|vit|vnet)"
    r"|monai\.losses(\.\w+)?:(?!Perceptual)\w+Loss"
    r"|monai\.metrics(\.\w+)?:[A-Z]\w+"
    r"|monai\.transforms:Rand(?!Torch|CuCIM|Lambda)[A-Z]\w+"
)


def needs_trust(name: str, arguments: Mapping[str, object]) -> bool:
    """Whether calling it might run code, or fetch a file, from outside secure-fl and MONAI."""
    fetches = any("pretrained" in key and isinstance(v, str) for key, v in arguments.items())
    return ":" in name and (fetches or not _SELF_CONTAINED.fullmatch(name))


def untrusted(place: object, code: str, otherwise: str = "") -> InputError:
    return InputError(
        f"{place}: would run the code {code!r}, which secure-fl cannot vouch for. If you trust "
        f"whoever made this folder, pass --trust-code (`trust_code=True` in Python){otherwise}"
    )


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

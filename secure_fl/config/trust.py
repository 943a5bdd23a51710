"""Which named code runs without the user's leave."""

import re
from collections.abc import Mapping

from secure_fl.errors import InputError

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

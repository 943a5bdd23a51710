"""Files of the Hugging Face hub. What is in its cache is used without a request."""

import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import NamedTuple

from secure_fl.errors import ConfigError
from secure_fl.files.hashes import file_sha256

WEIGHTS_FILES = ("model.safetensors", "models/model.pt")
"""Where a model keeps its weights, and where a MONAI bundle does."""

INSTALLED = Path(sys.prefix, "share", "secure-fl", "weights")
"""An offline bundle puts the pinned weights here, so that every account finds them."""

_MAY_DOWNLOAD = ContextVar("may_download", default=True)


class HubUnreachable(ConfigError):
    """The weights are not on this machine, and the hub gave no answer."""


class Pin(NamedTuple):
    revision: str
    files: Mapping[str, str]
    """The SHA-256 of every file that is read."""


# A study names these without a revision, so changing one would change what a site has approved.
PINS = {
    "timm/resnet18.a1_in1k": Pin(
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        {"model.safetensors": "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"},
    ),
    "facebook/dinov2-small": Pin(
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        {
            "model.safetensors": "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
            "config.json": "1809f83e3bdb1609a501a610ad4a742f4fd8ae44d72ca4aa0df52d1f2ac8628d",
            "preprocessor_config.json": (
                "14e780d86fa1861f8751f868d7f45425b5feb55c38ca26f152ca5097ab30f828"
            ),
        },
    ),
    "facebook/sam-vit-base": Pin(
        "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f",
        {
            "model.safetensors": "892c410e496344e527255ccdcb2cb7244a609acb5389c7c4fdba1288f861c579",
            "config.json": "5ebd0d8643b486f3a716bf17c2a15531eb818b2b96ff0c6c5dcc88fa015161af",
            "preprocessor_config.json": (
                "225545a743c654e3c495ec6f545a0eaba57c8ba3fbbd8483b3cb1c0fc58db517"
            ),
        },
    ),
}


@contextmanager
def without_downloads() -> Iterator[None]:
    """While this is open, hub weights that are not in the cache are an error."""
    token = _MAY_DOWNLOAD.set(False)
    try:
        yield
    finally:
        _MAY_DOWNLOAD.reset(token)


def hub_file(weights: str, name: str) -> Path | None:
    """The file `name` of `owner/model[@revision]`, or None where the model has no such file."""
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = weights.partition("@")
    if (pin := PINS.get(repository)) and revision in ("", pin.revision):
        return _pinned(repository, pin, name) if name in pin.files else None

    def cached(file: str) -> object:
        try:
            return try_to_load_from_cache(repository, file, revision=revision or None)
        except ValueError as error:
            raise ConfigError(f"model.weights: {error} Give `owner/model`") from None

    if (found := cached(name)) is not None:
        return Path(found) if isinstance(found, str) else None
    # `hf download` leaves no record of the files that a model lacks, and nobody may be there to
    # ask. We fetch the weights last, so a copy that holds them is complete.
    copied = any(isinstance(cached(file), str) for file in WEIGHTS_FILES)
    if copied and name in WEIGHTS_FILES:
        return None
    command = f"hf download {repository}" + f" --revision {revision}" * bool(revision)
    by_hand = f"run `{command}` on a machine that can, and copy its ~/.cache/huggingface/hub here"
    try:
        return _download(repository, revision or None, name, by_hand)
    except ConfigError:
        if copied:
            return None
        raise


def copy_pinned(folder: Path) -> None:
    """Fetch and verify every pinned file, and lay it out in `folder` as in `INSTALLED`."""
    for repository, pin in PINS.items():
        (folder / repository).mkdir(parents=True)
        for name in pin.files:
            shutil.copyfile(_pinned(repository, pin, name), folder / repository / name)


def _pinned(repository: str, pin: Pin, name: str) -> Path:
    """The content decides, so a copy under any revision's name will do."""
    from huggingface_hub import constants

    snapshots = Path(
        constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"), "snapshots"
    )
    usual = snapshots / pin.revision / name
    for path in (INSTALLED / repository / name, usual, *sorted(snapshots.glob(f"*/{name}"))):
        if path.is_file() and _sha256(path, path.stat().st_ctime_ns) == pin.files[name]:
            return path
    by_hand = (
        f"save {', '.join(pin.files)} from https://huggingface.co/{repository}/tree/{pin.revision} "
        f"in the folder {usual.parent}"
    )
    found = usual if usual.is_file() else _download(repository, pin.revision, name, by_hand)
    if found is None or _sha256(found, found.stat().st_ctime_ns) != pin.files[name]:
        raise ConfigError(
            f"model.weights: {usual.resolve()} is not the {name} of {repository}, whose SHA-256 is "
            f"{pin.files[name]}. Delete it, and fetch it again or {by_hand}"
        )
    return found


@cache
def _sha256(path: Path, changed: int) -> str:
    """`changed` is the file's time, so that a file is read again only if it has changed."""
    return file_sha256(path)


def _download(repository: str, revision: str | None, name: str, by_hand: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    if not _MAY_DOWNLOAD.get():
        raise ConfigError(
            f"model.weights: {repository} is not on this machine, and `join` downloads nothing. "
            f"Run `secure-fl join --check` once to fetch it. Or bring it by hand: {by_hand}"
        )
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    # A proxy's refusal or a cut download raises the errors of whichever client the hub uses.
    except Exception as error:
        unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not unreachable:
            return None
        raise (HubUnreachable if unreachable else ConfigError)(
            f"model.weights: {repository} is not a folder, and could not be fetched from the "
            f"Hugging Face hub ({type(error).__name__}). Check the name, the network and any "
            f"proxy. Or bring the weights by hand: {by_hand}; or give their folder in "
            "`model.weights`"
        ) from error

"""An exported model on disk: `model.json`, `weights.safetensors` and `LICENSE`."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

from pydantic import ValidationError
from safetensors.torch import load_file, save_file
from torch import Tensor

from secure_fl import __version__
from secure_fl.config.exported import DESCRIPTION, WEIGHTS, weights_file
from secure_fl.config.history import PastStudy
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.config.trust import untrusted
from secure_fl.data.prepare.pipeline import Recipe
from secure_fl.errors import InputError
from secure_fl.export.description import Description
from secure_fl.export.licence import LICENCE, licence_text, supplied_with
from secure_fl.files.arrays import system_errors
from secure_fl.files.hashes import file_sha256
from secure_fl.files.records import parse_record
from secure_fl.models.build import describe_network, restore_network
from secure_fl.models.decoder import with_decoder_named
from secure_fl.models.network import Network
from secure_fl.storage.site_state import GLOBAL_FOLDER


def plain_state(network: Network) -> dict[str, Tensor]:
    """Copy every weight, frozen ones too. safetensors refuses tensors that share memory."""
    return {
        name: Tensor.as_subclass(value.detach(), Tensor).cpu().contiguous().clone()
        for name, value in network.state_dict().items()
    }


def write_model(
    network: Network,
    config: StudyConfig,
    folder: Path,
    site: SiteConfig | None = None,
    files: int = 1,
    channels: tuple[str, ...] = (),
    units: tuple[str, ...] = (),
    study: PastStudy | None = None,
) -> Description:
    """Write the three files. Without `site` it is the global model, the same at every site."""
    with system_errors(folder / WEIGHTS):
        save_file(plain_state(network), folder / WEIGHTS)
    model = network.built_as or with_decoder_named(config).model
    if model.weights and Path(model.weights).is_absolute():
        # A machine's folders are no part of a model, and each site has its own name for its copy.
        name = Path(model.weights).name if site else "local"
        model = model.model_copy(update={"weights": name})
    description = Description(
        written_by=__version__,
        site=site.name if site else GLOBAL_FOLDER,
        recipe=Recipe.of(config, site),
        files_an_image=files,
        site_channels=channels if files > 1 or config.channel_names else (),
        units=units,
        unnamed_channels="refused",
        dicom_output="seg" if config.outputs.per_pixel else "capture",
        model=model,
        network=describe_network(network),
        weights_sha256=file_sha256(folder / WEIGHTS),
        history=network.history.then(study) if study else network.history,
    )
    (folder / DESCRIPTION).write_text(
        json.dumps(description.model_dump(mode="json"), indent=1) + "\n"
    )
    licence = licence_text(description, supplied_with(config.model.weights))
    (folder / LICENCE).write_text(licence, encoding="utf-8")
    return description


def read_description(folder: Path, trust_code: bool = False) -> Description:
    path = folder / DESCRIPTION
    if not path.is_file():
        nearby = [
            *folder.glob(f"model/{DESCRIPTION}"),
            *folder.glob(f"sites/*/model/{DESCRIPTION}"),
        ]
        example = min(nearby).parent if nearby else "DIR/sites/NAME/model"
        raise InputError(f"{folder}: is not an exported model. Name a folder such as {example}")
    description = parse_description(path.read_bytes(), path, trust_code)
    if not trust_code and (file := _shadowing(folder.resolve())):
        raise untrusted(folder, str(file), ". Otherwise start Python in another folder")
    return description


def _shadowing(folder: Path) -> Path | None:
    """Return a file, in or beside a model, that Python might import in place of a library."""
    searched = {Path(entry).resolve() for entry in sys.path}
    patterns = ["__init__.*"] * (folder.parent in searched)
    patterns += ["*.py", "*.pyc", "*.so", "*.pyd", "*/__init__.*"] * (folder in searched)
    found = [file for pattern in patterns for file in folder.glob(pattern)]
    monai = Path(getattr(find_spec("monai"), "origin", None) or "/").resolve()
    return min(found + [monai] * (Path.cwd() in monai.parents[:2]), default=None)


def parse_description(text: str | bytes, place: object, trust_code: bool) -> Description:
    """Every model is read here, so no other place has to ask whether its code may run."""
    description = parse_record(text, Description, str(place))
    if description.code and not trust_code:
        raise untrusted(place, description.code)
    try:
        description.as_study()
    except ValidationError:
        raise Description.FORMAT.damaged(str(place), "its settings do not fit together") from None
    return description


def bare_network(description: Description) -> Network:
    """Build the architecture with random weights, for saved ones to be loaded into."""
    return restore_network(description.as_study(), description.network, None)


def read_network(folder: Path, description: Description) -> Network:
    path = weights_file(folder, description.weights_sha256)
    return restore_network(description.as_study(), description.network, load_file(path))

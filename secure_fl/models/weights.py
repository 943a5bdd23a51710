"""Finding and reading pretrained weights. No file is read in a way that could run code."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from secure_fl.errors import ConfigError
from secure_fl.models.checkpoints import read_checkpoint
from secure_fl.models.hub import WEIGHTS_FILES, hub_file

_CHECKPOINTS = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".ts", ".tar")
_LONGEST_PREFIX = 3


def find(weights: str, name: str) -> Path | None:
    """The file `name` of a folder or a hub model, or None where it has no such file."""
    place = Path(weights).expanduser()
    if place.is_dir():
        return place / name if (place / name).is_file() else None
    if place.exists():
        raise ConfigError(
            f"model.weights: {weights} is a file. Give the folder that holds it and {name}"
        )
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*)?", weights)
    if not is_hub_name or place.suffix in (*_CHECKPOINTS, ".safetensors"):
        raise ConfigError(
            f"model.weights: {weights} does not exist. Give a path, or a hub name: `owner/model`"
        )
    return hub_file(weights, name)


def weights_file(weights: str) -> Path:
    """The file that a file's path, a folder, a MONAI bundle or a hub name stands for."""
    place = Path(weights).expanduser()
    if place.is_file():
        return place
    for name in WEIGHTS_FILES:
        if path := find(weights, name):
            return path
    raise ConfigError(
        f"model.weights: {weights} holds neither {' nor '.join(WEIGHTS_FILES)}. Name the file "
        "with the weights"
    )


def read_tensors(weights: str) -> dict[str, Tensor]:
    path = weights_file(weights)
    try:
        tensors = load_file(path)
    except SafetensorError:
        if path.suffix.lower() not in _CHECKPOINTS:
            raise ConfigError(
                f"model.weights: {path} is not a safetensors file. It may be cut short: copy it "
                "again. If it is a torch checkpoint, end its name with .pt"
            ) from None
        tensors = read_checkpoint(path)
    if all(name.startswith("module.") for name in tensors):  # Saved from DataParallel.
        tensors = {name.removeprefix("module."): t for name, t in tensors.items()}
    return {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}


def unwrapped(tensors: Mapping[str, Tensor], module: nn.Module) -> Mapping[str, Tensor]:
    """The tensors under the module's own names, if they were saved from a wrapper around it."""
    expected = module.state_dict().keys()
    if expected & tensors.keys():
        return tensors
    prefixes = Counter(
        name.removesuffix(rest)
        for name in tensors
        for depth in range(1, _LONGEST_PREFIX + 1)
        if (rest := name.split(".", depth)[-1]) in expected and name.count(".") >= depth
    ).most_common(2)
    # With two copies, such as a student and a teacher, which one is meant is not known.
    if not prefixes or (len(prefixes) == 2 and prefixes[0][1] == prefixes[1][1]):
        return tensors
    prefix = prefixes[0][0]
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def without_old_head(
    tensors: Mapping[str, Tensor], module: nn.Module, head: str, trainable: Collection[str]
) -> Mapping[str, Tensor]:
    """Keep the module's fresh values for what differs only in the number of classes."""
    expected, weight = module.state_dict(), f"{head}.weight".lstrip(".")
    fixed = {name for name, _ in module.named_parameters(remove_duplicate=False)} - set(trainable)

    def differences(name: str) -> set[tuple[int, int]]:
        if name not in expected or name not in tensors or tensors[name].ndim != expected[name].ndim:
            return set()
        sizes = zip(tensors[name].shape, expected[name].shape, strict=True)
        return {(old, new) for old, new in sizes if old != new}

    layer = module.get_submodule(head)
    classes = getattr(layer, "out_features", None) or layer.out_channels
    change = differences(weight)
    if [new for _, new in change] != [classes]:
        return tensors
    renewed = {name for name in expected if name not in fixed and differences(name) == change}
    return {name: expected[name] if name in renewed else t for name, t in tensors.items()}


def fill(
    module: nn.Module,
    tensors: Mapping[str, Tensor],
    weights: str,
    remedy: str,
    optional: Collection[str] = (),
) -> None:
    """Load `tensors`, which must match the module name for name; `optional` ones may be absent."""
    expected, tensors = module.state_dict(), unwrapped(tensors, module)
    problems = [f"{name} is not in the model" for name in tensors if name not in expected]
    for name, wanted in expected.items():
        if name not in tensors:
            if name not in optional and not name.endswith("num_batches_tracked"):
                problems.append(f"{name} is missing")
        elif tensors[name].shape != wanted.shape:
            problems.append(f"{name} is {list(tensors[name].shape)}, not {list(wanted.shape)}")
        elif not tensors[name].isfinite().all():
            problems.append(f"{name} is not finite")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ConfigError(
            f"model.weights: {weights} does not fit the model: {'; '.join(problems[:3])}{more}. "
            f"{remedy}"
        )
    module.load_state_dict(tensors, strict=False, assign=any(t.is_meta for t in expected.values()))

"""The code that leaves with a model, so that it predicts where secure-fl is not installed.

It is a copy of the very modules that `predict` runs, so that no second reader or resampler can
drift from the one that the model was trained with. The copy is one zip archive, which Python can
import, and its package has a name of its own, so that several models can share a process.
"""

import hashlib
import re
import zipfile
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from secure_fl import __version__
from secure_fl.data.formats.files import FAMILIES
from secure_fl.export.description import Description

SCRIPTS = "scripts"
WITH_TORCH = "secure_fl.export.evaluator"
WITH_ONNX_RUNTIME = "secure_fl.export.onnx_predict"

_ROOT = Path(__file__).parents[2]
# These are imported by name, when a file of their format is met.
_READERS = sorted({f"secure_fl.data.formats.{name}" for name in FAMILIES.values()})
_OWN_IMPORT = re.compile(r"^ *from (secure_fl[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_ANY_IMPORT = re.compile(r"^ *(?:import (\w+)|from (\w+)[\w.]* import )", re.MULTILINE)
_DISTRIBUTIONS = {
    **{name: name for name in ("highdicom", "huggingface_hub", "imagecodecs", "monai", "nibabel")},
    **{name: name for name in ("numpy", "onnxruntime", "psutil", "pydantic", "pydicom")},
    **{name: name for name in ("safetensors", "scipy", "SimpleITK", "tifffile", "torch")},
    **{"PIL": "pillow", "nrrd": "pynrrd", "yaml": "pyyaml"},
}
"""What to install for each library that the carried code may import."""


@cache
def sources(entry: str) -> dict[str, str]:
    """Return the text of every file of secure-fl that the module `entry` can import, by path."""
    found: dict[str, str] = {}
    waiting = [entry, *_READERS]
    while waiting:
        module = waiting.pop()
        stem = module.replace(".", "/")
        for path in (f"{stem}.py", f"{stem}/__init__.py"):
            if path not in found and (_ROOT / path).is_file():
                found[path] = (_ROOT / path).read_text(encoding="utf-8")
                waiting.append(module.rsplit(".", 1)[0])
                for origin, names in _OWN_IMPORT.findall(found[path]):
                    waiting.append(origin)
                    if (_ROOT / origin.replace(".", "/")).is_dir():
                        waiting += [f"{origin}.{name}" for name in re.findall(r"\w+", names)]
    # The package's own file offers commands that are not carried.
    found["secure_fl/__init__.py"] = f"__version__ = {__version__!r}\n"
    return dict(sorted(found.items()))


@cache
def libraries(entry: str) -> dict[str, str]:
    """Return the libraries that the code for `entry` imports, with their versions here."""
    pairs = _ANY_IMPORT.findall("\n".join(sources(entry).values()))
    versions = {}
    for name in sorted(_DISTRIBUTIONS.keys() & {one or other for one, other in pairs}):
        with suppress(PackageNotFoundError):  # As under another name: `onnxruntime-gpu`.
            versions[_DISTRIBUTIONS[name]] = version(_DISTRIBUTIONS[name])
    return versions


def carry(entry: str, description: Description, folder: Path) -> str:
    """Write the code for `entry` to `scripts/PACKAGE.zip` in `folder`, and return PACKAGE."""
    identity = f"{entry} {__version__} {description.weights_sha256}"
    package = f"model_{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    (folder / SCRIPTS).mkdir()
    with zipfile.ZipFile(folder / SCRIPTS / f"{package}.zip", "w") as archive:
        for path, text in sources(entry).items():
            # It has no date, so that every site writes the same bytes for the global model.
            member = zipfile.ZipInfo(path.replace("secure_fl", package))
            archive.writestr(member, text.replace("secure_fl", package), zipfile.ZIP_DEFLATED, 1)
    return package

"""Writing an exported model in a form that runs without secure-fl: ONNX, or a MONAI bundle."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from secure_fl.config.exported import DESCRIPTION, WEIGHTS
from secure_fl.errors import InputError
from secure_fl.export.bundle import write_bundle
from secure_fl.export.description import Description
from secure_fl.export.in_house_card import in_house_warning
from secure_fl.export.inputs import warn
from secure_fl.export.licence import LICENCE, licence_text
from secure_fl.export.model_files import read_description, read_network
from secure_fl.files.folders import output_folder

_CARD = "README.md"
_UNKNOWN_HISTORY = """
## History

This model's release recorded no history of its weights. If its study started from another model,
nothing on this card covers the patients of that model.
"""


def convert(source: Path, form: str, out: Path, *, trust_code: bool) -> None:
    """Write the model in `source` to the folder `out`, which gets all of it or nothing."""
    _check_form(form)
    description = read_description(source, trust_code)
    _check_target(out, source)
    card, licence = _card(source, description), _licence(source, description)
    guard = in_house_warning(card)
    warnings = [guard] if guard else []
    warnings += [text for study in description.history.studies[-1:] for text in study.warnings]
    network = read_network(source, description)
    with _draft(out, private=bool(guard)) as draft:
        (draft / LICENCE).write_text(licence, encoding="utf-8")
        if form == "bundle":
            for name in (DESCRIPTION, WEIGHTS):
                shutil.copyfile(source / name, draft / name)
            (draft / _CARD).write_text(card, encoding="utf-8")
            write_bundle(network, description, draft)
        else:
            from secure_fl.export.onnx_folder import write_onnx
            from secure_fl.export.onnx_network import Unfaithful

            try:
                write_onnx(network, description, draft, card, licence, warnings)
            except Unfaithful as error:
                raise InputError(
                    f"{source}: cannot be exported to ONNX, since {error}. "
                    "Use it with `secure-fl predict`, or as a MONAI bundle"
                ) from error
    for text in warnings:
        warn(text)


def _check_form(form: str) -> None:
    if form not in ("onnx", "bundle"):
        raise InputError(f"format: {form!r} is not known. Use `onnx` or `bundle`")
    if form == "onnx" and not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError(
            "format: `onnx` needs the libraries onnx and onnxruntime. Install `secure-fl[onnx]`"
        )


def _check_target(out: Path, source: Path) -> None:
    if out.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{out}: is within the model's own folder. Choose another --out")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out}: exists, and is not an empty folder. Choose another --out")


def _card(source: Path, description: Description) -> str:
    path = source / _CARD
    if not path.is_file():
        raise InputError(
            f"{path}: is missing, and a model is not exported without its card, which says what "
            "protected its patients. Copy the whole folder again"
        )
    card = path.read_text(encoding="utf-8", errors="replace")
    return (
        card if description.history.studies or _UNKNOWN_HISTORY in card else card + _UNKNOWN_HISTORY
    )


def _licence(source: Path, description: Description) -> str:
    """The folder's own file is kept, since its owner may have added terms to it."""
    path = source / LICENCE
    return path.read_text("utf-8", "replace") if path.is_file() else licence_text(description)


@contextmanager
def _draft(out: Path, private: bool) -> Iterator[Path]:
    """Yield a folder whose files become those of `out` if all goes well."""
    is_new = not out.exists()
    with output_folder(out):
        # Inside `out`, which may be a mounted volume or the working folder.
        draft = out / f".draft-{os.getpid()}"
        draft.mkdir(0o700)
        try:
            yield draft
            if private:
                out.chmod(0o700)
            for path in list(draft.iterdir()):
                path.rename(out / path.name)
        finally:
            shutil.rmtree(draft)
            if is_new and not any(out.iterdir()):
                out.rmdir()
